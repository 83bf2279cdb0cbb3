"""What the readers of both vendors' formats share."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic import BaseModel

from ..._util.json import Json
from ..record import CacheHint, Record


def plain(value: Any) -> Any:
    """An SDK's model as a dict, so that no SDK need be imported. Anything else stays as it is."""
    if isinstance(value, BaseModel) and not isinstance(value, Record):
        return value.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False)
    return value


def others(wire: Mapping[str, Any], known: Collection[str]) -> Json:
    """The fields that we don't model. SDKs write None for one that is absent."""
    return {k: v for k, v in wire.items() if k not in known and v is not None}


def cache_hint(wire: Mapping[str, Any]) -> CacheHint:
    control = wire.get("cache_control")
    return (control.get("ttl") or True) if control else False


def parts_of(message: Mapping[str, Any]) -> list[Any]:
    """The items of a message's content, if that is a list."""
    content = message.get("content")
    return [plain(part) for part in content] if isinstance(content, list | tuple) else []
