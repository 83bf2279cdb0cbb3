"""Messages and tools, in the JSON shapes that the conventions publish.

Signatures, inline data, vendors' own blocks and the queries of URLs are never recorded: they are
large or unreadable, and some are credentials.
"""

from typing import Any
from urllib.parse import urlsplit

from stackllm import (
    DocumentBlock,
    ImageBlock,
    Message,
    Request,
    Response,
    ServerTool,
    Tool,
    ToolCall,
    ToolMessage,
)

from . import names
from .attributes import Attributes, without_gaps
from .capture import Capture, as_json, as_json_list, as_text, redacted

_Json = dict[str, Any]


def of_input(capture: Capture, request: Request) -> Attributes:
    last_first = request.messages[::-1]
    system = (_text(capture, m.text) for m in last_first if m.role == "system")
    turns = (_message(capture, m) for m in last_first if m.role != "system")
    return {
        names.SYSTEM_INSTRUCTIONS: as_json_list(capture, system),
        names.INPUT_MESSAGES: as_json_list(capture, turns),
    }


def of_request(capture: Capture, request: Request) -> Attributes:
    tools = (_tool(capture, tool) for tool in request.tools[::-1])
    return of_input(capture, request) | {names.TOOL_DEFINITIONS: as_json_list(capture, tools)}


def of_response(capture: Capture, response: Response) -> Attributes:
    reason = "tool_call" if response.finish_reason == "tool_calls" else response.finish_reason
    message = _message(capture, response.message) | {"finish_reason": reason}
    return {names.OUTPUT_MESSAGES: as_json(capture, [message])}


def of_call(capture: Capture, call: ToolCall) -> Attributes:
    return {names.TOOL_ARGUMENTS: as_json(capture, redacted(capture, call.arguments))}


def of_result(capture: Capture, result: ToolMessage) -> Attributes:
    if isinstance(result.content, str):
        return {names.TOOL_RESULT: as_text(capture, result.content)}
    return {names.TOOL_RESULT: as_json(capture, _parts(capture, result))}


def _message(capture: Capture, message: Message) -> _Json:
    if message.role != "tool":
        return {"role": message.role, "parts": _parts(capture, message)}
    plain = isinstance(message.content, str)
    result = redacted(capture, message.content) if plain else _parts(capture, message)
    part = {"type": "tool_call_response", "id": message.tool_call_id, "response": result}
    return {"role": "tool", "parts": [part]}


def _parts(capture: Capture, message: Message) -> list[_Json]:
    parts = []
    if message.role == "assistant" and message.reasoning:
        parts.append(_text(capture, message.reasoning, "reasoning"))
    for block in message.blocks:
        if block.type == "text":
            parts.append(_text(capture, block.text))
        elif block.type == "thinking":
            parts.append(_text(capture, block.text, "reasoning"))
        elif block.type == "tool_use":
            call = {"type": "tool_call", "id": block.id, "name": block.name}
            parts.append(call | {"arguments": redacted(capture, block.arguments)})
        elif block.type == "image" or block.type == "document":
            parts.append(_media(capture, block))
        else:
            parts.append({"type": block.type})
    return parts


def _text(capture: Capture, text: str, kind: str = "text") -> _Json:
    return {"type": kind, "content": redacted(capture, text)}


def _media(capture: Capture, block: ImageBlock | DocumentBlock) -> _Json:
    source = block.source
    if source.type == "text":
        return _text(capture, source.text)
    media_type = block.media_type if block.type == "image" else "application/pdf"
    part = without_gaps({"modality": block.type, "mime_type": media_type})
    if source.type == "inline" or (url := urlsplit(source.url)).scheme == "data":
        return {"type": "blob", **part, "content": ""}
    bare = url._replace(netloc=url.netloc.rpartition("@")[2], query="", fragment="").geturl()
    return {"type": "uri", **part, "uri": redacted(capture, bare)}


def _tool(capture: Capture, tool: Tool | ServerTool) -> _Json:
    if isinstance(tool, ServerTool):
        return {"type": str(tool.definition.get("type", tool.name)), "name": tool.name}
    return {
        "type": "function",
        "name": tool.name,
        "description": redacted(capture, tool.description),
        "parameters": redacted(capture, tool.parameters),
    }
