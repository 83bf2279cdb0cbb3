"""A server's connection within one event loop, opened again whenever it is lost."""

import asyncio
import atexit
import codecs
import contextlib
import contextvars
import encodings.utf_8
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, NoReturn, TypeVar

import anyio
import httpx2
from mcp import Client, types
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import (
    ConnectionClosedError,
    MCPError,
    RequestTimeoutError,
    SessionNotFoundError,
)

from .._util.cancellation import wait_through_cancellation

_T = TypeVar("_T")
Transport = AbstractAsyncContextManager[Any]
"""One of the SDK's transports, which gives a read stream and a write stream."""

EXIT_SECONDS = 8
"""The longest wait for a child to end. The SDK waits 2 s each after EOF, SIGTERM and SIGKILL."""

_NOTICE = "notifications/tools/list_changed"
MAX_REPLY_BYTES = 32 * 2**20
BOUNDED_UTF8 = "stackllm_mcp_bounded_utf8"
"""UTF-8 that refuses a line over `MAX_REPLY_BYTES`.

The SDK reads a child's output with no limit on a line, and the encoding is its one hook before it
buffers the text.
"""

_connection: "contextvars.ContextVar[Connection]" = contextvars.ContextVar("connection")
"""The connection that a task serves. The SDK's own tasks inherit it."""


def refuse_reply() -> NoReturn:
    """End the connection whose transport is reading a reply that is too large."""
    connection = _connection.get()
    connection.failure = f"its reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB"
    connection.close()
    raise ConnectionError(connection.failure)


class _BoundedLines(encodings.utf_8.IncrementalDecoder):
    _line = 0

    def decode(self, input: Any, final: bool = False) -> str:
        end = input.rfind(b"\n")
        self._line = self._line + len(input) if end < 0 else len(input) - end
        if self._line > MAX_REPLY_BYTES:
            refuse_reply()
        return super().decode(input, final)


def _find_codec(name: str) -> codecs.CodecInfo | None:
    if name != BOUNDED_UTF8:
        return None
    utf8 = codecs.lookup("utf-8")
    return codecs.CodecInfo(utf8.encode, utf8.decode, incrementaldecoder=_BoundedLines)


codecs.register(_find_codec)


class Connection:
    """Holds the SDK's client open in a task of its own.

    The SDK's contexts must be left by the task that entered them, but a connection is opened by
    one call, shared by many, and closed by another.
    """

    def __init__(
        self,
        transport: Callable[[], Transport],
        connect_timeout: float,
        on_notice: Callable[[], None],
    ) -> None:
        self.is_open = True
        """False once it has failed, or either side has closed it."""
        self.client: Client | None = None
        self.failure: str | None = None
        self._on_notice, self._users = on_notice, 0
        self._settled = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + connect_timeout)
        # An empty context, or the task would keep the first call's span as its parent for ever.
        self.task = asyncio.create_task(
            self._hold(transport, connect_timeout), context=contextvars.Context()
        )
        self._pid = os.getpid()
        atexit.register(self._close_at_exit)
        self.task.add_done_callback(lambda _: atexit.unregister(self._close_at_exit))

    async def request(self, send: Callable[[Client], Awaitable[_T]]) -> _T:
        """Await `send(client)` once it has connected. Raises ConnectionError if it can't."""
        self._users += 1
        try:
            await self._settled.wait()
            if self.client is None:
                raise ConnectionError(self.failure or "it closed the connection")
            return await send(self.client)
        except ConnectionClosedError:
            if self.failure:
                raise ConnectionClosedError(types.CONNECTION_CLOSED, self.failure) from None
            raise
        finally:
            self._users -= 1
            if not self.is_open:
                self.retire()

    def retire(self) -> None:
        """Take no more requests, and close once those in flight have ended."""
        self.is_open = False
        if not self._users:
            self.close()

    def close(self) -> None:
        """Begin closing. `task` ends once any child process has gone."""
        self.is_open = False
        self._scope.cancel()  # the SDK shields its cleanup from this, but not from task.cancel()

    def _close_at_exit(self) -> None:
        """End the child of a `SyncClient` that was never closed.

        This runs before that client's own exit hook, which would finalise the SDK's generators
        from the wrong task.
        """
        loop = self.task.get_loop()
        if self._pid == os.getpid() and loop.is_running():
            loop.call_soon_threadsafe(self.close)
            closed = asyncio.run_coroutine_threadsafe(asyncio.wait([self.task]), loop)
            with contextlib.suppress(TimeoutError):
                closed.result(EXIT_SECONDS)

    async def _hold(self, transport: Callable[[], Transport], connect_timeout: float) -> None:
        _connection.set(self)
        try:
            with self._scope:
                async with Client(self._watched(transport()), cache=None) as client:
                    self._scope.deadline = float("inf")
                    self.client = client
                    self._settled.set()
                    await _subscribe(client)
                    await anyio.sleep_forever()
            if self.is_open:
                self.failure = f"it didn't answer within {connect_timeout:g} s"
        except Exception as error:
            self.failure = self.failure or describe(error)
        finally:
            self.is_open, self.client = False, None
            self._settled.set()

    @contextlib.asynccontextmanager
    async def _watched(self, transport: Transport) -> AsyncIterator[Any]:
        """Notice a server that dies while idle, so that the next tool call isn't lost to it.

        It also reports a change to the tools, before the SDK sees any message that follows it.
        """
        forward, received = anyio.create_memory_object_stream[Any]()

        async def relay(source: Any) -> None:
            with forward, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in source:
                    if getattr(getattr(message, "message", None), "method", None) == _NOTICE:
                        self._on_notice()
                    await forward.send(message)
                self.is_open = False

        with forward, received:
            async with transport as (read, write), anyio.create_task_group() as tasks:
                tasks.start_soon(relay, read)
                yield received, write
                tasks.cancel_scope.cancel()


