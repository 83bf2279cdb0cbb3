"""A Chat Completions request as a `ReceivedCall`."""

import json
import re
from typing import Any

from ...._records.blocks import OpaqueBlock, TextBlock, ToolCall
from ...._records.media import DocumentBlock, ImageBlock, InlineSource, UrlSource
from ...._records.messages import AssistantMessage, Message, SystemMessage, ToolMessage, UserMessage
from ...._records.tools import NamedTool, ServerTool, Tool, ToolChoice
from ...._util.json import Json
from ..received import ReceivedCall, plain

_DATA_URI = re.compile(r"data:([^;,]+);base64,(.+)", re.DOTALL)
_FAILED = "Error: "


def read(body: Json) -> ReceivedCall:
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
    text = "".join(part.get("text", "") for part in parts)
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
    if wire["type"] != "function":
        return ServerTool(definition=wire, wire_format="openai")
    function = wire["function"]
    return Tool(**{k: function[k] for k in ("name", "description", "parameters") if k in function})


def _choice(wire: Any) -> ToolChoice | None:
    if isinstance(wire, dict):
        return NamedTool(name=wire["function"]["name"]) if "function" in wire else "auto"
    choice: ToolChoice | None = wire
    return choice
