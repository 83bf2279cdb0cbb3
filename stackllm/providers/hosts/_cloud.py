"""What the clouds' hosts share: settings from the environment, extras, and a token cache."""

import asyncio
import importlib
import os
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ..._records.errors import InvalidRequestError
from .._arguments import RemembersArguments
from .._http.connection import Connection
from ._host import Host

_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]*")
_REFRESH_AHEAD_SECONDS = 240


class Cloud(RemembersArguments, Host):
    """A cloud's host. It pickles as its arguments, without the tokens that it has cached."""

    official = True

    def __repr__(self) -> str:
        given = [repr(value) for value in self._positional if isinstance(value, str)]
        given += [f"{k}={v!r}" for k, v in self._keywords.items() if isinstance(v, str | bool)]
        return f"{type(self).__name__}({', '.join(given)})"


def from_environment(*variables: str) -> str | None:
    """The value of the first of `variables` that is set."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables)), None)


def required(value: str | None, message: str) -> str:
    """`value`, or an error with `message`. A simulator that stands in needs no real setting."""
    if not value and Connection.stand_in is None:
        raise InvalidRequestError(message)
    return value or "simulated"


def dns_label(value: str, what: str) -> str:
    """`value`, checked before it goes into a host name, where it could redirect the credential."""
    if not isinstance(value, str) or not _LABEL.fullmatch(value):
        raise InvalidRequestError(f"{what} may hold only letters, digits and hyphens: {value!r}")
    return value


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InvalidRequestError(
            f"{purpose} needs {module}; pip install 'stackllm[{extra}]'"
        ) from error


class TokenCache:
    """Keeps a token until shortly before it expires. Concurrent calls share one refresh.

    `fetch` returns a token and its expiry, in seconds since the epoch.
    """

    def __init__(self, fetch: Callable[[], Awaitable[tuple[str, float]]]) -> None:
        self._fetch = fetch
        self._token, self._expiry = "", 0.0
        self._refresh: asyncio.Task[str] | None = None

    async def get(self) -> str:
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
            if time.time() >= self._expiry:  # until then the old token still works
                raise
        return self._token
