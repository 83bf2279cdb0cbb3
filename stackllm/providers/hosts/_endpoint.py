"""A provider's address, headers and credential, resolved once from arguments and environment."""

from __future__ import annotations

import hashlib
import inspect
import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, cast
from urllib.parse import parse_qsl, urlsplit

from ..._records.errors import AuthenticationError, InvalidRequestError
from ..._records.wire import parse_headers
from ..._util.headers import is_secret_header
from ..._util.threads import run_in_thread
from ...formats._codec import Codec
from .._http.secrets import public_headers, secret_headers
from ._host import Host, TokenSource, VendorHost
from ._profile import Profile, recognise

if TYPE_CHECKING:
    import httpx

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
        headers: Mapping[str, str],
        api_key: str | TokenSource | None,
        auth: httpx.Auth | None,
        account: str | None,
    ) -> None:
        variable, keys = host.variables(codec)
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
        self._needs_key = host.needs_key and self.is_default_address
        is_own = bool(from_variable) or host.owns(codec, self.base_url)
        service = recognise(self.base_url) if isinstance(host, VendorHost | Profile) else None
        # A service that is recognised by its address has a key variable of its own.
        is_elsewhere = (
            service and not self.is_default_address and service.owns(codec, self.base_url)
        )
        own_keys = service.key_variables if service and is_elsewhere else ()
        self._key_variables = (*own_keys, *(keys if is_own else ()))
        self.credential = credential = Credential(codec, host, api_key, auth, account)
        if api_key is None and auth is None:
            credential.use_default(self._key_variables, is_own_address=is_own)
        self._address_variable = variable
        self._is_foreign = not is_own and api_key is None

        if isinstance(host, VendorHost):
            serves = service and codec.wire_format in (service.wire_formats or ())
            self.host: Host = codec.recognise(self.base_url) or (serves and service) or host
            self.is_official = self.is_default_address
            environment = parse_headers(codec.environment_headers() if is_own else None)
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
        if self._needs_key and self._key_variables and not self._has_credential:
            raise AuthenticationError(
                f"{name} has no key; set {self._key_variables[0]} or pass api_key="
            )

    def missing_key_advice(self) -> str:
        """What to add to a refusal for want of a key, if none was sent to this address."""
        if not self._is_foreign or self._has_credential:
            return ""
        fixes = ["pass api_key=", *(f"set {name}" for name in self._key_variables[:1])]
        if self._address_variable and not self._key_variables:
            fixes.append(f"give the address in {self._address_variable}")
        return (
            "; no key was sent, because one from the environment goes only to its own service: "
            + ", or ".join(fixes)
        )

    @property
    def _has_credential(self) -> bool:
        return bool(self.secret_headers or self.credential.source or self.credential.auth)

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


_PRINTABLE = re.compile(r"[\x21-\x7e]*")


class Credential:
    """At most one of `headers`, `source` and `auth` is set. It has no repr that shows them."""

    def __init__(
        self,
        codec: Codec,
        host: Host,
        api_key: str | TokenSource | None,
        auth: httpx.Auth | None,
        account: str | None,
    ) -> None:
        _check_arguments(api_key, auth, account)
        self._codec, self._host = codec, host
        self.account = account
        self.headers: Mapping[str, str] = {}
        self.source: TokenSource | None = None
        self.auth = auth
        self.is_host_default = False
        if callable(api_key):
            self.source = api_key
        elif api_key is not None:
            self._use_key(api_key, None)

    async def token_headers(self) -> Mapping[str, str]:
        """Ask `source` for a token. A plain function runs in a thread, since it may block."""
        assert self.source is not None
        is_async = inspect.iscoroutinefunction(self.source)
        token = self.source() if is_async else await run_in_thread(self.source)
        if inspect.isawaitable(token):
            token = await token
        if not isinstance(token, str):
            raise TypeError(f"it must return a string, not {type(token).__name__}")
        if not (token := _tidy(token, "its token")):
            raise ValueError("it returned an empty token")
        return self._host.token_headers(self._codec, token)

    def is_replaced_by(self, headers: Mapping[str, str]) -> bool:
        """Whether `headers` already set a header that this credential would be sent in."""
        return bool(headers) and not self._header_names.isdisjoint(headers)

    @cached_property
    def _header_names(self) -> set[str]:
        codec, host = self._codec, self._host
        return {*host.key_headers(codec, "key", None), *host.token_headers(codec, "token")}

    def _use_key(self, key: str, variable: str | None) -> None:
        if key := _tidy(key, variable or "api_key"):
            self.headers = self._host.key_headers(self._codec, key, variable)

    def use_default(self, variables: Sequence[str], *, is_own_address: bool) -> None:
        """Take the key in the first of `variables` that is set, or else the host's credential."""
        for variable in variables:
            if os.environ.get(variable, "").strip():
                return self._use_key(os.environ[variable], variable)
        if (default := self._host.credential(self._codec)) is None:
            return None
        if getattr(default, "is_from_environment", False) and not is_own_address:
            return None
        if hasattr(default, "async_auth_flow"):
            self.auth = cast("httpx.Auth", default)
        else:
            self.source = default
        self.is_host_default = True
        self.account = self.account or self._host.account(self._codec)
        return None


def _check_arguments(api_key: object, auth: object, account: object) -> None:
    if not (api_key is None or isinstance(api_key, str) or callable(api_key)):
        raise InvalidRequestError(
            f"api_key must be a string or a function, not {type(api_key).__name__}"
        )
    if auth is not None and (isinstance(auth, type) or not hasattr(auth, "async_auth_flow")):
        raise InvalidRequestError(
            f"auth must be an instance of httpx.Auth, not {type(auth).__name__}; "
            "pass a key, or a function that returns one, as api_key="
        )
    if auth is not None and api_key:
        raise InvalidRequestError("api_key and auth are both given; keep one of them")
    if account is not None and not (isinstance(account, str) and account.strip()):
        raise InvalidRequestError("account must be a name, such as 'prod'")
    if account is None and (auth is not None or callable(api_key)):
        raise InvalidRequestError(
            f"{'auth' if auth is not None else 'a function as api_key'} needs account=, a name "
            "such as 'prod' under which limits, breakers and the cache are kept as tokens rotate"
        )


def _tidy(key: str, where: str) -> str:
    key = key.removeprefix("\ufeff").strip()  # a key file may add a BOM and a newline
    if not _PRINTABLE.fullmatch(key):
        raise InvalidRequestError(
            f"{where} has a space, a line break or a non-ASCII character inside it; "
            "copy the key again"
        )
    return key
