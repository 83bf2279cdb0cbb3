"""The server side of Chat Completions."""

import json
import re
from collections.abc import Iterator
from typing import Any

import httpx

from ..._records.blocks import OpaqueBlock, TextBlock, ToolCall
from ..._records.errors import BillingError, ContextOverflowError
from ..._records.media import DocumentBlock, ImageBlock, InlineSource, UrlSource
from ..._records.messages import AssistantMessage, Message, SystemMessage, ToolMessage, UserMessage
from ..._records.tools import NamedTool, ServerTool, Tool, ToolChoice
from ..._util.json import Json
from .openai_rules import check
from .received import ReceivedCall, plain
from .steps import Part, Rejection, Thought, ToolUse
from .vendor import Events, Route, Turn, Vendor, pieces, require_unpaused

_MODELS = re.compile(r"/models(?:/(.+))?\Z")
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_TOO_LONG = "This model's maximum context length is 128000 tokens. Please reduce the length."
_DATA_URI = re.compile(r"data:([^;,]+);base64,(.+)", re.DOTALL)
_FAILED = "Error: "
CREATED = 1_767_225_600


class OpenAIService(Vendor):
    request_id_header = "x-request-id"
    named_failures = {  # noqa: RUF012
        BillingError: (429, "You exceeded your current quota.", "insufficient_quota"),
        ContextOverflowError: (400, _TOO_LONG, "context_length_exceeded"),
    }

    def route(self, request: httpx.Request) -> Route | None:
        if request.method == "POST" and request.url.path.endswith("/chat/completions"):
            return Route("generate")
        found = request.method == "GET" and _MODELS.search(request.url.path)
        return Route("models", found[1]) if found else None

    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        check(headers.get("host", ""), body)

    def read(self, route: Route, body: Json) -> ReceivedCall:
        return _read(body)

    def body(self, turn: Turn) -> Json:
        return _body(turn)

    def events(self, turn: Turn) -> Events:
        return _events(turn)

    def error(self, status: int, message: str, code: str | None, wait: float | None) -> Json:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        if status == 429:
            kind = code if code == "insufficient_quota" else "requests"
        code = code or _CODES.get(status)
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def unknown_model(self, model: str) -> Rejection:
        message = f"The model `{model}` does not exist or you do not have access to it."
        return Rejection(404, message, "model_not_found")

    def model(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": CREATED, "owned_by": "system"}

    def listing(self, models: list[Json]) -> Json:
        return {"object": "list", "data": models}


def _read(body: Json) -> ReceivedCall:
    schema = ((body.get("response_format") or {}).get("json_schema") or {}).get("schema")
    return ReceivedCall(
        vendor="openai",
        model=body["model"],
        messages=tuple(_message(message) for message in body["messages"]),
        tools=tuple(_tool(tool) for tool in body.get("tools") or ()),
        tool_choice=_choice(body.get("tool_choice")),
        stream=bool(body.get("stream")),
        max_tokens=body.get("max_completion_tokens", body.get("max_tokens")),
        temperature=body.get("temperature"),
        schema=schema,
        output_strategy="native" if schema else None,
        body=body,
    )


def _message(wire: Json) -> Message:
    content = wire.get("content") or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    text = "".join(part.get("text") or "" for part in parts)
    match wire["role"]:
        case "system" | "developer":
            return SystemMessage(content=text)
        case "user":
            return UserMessage(content=plain([_part(part) for part in parts]))
        case "assistant":
            calls = [_call(call) for call in wire.get("tool_calls") or ()]
            reasoning = wire.get("reasoning_content") or wire.get("reasoning")
            return AssistantMessage(content=text, tool_calls=calls, reasoning=reasoning)
        case "tool":
            # The format has no flag for a failure, so stackllm writes this prefix.
            content, failed = text.removeprefix(_FAILED), text.startswith(_FAILED)
            return ToolMessage(tool_call_id=wire["tool_call_id"], content=content, is_error=failed)
    raise ValueError(f"{wire['role']!r} is not a role")


def _part(wire: Json) -> Any:
    if wire["type"] == "text":
        return TextBlock(text=wire["text"])
    if wire["type"] == "image_url":
        url, detail = wire["image_url"]["url"], wire["image_url"].get("detail")
        inline = _DATA_URI.fullmatch(url)
        source = InlineSource(base64_data=inline[2]) if inline else UrlSource(url=url)
        return ImageBlock(source=source, media_type=inline[1] if inline else None, detail=detail)
    if wire["type"] == "file" and (inline := _DATA_URI.match(wire["file"].get("file_data", ""))):
        title = wire["file"].get("filename")
        return DocumentBlock(source=InlineSource(base64_data=inline[2]), title=title)
    return OpaqueBlock(data=wire, wire_format="openai")


def _call(wire: Json) -> ToolCall:
    function = wire["function"]
    try:
        arguments = json.loads(function["arguments"])
    except ValueError:  # the service takes back whatever its model wrote
        arguments = None
    arguments = arguments if isinstance(arguments, dict) else None
    return ToolCall(id=wire["id"], name=function["name"], arguments=arguments)


def _tool(wire: Json) -> Tool | ServerTool:
    if wire.get("type", "function") != "function":
        return ServerTool(definition=wire, wire_format="openai")
    function = wire["function"]
    return Tool(
        **{
            k: function[k]
            for k in ("name", "description", "parameters")
            if function.get(k) is not None
        }
    )


def _choice(wire: Any) -> ToolChoice | None:
    if isinstance(wire, dict):
        return NamedTool(name=wire["function"]["name"]) if "function" in wire else "auto"
    choice: ToolChoice | None = wire
    return choice


def _body(turn: Turn) -> Json:
    message: Json = {"role": "assistant", "content": None, "refusal": None}
    for position, part in _visible(turn):
        if isinstance(part, ToolUse):
            message.setdefault("tool_calls", []).append(_tool_call(turn, position, part, part.text))
        else:
            field = _field(turn, part)
            message[field] = (message.get(field) or "") + part.text
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish(turn)}
    return _envelope(turn, "chat.completion") | {"choices": [choice], "usage": _usage(turn)}


