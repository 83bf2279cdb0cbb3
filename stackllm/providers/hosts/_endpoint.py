"""A provider's address, headers and credential, resolved once from arguments and environment."""

import hashlib
import os
import re
from collections.abc import Mapping
from urllib.parse import parse_qsl, urlsplit

from ..._records.errors import AuthenticationError, InvalidRequestError
from ..._records.wire import parse_headers
from ..._util.headers import is_secret_header
from ...formats._codec import Codec
from .._http.secrets import public_headers, secret_headers
from ._credentials import Credential
from ._host import Host, VendorHost

_BASE_HEADERS = {"content-type": "application/json", "user-agent": "stackllm"}
# Headers whose names look secret, so they are redacted, but that don't identify an account.
_NOT_CREDENTIALS = re.compile(r"idempotency|(cache|routing|partition|affinity)[-_]key")
_ACCOUNT_HEADERS = re.compile(r"organi[sz]ation|project|workspace")


class Endpoint:
    """The one object that holds credentials. It has no repr that shows them."""

    def __init__(
        self,
        codec: Codec,
        host: Host,
        base_url: str | None,
        credential: Credential,
        headers: Mapping[str, str],
    ) -> None:
        variable, self._key_variables = host.variables(codec)
        from_variable = None if base_url else os.environ.get(variable or "")
        url = base_url or from_variable or host.address(codec)
        if not url:
            raise InvalidRequestError(
                f"{host.name or type(host).__name__} has no default address; pass base_url="
            )
        where = str(variable) if from_variable else "base_url"
        self.base_url, self._query = _split(url, where, codec)
        self.is_from_environment = bool(from_variable) and url != host.default_base_url
        self.is_default_address = self.base_url == host.default_base_url
        self.credential = credential
        self._needs_key = host.needs_key and self.is_default_address

        if isinstance(host, VendorHost):
            self.host = codec.recognise(self.base_url) or host
            self.is_official = self.is_default_address
            environment = parse_headers(codec.environment_headers())
        else:
            self.host, self.is_official, environment = host, host.official, {}
        headers = {**environment, **headers}
        self.headers = {**_BASE_HEADERS, **codec.headers(), **public_headers(headers)}
        self.secret_headers = {**credential.headers, **secret_headers(headers)}
        in_query = [value for name, value in parse_qsl(self._query) if is_secret_header(name)]
        self.secrets = (*self.secret_headers.values(), *in_query)
        self._scope = sorted((n, headers[n]) for n in environment if _ACCOUNT_HEADERS.search(n))

    def url(self, path: str) -> str:
        if not self._query:
            return self.base_url + path
        return f"{self.base_url}{path}{'&' if '?' in path else '?'}{self._query}"

    def check_has_key(self, name: str) -> None:
        """Raise if the service needs a key and the provider has no credential."""
        credential = self.credential
        has_one = self.secret_headers or credential.source or credential.auth
        if self._needs_key and self._key_variables and not has_one:
            raise AuthenticationError(
                f"{name} has no key; set {self._key_variables[0]} or pass api_key="
            )

    def own_credentials(self, call_headers: Mapping[str, str]) -> dict[str, str]:
        """The credentials in a call's headers that differ from the provider's own."""
        return {
            name: value
            for name, value in secret_headers(call_headers).items()
            if value != self.secret_headers.get(name) and not _NOT_CREDENTIALS.search(name)
        }

    def digest(self, path: str, model: str, credentials: Mapping[str, str]) -> str:
        """The value of `Provider.key`, for a call with these `own_credentials`."""
        return _digest(self.url(path), model, *self._identity(credentials), *self._scope)

    def account_digest(self, call_headers: Mapping[str, str]) -> str:
        """A short name for the account that a call goes to, the same for all its models."""
        identity = self._identity(self.own_credentials(call_headers))
        headers = {**self.headers, **call_headers}
        scope = sorted(item for item in headers.items() if _ACCOUNT_HEADERS.search(item[0]))
        return _digest(urlsplit(self.base_url).netloc, *identity, *scope)[:12]

    def _identity(self, credentials: Mapping[str, str]) -> tuple[object, ...]:
        credential = self.credential
        replaced = credential.is_host_default and credential.is_replaced_by(self.secret_headers)
        if credential.account is None or replaced:
            return (sorted({**self.secret_headers, **credentials}.items()),)
        return credential.account, sorted(credentials.items())


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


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
