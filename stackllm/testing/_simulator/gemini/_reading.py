"""A generateContent request as a `ReceivedCall`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ...._records.blocks import OpaqueBlock, TextBlock, ThinkingBlock, ToolCall
from ...._records.media import DocumentBlock, ImageBlock, InlineSource, UrlSource
from ...._records.messages import AssistantMessage, Message, SystemMessage, ToolMessage, UserMessage
from ...._records.tools import NamedTool, ServerTool, Tool, ToolChoice
from ...._util.json import Json
from ..received import ReceivedCall, plain
from ..vendor import Route

_MODES: dict[str, ToolChoice] = {"ANY": "required", "NONE": "none"}
_CALLERS_OWN = {
    *("args", "response", "labels"),
    *("parameters", "parametersJsonSchema", "responseSchema", "responseJsonSchema"),
}


def read(route: Route, given: Json) -> ReceivedCall:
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
    return request


def turns_in(contents: list[Json]) -> list[Json]:
    """A run of the model's contents is one turn. Google's SDK keeps a stream's chunks apart."""
    turns: list[Json] = []
    for content in contents:
        if turns and content.get("role") == turns[-1].get("role") == "model":
            turns[-1] = {"role": "model", "parts": turns[-1]["parts"] + content["parts"]}
        else:
            turns.append(content)
    return turns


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
