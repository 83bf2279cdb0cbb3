"""A request in the vendor's own format."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ._headers import parse_headers
from ._json import Json, dumps, loads


@dataclass(frozen=True)
class Wire:
    """Exactly what will be sent, less credentials, so it is safe to log or store."""

    path: str
    """Follows the provider's base URL."""
    headers: Mapping[str, str]
    body: bytes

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
