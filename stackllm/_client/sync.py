"""The sync client: the async one, run on a background loop, so that layers exist once."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator, Mapping
from queue import SimpleQueue
from typing import Any, Generic, Self, Unpack

from .._chain import Layer
from .._records.config import ConfigLike, RuntimeConfig
from .._records.events import Event, Sink
from .._records.messages import Messages
from .._records.response import Parsed, Response
from .._records.tools import ToolChoice, Tools
from .._stack import Stack
from ..providers import Provider
from .background_loop import Job, run_calling_back
from .client import CallOptions, Client, refuse_new_layers
from .map_runner import Input, MapRunner, Outcome, Progress, reporter


class SyncStream(Generic[Parsed]):
    """`Stream`, for a `with` block and a `for` loop."""

    def __init__(self, call: Callable[[Sink], Coroutine[Any, Any, Response[Parsed]]]) -> None:
        self._call = call
        self._job: Job[Response[Parsed]] | None = None
        self._queue: SimpleQueue[Event | None] = SimpleQueue()
        self._first: Event | None = None

    def __enter__(self) -> Self:
        if self._job is not None:
            raise RuntimeError("a stream runs once; call client.stream() again")
        self._job = Job(self._call(self._put))
        self._job.future.add_done_callback(lambda _: self._queue.put(None))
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
        event, self._first = self._first or self._queue.get(), None
        if event is None:
            self._queue.put(None)  # for whoever asks again
            job.result()
            raise StopIteration
        return event

    def text(self) -> Iterator[str]:
        """Only the pieces of visible text."""
        return (event.text for event in self if event.type == "text_delta")

    def response(self) -> Response[Parsed]:
        """Wait for the end of the call. Events not yet read stay readable."""
        return self._running().result()

    def close(self) -> None:
        if self._job is not None:
            self._job.cancel()

    async def _put(self, event: Event) -> None:
        self._queue.put(event)

    def _running(self) -> Job[Response[Parsed]]:
        if self._job is None:
            raise RuntimeError("enter the stream first: `with client.stream(...) as stream`")
        return self._job


class SyncClient:
    """`Client` for code that isn't async. It takes the same layers, and threads can share it."""

    def __init__(
        self,
        provider: Provider,
        *,
        layers: Iterable[Layer] | None = None,
        config: ConfigLike | None = None,
    ) -> None:
        self._client = Client(provider, layers=layers, config=config)

    @property
    def provider(self) -> Provider:
        return self._client.provider

    @property
    def layers(self) -> Stack:
        return self._client.layers

    @layers.setter
    def layers(self, layers: Iterable[Layer]) -> None:
        refuse_new_layers(self)

    @property
    def config(self) -> RuntimeConfig:
        return self._client.config

    def complete(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: type[Parsed] | Mapping[str, Any] | None = None,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        *,
        on_event: Callable[[Event], object] | None = None,
        **options: Unpack[CallOptions],
    ) -> Response[Parsed]:
        """See `Client.complete`. A plain `on_event` runs in this thread, so it may block."""
        arguments = (messages, tools, config, response_schema, tool_choice)
        if on_event is None or inspect.iscoroutinefunction(on_event):
            return Job(self._client.complete(*arguments, on_event=on_event, **options)).result()
        return run_calling_back(
            lambda sink: self._client.complete(*arguments, on_event=sink, **options), on_event
        )

    def stream(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: type[Parsed] | Mapping[str, Any] | None = None,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        **options: Unpack[CallOptions],
    ) -> SyncStream[Parsed]:
        """The same call as `complete()`, as events: `with client.stream(...) as stream`."""
        arguments = (messages, tools, config, response_schema, tool_choice)
        return SyncStream(lambda sink: self._client.complete(*arguments, on_event=sink, **options))

    def map(
        self,
        inputs: Iterable[Input],
        *,
        concurrency: int = 8,
        progress: Progress = False,
        **shared: Any,
    ) -> Generator[Outcome]:
        """See `Client.map`. Inputs are read in this thread, so a database cursor will do."""
        batch = MapRunner(self._client.complete, inputs, concurrency, shared)
        pending: deque[Job[Outcome]] = deque()

        def deliver(keep: int) -> Iterator[Outcome]:
            while len(pending) > keep or (pending and pending[0].future.done()):
                report(outcome := pending.popleft().result())
                yield outcome

        try:
            with reporter(progress, inputs) as report:
                try:
                    for item in inputs:
                        pending.append(Job(batch.run(item)))
                        yield from deliver(keep=batch.window - 1)
                except Exception:  # the calls already paid for are delivered first
                    yield from deliver(keep=0)
                    raise
                yield from deliver(keep=0)
        finally:
            while pending:
                pending.pop().cancel()  # last first, or each would make room for the next

    def ready(self) -> None:
        Job(self._client.ready()).result()

    def explain(self) -> str:
        return self._client.explain()

    def close(self) -> None:
        Job(self._client.aclose()).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Sync{self._client!r}"