def _announces_changes(client: Client) -> bool:
    tools = client.server_capabilities.tools
    return bool(tools and tools.list_changed)


async def _subscribe(client: Client) -> None:
    """Ask for notices, which newer versions of the protocol send only to a subscriber."""
    if _announces_changes(client):
        # Without a subscription, the list is still fetched at each call and after each tool.
        with contextlib.suppress(ListenNotSupportedError, SubscriptionLost, MCPError, TimeoutError):
            async with client.listen(tools_list_changed=True) as notices:
                async for _ in notices:
                    pass


def describe(error: BaseException) -> str:
    """The error's cause as text. An HTTP error isn't passed on, since it holds secret headers."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error.__cause__, httpx2.HTTPError):
        error = error.__cause__
    if isinstance(error, httpx2.HTTPStatusError):
        return f"it answered HTTP {error.response.status_code}"
    if isinstance(error, httpx2.LocalProtocolError):  # its message quotes the header's value
        return "a header has a character that HTTP doesn't allow"
    return f"{type(error).__name__}: {str(error)!r}"


_MAX_PAGES = 1000
_REFRESH_WAIT = 2.0
"""Seconds that a call waits for a fresh list of tools, when there is an earlier one to use."""
_PROBE_SECONDS = 2.0
"""After a call has timed out, a server that can't list its tools in this time is hung."""

_log = logging.getLogger("stackllm")


