"""Putting a caller's extras on the wire without letting them override the mapping."""

from collections.abc import Collection, Mapping
from typing import Any

from ..._records.errors import InvalidRequestError
from ..._util.json import Json


def merge_extras(
    body: Json,
    extras: Mapping[str, Any],
    where: str = "config.extras",
    *,
    stop_key: str | None = None,
    nested: Collection[str] = (),
) -> Json:
    """Add `extras` to `body`, in sorted order, and return it.

    A key that the mapping has set is ignored if equal and refused if not. The exceptions are the
    stop list under `stop_key`, and the objects named in `nested`, which merge.
    """
    for key in sorted(extras) if extras else ():
        value = extras[key]
        if key not in body:
            body[key] = value
        elif key == stop_key:
            if isinstance(value, list | tuple) and all(isinstance(stop, str) for stop in value):
                body[key] = list(dict.fromkeys([*body[key], *value]))
        elif key in nested and isinstance(value, Mapping):
            body[key] = merge_extras(dict(body[key]), value, f"{where}.{key}", nested=nested)
        elif value != body[key]:
            raise InvalidRequestError(
                f"{where}.{key} contradicts the {key!r} that stackllm sets for this request; "
                "remove the extra, or the argument that it competes with"
            )
    return body


def merge_config_extras(
    body: Json, extras: Mapping[str, Any], *, stop_key: str, nested: Collection[str] = ()
) -> Json:
    """`merge_extras` for a request's body. An extra can't switch `stream` on in a buffered call."""
    streaming = body.setdefault("stream", False)
    merge_extras(body, extras, stop_key=stop_key, nested=nested)
    if not streaming:
        del body["stream"]
    return body
