"""Messages and tools, in the JSON shapes that the conventions publish, redacted and cut to size.

Signatures, inline data, vendors' own blocks and the queries of URLs are never recorded: they are
large or unreadable, and some are credentials.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import to_json

from stackllm import (
    MediaBlock,
    Message,
    Request,
    Response,
    ServerTool,
    Tool,
    ToolCall,
    ToolMessage,
)

from .._shared.media import without_binary
from . import names
from .attributes import Attributes, without_gaps

MAX_CONTENT_CHARS = 16_384
_ON = ("true", "span_only", "span_and_event")
# No string is cut shorter than this, so that roles, types and ids stay whole.
_SHORTEST = 64


@dataclass(frozen=True, kw_only=True)
class Capture:
    """The content settings that `CallSpan` and `Tracing` share."""

    content: bool | None = None
    redact: Callable[[str], str] | None = None
    max_content_chars: int = field(default=MAX_CONTENT_CHARS, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.content, bool | None):  # "false" would switch it on
            raise TypeError(f"content must be True, False or None, not {self.content!r}")
        if self.redact is not None and (
            not callable(self.redact) or inspect.iscoroutinefunction(self.redact)
        ):
            raise TypeError("redact must be a plain function that takes a string and returns one")
        if not isinstance(self.max_content_chars, int) or self.max_content_chars < _SHORTEST:
            raise ValueError(
                f"max_content_chars must be {_SHORTEST} or more, not {self.max_content_chars!r}; "
                "content=False records none"
            )

    @property
    def records_unredacted(self) -> bool:
        return self.redact is None and is_on(self)


def is_on(capture: Capture) -> bool:
    if capture.content is None:
        return os.environ.get(names.CAPTURE_VARIABLE, "").strip().lower() in _ON
    return capture.content


def redacted(capture: Capture, value: Any) -> Any:
    """A JSON value with the hook applied to each key, string and number."""
    if isinstance(value, Mapping):
        return {redacted(capture, str(k)): redacted(capture, v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(capture, item) for item in value]
    if isinstance(value, bool | None):
        return value
    text = without_binary(str(value))
    text = capture.redact(text) if capture.redact else text
    if isinstance(value, int | float) and text == str(value):
        return value
    # One lone surrogate would make the exporter drop the span's whole batch.
    return text.encode(errors="backslashreplace").decode()


def as_text(capture: Capture, text: str) -> str:
    return _cut_text(redacted(capture, text), capture.max_content_chars)


def as_json(capture: Capture, value: Any) -> str | None:
    """A redacted value as JSON within the cap, its longest strings cut. None if it can't fit."""
    length = capture.max_content_chars
    while len(text := _dumps(_cut(value, length))) > capture.max_content_chars:
        if length == _SHORTEST:
            return None
        length = max(_SHORTEST, length * 3 // 4)
    return text


def as_json_list(capture: Capture, last_first: Iterable[Any]) -> str | None:
    """The same for a list, which loses its first items if cutting strings isn't enough."""
    kept, size = [], len("[")
    for item in last_first:
        size += len(_dumps(_cut(item, _SHORTEST))) + len(",")
        if size > capture.max_content_chars:
            break
        kept.append(item)
    return as_json(capture, kept[::-1]) if kept else None


def _cut(value: Any, length: int) -> Any:
    if isinstance(value, dict):
        return {key: _cut(item, length) for key, item in value.items()}
    if isinstance(value, list):
        return [_cut(item, length) for item in value]
    return _cut_text(value, length) if isinstance(value, str) else value


def _cut_text(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _dumps(value: Any) -> str:
    return to_json(value, inf_nan_mode="strings").decode()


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
        elif isinstance(block, MediaBlock):
            parts.append(_media(capture, block))
            if block.type == "audio" and block.transcript:
                parts.append(_text(capture, block.transcript))
        else:
            parts.append({"type": block.type})
    return parts


def _text(capture: Capture, text: str, kind: str = "text") -> _Json:
    return {"type": kind, "content": redacted(capture, text)}


def _media(capture: Capture, block: MediaBlock) -> _Json:
    source = block.source
    if source.type == "text":
        return _text(capture, source.text)
    media_type = block.content_type if block.type == "document" else block.media_type
    part = without_gaps({"modality": block.type, "mime_type": media_type})
    if source.type == "file":
        return {"type": "file", **part, "file_id": source.id}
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
