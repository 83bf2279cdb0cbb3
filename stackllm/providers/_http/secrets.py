"""Finding the secrets that a request carries, and keeping them out of what we quote."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote

from ..._util.headers import is_secret_header

SECRETS = "stackllm.secrets"
"""A request extension: a `Secrets`, for a transport that records or logs requests."""
SECRET_PARAMETERS = "stackllm.secret_parameters"
"""A request extension: the names of the query parameters that `auth` added or changed."""
AUTH_STEP = "stackllm.auth_step"
"""A request extension, set on a request that `auth` makes for itself, such as for a token.

Its body and its reply's body are secret as a whole.
"""

# A placeholder such as "test" guards nothing, and blanking it would garble messages.
_SHORTEST = 8
_SCHEME = re.compile(r"^[\w-]+ +(?=\S)")
_BETWEEN_FIELDS = re.compile(r"(?:^|[\s,]+|;\s+)(?:[\w-]+=(?=[^=]))?")


class Secrets:
    """The secret strings of one exchange. Iterating gives them, and the repr doesn't."""

    def __init__(self, values: Iterable[str]) -> None:
        self._values = list(values)

    def add(self, values: Iterable[str]) -> None:
        self._values += values

    def __iter__(self) -> Iterator[str]:
        """Each value without its scheme ("Bearer"), and each field of it, longest first."""
        found = set()
        for value in self._values:
            value = _SCHEME.sub("", value)
            found |= {value, *(field.strip('"') for field in _BETWEEN_FIELDS.split(value))}
        long_enough = (secret for secret in found if len(secret) >= _SHORTEST)
        return iter(sorted(long_enough, key=lambda secret: (-len(secret), secret)))

    def scrub(self, data: bytes) -> bytes:
        for secret in self:
            in_json = json.dumps(secret)[1:-1]
            for spelling in (secret, quote(secret, safe=""), in_json, in_json.replace("/", "\\/")):
                data = data.replace(spelling.encode(), b"[redacted]")
        return data


def secret_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if is_secret_header(name)}


def public_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if not is_secret_header(name)}
