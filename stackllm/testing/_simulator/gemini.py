"""The server side of the Gemini API."""

import json
import re
from collections.abc import Iterator
from typing import Any

import httpx

from ..._records.blocks import OpaqueBlock, TextBlock, ThinkingBlock, ToolCall
from ..._records.errors import BillingError, ContextOverflowError
from ..._records.media import DocumentBlock, ImageBlock, InlineSource, UrlSource
from ..._records.messages import AssistantMessage, Message, SystemMessage, ToolMessage, UserMessage
from ..._records.tools import NamedTool, ServerTool, Tool, ToolChoice
from ..._util.json import Json
from .gemini_rules import check, signature, turns_in
from .received import ReceivedCall, plain
from .steps import Part, Rejection, Thought, ToolUse, arguments_of
from .vendor import Events, Route, Turn, Vendor, pieces, require_unpaused, to_bytes

_METHOD = re.compile(
    r"/(?:models/|(?=tunedModels/))(.+):(generateContent|streamGenerateContent|countTokens)\Z"
)
_MODELS = re.compile(r"/(v1|v1beta)/(?:models(?:/|\Z)|(?=tunedModels/))(.+)?\Z")
_STATUSES = {
    401: "UNAUTHENTICATED",
    402: "RESOURCE_EXHAUSTED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ABORTED",
    429: "RESOURCE_EXHAUSTED",
    499: "CANCELLED",
    500: "INTERNAL",
    504: "DEADLINE_EXCEEDED",
}
_TOO_LONG = "The input token count (1048577) exceeds the maximum number of tokens allowed."
_LISTS = ("contents", "tools", "safetySettings")
_MODES: dict[str, ToolChoice] = {"ANY": "required", "NONE": "none"}
_CALLERS_OWN = {
    *("args", "response", "labels"),
    *("parameters", "parametersJsonSchema", "responseSchema", "responseJsonSchema"),
}
_FINISH_REASONS = {"length": "MAX_TOKENS", "refusal": "SAFETY"}


class GeminiService(Vendor):
    named_failures = {  # noqa: RUF012
        BillingError: (402, "Your prepayment credits are depleted.", None),
        ContextOverflowError: (400, _TOO_LONG, None),
    }

    def route(self, request: httpx.Request) -> Route | None:
        if request.method == "POST" and (found := _METHOD.search(request.url.path)):
            action = found[2]
            stream = action == "streamGenerateContent"
            return Route("count" if action == "countTokens" else "generate", found[1], stream)
        found = _MODELS.search(request.url.path) if request.method == "GET" else None
        # Under /v1 the path is OpenAI's too, so only the header tells them apart.
        if found and (found[1] == "v1beta" or "x-goog-api-key" in request.headers):
            return Route("models", found[2])
        return None

    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        check(route, normalised(body))

    def read(self, route: Route, body: Json) -> ReceivedCall:
        return _read(route, body)

    def body(self, turn: Turn) -> Json:
        return _body(turn)

    def events(self, turn: Turn) -> Events:
        return _events(turn)

    def count(self, tokens: int) -> Json:
        return {"totalTokens": tokens}

    def frame(self, payload: Json | str) -> bytes:
        return b"data: %s\r\n\r\n" % to_bytes(payload)

    def error_frame(self, error: Json) -> bytes:
        return json.dumps(error, indent=2).encode() + b"\n"  # bare, and not an event

    def error(self, status: int, message: str, code: str | None, wait: float | None) -> Json:
        kind = _STATUSES.get(status, "UNAVAILABLE" if status >= 500 else "INVALID_ARGUMENT")
        details = []
        if code:
            details.append({"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": code})
        if wait:
            retry_info = "type.googleapis.com/google.rpc.RetryInfo"
            details.append({"@type": retry_info, "retryDelay": f"{wait:g}s"})
        error = {"code": status, "message": message, "status": kind}
        return {"error": error | ({"details": details} if details else {})}

    def wait_headers(self, seconds: float) -> dict[str, str]:
        return {}  # the wait is in the body

    def unknown_model(self, model: str) -> Rejection:
        return Rejection(404, f"models/{model} is not found for API version v1beta.")

    def model(self, name: str) -> Json:
        methods = ["generateContent", "countTokens"]
        return {
            "name": f"models/{name}",
            "displayName": name,
            "supportedGenerationMethods": methods,
        }

    def listing(self, models: list[Json]) -> Json:
        return {"models": models}


def _read(route: Route, given: Json) -> ReceivedCall:
    body = normalised(given)
    config = body.get("generationConfig", {})
    schema = config.get("responseJsonSchema") or config.get("responseSchema")
    system = body.get("systemInstruction", {}).get("parts", ())
    return ReceivedCall(
        vendor="gemini",
        model=str(route.model),
        messages=(
            *(SystemMessage(content=p["text"]) for p in system),
            *_messages(body["contents"]),
        ),
        tools=tuple(tool for group in body.get("tools", ()) for tool in _tools(group)),
        tool_choice=_choice(body.get("toolConfig", {}).get("functionCallingConfig")),
        stream=route.stream,
        max_tokens=config.get("maxOutputTokens"),
        temperature=config.get("temperature"),
        schema=schema,
        output_strategy="native" if schema else None,
        body=given,
    )


def normalised(body: Json) -> Json:
    """The request proper, with its fields in camel case. The service takes snake case too."""
    fields: Json = _camel_case(body)
    request: Json = fields.get("generateContentRequest", fields)
    # Protobuf's JSON parser takes one object in place of a list.
    return request | {k: [v] for k, v in request.items() if k in _LISTS and isinstance(v, dict)}


