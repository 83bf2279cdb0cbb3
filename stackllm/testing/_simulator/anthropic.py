"""The server side of the Messages API."""

import re
from collections.abc import Iterator
from typing import Any

import httpx

from ..._records.blocks import (
    OpaqueBlock,
    RedactedThinkingBlock,
    TextBlock,
    ThinkingBlock,
    ToolCall,
)
from ..._records.errors import BillingError, ContextOverflowError
from ..._records.media import DocumentBlock, ImageBlock, InlineSource, TextSource, UrlSource
from ..._records.messages import AssistantMessage, Message, SystemMessage, ToolMessage, UserMessage
from ..._records.tools import NamedTool, ServerTool, Tool, ToolChoice
from ..._util.json import Json
from .anthropic_rules import blocks_of, call_id, check, redacted_data, signature
from .received import ReceivedCall, plain
from .steps import Part, Rejection, Text, Thought, ToolUse, arguments_of
from .vendor import Events, Route, Turn, Vendor, pieces

_MODELS = re.compile(r"/v1/models(?:/(.+))?\Z")
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}
_OUTPUT_TOOL = "structured_output"
_STOP_REASONS = {"length": "max_tokens", "refusal": "refusal", "pause": "pause_turn"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_EMPTY: Json = {"text": "", "thinking": "", "signature": "", "input": {}}


class AnthropicService(Vendor):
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

    def read(self, route: Route, body: Json) -> ReceivedCall:
        return _read(body)

    def body(self, turn: Turn) -> Json:
        return _body(turn)

    def events(self, turn: Turn) -> Events:
        return _events(turn)

    def frame(self, payload: Json | str) -> bytes:
        assert isinstance(payload, dict)
        return b"event: %s\n%s" % (payload["type"].encode(), super().frame(payload))

    def error(self, status: int, message: str, code: str | None, wait: float | None) -> Json:
        kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        details = {"details": {"error_code": code}} if code else {}
        return {"type": "error", "error": {"type": kind, "message": message, **details}}

    def unknown_model(self, model: str) -> Rejection:
        return Rejection(404, f"model: {model}")

    def model(self, name: str) -> Json:
        life = {"created_at": "2026-01-01T00:00:00Z", "lifecycle": "active"}
        return {"type": "model", "id": name, "display_name": name, **life}

    def listing(self, models: list[Json]) -> Json:
        return {"data": models, "has_more": False, "first_id": None, "last_id": None}


def _read(body: Json) -> ReceivedCall:
    system = [SystemMessage(content=block["text"]) for block in blocks_of(body.get("system", []))]
    tools = tuple(_tool(tool) for tool in body.get("tools", ()))
    choice = _choice(body.get("tool_choice"))
    native = ((body.get("output_config") or {}).get("format") or {}).get("schema")
    coerced = body["tools"][0]["input_schema"] if choice == NamedTool(name=_OUTPUT_TOOL) else None
    return ReceivedCall(
        vendor="anthropic",
        model=body["model"],
        messages=(*system, *(message for turn in body["messages"] for message in _messages(turn))),
        tools=tools,
        tool_choice=choice,
        stream=bool(body.get("stream")),
        max_tokens=body.get("max_tokens"),
        temperature=body.get("temperature"),
        schema=native or coerced,
        output_strategy="native" if native else "tool" if coerced else None,
        body=body,
    )


def _messages(turn: Json) -> Iterator[Message]:
    blocks = blocks_of(turn["content"])
    if turn["role"] == "assistant":
        yield AssistantMessage(content=[_block(block) for block in blocks])
        return
    if turn["role"] == "system":
        yield SystemMessage(content="".join(block.get("text", "") for block in blocks))
        return
    for result in (block for block in blocks if block["type"] == "tool_result"):
        yield ToolMessage(
            tool_call_id=result["tool_use_id"],
            content=plain([_block(block) for block in blocks_of(result.get("content", ""))]),
            is_error=bool(result.get("is_error")),
        )
    if rest := [_block(block) for block in blocks if block["type"] != "tool_result"]:
        yield UserMessage(content=plain(rest))


def _block(wire: Json) -> Any:
    match wire["type"]:
        case "text":
            return TextBlock(text=wire["text"])
        case "thinking":
            return ThinkingBlock(text=wire["thinking"], signature=wire.get("signature"))
        case "redacted_thinking":
            return RedactedThinkingBlock(data=wire["data"])
        case "tool_use":
            return ToolCall(id=wire["id"], name=wire["name"], arguments=wire["input"])
        case "image" if wire["source"]["type"] in ("url", "base64"):
            return ImageBlock(
                source=_source(wire["source"]), media_type=wire["source"].get("media_type")
            )
        case "document" if wire["source"]["type"] in ("url", "base64", "text"):
            return DocumentBlock(source=_source(wire["source"]), title=wire.get("title"))
    return OpaqueBlock(data=wire, wire_format="anthropic")


def _source(wire: Json) -> Any:
    if wire["type"] == "url":
        return UrlSource(url=wire["url"])
    if wire["type"] == "text":
        return TextSource(text=wire["data"])
    return InlineSource(base64_data=wire["data"])


def _tool(wire: Json) -> Tool | ServerTool:
    if wire.get("type", "custom") != "custom":
        return ServerTool(definition=wire)
    description = wire.get("description", "")
    return Tool(name=wire["name"], description=description, parameters=wire["input_schema"])


def _choice(wire: Json | None) -> ToolChoice | None:
    if wire is None:
        return None
    return NamedTool(name=wire["name"]) if wire["type"] == "tool" else _CHOICES[wire["type"]]


def _body(turn: Turn) -> Json:
    content = [_reply_block(turn, position, part) for position, part in enumerate(turn.parts)]
    content[:0] = _resumed_searches(turn.call.body)
    if turn.stop == "pause":
        search = {"id": f"srvtoolu_{turn.number:06}", "name": "web_search", "input": {}}
        content.append({"type": "server_tool_use", **search})
    counts = turn.counts
    thinking = {"output_tokens_details": {"thinking_tokens": counts.reasoning}}
    return {
        "id": f"msg_{turn.number:06}",
        "type": "message",
        "role": "assistant",
        "model": turn.call.model,
        "content": content,
        "stop_reason": _STOP_REASONS.get(turn.stop, "tool_use" if turn.has_calls else "end_turn"),
        "stop_sequence": None,
        "usage": {
            "input_tokens": counts.input - counts.cache_read - counts.cache_write,
            "cache_creation_input_tokens": counts.cache_write,
            "cache_read_input_tokens": counts.cache_read,
            "output_tokens": counts.output,
            **(thinking if counts.reasoning else {}),
        },
    }


def _resumed_searches(body: Json) -> list[Json]:
    """The result of the search that a paused turn ended on, with which the next reply opens."""
    last = body["messages"][-1]
    ending = last["content"][-1:] if last["role"] == "assistant" else []
    return [
        {"type": "web_search_tool_result", "tool_use_id": block["id"], "content": []}
        for block in ending
        if isinstance(block, dict) and block["type"] == "server_tool_use"
    ]


def _events(turn: Turn) -> Events:
    whole = _body(turn)
    so_far = {name: count for name, count in whole["usage"].items() if "input" in name}
    so_far["output_tokens"] = min(1, turn.counts.output)
    start: Json = whole | {"content": [], "stop_reason": None, "usage": so_far}
    yield {"type": "message_start", "message": start}
    yield {"type": "ping"}
    yield None
    results = len(_resumed_searches(turn.call.body))
    for index, block in enumerate(whole["content"]):
        empty = {name: _EMPTY.get(name, value) for name, value in block.items()}
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        if block["type"] in _DELTAS:
            kind, field = _DELTAS[block["type"]]
            for piece in pieces(turn.parts[index - results]):
                # A call without arguments has one empty delta, and not "{}".
                empty_call = (
                    block["type"] == "tool_use" and turn.parts[index - results].text == "{}"
                )
                yield _delta(index, {"type": kind, field: "" if empty_call else piece})
                yield None
        if "signature" in block:
            yield _delta(index, {"type": "signature_delta", "signature": block["signature"]})
        yield {"type": "content_block_stop", "index": index}
    stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": stop, "usage": whole["usage"]}
    yield {"type": "message_stop"}


def _delta(index: int, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": delta}


def _reply_block(turn: Turn, position: int, part: Part) -> Json:
    match part:
        case Text():
            return {"type": "text", "text": part.text}
        case Thought(redacted=True):
            return {"type": "redacted_thinking", "data": redacted_data(turn.number)}
        case Thought():
            signed = signature(part.text, turn.call.body, len(turn.call.body["messages"]))
            return {"type": "thinking", "thinking": part.text, "signature": signed}
        case ToolUse():
            arguments = {} if turn.is_cut_off(position) else arguments_of(part)
            identity = {"id": call_id(turn, position), "name": part.name}
            return {"type": "tool_use", **identity, "input": arguments}
