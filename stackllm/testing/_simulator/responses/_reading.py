"""A Responses request as a `ReceivedCall`."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...._records.blocks import OpaqueBlock, TextBlock, ThinkingBlock, ToolCall
from ...._records.media import DocumentBlock, ImageBlock, InlineSource, UrlSource
from ...._records.messages import AssistantMessage, Message, SystemMessage, ToolMessage, UserMessage
from ...._records.tools import ServerTool
from ...._util.json import Json
from ..received import ReceivedCall, plain

_DATA_URI = re.compile(r"data:([^;,]+);base64,(.+)", re.DOTALL)
_FAILED = "Error: "


def items_of(body: Json) -> list[Json]:
    """The input as items that each have a type."""
    given = body["input"]
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return [{"type": "message", **item} for item in items]


def parts_of(content: str | list[Json]) -> list[Json]:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


def as_chat(body: Json) -> Json:
    """The request's settings, without its messages, as Chat Completions spells them."""
    chat: Json = {name: body[name] for name in ("model", "stream", "temperature") if name in body}
    chat |= {"messages": [], "max_completion_tokens": body.get("max_output_tokens")}
    if tools := body.get("tools"):
        chat["tools"] = [_nested(tool) for tool in tools]
    if choice := body.get("tool_choice"):
        chat["tool_choice"] = _nested(choice) if isinstance(choice, dict) else choice
    text_format = (body.get("text") or {}).get("format") or {}
    if text_format.get("type") == "json_schema":
        chat["response_format"] = {"type": "json_schema", "json_schema": text_format}
    return chat


def with_items(call: ReceivedCall, body: Json) -> ReceivedCall:
    """`call`, which was read from `as_chat(body)`, with the messages that it lacks."""
    system = [SystemMessage(content=body["instructions"])] if body.get("instructions") else []
    tools = [
        tool.replace(wire_format="responses") if isinstance(tool, ServerTool) else tool
        for tool in call.tools
    ]
    return replace(call, messages=(*system, *_messages(items_of(body))), tools=tuple(tools))


def _nested(wire: Json) -> Json:
    if wire["type"] != "function":
        return wire
    return {"type": "function", "function": {k: v for k, v in wire.items() if k != "type"}}


def _messages(items: list[Json]) -> Iterator[Message]:
    for is_models, run in itertools.groupby(items, _is_from_the_model):
        if is_models:
            yield AssistantMessage(content=[_output(item) for item in run])
        else:
            yield from map(_input, run)


def _is_from_the_model(item: Json) -> bool:
    if item["type"] == "message":
        return bool(item["role"] == "assistant")
    return not item["type"].endswith(("_call_output", "_response"))


def _input(item: Json) -> Message:
    if item["type"] == "function_call_output":
        blocks = [_part(part) for part in parts_of(item["output"])]
        # The format has no flag for a failure, so stackllm writes this prefix.
        failed = any(b.type == "text" and b.text.startswith(_FAILED) for b in blocks[:1])
        if failed:
            blocks[0] = TextBlock(text=blocks[0].text.removeprefix(_FAILED))
        return ToolMessage(tool_call_id=item["call_id"], content=plain(blocks), is_error=failed)
    if item["type"] != "message":
        return UserMessage(content=[OpaqueBlock(data=item, wire_format="responses")])
    if item["role"] == "user":
        return UserMessage(content=plain([_part(part) for part in parts_of(item["content"])]))
    if item["role"] not in ("system", "developer"):
        raise ValueError(f"{item['role']!r} is not a role")
    return SystemMessage(content=_text(item))


def _output(item: Json) -> Any:
    match item["type"]:
        case "message":
            return TextBlock(text=_text(item))
        case "reasoning":
            summary = "\n\n".join(part["text"] for part in item.get("summary", ()))
            return ThinkingBlock(text=summary, signature=item.get("encrypted_content"))
        case "function_call":
            return ToolCall(id=item["call_id"], name=item["name"], arguments=_arguments(item))
    return OpaqueBlock(data=item, wire_format="responses")


def _text(message: Json) -> str:
    return "".join(p.get("text") or p.get("refusal") or "" for p in parts_of(message["content"]))


def _arguments(call: Json) -> Json | None:
    try:
        arguments = json.loads(call["arguments"])
    except ValueError:  # the service takes back whatever its model wrote
        return None
    return arguments if isinstance(arguments, dict) else None


def _part(wire: Json) -> Any:
    if wire["type"] == "input_text":
        return TextBlock(text=wire["text"])
    url = wire.get("image_url") or wire.get("file_data") or wire.get("file_url")
    if url is None:
        return OpaqueBlock(data=wire, wire_format="responses")
    inline = _DATA_URI.fullmatch(url)
    source = InlineSource(base64_data=inline[2]) if inline else UrlSource(url=url)
    if wire["type"] == "input_file":
        return DocumentBlock(source=source, title=wire.get("filename"))
    detail = wire["detail"] if wire.get("detail") in ("low", "high") else None
    return ImageBlock(source=source, media_type=inline[1] if inline else None, detail=detail)
