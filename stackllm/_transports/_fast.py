"""aiohttp behind httpx's transport interface. Its parser is in C, and its pool takes O(1) time."""

import asyncio
import contextlib
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from functools import lru_cache
from typing import Any

import aiohttp
import httpx
from aiohttp.http import HttpProcessingError
from yarl import URL

from .._util.loop_local import LoopLocal
from ._base import KEEP_ALIVE_SECONDS, Transport

_PIECE_BYTES = 256 * 1024
_HEADER_BYTES = 64 * 1024
_FAULTS = (aiohttp.ClientError, HttpProcessingError, OSError)
# The first row that matches wins.
_AS_HTTPX: tuple[tuple[type[Exception], type[httpx.TransportError]], ...] = (
    (aiohttp.ConnectionTimeoutError, httpx.ConnectTimeout),
    (aiohttp.SocketTimeoutError, httpx.ReadTimeout),
    (TimeoutError, httpx.WriteTimeout),
    (aiohttp.ClientHttpProxyError, httpx.ProxyError),
    (aiohttp.ClientConnectorError, httpx.ConnectError),
    (aiohttp.InvalidURL, httpx.UnsupportedProtocol),
    (OSError, httpx.ReadError),
    (Exception, httpx.RemoteProtocolError),
)


class _Response(aiohttp.ClientResponse):
    def close(self) -> None:
        # A graceful close waits for unsent bytes and for the TLS shutdown, and so keeps the socket
        # open for as long as a stalled server likes.
        if self.connection and self.connection.transport:
            self.connection.transport.abort()
        super().close()


class _Pool:
    """One loop's session. Closing it waits for the calls that are still using it."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            response_class=_Response,
            auto_decompress=False,
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            max_field_size=_HEADER_BYTES,
        )
        self.routes: dict[tuple[str, bytes], tuple[str | None, ssl.SSLContext]] = {}
        self.users = 1  # the transport itself, until it is closed

    async def leave(self) -> None:
        self.users -= 1
        if not self.users:
            await self.session.close()

    def __del__(self) -> None:
        # A loop that is closed without shutting down, as in a loop per job, never calls leave().
        # With no loop, closing the session waits for nothing, and spares the log two errors a job.
        if self._loop.is_closed() and not self.session.closed:
            with contextlib.suppress(StopIteration):
                self.session.close().send(None)


class FastTransport(Transport):
    def __init__(self, ca_file: str | os.PathLike[str] | None, proxy: str | None) -> None:
        super().__init__(ca_file, proxy)
        self._pools = LoopLocal(_Pool, _Pool.leave)

    async def _handle(self, request: httpx.Request) -> httpx.Response:
        content = None if _streams(request) else await request.aread()
        pool = await self._pools.get()
        pool.users += 1
        try:
            response = await self._send(pool, request, content)
        except BaseException:
            await pool.leave()
            raise
        return httpx.Response(
            response.status, headers=response.raw_headers, stream=_Body(response, pool)
        )

    async def aclose(self) -> None:
        """Close the connections, once the calls that are under way have ended."""
        await self._pools.aclose()

    async def _send(
        self, pool: _Pool, request: httpx.Request, content: bytes | None
    ) -> aiohttp.ClientResponse:
        url, timeout = request.url, request.extensions.get("timeout", {})
        origin = (url.scheme, url.netloc)
        if origin not in pool.routes:
            proxy = self._proxy_for(url)
            pool.routes[origin] = proxy, self._tls_for(url, proxy)
        proxy, tls = pool.routes[origin]
        target = _url(origin, url.raw_path)
        headers = dict(request.headers.items())
        headers.pop("transfer-encoding", None)  # aiohttp frames the body itself
        options: dict[str, Any] = {
            "headers": headers,
            "allow_redirects": False,
            "proxy": proxy,
            "ssl": tls,
            "timeout": _timeout(timeout.get("connect"), timeout.get("read")),
        }
        send = pool.session.request
        try:
            if content is not None and len(content) <= _PIECE_BYTES:
                return await send(request.method, target, data=content or None, **options)
            async with asyncio.timeout(None) as stall:
                pieces = _upload(request, stall, timeout)
                return await send(request.method, target, data=pieces, **options)
        except _FAULTS as error:
            raise _as_httpx(error) from error


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse, pool: _Pool) -> None:
        self._response = response
        self._pool: _Pool | None = pool
        self._fault: Exception | None = None
        self._protocol = None if response.connection is None else response.connection.protocol
        if self._protocol is not None:
            self._watch(self._protocol.closed)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if self._fault is None:
            reader = self._response.content
            try:
                if chunk := await reader.readany():
                    return chunk
                raise StopAsyncIteration
            except _FAULTS as error:
                self._fault = error
            # aiohttp raises a fault ahead of the bytes that came before it. They may be a whole
            # reply, so take the fault off the reader and hand them over first.
            reader.set_exception(None)  # type: ignore[arg-type]
            if chunk := reader.read_nowait():
                return chunk
        raise _as_httpx(self._fault) from self._fault

    async def aclose(self) -> None:
        if pool := self._pool:
            self._pool = None
            if self._protocol is not None and (closed := self._protocol.closed):
                closed.remove_done_callback(self._wake)
            self._response.close()  # a connection that was read to its end is already in the pool
            await pool.leave()

    def _watch(self, closed: asyncio.Future[None] | None) -> None:
        """Wake the reader at a malformed chunk: aiohttp closes the connection without doing so."""
        if closed is None:
            self._wake()
        else:
            closed.remove_done_callback(_mark_as_seen)  # left by the connection's previous reply
            closed.add_done_callback(_mark_as_seen)
            closed.add_done_callback(self._wake)

    def _wake(self, _: object = None) -> None:
        error = None if self._protocol is None else self._protocol.exception()
        if isinstance(error, HttpProcessingError) and not self._response.content.is_eof():
            self._response.content.set_exception(error)


def _mark_as_seen(closed: asyncio.Future[None]) -> None:
    """Retrieve the exception, so that asyncio doesn't log an idle connection's reset."""
    if not closed.cancelled():
        closed.exception()


def _streams(request: httpx.Request) -> bool:
    """Whether the body is of a known length and still unread, as an uploaded file's is."""
    return not isinstance(request.stream, httpx.ByteStream) and "content-length" in request.headers


