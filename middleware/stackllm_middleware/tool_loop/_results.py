"""Turning what a tool returned into a result that the model can read."""

import base64
import dataclasses
import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from stackllm import (
    Defer,
    Deny,
    Finish,
    InvalidRequestError,
    MediaBlock,
    Request,
    Response,
    TextBlock,
    ToolCall,
    ToolError,
    ToolMessage,
    UserMessage,
)

from .._shared.media import media_in

_BLOCKS = TextBlock | MediaBlock

_log = logging.getLogger("stackllm")


class _Attached(list[MediaBlock]):
    """The media that was found inside a result."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def block_for(self, value: Any) -> MediaBlock | None:
        """`value` as media, unless the provider would refuse it and so fail the call."""
        if block := media_in(value):
            alone = self._request.replace(messages=[UserMessage(content=[block])])
            with suppress(InvalidRequestError):
                alone.provider.check(alone)
                return block
        return None


def result_of(call: ToolCall, value: Any, request: Request) -> ToolMessage:
    content = _content(_with_answers(value), _Attached(request))
    return ToolMessage(tool_call_id=call.id, content=content)


def error_result(call: ToolCall, reason: str) -> ToolMessage:
    return ToolMessage(tool_call_id=call.id, content=_encodable(reason), is_error=True)


def _with_answers(value: Any) -> Any:
    """`value`, or its items, with each sub-agent's `Response` replaced by its answer.

    The rest of a response isn't for the model: it has the account's headers, and the thinking.
    """
    if isinstance(value, Response):
        return _answer(value)
    if isinstance(value, dict) and any(isinstance(item, Response) for item in value.values()):
        return {key: _answer_or_problem(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and any(isinstance(item, Response) for item in value):
        return list(map(_answer_or_problem, value))
    return value


def _answer_or_problem(item: Any) -> Any:
    """One agent that didn't finish must not lose the answers of the others."""
    try:
        return _answer(item) if isinstance(item, Response) else item
    except ToolError as error:
        return str(error)


def _answer(response: Response) -> Any:
    if response.result is not None:
        return _with_answers(response.result)
    if calls := [call.name for call in response.tool_calls]:
        raise ToolError(f"The agent didn't finish: it isn't allowed to run {calls} by itself.")
    if response.finish_reason not in ("stop", "tool_calls") or response.paused:
        why = "paused" if response.paused else response.finish_reason
        raise ToolError(f"The agent didn't finish: its reply ended with {why!r}.")
    return response.text if response.parsed is None else response.parsed


def _content(value: Any, attached: _Attached) -> Any:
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
    items = [attached.block_for(item) or item for item in items]
    if any(isinstance(item, _BLOCKS) for item in items):
        blocks = [
            item if isinstance(item, _BLOCKS) else TextBlock(text=_text(item, attached))
            for item in items
        ]
        return [block for block in blocks if block.type != "text" or block.text] + attached or ""
    text = _text(value, attached)
    return [TextBlock(text=text), *attached] if attached else text


def _text(value: Any, attached: _Attached) -> str:
    """`value` as text. Media inside it moves to `attached`, since a model can't read base64."""
    if isinstance(value, str):
        return _encodable(value)
    with suppress(ValueError):  # binary data, a lone surrogate or a cycle, somewhere inside
        if '"base64_data":' not in (text := _json(value)):
            return text
    return _json(_repaired(value, (), attached))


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


def _repaired(value: Any, parents: tuple[int, ...], attached: _Attached) -> Any:
    """A copy of `value` in which whatever JSON can't hold has been replaced by text."""
    if isinstance(value, str):
        return _encodable(value)
    if block := attached.block_for(value):
        attached.append(block)
        return f"<attached {block.type} {len(attached)}>"
    if isinstance(value, bytes | bytearray):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return "base64:" + base64.b64encode(value).decode()
    if id(value) in parents:
        return "<circular reference>"
    parents = (*parents, id(value))
    if isinstance(value, Mapping):
        return {
            _text(key, attached): _repaired(item, parents, attached) for key, item in value.items()
        }
    if isinstance(value, list | tuple | set | frozenset):
        return [_repaired(item, parents, attached) for item in value]
    if isinstance(value, BaseModel):
        return _repaired(value.model_dump(by_alias=True), parents, attached)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _repaired(fields, parents, attached)
    try:
        _json(value)
    except ValueError:
        return _repaired(_unknown(value), parents, attached)
    return value


def _encodable(text: str) -> str:
    """Escape lone surrogates, which file names can hold, and which would fail the next request."""
    return text.encode(errors="backslashreplace").decode()
