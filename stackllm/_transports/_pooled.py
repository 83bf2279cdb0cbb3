"""The default transport: a stack of one-connection httpx pools.

httpx's pool scans all of its connections for every request, so its cost is quadratic in the
concurrency. Taking the last-used of many small pools is constant, and since each is still httpx's
own transport, respx intercepts it.
"""

import asyncio
import contextvars
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, cast

import httpx

from .._util.loop_local import LoopLocal
from ._base import KEEP_ALIVE_SECONDS, Transport

_ONE = httpx.Limits(max_connections=1, keepalive_expiry=KEEP_ALIVE_SECONDS)
_SWEEP_SECONDS = 1.0
"""The least time between two sweeps, so that a burst's connections are closed together."""
_Origin = tuple[str, bytes]


@dataclass
class _Host:
    proxy: str | None
    idle: deque[tuple[float, httpx.AsyncHTTPTransport]] = field(default_factory=deque)
    """Idle connections, each with the time of its last use, the oldest first."""
    closed: bool = False
    _timer: asyncio.TimerHandle | None = None
    _closing: set[asyncio.Task[None]] = field(default_factory=set)

    def keep(self, connection: httpx.AsyncHTTPTransport) -> None:
        """Hold an idle connection, and close it if no call takes it in time."""
        self.idle.append((time.monotonic(), connection))
        if self._timer is None:
            self._close_expired_later()

    async def aclose(self) -> None:
        self.closed = True
        if self._timer is not None:
            self._timer.cancel()
        while self.idle:
            await self.idle.pop()[1].aclose()
        await asyncio.gather(*self._closing, return_exceptions=True)

    def _close_expired_later(self) -> None:
        delay = max(self.idle[0][0] + KEEP_ALIVE_SECONDS - time.monotonic(), _SWEEP_SECONDS)
        # An empty context, or the timer would keep the current call's span alive.
        self._timer = asyncio.get_running_loop().call_later(
            delay, self._close_expired, context=contextvars.Context()
        )

    def _close_expired(self) -> None:
        self._timer = None
        while self.idle and self.idle[0][0] <= time.monotonic() - KEEP_ALIVE_SECONDS:
            task = asyncio.create_task(self.idle.popleft()[1].aclose())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)
        if self.idle:
            self._close_expired_later()


class PooledTransport(Transport):
    proxy_schemes = Transport.proxy_schemes + (
        ("socks5", "socks5h") if find_spec("socksio") else ()
    )

    def __init__(self, ca_file: str | os.PathLike[str] | None, proxy: str | None) -> None:
        super().__init__(ca_file, proxy)
        self._hosts = LoopLocal[dict[_Origin, _Host]](dict, _close_all)

    async def _handle(self, request: httpx.Request) -> httpx.Response:
        url, hosts = request.url, await self._hosts.get()
        origin = (url.scheme, url.netloc)
        if (host := hosts.get(origin)) is None:
            host = hosts[origin] = _Host(self._proxy_for(url))
        connection = host.idle.pop()[1] if host.idle else self._connection(url, host.proxy)
        if url.scheme == "https" or host.proxy:
            request.extensions["trace"] = _HandshakeGuard(request.extensions.get("trace"))
        try:
            response = await connection.handle_async_request(request)
        except BaseException:
            await connection.aclose()
            raise
        response.stream = _Lease(cast("httpx.AsyncByteStream", response.stream), connection, host)
        return response

    async def aclose(self) -> None:
        """Close the idle connections. Those in use close when their calls end."""
        await self._hosts.aclose()

    def _connection(self, url: httpx.URL, proxy: str | None) -> httpx.AsyncHTTPTransport:
        tls = self._tls_for(url, proxy)
        via = None
        if proxy:
            via = httpx.Proxy(proxy, ssl_context=tls if proxy.lower().startswith("https") else None)
        return httpx.AsyncHTTPTransport(verify=tls, limits=_ONE, proxy=via)


class _HandshakeGuard:
    """httpcore forgets the socket of a TLS handshake that is cancelled, so we close it.

    Its `trace` extension is the one public way to reach that socket.
    """

    def __init__(self, trace: Callable[[str, dict[str, Any]], Awaitable[None]] | None) -> None:
        self._trace = trace
        self._socket: Any = None

    async def __call__(self, step: str, details: dict[str, Any]) -> None:
        if step.endswith("connect_tcp.complete"):
            self._socket = details["return_value"]
        elif step.endswith("start_tls.failed") and self._socket:
            await self._socket.aclose()
        if self._trace:
            await self._trace(step, details)


class _Lease(httpx.AsyncByteStream):
    """A reply's body. Closing it returns the connection if the body was read to its end."""

    def __init__(
        self, body: httpx.AsyncByteStream, connection: httpx.AsyncHTTPTransport, host: _Host
    ) -> None:
        self._body = body
        self._chunks = aiter(body)
        self._connection = connection
        self._host = host
        self._finished = self._closed = False

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        try:
            return await anext(self._chunks)
        except StopAsyncIteration:
            self._finished = True
            raise

    async def aclose(self) -> None:
        if self._closed:  # a second return would lend one connection to two calls
            return
        self._closed, reusable = True, False
        try:
            await self._body.aclose()
            reusable = self._finished and not self._host.closed
        finally:
            if reusable:
                self._host.keep(self._connection)
            else:
                await self._connection.aclose()


async def _close_all(hosts: dict[_Origin, _Host]) -> None:
    for host in list(hosts.values()):
        await host.aclose()
