"""A server's connection within one event loop, opened again whenever it is lost."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from .._util.cancellation import wait_through_cancellation
from ._connection import EXIT_SECONDS, Connection, Transport, describe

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
