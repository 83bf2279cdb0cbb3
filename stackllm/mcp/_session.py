"""A server's connection within one event loop, opened again whenever it is lost."""

import asyncio
import atexit
import contextlib
import contextvars
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import anyio
import httpx2
from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from .._util.cancellation import wait_through_cancellation

Transport = AbstractAsyncContextManager[Any]
"""One of the SDK's transports, which gives a read stream and a write stream."""

EXIT_SECONDS = 8
"""The longest wait for a child to end. The SDK waits 2 s each after EOF, SIGTERM and SIGKILL."""


class Connection:
    """Holds the SDK's client open in a task of its own.

    The SDK's contexts must be left by the task that entered them, but a connection is opened by
    one call, shared by many, and closed by another.
    """

    def __init__(self, transport: Callable[[], Transport], connect_timeout: float) -> None:
        self.is_open = True
        """False once it has failed, or either side has closed it."""
        self._client: Client | None = None
        self._failure = "it closed the connection"
        self._settled = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + connect_timeout)
        # An empty context, or the task would keep the first call's span as its parent for ever.
        self.task = asyncio.create_task(
            self._hold(transport, connect_timeout), context=contextvars.Context()
        )
        self._pid = os.getpid()
        atexit.register(self._close_at_exit)
        self.task.add_done_callback(lambda _: atexit.unregister(self._close_at_exit))

    async def client(self) -> Client:
        """Wait until it has connected. Raises ConnectionError if it can't."""
        await self._settled.wait()
        if self._client is None:
            raise ConnectionError(self._failure)
        return self._client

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
        try:
            with self._scope:
                async with Client(self._watched(transport()), cache=None) as client:
                    self._scope.deadline = float("inf")
                    self._client = client
                    self._settled.set()
                    await anyio.sleep_forever()
            if self.is_open:
                self._failure = f"it didn't answer within {connect_timeout:g} s"
        except Exception as error:
            self._failure = describe(error)
        finally:
            self.is_open, self._client = False, None
            self._settled.set()

    @contextlib.asynccontextmanager
    async def _watched(self, transport: Transport) -> AsyncIterator[Any]:
        """Notice a server that dies while idle, so that the next tool call isn't lost to it."""
        forward, received = anyio.create_memory_object_stream[Any]()

        async def relay(source: Any) -> None:
            with forward, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in source:
                    await forward.send(message)
                self.is_open = False

        with forward, received:
            async with transport as (read, write), anyio.create_task_group() as tasks:
                tasks.start_soon(relay, read)
                yield received, write
                tasks.cancel_scope.cancel()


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


_T = TypeVar("_T")
_MAX_PAGES = 1000
_REFRESH_WAIT = 2.0
"""Seconds that a call waits for a fresh list of tools, when there is an earlier one to use."""

_log = logging.getLogger("stackllm")


class Session:
    """Lists and calls a server's tools. It connects whenever it has no open connection."""

    def __init__(
        self, label: str, transport: Callable[[], Transport], timeout: float, connect_timeout: float
    ) -> None:
        self._label, self._transport = label, transport
        self._timeout, self._connect_timeout = timeout, connect_timeout
        self._connection: Connection | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._listing: asyncio.Task[str | None] | None = None
        self._tools: list[types.Tool] | None = None

    async def tools(self) -> list[types.Tool]:
        """The server's tools as they are now, or as they last were if it is busy or down.

        Concurrent calls share one request. Raises ConnectionError if it has never answered.
        """
        if self._listing is None or self._listing.done():
            self._listing = self._track(asyncio.create_task(self._refresh()))
        listing = self._listing
        await asyncio.wait([listing], timeout=None if self._tools is None else _REFRESH_WAIT)
        if self._tools is None:
            raise ConnectionError("it was closed" if listing.cancelled() else listing.result())
        return self._tools

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """Call a tool. The call is sent again only if the server refused its expired session."""
        return await self._request(
            lambda client: client.call_tool(name, arguments, self._timeout), SessionNotFoundError
        )

    async def aclose(self) -> None:
        if self._listing:
            self._listing.cancel()
        if self._connection:
            self._connection.close()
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
            async with asyncio.timeout(self._connect_timeout):
                page = await client.list_tools(cursor=cursor)
            tools += page.tools
            if not (cursor := page.next_cursor):
                return tools
        raise ConnectionError(f"its list of tools goes on past {_MAX_PAGES} pages")

    async def _request(
        self,
        send: Callable[[Client], Awaitable[_T]],
        repeat_after: type[MCPError] | tuple[type[MCPError], ...],
    ) -> _T:
        """Await `send(client)`. After a `repeat_after` error, repeat it on a new connection."""
        connection = self._connect()
        try:
            return await send(await connection.client())
        except repeat_after:
            connection.close()
        return await send(await self._connect().client())

    def _connect(self) -> Connection:
        if self._connection is None or not self._connection.is_open:
            if self._connection:
                self._connection.close()
            self._connection = Connection(self._transport, self._connect_timeout)
            self._track(self._connection.task)
        return self._connection

    def _track(self, task: asyncio.Task[_T]) -> asyncio.Task[_T]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
