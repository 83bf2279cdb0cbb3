"""A request in the vendor's own format, and the checks that its body and headers must pass."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Self

from .._util.json import Json, loads, serialise
from .errors import InvalidRequestError

_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_VALUE = re.compile(r"[\t\x20-\x7e]*")
_FRAMING = ("content-length", "transfer-encoding")
_STREAM_FIELDS = ("stream", "stream_options")
_NONE: Mapping[str, str] = MappingProxyType({})


@dataclass(frozen=True)
class Wire:
    """Exactly what will be sent, less credentials, so it is safe to log or store."""

    path: str
    """Follows the provider's base URL."""
    headers: Mapping[str, str]
    body: bytes
    _stream_fields: Json | None = field(default=None, init=False, repr=False, compare=False)
    """The body's fields that ask for a stream. None unless we serialised the body ourselves."""

    def json(self) -> Json:
        """The body as a new dict."""
        body: Json = loads(self.body)
        return body

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. `body` may be given as a dict."""
        if "body" in changes and not isinstance(changes["body"], bytes):
            changes["body"] = dumps(changes["body"], "body")
        if "headers" in changes:
            changes["headers"] = dict(parse_headers(changes["headers"]))
        return dataclasses.replace(self, **changes)


def serialised_wire(path: str, headers: Mapping[str, str], body: Json, data: bytes) -> Wire:
    """A wire whose `data` is `dumps(body)`, which spares `unstreamed_body` from parsing it."""
    wire = Wire(path, headers, data)
    vars(wire)["_stream_fields"] = {name: body[name] for name in _STREAM_FIELDS if name in body}
    return wire


def unstreamed_body(wire: Wire) -> bytes:
    """The body as `dumps` would write it, less the fields that ask for a stream."""
    if (fields := wire._stream_fields) is not None:
        data, members = wire.body, [b"," + dumps({k: v}, k)[1:-1] for k, v in fields.items()]
        # A member is cut from the bytes only if it can't be mistaken for one of a nested object.
        if not data.startswith(b'{"stream') and all(data.count(each) == 1 for each in members):
            for member in members:
                data = data.replace(member, b"")
            return data
    return dumps({k: v for k, v in wire.json().items() if k not in _STREAM_FIELDS}, "body")


def dumps(value: Any, where: str) -> bytes:
    """A caller's value as compact UTF-8 JSON. `where` names the value in an error."""
    try:
        return serialise(value, where)
    except ValueError as error:
        raise InvalidRequestError(str(error)) from None


def parse_headers(headers: Mapping[str, str] | None) -> Mapping[str, str]:
    """A read-only copy with lower-case names. No error quotes a value, which may be a key."""
    if not headers:
        return _NONE
    if not isinstance(headers, Mapping):
        raise InvalidRequestError(f"headers must be a dict, not {type(headers).__name__}")
    for name, value in headers.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InvalidRequestError("headers: a name may hold only letters, digits and hyphens")
        if not isinstance(value, str) or not _VALUE.fullmatch(value.strip()):
            raise InvalidRequestError(
                f"headers[{name!r}] must be a string of printable ASCII on one line"
            )
        if name.lower() in _FRAMING:
            raise InvalidRequestError(f"headers[{name!r}] is set from the body; remove it")
    return MappingProxyType({name.lower(): value.strip() for name, value in headers.items()})
