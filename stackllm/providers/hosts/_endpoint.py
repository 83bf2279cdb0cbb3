"""Where a provider's requests go, and the secrets that go with them."""

import hashlib
import os
import re
from collections.abc import Mapping
from urllib.parse import parse_qsl, urlsplit

from ..._records.errors import InvalidRequestError
from ..._util.headers import is_secret_header
from .._codec import Codec

_PRINTABLE = re.compile(r"[\x21-\x7e]*")


class Endpoint:
    """The one object that holds credentials. It has no repr that shows them."""

    def __init__(
        self, codec: Codec, base_url: str | None, api_key: str | None, headers: Mapping[str, str]
    ) -> None:
        variable = codec.base_url_variable or ""
        url = base_url or os.environ.get(variable) or codec.default_base_url
        self.base_url, self._query = _split(url, "base_url" if base_url else variable, codec)
        self.is_from_environment = not base_url and url != codec.default_base_url
        self.secret_headers = {**_credentials(codec, api_key), **secret_headers(headers)}

    def url(self, path: str) -> str:
        if not self._query:
            return self.base_url + path
        return f"{self.base_url}{path}{'&' if '?' in path else '?'}{self._query}"

    def digest(self, model: str) -> str:
        parts = (self.url(""), model, sorted(self.secret_headers.items()))
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]

    def secrets(self, call_headers: Mapping[str, str]) -> list[str]:
        """The strings that must not be quoted, should a server echo them."""
        values = [*self.secret_headers.values(), *secret_headers(call_headers).values()]
        values += [value for name, value in parse_qsl(self._query) if is_secret_header(name)]
        tokens = (value.rpartition(" ")[2] for value in values)  # without "Bearer"
        # A placeholder such as "test" guards nothing, and blanking it would garble messages.
        return [token for token in tokens if len(token) >= 8]


def secret_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if is_secret_header(name)}


def _credentials(codec: Codec, api_key: str | None) -> Mapping[str, str]:
    variable = None
    if api_key is None:
        variable = next((v for v in codec.key_variables if os.environ.get(v, "").strip()), None)
        api_key = os.environ[variable] if variable else ""
    if not isinstance(api_key, str):
        raise InvalidRequestError(f"api_key must be a string, not {type(api_key).__name__}")
    key = api_key.removeprefix("\ufeff").strip()  # as read from a file
    if not _PRINTABLE.fullmatch(key):
        raise InvalidRequestError(
            f"{variable or 'api_key'} has a space, a line break or a non-ASCII character inside "
            "it; copy the key again"
        )
    return codec.credentials(key, variable) if key else {}


def _split(url: str, where: str, codec: Codec) -> tuple[str, str]:
    """The base URL, tidied, and its query. No error quotes the URL, which may hold a key."""
    url = str(url).strip()
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or " " in url or not url.isprintable():
        raise InvalidRequestError(
            f"{where} must be an http:// or https:// URL, such as {codec.default_base_url}"
        )
    if "@" in parts.netloc:
        raise InvalidRequestError(
            f"{where} holds a user name or password; pass headers={{'authorization': ...}} instead"
        )
    path = re.sub(r"(/v1(?:beta)?)(/+v1(?:beta)?)+(?=/|$)", r"\1", parts.path.rstrip("/"))
    for ending in codec.url_endings:
        path = path.removesuffix(ending)
    return f"{parts.scheme}://{parts.netloc}{path}", parts.query
