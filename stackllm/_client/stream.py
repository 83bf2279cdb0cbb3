"""A streamed call, as an async or a plain iterator of its events."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from decimal import Decimal
from typing import Any, Generic, Self

from .._records.call_state import CallState
from .._records.errors import InvalidRequestError
from .._records.events import Event, HeldTurn, Sink
from .._records.messages import AssistantMessage, Message, UserMessage
from .._records.response import Parsed, Response
from .._records.tokens import Tokens
from .._util.cancellation import wait_through_cancellation
from .background_loop import UNWIND_SECONDS, Job, new_queue
from .partial_answer import PartialAnswer

Call = Callable[[Sink, CallState], Coroutine[Any, Any, Response[Parsed]]]
Steering = str | UserMessage | Mapping[str, Any]


class _StreamedCall(Generic[Parsed]):
    """What `Stream` and `SyncStream` share: steering the call, and what it has done so far."""

    def __init__(self, call: Call[Parsed]) -> None:
        self._call, self._state, self._held = call, CallState(), HeldTurn()
        self._messages: list[Message] = []
        self._tokens = Tokens()
        # A turn is held here until all its calls have results, as every vendor requires. The last
        # answer stays until the call returns, since an outer layer may still veto it.
        self._open_turn: list[Message] = []
        self._unanswered: set[str] = set()
        self._text: list[str] = []

    @property
    def new_messages(self) -> tuple[Message, ...]:
        """The turns finished so far, to append to the history, also after an error or a close."""
        return tuple(self._messages)

    @property
    def total_tokens(self) -> Tokens:
        """What the call used, once it has ended in any way. Until then, its finished turns."""
        return self._tokens

    @property
    def total_cost(self) -> Decimal | None:
        """The same in dollars, from the `Cost` layer."""
        return self._tokens.cost

    def send(self, message: Steering) -> None:
        """Add a user message before `ToolLoop`'s next model turn.

        An answer that would have been final gets one more turn. If no turn can follow, the message
        ends `new_messages`, unanswered. Raises RuntimeError if the call has already ended.
        """
        if isinstance(message, str):
            message = UserMessage(content=message)
        message = UserMessage.parse(message, "message")
        if not message.text.strip() and all(block.type == "text" for block in message.blocks):
            raise InvalidRequestError("the message is empty")
        self._state.send(message)

    def stop(self) -> None:
        """End the call after this turn's tools, with a history that can be sent again."""
        self._state.stopping = True

    async def _run(self, deliver: Callable[[Event], None]) -> Response[Parsed]:
        async def sink(event: Event) -> None:
            if event.type == "text_delta":
                self._text.append(event.text)
            else:
                self._record(event)
            deliver(event)

        try:
            response = await self._call(sink, self._state)
        except BaseException as error:
            self._record_failure(error)
            raise
        finally:
            self._text.clear()
        if late := self._state.close():
            response = response.replace(later_messages=late)
        self._messages, self._tokens = list(response.new_messages), response.total_tokens
        return response

    def _record(self, event: Event) -> None:
        if event.type == "turn_discarded":
            self._text.clear()
        elif event.type == "turn_end":
            turn = event.response
            self._tokens += turn.total_tokens
            self._open_turn += turn.new_messages
            self._unanswered = {call.id for call in turn.tool_calls}
            if turn.message.tool_calls or turn.paused:
                self._text.clear()
        elif event.type == "tool_result":
            self._unanswered.discard(event.call.id)
            self._finish_turn(event.result)
        elif event.type == "steered":
            self._text.clear()
            self._finish_turn(event.message)

    def _finish_turn(self, message: Message) -> None:
        self._open_turn.append(message)
        if not self._unanswered:
            self._messages += self._open_turn
            self._open_turn = []

    def _record_failure(self, error: BaseException) -> None:
        # The error's messages replace ours: they have the interrupted turn, and no vetoed one.
        if (kept := getattr(error, "new_messages", ())) and isinstance(kept, tuple):
            self._messages = list(kept)
        if isinstance(tokens := getattr(error, "total_tokens", None), Tokens):
            self._tokens = tokens
        was_left = isinstance(error, asyncio.CancelledError) and not self._state.provisional
        text = "".join(self._text) if was_left else ""
        if text.strip() and not (self._messages and self._messages[-1].text == text):
            self._messages.append(AssistantMessage(content=text))
        if late := self._state.close():
            self._messages += late
            if isinstance(kept, tuple):
                vars(error)["new_messages"] = (*kept, *late)

    def _text_after(self, event: Event | None) -> str:
        """The text that can be shown after `event`, or for None after the call's successful end."""
        if event is not None and not self._state.provisional:
            return event.text if event.type == "text_delta" else ""
        events = self._held.release() if event is None else self._held.feed(event)
        return "".join([each.text for each in events if each.type == "text_delta"])


class Stream(_StreamedCall[Parsed]):
    """Runs a call in a task of its own and queues its events. Use it with `async with`.

    Entering waits for the first event or the end, so that an early error raises before a web
    handler has sent its 200. Leaving, from any task, cancels the call and waits for it.
    """

    def __init__(self, call: Call[Parsed]) -> None:
        super().__init__(call)
        self._task: asyncio.Task[Response[Parsed]] | None = None
        # Unbounded: with a bound, a consumer that makes a call of its own can deadlock with a
        # limiter slot that this call holds. The limit on a reply's size still caps the memory.
        self._events: deque[Event] = deque()
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        if self._task is not None:
            raise RuntimeError("a stream runs once; call client.stream() again")
        self._task = asyncio.create_task(self._run(self._put))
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
        """Yield only the visible text. Under `Reask`, a turn's text comes once it is kept."""
        async for event in self:
            if text := self._text_after(event):
                yield text
        if text := self._text_after(None):
            yield text

    async def partial(self) -> AsyncIterator[Any]:
        """Yield the JSON answer so far, as plain and unvalidated values, whenever it grows.

        A string appears as far as it has come, and a number or a key once it is whole. Reasoning
        tags, prose and code fences before the answer are skipped, and it starts over after a tool
        turn or a discarded one. A very large answer updates less often than at every delta.

        Successive values share their finished parts, so copy one before changing it.
        """
        answer = PartialAnswer()
        async for event in self:
            for value in answer.read(event):
                yield value
        for value in answer.finish():
            yield value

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


class SyncStream(_StreamedCall[Parsed]):
    """`Stream`, for a `with` block and a `for` loop."""

    def __init__(self, call: Call[Parsed]) -> None:
        super().__init__(call)
        self._job: Job[Response[Parsed]] | None = None
        self._queue = new_queue()  # holds the events, and then None for the end
        self._first: Event | None = None

    def __enter__(self) -> Self:
        if self._job is not None:
            raise RuntimeError("a stream runs once; call client.stream() again")
        self._job = Job(self._run(self._queue.put), lambda: self._queue.put(None))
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
        """See `Stream.text`."""
        for event in self:
            if text := self._text_after(event):
                yield text
        if text := self._text_after(None):
            yield text

    def partial(self) -> Iterator[Any]:
        """See `Stream.partial`."""
        answer = PartialAnswer()
        for event in self:
            yield from answer.read(event)
        yield from answer.finish()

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
