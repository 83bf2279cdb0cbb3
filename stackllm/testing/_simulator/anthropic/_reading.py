"""A Messages request as a `ReceivedCall`."""

from collections.abc import Iterator
from typing import Any

from ...._records.blocks import (
    OpaqueBlock,
    RedactedThinkingBlock,
    TextBlock,
    ThinkingBlock,
    ToolCall,
)
from ...._records.media import DocumentBlock, ImageBlock, InlineSource, TextSource, UrlSource
from ...._records.messages import AssistantMessage, Message, SystemMessage, ToolMessage, UserMessage
from ...._records.tools import NamedTool, ServerTool, Tool, ToolChoice
from ...._util.json import Json
from ..received import ReceivedCall, plain

_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}
_OUTPUT_TOOL = "structured_output"


def read(body: Json) -> ReceivedCall:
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


def blocks_of(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _messages(turn: Json) -> Iterator[Message]:
    blocks = blocks_of(turn["content"])
    if turn["role"] == "assistant":
        yield AssistantMessage(content=[_block(block) for block in blocks])
        return
    if turn["role"] == "system":
        yield SystemMessage(content="".join(block["text"] for block in blocks))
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
