"""A streamed call, as an async or a plain iterator of its events."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Generic, Self

from .._records.events import Event, Sink
from .._records.messages import Message
from .._records.response import Parsed, Response
from .._util.cancellation import wait_through_cancellation
from .background_loop import UNWIND_SECONDS, Job, new_queue
from .partial_answer import PartialAnswer

Call = Callable[[Sink], Coroutine[Any, Any, Response[Parsed]]]


class StreamedCall(Generic[Parsed]):
    """Keeps `new_messages` up to date as events are sent, whether or not anyone reads them."""

    def __init__(self, call: Call[Parsed]) -> None:
        self._call = call
        self.new_messages: tuple[Message, ...] = ()
        # A turn is held here until all its calls have results, as every vendor requires.
        self._open_turn: list[Message] = []
        self._unanswered: set[str] = set()

    async def run(self, deliver: Callable[[Event], None]) -> Response[Parsed]:
        async def sink(event: Event) -> None:
            if event.type != "text_delta":
                self._record(event)
            deliver(event)

        try:
            response = await self._call(sink)
        except BaseException as error:
            # The error's list is fuller: ToolLoop adds the interrupted turn, with every result.
            kept = getattr(error, "new_messages", ())
            if isinstance(kept, tuple) and len(kept) >= len(self.new_messages):
                self.new_messages = kept
            raise
        self.new_messages = response.new_messages
        return response

    def _record(self, event: Event) -> None:
        if event.type == "turn_end" and event.response.problem is None:
            self._open_turn = list(event.response.new_messages)
            self._unanswered = {call.id for call in event.response.tool_calls}
        elif event.type == "tool_result":
            self._open_turn.append(event.result)
            self._unanswered.discard(event.call.id)
        if self._open_turn and not self._unanswered:
            self.new_messages += tuple(self._open_turn)
            self._open_turn = []


class Stream(Generic[Parsed]):
    """Runs a call in a task of its own and queues its events. Use it with `async with`.

    Entering waits for the first event or the end, so that an early error raises before a web
    handler has sent its 200. Leaving, from any task, cancels the call and waits for it.
    """

    def __init__(self, call: Call[Parsed]) -> None:
        self._call = StreamedCall(call)
        self._task: asyncio.Task[Response[Parsed]] | None = None
        # Unbounded: with a bound, a consumer that makes a call of its own can deadlock with a
        # limiter slot that this call holds. The limit on a reply's size still caps the memory.
        self._events: deque[Event] = deque()
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        if self._task is not None:
            raise RuntimeError("a stream runs once; call client.stream() again")
        self._task = asyncio.create_task(self._call.run(self._put))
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
        """Yield only the pieces of visible text."""
        async for event in self:
            if event.type == "text_delta":
                yield event.text

    async def partial(self) -> AsyncIterator[Any]:
        """Yield the JSON answer so far, as plain and unvalidated values, whenever it grows.

        Successive values share their finished parts, so copy one before changing it.
        """
        answer = PartialAnswer()
        async for event in self:
            for value in answer.read(event):
                yield value
        for value in answer.finish():
            yield value

    @property
    def new_messages(self) -> tuple[Message, ...]:
        """The turns finished so far, to append to the history, also after an error or a close."""
        return self._call.new_messages

    async def response(self) -> Response[Parsed]:
        """Wait for the end of the call. Events not yet read stay readable."""
        task = self._running()
        if not task.done():
            await asyncio.wait([task])
        if task.cancelled():
            raise RuntimeError("the stream was closed before its end, so it has no response")
        return task.result()

    async def aclose(self) -> None:
        """Cancel the call if it is still running, and wait for it to end."""
        if self._task is not None:
            self._task.add_done_callback(_mark_as_seen)
            if not self._task.cancelling():  # a second cancellation would interrupt its cleanup
                self._task.cancel()
            # When a browser disconnects, Starlette cancels this await too. The call must still
            # have unwound by the time that the handler's `finally` reads `new_messages`.
            await wait_through_cancellation([self._task], UNWIND_SECONDS)

    def _put(self, event: Event) -> None:
        if not self._events:
            self._changed.set()
        self._events.append(event)

    def _running(self) -> asyncio.Task[Response[Parsed]]:
        if self._task is None:
            raise RuntimeError("enter the stream first: `async with client.stream(...) as stream`")
        return self._task


def _mark_as_seen(task: asyncio.Task[Any]) -> None:
    """Retrieve the exception, so that asyncio doesn't log one that came after the reader left."""
    if not task.cancelled():
        task.exception()


class SyncStream(Generic[Parsed]):
    """`Stream`, for a `with` block and a `for` loop."""

    def __init__(self, call: Call[Parsed]) -> None:
        self._call = StreamedCall(call)
        self._job: Job[Response[Parsed]] | None = None
        self._queue = new_queue()  # holds the events, and then None for the end
        self._first: Event | None = None

    def __enter__(self) -> Self:
        if self._job is not None:
            raise RuntimeError("a stream runs once; call client.stream() again")
        self._job = Job(self._call.run(self._queue.put), lambda: self._queue.put(None))
        try:
            self._first = next(self, None)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        job = self._running()
        job.check_process()
        event: Event | None = self._first or self._queue.get()
        self._first = None
        if event is None:
            self._queue.put(None)  # so that the next read ends too
            job.result()
            raise StopIteration
        return event

    def text(self) -> Iterator[str]:
        """Yield only the pieces of visible text."""
        return (event.text for event in self if event.type == "text_delta")

    def partial(self) -> Iterator[Any]:
        """See `Stream.partial`."""
        answer = PartialAnswer()
        for event in self:
            yield from answer.read(event)
        yield from answer.finish()

    @property
    def new_messages(self) -> tuple[Message, ...]:
        """See `Stream.new_messages`."""
        return self._call.new_messages

    def response(self) -> Response[Parsed]:
        """Wait for the end of the call. Events not yet read stay readable."""
        return self._running().result()

    def close(self) -> None:
        """Cancel the call if it is still running, and wait for it to end."""
        if self._job is not None:
            self._job.cancel()

    def _running(self) -> Job[Response[Parsed]]:
        if self._job is None:
            raise RuntimeError("enter the stream first: `with client.stream(...) as stream`")
        return self._job
