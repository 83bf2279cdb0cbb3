"""The arguments of one call among many: its own input, over those that all the calls share."""

from collections.abc import Mapping
from typing import Any, TypeVar

from .._records.config import DECLARED, parse_config
from .._records.errors import InvalidRequestError
from .._records.messages import Messages, parse_messages
from .._records.response import Response

Input = Messages | Mapping[str, Any]
"""A call's messages, or a dict of `complete()`'s arguments."""
Outcome = Response | Exception
Id = TypeVar("Id")


class SharedArguments:
    def __init__(self, shared: Mapping[str, Any]) -> None:
        self._shared = _snapshot(shared)

    def merged_with(self, item: Input) -> dict[str, Any]:
        """`complete()`'s arguments for `item`, which its source is then free to change or reuse."""
        given = item if isinstance(item, Mapping) and "messages" in item else {"messages": item}
        own, shared = _snapshot(given), self._shared
        merged = {**shared, **own, "config": shared["config"].merge(own["config"])}
        for name in ("context", "headers"):
            if shared.get(name) or own.get(name):
                merged[name] = {**(shared.get(name) or {}), **(own.get(name) or {})}
        merged["messages"] = parse_messages(merged["messages"])
        return merged


def as_pairs(rows: Any) -> Any:
    """A mapping's `(id, input)` pairs. Any other `rows` are pairs already."""
    return rows.items() if isinstance(rows, Mapping) else rows


def _snapshot(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, with the settings that were given as keywords moved into `config`."""
    try:
        # The values in `context` are the caller's own objects, which tools may be meant to change.
        copy = {name: x if name == "context" else _copied(x) for name, x in arguments.items()}
    except RecursionError:
        raise InvalidRequestError("an input holds itself, or is nested too deeply") from None
    keywords = {name: copy.pop(name) for name in DECLARED if name in copy}
    config = parse_config(copy.get("config"))
    return copy | {"config": config.merge(parse_config(keywords)) if keywords else config}


def _copied(value: Any) -> Any:
    """Copies plain data at every depth. Records, functions and providers stay as they are."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        return [_copied(item) for item in value]
    return bytes(value) if isinstance(value, bytearray) else value
