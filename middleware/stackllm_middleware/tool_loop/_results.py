"""Turning what a tool returned into a result that the model can read."""

import base64
import dataclasses
import logging
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from stackllm import (
    Defer,
    Deny,
    Finish,
    MediaBlock,
    TextBlock,
    ToolCall,
    ToolMessage,
)

_BLOCKS = TextBlock | MediaBlock

_log = logging.getLogger("stackllm")


def result_of(call: ToolCall, value: Any) -> ToolMessage:
    return ToolMessage(tool_call_id=call.id, content=_content(value))


def error_result(call: ToolCall, reason: str) -> ToolMessage:
    return ToolMessage(tool_call_id=call.id, content=_encodable(reason), is_error=True)


def _content(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    for item in items:
        kind = item if isinstance(item, type) else type(item)
        if kind in (Defer, Deny):
            raise TypeError(
                f"a tool returned {kind.__name__}, which only ToolLoop's approve can; "
                "to fail the call, raise ToolError"
            )
        if kind is Finish:
            raise TypeError("to end the call, a tool returns Finish(value) by itself")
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
    """A substitute for an object that pydantic can't serialise: its own text, or else its items.

    Its attributes are never read, since they may hold a connection or a key.
    """
    kind = type(value)
    if isinstance(value, memoryview):
        return bytes(value)
    if any(getattr(kind, name) is not getattr(object, name) for name in ("__str__", "__repr__")):
        text = str(value)
        if "..." in text and hasattr(kind, "__array__"):  # an array or a table, abbreviated
            for method in ("tolist", "to_dict"):
                if hasattr(value, method):
                    return getattr(value, method)()
        return text
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):  # a database row
        return dict(value)
    if isinstance(value, Collection):
        return list(value)
    _log.warning(
        "a tool returned a %s, which isn't data, so the model gets only that name; "
        "return a dict, a dataclass or a pydantic model, or define __str__",
        kind.__name__,
    )
    return f"<{kind.__name__} object>"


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
