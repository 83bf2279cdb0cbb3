"""One session with an MCP server, from connecting to closing."""

import asyncio
import atexit
import contextlib
import contextvars
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio
import httpx2
from mcp import Client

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
