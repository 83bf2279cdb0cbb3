"""Checking a caller's headers, and telling which of them are secret."""

import re
from collections.abc import Mapping
from types import MappingProxyType

from ._errors import InvalidRequestError

_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_VALUE = re.compile(r"[\t\x20-\x7e]*")
_SECRET = re.compile(r"auth|cookie|secret|password|credential|signature|(key|token)$", re.I)
_FRAMING = ("content-length", "transfer-encoding")
_NONE: Mapping[str, str] = MappingProxyType({})


def is_secret_header(name: str) -> bool:
    """Whether a header of this name may hold a credential, and so is never shown or stored."""
    return _SECRET.search(name) is not None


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