def _camel_case(value: Any) -> Any:
    if isinstance(value, list):
        return [_camel_case(item) for item in value]
    if not isinstance(value, dict):
        return value
    renamed = {re.sub(r"_([a-z])", lambda m: m[1].upper(), k): v for k, v in value.items()}
    return {k: v if k in _CALLERS_OWN else _camel_case(v) for k, v in renamed.items()}


def _messages(contents: list[Json]) -> Iterator[Message]:
    """Calls may have no ids, so they get some, and results pair with them by order."""
    ids: list[str] = []
    for position, content in enumerate(turns_in(contents)):
        parts = content["parts"]
        if content.get("role") == "model":
            blocks = [_model_block(part, f"call_{position}_{i}") for i, part in enumerate(parts)]
            turn = AssistantMessage(content=blocks)
            ids = [call.id for call in turn.tool_calls]
            yield turn
            continue
        for result in (part["functionResponse"] for part in parts if "functionResponse" in part):
            yield _result(result, ids.pop(0) if ids else result["name"])
        if rest := [_user_block(part) for part in parts if "functionResponse" not in part]:
            yield UserMessage(content=plain(rest))


def _model_block(part: Json, spare_id: str) -> Any:
    signature = part.get("thoughtSignature")
    if call := part.get("functionCall"):
        call_id, arguments = call.get("id") or spare_id, call.get("args", {})
        return ToolCall(id=call_id, name=call["name"], arguments=arguments, signature=signature)
    if "text" in part:
        kind = ThinkingBlock if part.get("thought") else TextBlock
        return kind(text=part["text"], signature=signature)
    return OpaqueBlock(data=part, wire_format="gemini")


def _user_block(part: Json) -> Any:
    if "text" in part:
        return TextBlock(text=part["text"])
    media = part.get("inlineData") or part.get("fileData")
    if not media:
        return OpaqueBlock(data=part, wire_format="gemini")
    inline, kind = "data" in media, media.get("mimeType")
    source = InlineSource(base64_data=media["data"]) if inline else UrlSource(url=media["fileUri"])
    if kind is None or kind.startswith("image/"):
        return ImageBlock(source=source, media_type=kind)
    if kind == "application/pdf":
        return DocumentBlock(source=source)
    return OpaqueBlock(data=part, wire_format="gemini")


def _result(wire: Json, call_id: str) -> ToolMessage:
    response = wire["response"]
    is_wrapped = [*response] in (["result"], ["output"], ["error"])
    only = next(iter(response.values())) if is_wrapped else response
    text = only if isinstance(only, str) else json.dumps(only, ensure_ascii=False)
    blocks = [TextBlock(text=text), *map(_user_block, wire.get("parts", ()))]
    return ToolMessage(
        tool_call_id=wire.get("id") or call_id, content=plain(blocks), is_error="error" in response
    )


def _tools(group: Json) -> Iterator[Tool | ServerTool]:
    for wire in group.get("functionDeclarations", ()):
        tool = Tool(name=wire["name"], description=wire.get("description", ""))
        schema = wire.get("parametersJsonSchema") or wire.get("parameters")
        yield tool.replace(parameters=schema) if schema else tool
    if others := {k: v for k, v in group.items() if k != "functionDeclarations"}:
        yield ServerTool(definition=others, wire_format="gemini")


def _choice(wire: Json | None) -> ToolChoice | None:
    if wire is None:
        return None
    names = wire.get("allowedFunctionNames", ())
    if wire.get("mode") == "ANY" and len(names) == 1:
        return NamedTool(name=names[0])
    return _MODES.get(wire.get("mode", "AUTO"), "auto")


def _body(turn: Turn) -> Json:
    return _chunk(turn, [wire for _, wire in _parts(turn)], last=True)


def _events(turn: Turn) -> Events:
    yield None
    for part, wire in _parts(turn):
        if isinstance(part, ToolUse) or "thoughtSignature" in wire:  # these arrive whole
            split = [wire]
        else:
            split = [wire | {"text": piece} for piece in pieces(part)]
        for piece in split:
            yield _chunk(turn, [piece])
            yield None
    yield _chunk(turn, [{"text": ""}], last=True)


def _parts(turn: Turn) -> Iterator[tuple[Part, Json]]:
    """Of parallel calls, only the first is signed. Without calls, an empty last part is."""
    signed = False
    for position, part in enumerate(turn.parts):
        if isinstance(part, Thought):
            if part.text and not part.redacted:
                yield part, {"text": part.text, "thought": True}
        elif not isinstance(part, ToolUse):
            yield part, {"text": part.text}
        elif not turn.is_cut_off(position):  # Gemini sends a call whole or not at all
            wire: Json = {"functionCall": {"name": part.name, "args": arguments_of(part)}}
            yield part, wire if signed else wire | {"thoughtSignature": signature(part.name)}
            signed = True
    if not signed and any(isinstance(part, Thought) for part in turn.parts):
        yield Thought(""), {"text": "", "thoughtSignature": signature("")}


def _chunk(turn: Turn, parts: list[Json], last: bool = False) -> Json:
    require_unpaused(turn)
    counts = turn.counts
    content = {"role": "model", "parts": parts} if parts else {"role": "model"}
    candidate: Json = {"content": content, "index": 0}
    usage = {"promptTokenCount": counts.input, "totalTokenCount": counts.input}
    if last:
        candidate["finishReason"] = _FINISH_REASONS.get(turn.stop, "STOP")
        counters = {
            "candidatesTokenCount": counts.output - counts.reasoning,
            "thoughtsTokenCount": counts.reasoning,
            "cachedContentTokenCount": counts.cache_read,
            "totalTokenCount": counts.input + counts.output,
        }
        usage |= {name: count for name, count in counters.items() if count}
    return {
        "candidates": [candidate],
        "usageMetadata": usage,
        "modelVersion": turn.call.model,
        "responseId": f"response_{turn.number:06}",
    }
