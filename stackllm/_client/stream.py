"""A streamed call, as an async iterator of its events."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, Generic, Self

from .._records.events import Event, Sink
from .._records.response import Parsed, Response


class Stream(Generic[Parsed]):
    """Runs a call in a task of its own and queues its events. Use it with `async with`.

    Entering waits for the first event or the end, so that an early error raises before a web
    handler has sent its 200. Leaving, from any task, cancels the call and waits for it.
    """

    def __init__(self, call: Callable[[Sink], Coroutine[Any, Any, Response[Parsed]]]) -> None:
        self._call = call
        self._task: asyncio.Task[Response[Parsed]] | None = None
        # Unbounded: with a bound, a consumer that makes a call of its own can deadlock with a
        # limiter slot that this call holds. The reply size limit bounds it all the same.
        self._events: deque[Event] = deque()
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        if self._task is not None:
            raise RuntimeError("a stream runs once; call client.stream() again")
        self._task = asyncio.create_task(self._call(self._put))
        self._task.add_done_callback(lambda _: self._changed.set())
        try:
            await self._changed.wait()
            if not self._events:
                self._task.result()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._events:
            if self._running().done():
                await self.response()
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        return self._events.popleft()

    async def text(self) -> AsyncIterator[str]:
        """Only the pieces of visible text."""
        async for event in self:
            if event.type == "text_delta":
                yield event.text

    async def response(self) -> Response[Parsed]:
        """Wait for the end of the call. Events not yet read stay readable."""
        task = self._running()
        if not task.done():
            await asyncio.wait([task])
        if task.cancelled():
            raise RuntimeError("the stream was closed before its end, so it has no response")
        return task.result()

    async def aclose(self) -> None:
        if self._task is not None:
            self._task.add_done_callback(_mark_as_seen)
            if self._task.cancel():
                await asyncio.wait([self._task])

    async def _put(self, event: Event) -> None:
        if not self._events:
            self._changed.set()
        self._events.append(event)

    def _running(self) -> asyncio.Task[Response[Parsed]]:
        if self._task is None:
            raise RuntimeError("enter the stream first: `async with client.stream(...) as stream`")
        return self._task


def _mark_as_seen(task: asyncio.Task[Any]) -> None:
    """Whoever leaves early has no use for a later error, and asyncio would log it as lost."""
    if not task.cancelled():
        task.exception()
