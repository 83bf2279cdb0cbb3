"""A streamed call, as a plain iterator of its events."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Generic, Self

from .._records.events import Event
from .._records.messages import Message
from .._records.response import Parsed, Response
from .background_loop import Job, new_queue
from .partial_answer import PartialAnswer
from .streamed_call import Call, StreamedCall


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
