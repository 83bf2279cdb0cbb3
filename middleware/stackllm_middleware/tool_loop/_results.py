"""Turning what a tool returned into a result that the model can read."""

import base64
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from stackllm import DocumentBlock, ImageBlock, TextBlock, ToolCall, ToolMessage

_BLOCKS = (TextBlock, ImageBlock, DocumentBlock)


def result_of(call: ToolCall, value: Any) -> ToolMessage:
    return ToolMessage(tool_call_id=call.id, content=_content(value))


def error_result(call: ToolCall, reason: str) -> ToolMessage:
    return ToolMessage(tool_call_id=call.id, content=_encodable(reason), is_error=True)


def _content(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    if not any(isinstance(item, _BLOCKS) for item in items):
        return _text(value)
    blocks = (item if isinstance(item, _BLOCKS) else TextBlock(text=_text(item)) for item in items)
    return [block for block in blocks if block.type != "text" or block.text] or ""


def _text(value: Any) -> str:
    if isinstance(value, str):
        return _encodable(value)
    try:
        return _json(value)
    except ValueError:  # binary data, a lone surrogate or a cycle, somewhere inside
        return _json(_repaired(value, ()))


def _json(value: Any) -> str:
    return to_json(value, fallback=_unknown, inf_nan_mode="strings").decode()


def _unknown(value: Any) -> Any:
    """A substitute for an object that pydantic can't serialise: its `str`, or else its data."""
    text = str(value)
    if "..." in text:  # arrays and data frames abbreviate themselves
        for method in ("tolist", "to_dict"):
            if hasattr(value, method):
                return getattr(value, method)()
    if " at 0x" not in text or callable(value):
        return text
    if isinstance(value, memoryview):
        return bytes(value)
    if hasattr(value, "keys"):  # a database row
        return dict(value)
    if isinstance(value, Iterable):
        return list(value)
    public = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    return public or text


def _repaired(value: Any, parents: tuple[int, ...]) -> Any:
    """A copy of `value` in which whatever JSON can't hold has been replaced by text."""
    if isinstance(value, str):
        return _encodable(value)
    if isinstance(value, bytes | bytearray):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return "base64:" + base64.b64encode(value).decode()
    if id(value) in parents:
        return "<circular reference>"
    parents = (*parents, id(value))
    if isinstance(value, Mapping):
        return {_text(key): _repaired(item, parents) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_repaired(item, parents) for item in value]
    if isinstance(value, BaseModel):
        return _repaired(value.model_dump(by_alias=True), parents)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _repaired(fields, parents)
    try:
        _json(value)
    except ValueError:
        return _repaired(_unknown(value), parents)
    return value


def _encodable(text: str) -> str:
    """Escape lone surrogates, which file names can hold, and which would fail the next request."""
    return text.encode(errors="backslashreplace").decode()
