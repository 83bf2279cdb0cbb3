"""What the clouds' hosts share: settings from the environment, extras, and OAuth tokens."""

from __future__ import annotations

import asyncio
import importlib
import os
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..._records.errors import InvalidRequestError
from .._arguments import RemembersArguments
from .._http.connection import Connection
from ._host import Host

if TYPE_CHECKING:
    import httpx

    from ...formats._codec import Codec
    from .._provider import Provider

_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]*")

_REFRESH_AHEAD_SECONDS = 240


class Cloud(RemembersArguments, Host):
    """A cloud's host. It pickles as its arguments, without the tokens that it has cached."""

    official = True

    def token_headers(self, codec: Codec, token: str) -> Mapping[str, str]:
        return {"authorization": f"Bearer {token}"}

    def probe_paths(self, provider: Provider) -> Sequence[str]:
        return ()  # a cloud's catalogue doesn't show which models this account may call

    def __repr__(self) -> str:
        given = [repr(value) for value in self._positional if isinstance(value, str)]
        given += [f"{k}={v!r}" for k, v in self._keywords.items() if isinstance(v, str | bool)]
        return f"{type(self).__name__}({', '.join(given)})"


def from_environment(*variables: str) -> str | None:
    """The value of the first of `variables` that is set."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables)), None)


def is_simulated() -> bool:
    """Whether `Simulator.patch()` is answering for every provider."""
    return Connection.stand_in is not None


def required(value: str | None, message: str, dummy: str = "simulated") -> str:
    """Return `value`, or raise with `message`. Under `Simulator.patch()`, `dummy` fills the gap."""
    if not value and not is_simulated():
        raise InvalidRequestError(message)
    return value or dummy


def require_strings(**settings: object) -> None:
    """Raise for a setting that is neither a string nor None, such as a date read from YAML."""
    for name, value in settings.items():
        if not isinstance(value, str | None):
            raise InvalidRequestError(f"{name} must be a string, not {type(value).__name__}")


def dns_label(value: str, what: str) -> str:
    """Return `value` if it is one DNS label. Anything else could send the credential elsewhere."""
    if not _LABEL.fullmatch(value):
        raise InvalidRequestError(f"{what} may hold only letters, digits and hyphens: {value!r}")
    return value


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InvalidRequestError(
            f"{purpose} needs {module}; pip install 'stackllm[{extra}]'"
        ) from error


class BearerAuth:
    """An auth flow, as `httpx.Auth` defines it. Subclassing that would load httpx at import.

    `fetch` returns a token and its expiry, in seconds since the epoch. The token is kept until
    shortly before then, or until the service refuses it. Concurrent calls share one refresh.
    A token that `is_from_environment` goes only to the cloud's own addresses.
    """

    requires_response_body = False

    def __init__(
        self, fetch: Callable[[], Awaitable[tuple[str, float]]], *, is_from_environment: bool
    ) -> None:
        self._fetch, self.is_from_environment = fetch, is_from_environment
        self._token, self._expiry = "", 0.0
        self._refresh: asyncio.Task[str] | None = None

    async def async_auth_flow(
        self, request: httpx.Request
    ) -> AsyncGenerator[httpx.Request, httpx.Response]:
        refused = None
        for _ in range(2):  # a token can be revoked before it expires, so a 401 gets one resend
            if (token := await self._current()) == refused:
                return
            self.authorize(request, token)
            response = yield request
            if response.status_code != 401:
                return
            refused = token
            if refused == self._token:  # otherwise another call has replaced it already
                self._expiry = 0.0

    def authorize(self, request: httpx.Request, token: str) -> None:
        request.headers["authorization"] = f"Bearer {token}"

    async def _current(self) -> str:
        if time.time() < self._expiry - _REFRESH_AHEAD_SECONDS:
            return self._token
        task = self._refresh
        if task is None or task.done() or task.get_loop() is not asyncio.get_running_loop():
            task = self._refresh = asyncio.create_task(self._refreshed())
            # Retrieve the exception, so that asyncio doesn't log it if every caller has left.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(task)  # one caller's cancellation mustn't fail the others

    async def _refreshed(self) -> str:
        try:
            self._token, self._expiry = await self._fetch()
        except Exception:
            if time.time() >= self._expiry:  # before its expiry, the old token still works
                raise
        return self._token
