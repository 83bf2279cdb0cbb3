"""A request in the vendor's own format, and the checks that its body and headers must pass."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Self

from .._util.json import Json, loads, serialise
from .errors import InvalidRequestError

_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_VALUE = re.compile(r"[\t\x20-\x7e]*")
_FRAMING = ("content-length", "transfer-encoding")
_NONE: Mapping[str, str] = MappingProxyType({})


@dataclass(frozen=True)
class Wire:
    """Exactly what will be sent, less credentials, so it is safe to log or store."""

    path: str
    """Follows the provider's base URL."""
    headers: Mapping[str, str]
    body: bytes
    _members: dict[str, bytes] | None = field(default=None, init=False, repr=False, compare=False)
    """The fields that `body` was joined from, which spare a cache key from parsing it."""

    @classmethod
    def _of(cls, path: str, headers: Mapping[str, str], members: dict[str, bytes]) -> Self:
        wire = cls(path, headers, joined(members.values()))
        object.__setattr__(wire, "_members", members)
        return wire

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


def joined(members: Iterable[bytes]) -> bytes:
    """The JSON object that has these `"name":value` members."""
    return b"{%b}" % b",".join(members)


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