class Session:
    """Lists and calls a server's tools. It connects whenever it has no open connection."""

    def __init__(
        self,
        label: str,
        transport: Callable[[], Transport],
        timeout: float,
        connect_timeout: float,
        on_notice: Callable[[], None],
    ) -> None:
        self._label, self._transport, self._on_notice = label, transport, on_notice
        self._timeout, self._connect_timeout = timeout, connect_timeout
        self._connections: list[Connection] = []
        """The one in use is last. Any others have requests in flight, or are closing."""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._listing: asyncio.Task[str | None] | None = None
        self._tools: list[types.Tool] | None = None
        self._has_failed = False

    async def tools(self, *, optional: bool) -> list[types.Tool]:
        """The server's tools as they are now, or as they last were if it is busy or down.

        Concurrent calls share one request. Raises ConnectionError if it has never answered.
        Only the first call waits long for an `optional` server.
        """
        can_go_on = self._tools is not None or (optional and self._has_failed)
        if self._listing is None or self._listing.done():
            self._listing = self._track(asyncio.create_task(self._refresh()))
        listing = self._listing
        await asyncio.wait([listing], timeout=_REFRESH_WAIT if can_go_on else None)
        if self._tools is not None:
            return self._tools
        self._has_failed = True
        if not listing.done():
            raise ConnectionError("it hasn't answered yet")
        raise ConnectionError("it was closed" if listing.cancelled() else listing.result())

    async def instructions(self) -> str | None:
        async def read(client: Client) -> str | None:
            return client.instructions

        return await self._request(read, ())

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """Call a tool. The call is sent again only if the server refused its expired session."""

        async def send(client: Client) -> types.CallToolResult:
            try:
                result = await client.call_tool(name, arguments, self._timeout)
            except RequestTimeoutError:
                if await _is_hung(client):
                    _log.warning("%s no longer answers, so it is replaced", self._label)
                    self._retire(client)
                raise
            if _announces_changes(client):
                self._on_notice()  # a notice travels apart from the result, and may arrive later
            return result

        return await self._request(send, SessionNotFoundError)

    async def aclose(self) -> None:
        if self._listing:
            self._listing.cancel()
        for connection in self._connections:
            connection.close()
        # If a cancellation ended this wait, the loop could close before the child is killed.
        await wait_through_cancellation(self._tasks, EXIT_SECONDS)

    async def _refresh(self) -> str | None:
        """Fetch the list of tools. Returns why that failed, if it did."""
        # A connection from an earlier call may have gone stale, and listing is safe to repeat.
        stale = () if self._tools is None else (SessionNotFoundError, ConnectionClosedError)
        try:
            self._tools = await self._request(self._all_pages, stale)
        except (MCPError, OSError, ValueError) as error:
            why = str(error) if type(error) is ConnectionError else describe(error)
            if self._tools is not None:
                _log.warning(
                    "%s didn't list its tools, so the last list is used: %s", self._label, why
                )
            return why
        return None

    async def _all_pages(self, client: Client) -> list[types.Tool]:
        tools: list[types.Tool] = []
        cursor = None
        for _ in range(_MAX_PAGES):
            try:
                async with asyncio.timeout(self._connect_timeout):
                    page = await client.list_tools(cursor=cursor)
            except MCPError as error:
                if cursor == "" and error.code == types.INVALID_PARAMS:
                    return tools
                raise
            # "" is a cursor like any other, but some servers end with it, and then refuse
            # it or start over.
            if cursor == "" and page.tools and page.tools[0] in tools:
                return tools
            tools += page.tools
            if page.next_cursor in (None, cursor):
                return tools
            cursor = page.next_cursor
        raise ConnectionError(f"its list of tools goes on past {_MAX_PAGES} pages")

    async def _request(
        self,
        send: Callable[[Client], Awaitable[_T]],
        repeat_after: type[MCPError] | tuple[type[MCPError], ...],
    ) -> _T:
        """Await `send(client)`. After a `repeat_after` error, repeat it on a new connection."""
        connection = self._connect()
        try:
            return await connection.request(send)
        except repeat_after:
            connection.close()
        return await self._connect().request(send)

    def _connect(self) -> Connection:
        if not (self._connections and self._connections[-1].is_open):
            self._connections = [old for old in self._connections if not old.task.done()]
            for old in self._connections:
                old.retire()
            new = Connection(self._transport, self._connect_timeout, self._on_notice)
            self._connections.append(new)
            self._track(new.task)
        return self._connections[-1]

    def _retire(self, client: Client) -> None:
        for connection in self._connections:
            if connection.client is client:
                connection.retire()

    def _track(self, task: asyncio.Task[_T]) -> asyncio.Task[_T]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


async def _is_hung(client: Client) -> bool:
    with contextlib.suppress(MCPError, ValueError):  # any answer is a sign of life
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await client.list_tools()
        except TimeoutError:
            return True
    return False
