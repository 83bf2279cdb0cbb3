"""OAuth access tokens for Vertex and Azure: cached, refreshed, and replaced after a 401."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import httpx

_REFRESH_AHEAD_SECONDS = 240


class BearerAuth:
    """An auth flow, as `httpx.Auth` defines it. Subclassing that would load httpx at import.

    `fetch` returns a token and its expiry, in seconds since the epoch. The token is kept until
    shortly before then, or until the service refuses it. Concurrent calls share one refresh.
    """

    requires_response_body = False

    def __init__(self, fetch: Callable[[], Awaitable[tuple[str, float]]]) -> None:
        self._fetch = fetch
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
