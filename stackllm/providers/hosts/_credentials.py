"""How a request is authenticated: by a fixed key, a function's token, or an `httpx.Auth`."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, cast

from ..._records.errors import InvalidRequestError
from ..._util.threads import run_in_thread
from ...formats._codec import Codec
from ._host import Host, TokenSource

if TYPE_CHECKING:
    import httpx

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
        elif auth is None:
            self._use_default()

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

    def _use_default(self) -> None:
        for variable in self._host.variables(self._codec)[1]:
            if os.environ.get(variable, "").strip():
                return self._use_key(os.environ[variable], variable)
        if (default := self._host.credential(self._codec)) is None:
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
