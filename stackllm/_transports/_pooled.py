"""The default transport: a stack of one-connection httpx pools.

httpx's pool scans all of its connections for every request, so its cost is quadratic in the
concurrency. Taking the last-used of many small pools is constant, and since each is still httpx's
own transport, respx intercepts it.
"""

import os
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import httpx

from .._errors import InvalidRequestError
from .._loop_local import LoopLocal
from ._proxies import proxy_for

_KEEP_ALIVE_SECONDS = 30.0
_ONE = httpx.Limits(max_connections=1, keepalive_expiry=_KEEP_ALIVE_SECONDS)
_Origin = tuple[bytes, bytes, int | None]


@dataclass
class _Host:
    proxy: str | None
    idle: deque[tuple[float, httpx.AsyncHTTPTransport]] = field(default_factory=deque)
    """With the time of its last use, the oldest first."""
    closed: bool = False


class PooledTransport(httpx.AsyncBaseTransport):
    def __init__(self, ca_file: str | os.PathLike[str] | None, proxy: str | None) -> None:
        self._ca_file = ca_file
        self._proxy = proxy
        self._hosts = LoopLocal[dict[_Origin, _Host]](dict, _close_all)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url, hosts = request.url, await self._hosts.get()
        origin = (url.raw_scheme, url.raw_host, url.port)
        if (host := hosts.get(origin)) is None:
            host = hosts[origin] = _Host(self._proxy or proxy_for(url))
        while host.idle and host.idle[0][0] < time.monotonic() - _KEEP_ALIVE_SECONDS:
            await host.idle.popleft()[1].aclose()
        connection = host.idle.pop()[1] if host.idle else self._connect(url, host.proxy)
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

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._ca_file, self._proxy)

    def _connect(self, url: httpx.URL, proxy: str | None) -> httpx.AsyncHTTPTransport:
        context = self._trusted if url.scheme == "https" else self._unused
        try:
            return httpx.AsyncHTTPTransport(verify=context, limits=_ONE, proxy=proxy)
        except (ValueError, ImportError, httpx.InvalidURL):
            pass  # httpx's message quotes the proxy's URL, which may hold a password
        raise InvalidRequestError(
            "the proxy can't be used: it must be an http:// or https:// URL, or socks5:// with "
            "httpx[socks] installed; check proxy=, HTTPS_PROXY, HTTP_PROXY and ALL_PROXY"
        )

    @cached_property
    def _trusted(self) -> ssl.SSLContext:
        """Loading certificates takes tens of milliseconds, so all connections share the result."""
        try:
            if self._ca_file is None:
                return httpx.create_ssl_context()
            return ssl.create_default_context(cafile=self._ca_file)
        except OSError as error:
            source = self._ca_file or "SSL_CERT_FILE"
            raise InvalidRequestError(f"can't load certificates from {source}: {error}") from None

    @cached_property
    def _unused(self) -> ssl.SSLContext:
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class _Lease(httpx.AsyncByteStream):
    """A reply's body. Closing it returns the connection if the body was read to its end."""

    def __init__(
        self, body: httpx.AsyncByteStream, connection: httpx.AsyncHTTPTransport, host: _Host
    ) -> None:
        self._body = body
        self._chunks = aiter(body)
        self._connection = connection
        self._host = host
        self._finished = False

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        try:
            return await anext(self._chunks)
        except StopAsyncIteration:
            self._finished = True
            raise

    async def aclose(self) -> None:
        reusable = False
        try:
            await self._body.aclose()
            reusable = self._finished and not self._host.closed
        finally:
            if reusable:
                self._host.idle.append((time.monotonic(), self._connection))
            else:
                await self._connection.aclose()


async def _close_all(hosts: dict[_Origin, _Host]) -> None:
    for host in list(hosts.values()):
        host.closed = True
        while host.idle:
            await host.idle.pop()[1].aclose()
