"""Whether content is recorded, and the one way by which it reaches a span: redacted, then cut."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from . import names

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
    text = capture.redact(str(value)) if capture.redact else str(value)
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
