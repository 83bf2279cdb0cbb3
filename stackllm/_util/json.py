"""Strict JSON in both directions, with errors that locate the bad value."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import SchemaSerializer, from_json

Json = dict[str, Any]

PARSER_DEPTH = 200
"""The nesting at which the parser itself gives up."""

# pydantic_core.to_json does the same, but sets itself up anew for every call.
_to_json = SchemaSerializer({"type": "any"}, {"ser_json_inf_nan": "constants"}).to_json


def serialise(value: Any, where: str) -> bytes:
    """Compact UTF-8 JSON in the given key order. A ValueError gives the path from `where`."""
    try:
        data = _to_json(value)
        # rfind skips ahead faster than `in` on these words, and every request is scanned.
        if data.rfind(b"NaN") >= 0 or data.rfind(b"Infinity") >= 0:
            from_json(data, allow_inf_nan=False)  # passes if the words are inside strings
    except ValueError as error:
        problem = next(_problems(value, where), f"{where}: {error}")
        raise ValueError(f"{problem}, so it can't be written as JSON") from None
    return data


def loads(data: str | bytes, max_depth: int = PARSER_DEPTH, limit: str = "max_json_depth") -> Any:
    """Parse JSON, or raise ValueError. `limit` is the name of the setting behind `max_depth`."""
    try:
        value = from_json(data, allow_inf_nan=False, cache_strings="keys")
        # Each level takes two brackets, so short texts, such as most stream events, need no walk.
        if len(data) <= 2 * max_depth or not _is_deeper(value, max_depth):
            return value
    except ValueError as error:
        if not str(error).startswith("recursion limit"):
            raise
    raise ValueError(f"it is nested more than {max_depth} levels deep (Limits.{limit})")


def _is_deeper(value: Any, limit: int) -> bool:
    """Whether parsed JSON nests more than `limit` objects and arrays."""
    level = [value] if type(value) in (dict, list) else []
    for _ in range(limit):
        if not level:
            break
        level = [
            child
            for node in level
            for child in (node.values() if type(node) is dict else node)
            if type(child) in (dict, list)
        ]
    return bool(level)


def excerpt(text: str | bytes, length: int = 300) -> str:
    """The start of some untrusted text, quoted so that it is safe to print."""
    start = text[:length]
    shown = start.decode(errors="replace") if isinstance(start, bytes) else start
    return repr(shown) + ("..." if len(text) > length else "")


def _problems(value: Any, path: str, depth: int = 0) -> Iterator[str]:
    """Describe each part of `value` that JSON can't hold."""
    if depth > PARSER_DEPTH:
        yield f"{path[:80]}... holds itself or is nested more than {PARSER_DEPTH} levels deep"
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _problems(key, f"a key of {path}", depth + 1)
            yield from _problems(item, f"{path}.{key}", depth + 1)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _problems(item, f"{path}[{index}]", depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        yield f"{path} is {'NaN' if math.isnan(value) else 'infinite'}"
    elif isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            yield f"{path} has a lone surrogate, {value[error.start]!a}, at character {error.start}"
    elif not isinstance(value, int | float | None):
        try:
            _to_json(value)
        except ValueError:
            yield f"{path} is of type {type(value).__name__}"
