"""The server side of the Messages API."""

import re
from collections.abc import Iterator
from typing import ClassVar

import httpx

from ..._records.blocks import OpaqueBlock, RedactedThinkingBlock, ThinkingBlock
from ..._records.errors import BillingError, ContextOverflowError
from ..._records.response import Response
from ..._util.json import Json
from ...formats._writer import Part
from .anthropic_rules import call_id, check, redacted_data, signature
from .received import WireFormat
from .steps import Rejection, Text, Thought, ToolUse
from .vendor import Events, Route, Turn, Vendor, named_frame

_MODELS = re.compile(r"/v1/models(?:/(.+))?\Z")


class AnthropicService(Vendor):
    wire_format: ClassVar[WireFormat] = "anthropic"
    request_id_header = "request-id"
    named_failures = {  # noqa: RUF012
        BillingError: (429, "You have reached your spend limit.", "enforced_spend_limit_reached"),
        ContextOverflowError: (400, "prompt is too long: 200001 tokens > 200000 maximum", None),
    }

    def route(self, request: httpx.Request) -> Route | None:
        path = request.url.path
        if request.method == "POST" and path.endswith("/v1/messages"):
            return Route("generate")
        if request.method == "POST" and path.endswith("/v1/messages/count_tokens"):
            return Route("count")
        # OpenAI has the same path, so only the header tells them apart.
        found = request.method == "GET" and _MODELS.search(path)
        return (
            Route("models", found[1]) if found and "anthropic-version" in request.headers else None
        )

    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        check(route, headers, body)

    def parts(self, turn: Turn) -> Iterator[Part]:
        body = turn.asked.body
        yield from map(_opaque, _resumed_searches(body))
        for position, part in enumerate(turn.parts):
            match part:
                case Text():
                    yield Part("text", [part.text])
                case Thought(redacted=True):
                    yield Part(
                        "other", block=RedactedThinkingBlock(data=redacted_data(turn.number))
                    )
                case Thought():
                    signed = signature(part.text, body, len(body["messages"]))
                    yield Part(
                        "thinking",
                        [part.text],
                        block=ThinkingBlock(text=part.text, signature=signed),
                    )
                case ToolUse():
                    yield Part("call", [part.text], call_id(turn, position), part.name)
        if turn.stop == "pause":
            search = {"id": f"srvtoolu_{turn.number:06}", "name": "web_search", "input": {}}
            yield _opaque({"type": "server_tool_use", **search})

    def response(self, turn: Turn) -> Response:
        return turn.response(
            {"id": f"msg_{turn.number:06}", "type": "message", "usage": _usage(turn)}
        )

    def events(self, turn: Turn) -> Events:
        """Unlike a gateway, the service knows the input's tokens when the stream opens."""
        events = super().events(turn)
        start = next(events)
        assert isinstance(start, dict)
        so_far = {name: count for name, count in _usage(turn).items() if "input" in name}
        so_far["output_tokens"] = min(1, turn.tokens.output or 0)
        start["message"] |= {"id": f"msg_{turn.number:06}", "usage": so_far}
        yield from (start, {"type": "ping"})
        yield from events

    def pieces(self, turn: Turn, part: Part) -> list[str]:
        # A call without arguments has one empty delta, and not "{}".
        return [""] if part.kind == "call" and part.text == "{}" else super().pieces(turn, part)

    def frame(self, payload: Json | str) -> bytes:
        return named_frame(payload)

    def error(self, status: int, message: str, code: str | None, wait: float | None) -> Json:
        body = super().error(status, message, code, wait)
        body["error"] |= {"details": {"error_code": code}} if code else {}
        return body

    def unknown_model(self, model: str) -> Rejection:
        return Rejection(404, f"model: {model}")


def _usage(turn: Turn) -> Json:
    tokens = turn.tokens
    thinking = {"output_tokens_details": {"thinking_tokens": tokens.reasoning}}
    return {
        "input_tokens": (tokens.input or 0) - tokens.cache_read - tokens.cache_write,
        "cache_creation_input_tokens": tokens.cache_write,
        "cache_read_input_tokens": tokens.cache_read,
        "output_tokens": tokens.output,
        **(thinking if tokens.reasoning else {}),
    }


def _opaque(block: Json) -> Part:
    return Part("other", block=OpaqueBlock(data=block, wire_format="anthropic"))


def _resumed_searches(body: Json) -> list[Json]:
    """The result of the search that a paused turn ended on, with which the next reply opens."""
    last = body["messages"][-1]
    ending = last["content"][-1:] if last["role"] == "assistant" else []
    return [
        {"type": "web_search_tool_result", "tool_use_id": block["id"], "content": []}
        for block in ending
        if isinstance(block, dict) and block["type"] == "server_tool_use"
    ]
