"""Whose call it is, by a layer's `key=`."""

import hashlib
from collections.abc import Callable
from uuid import UUID

from stackllm import Request

from .settings import require_callable

Key = Callable[[Request], object]

EVERYONE = "all"
"""The tenant of a layer that has no `key=`."""


def check_key(layer: object, key: object) -> None:
    if key is not None:
        require_callable(layer, "key", 'lambda request: request.context["tenant"]')


def tenant_of(request: Request, key: Key | None) -> str | None:
    """None if the call's key is missing."""
    return EVERYONE if key is None else digest(key_of(request, key))


def key_of(request: Request, key: Key | None) -> object:
    """What the layer's `key=` gives for the call, or None."""
    try:
        return None if key is None else key(request)
    except KeyError:
        return None


def digest(value: object) -> str | None:
    """A key as a store sees it. It is hashed, since a tenant may be known by a credential."""
    parts = value if isinstance(value, tuple) else (value,)
    if not parts or any(part is None or part == "" for part in parts):
        return None
    for part in parts:
        # Other objects may print differently in each process, and so would never share a limit.
        if not isinstance(part, str | int | UUID):
            raise TypeError(
                "a key must be a string, an integer, a UUID or a tuple of them, "
                f"not {type(part).__name__}"
            )
    return hashlib.sha256(ascii([str(part) for part in parts]).encode()).hexdigest()[:32]