def _events(turn: Turn) -> Events:
    envelope = _envelope(turn, "chat.completion.chunk")

    def chunk(delta: Json, finish: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        return envelope | {"choices": [choice]}

    yield chunk({"role": "assistant", "content": "", "refusal": None})
    yield None
    index = -1
    for position, part in _visible(turn):
        if isinstance(part, ToolUse):
            index += 1
            yield chunk({"tool_calls": [{"index": index, **_tool_call(turn, position, part, "")}]})
        for piece in pieces(part):
            if isinstance(part, ToolUse):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
            else:
                yield chunk({_field(turn, part): piece})
            yield None
    yield chunk({}, _finish(turn))
    if (turn.call.body.get("stream_options") or {}).get("include_usage"):
        yield envelope | {"choices": [], "usage": _usage(turn)}
    yield "[DONE]"


def _visible(turn: Turn) -> Iterator[tuple[int, Part]]:
    for position, part in enumerate(turn.parts):
        if not (isinstance(part, Thought) and part.redacted):
            yield position, part


def _field(turn: Turn, part: Part) -> str:
    if isinstance(part, Thought):
        return "reasoning_content"  # as compatible servers send it; OpenAI shows none
    return "refusal" if turn.stop == "refusal" else "content"


def _tool_call(turn: Turn, position: int, part: ToolUse, arguments: str) -> Json:
    function = {"name": part.name, "arguments": arguments}
    return {"id": f"call_{turn.number:06}_{position}", "type": "function", "function": function}


def _finish(turn: Turn) -> str:
    require_unpaused(turn)
    return "length" if turn.stop == "length" else "tool_calls" if turn.has_calls else "stop"


def _envelope(turn: Turn, kind: str) -> Json:
    identity = f"chatcmpl-{turn.number:06}"
    return {"id": identity, "object": kind, "created": CREATED, "model": turn.call.model}


def _usage(turn: Turn) -> Json:
    counts = turn.counts
    return {
        "prompt_tokens": counts.input,
        "completion_tokens": counts.output,
        "total_tokens": counts.input + counts.output,
        "prompt_tokens_details": {
            "cached_tokens": counts.cache_read,
            "cache_write_tokens": counts.cache_write,
        },
        "completion_tokens_details": {"reasoning_tokens": counts.reasoning},
    }