async def _upload(
    request: httpx.Request, stall: asyncio.Timeout, timeout: Mapping[str, float | None]
) -> AsyncIterator[memoryview]:
    """aiohttp has no write timeout, so a server that stopped reading would hang the call."""
    loop, seconds = asyncio.get_running_loop(), timeout.get("write")
    assert isinstance(request.stream, httpx.AsyncByteStream)
    async for content in request.stream:
        for start in range(0, len(content), _PIECE_BYTES):
            _postpone(stall, seconds and loop.time() + seconds)
            yield memoryview(content)[start : start + _PIECE_BYTES]
    _postpone(stall, None)


def _postpone(stall: asyncio.Timeout, when: float | None) -> None:
    # A server may answer before it has read everything, and the upload then outlives its timeout.
    with contextlib.suppress(RuntimeError):
        stall.reschedule(when)


@lru_cache(maxsize=256)
def _url(origin: tuple[str, bytes], path: bytes) -> URL:
    return URL(f"{origin[0]}://{origin[1].decode()}{path.decode()}", encoded=True)


@lru_cache(maxsize=16)
def _timeout(connect: float | None, read: float | None) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=None, connect=connect, sock_read=read)


def _as_httpx(error: Exception) -> httpx.TransportError:
    kind = next(ours for theirs, ours in _AS_HTTPX if isinstance(error, theirs))
    # These quote the URL of the request or of the proxy, and either may hold a secret.
    if isinstance(error, TimeoutError | aiohttp.InvalidURL):
        return kind("")
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return kind(f"{error.status} {error.message}")
    return kind(error.message if isinstance(error, aiohttp.ClientResponseError) else str(error))
