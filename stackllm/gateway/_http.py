"""The gateway's two fronts, ASGI and an httpx transport, over one handler of HTTP requests."""

from __future__ import annotations

import asyncio
import ipaddress
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterator,
    Mapping,
    MutableMapping,
)
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from .._client.background_loop import UNWIND_SECONDS, Job
from .._transports._libraries import library_of, respond
from .._util.cancellation import wait_through_cancellation

if TYPE_CHECKING:
    import httpx

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]
Application = Callable[[Scope, Receive, Send], Awaitable[None]]

MAX_BODY_BYTES = 64 * 1024 * 1024
_SILENCE_SECONDS = 60
"""How long a caller may stop sending its body, or stop reading its reply."""
_MAX_UNREAD_BYTES = 64 * 1024


class Refusal(Exception):
    """The gateway's own answer to a request that it won't pass on."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(slots=True)
class Incoming:
    method: str
    path: str
    """Percent-decoded, and without the prefix that the gateway is mounted at."""
    query: str
    headers: Mapping[str, str]
    chunks: AsyncIterator[bytes]

    async def body(self) -> bytes:
        if (encoding := self.headers.get("content-encoding", "identity")) != "identity":
            raise Refusal(415, f"the body has content-encoding {encoding!r}; send it uncompressed")
        declared, size, chunks = self.headers.get("content-length", ""), 0, []
        if not (declared.isdecimal() and int(declared[:20]) > MAX_BODY_BYTES):
            async for chunk in self.chunks:
                chunks.append(chunk)
                if (size := size + len(chunk)) > MAX_BODY_BYTES:
                    break
            else:
                return b"".join(chunks)
        raise Refusal(413, f"the request's body is over {MAX_BODY_BYTES >> 20} MiB")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def refuse_foreign(headers: Mapping[str, str]) -> None:
    """Keep web pages away from a gateway that has no keys.

    A browser lets any page post to loopback, and DNS rebinding lets it read the reply too.
    """
    for name, prefix in (("host", "//"), ("origin", "")):
        if name in headers and not _is_local_url(prefix + headers[name]):
            raise Refusal(403, f"the {name} header isn't local, and this gateway has no keys")


@lru_cache(maxsize=16)
def _is_local_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return "@" not in parts.netloc and is_loopback(parts.hostname or "")
    except ValueError:
        return False


class Outlet:
    """Carries one reply from the task that writes it to the front that sends it.

    What is written between two reads goes out as one piece, so a burst of events costs one send.
    """

    def __init__(self) -> None:
        self.status: int | None = None
        self.headers: dict[str, str] = {}
        self.ended = False
        """Nothing more will be written."""
        self.room = _MAX_UNREAD_BYTES
        """Below zero, the writer must `await drain()`."""
        self._unread: list[bytes] = []
        self._readable: asyncio.Future[None] | None = None
        self._drained = asyncio.Event()

    def open(self, status: int, headers: dict[str, str]) -> None:
        self.status, self.headers = status, headers

    def write(self, data: bytes) -> None:
        self._unread.append(data)
        self.room -= len(data)
        if self._readable:
            self._wake_reader()

    async def drain(self) -> None:
        while self.room < 0:
            self._drained.clear()
            await self._drained.wait()

    def start(self, writing: Coroutine[Any, Any, None]) -> None:
        self.task = asyncio.create_task(writing)
        self.task.add_done_callback(self.end)

    def end(self, _: object = None) -> None:
        self.ended = True
        self._wake_reader()

    async def read(self) -> bytes:
        """All that was written since the last read. Empty only at the end."""
        while not (self._unread or self.ended):
            self._readable = asyncio.get_running_loop().create_future()
            await self._readable
        data, self._unread, self.room = b"".join(self._unread), [], _MAX_UNREAD_BYTES
        self._drained.set()
        if not data and self.task.done() and not self.task.cancelled():
            self.task.result()  # an exception that escaped the handler mustn't look like an end
        return data

    async def aclose(self) -> None:
        """Cancel the call if it is still running, and wait until it has released what it holds."""
        if not self.task.done():
            if not self.task.cancelling():  # a second cancellation would interrupt its cleanup
                self.task.cancel()
            await wait_through_cancellation([self.task], UNWIND_SECONDS)

    def _wake_reader(self) -> None:
        readable, self._readable = self._readable, None
        if readable and not readable.done():
            readable.set_result(None)


Handle = Callable[[Incoming, Outlet], Coroutine[Any, Any, None]]


async def serve_asgi(handle: Handle, scope: Scope, receive: Receive, send: Send) -> None:
    """Answer one HTTP request. A caller that disconnects cancels its call."""
    outlet = Outlet()
    watchers: list[asyncio.Task[None]] = []

    async def cancel_on_disconnect() -> None:
        if (await receive())["type"] == "http.disconnect":
            outlet.task.cancel()

    async def chunks() -> AsyncIterator[bytes]:
        while not watchers:
            try:
                async with asyncio.timeout(_SILENCE_SECONDS):
                    message = await receive()
            except TimeoutError:
                raise Refusal(408, "the request's body stopped arriving") from None
            if message["type"] == "http.disconnect":
                raise asyncio.CancelledError
            if not message.get("more_body"):
                watchers.append(asyncio.create_task(cancel_on_disconnect()))
            yield message.get("body", b"")

    path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
    query = scope.get("query_string", b"").decode("latin-1")
    outlet.start(
        handle(Incoming(scope["method"], path, query, _headers_in(scope), chunks()), outlet)
    )
    try:
        data = await outlet.read()
        if outlet.status is None:
            return  # the caller has left
        headers = [(name.encode(), value.encode()) for name, value in outlet.headers.items()]
        await send({"type": "http.response.start", "status": outlet.status, "headers": headers})
        while data and not outlet.ended:
            try:
                async with asyncio.timeout(_SILENCE_SECONDS):
                    await send({"type": "http.response.body", "body": data, "more_body": True})
            except TimeoutError:
                return  # or it would hold its connection to the service, and its reservation
            data = await outlet.read()
        if not outlet.task.cancelled():  # a reply that was cut short gets no clean end
            await send({"type": "http.response.body", "body": data + await outlet.read()})
    finally:
        for watcher in watchers:
            watcher.cancel()
        await outlet.aclose()


def _headers_in(scope: Scope) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in scope["headers"]:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]},{value}" if name in headers else value
    return headers


class Transport:
    """Answers a client of httpx or httpx2, sync or async, with no socket.

    Closing it closes nothing, since many clients may share it.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        chunks: Any = request.stream
        return await self._answer(request, aiter(chunks))

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        stream: Any = request.stream
        chunks, size = [], 0
        for chunk in stream:  # in the caller's thread, since reading it may block
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_BODY_BYTES:
                break

        async def replayed() -> AsyncIterator[bytes]:
            for chunk in chunks:
                yield chunk

        return Job(self._answer(request, replayed())).result()

    async def _answer(self, request: httpx.Request, chunks: AsyncIterator[bytes]) -> httpx.Response:
        url, outlet = request.url, Outlet()
        headers = dict(request.headers.items())
        incoming = Incoming(request.method, url.path, url.query.decode(), headers, chunks)
        outlet.start(self._handle(incoming, outlet))
        body = _Body(outlet, request)
        body.first = await body.read()
        assert outlet.status is not None
        return respond(request, outlet.status, outlet.headers, body)

    def close(self, *exc_info: object) -> None:
        pass

    async def aclose(self, *exc_info: object) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    async def __aenter__(self) -> Self:
        return self

    __exit__, __aexit__ = close, aclose


class _Body:
    """A reply's body, for a transport's client. Closing it before its end cancels the call."""

    def __init__(self, outlet: Outlet, request: httpx.Request) -> None:
        self.first = b""
        self._outlet, self._request = outlet, request

    async def read(self) -> bytes:
        request, outlet = self._request, self._outlet
        try:
            async with asyncio.timeout(request.extensions.get("timeout", {}).get("read")):
                data = await outlet.read()
        except BaseException as error:
            await outlet.aclose()
            if isinstance(error, TimeoutError):
                raise library_of(request).ReadTimeout("timed out", request=request) from None
            raise
        if not data and outlet.task.cancelled():
            raise library_of(request).ReadError("the call was cancelled", request=request)
        return data

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self.first
        while data := await self.read():
            yield data

    def __iter__(self) -> Iterator[bytes]:
        yield self.first
        if "content-length" not in self._outlet.headers:
            while data := Job(self.read()).result():
                yield data

    async def aclose(self) -> None:
        await self._outlet.aclose()

    def close(self) -> None:
        if not self._outlet.task.done():
            Job(self.aclose()).result()
