"""The sync client: the async one, run on a background loop, so that layers exist once."""

from __future__ import annotations

import inspect
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, Literal, Self, Unpack, overload

from typing_extensions import TypeForm

from .._chain import Layer
from .._jobs.map import Id, Input, MapRunner, Outcome, Progress, as_pairs, reporter
from .._records.config import ConfigLike, RuntimeConfig
from .._records.events import Event
from .._records.media import MediaBlock
from .._records.messages import Messages
from .._records.response import Parsed, Response
from .._records.tools import FunctionTool, ToolChoice, Tools
from .._stack import Stack
from ..providers import Provider
from .background_loop import Job, cancel_all, iterate, run_calling_back
from .client import CallOptions, Client, refuse_new_layers
from .stream import SyncStream


class SyncClient:
    """`Client` for code that isn't async. It takes the same layers, and threads can share it.

    It keeps working in threads that outlive the main thread. At exit, the calls of a stream or an
    iterator that is still open are cancelled, and get 5 seconds to release what they hold. Under
    gevent, a call blocks only its own greenlet.
    """

    def __init__(
        self,
        provider: Provider | str,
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

    @overload
    def complete(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: Mapping[str, Any] | None = None,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        *,
        on_event: Callable[[Event], object] | None = None,
        **options: Unpack[CallOptions],
    ) -> Response[Any]: ...

    @overload
    def complete(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: type[Parsed] = ...,  # for type checkers that lack TypeForm
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        *,
        on_event: Callable[[Event], object] | None = None,
        **options: Unpack[CallOptions],
    ) -> Response[Parsed]: ...

    @overload
    def complete(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: TypeForm[Parsed] = ...,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        *,
        on_event: Callable[[Event], object] | None = None,
        **options: Unpack[CallOptions],
    ) -> Response[Parsed]: ...

    def complete(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: Any = None,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        *,
        on_event: Callable[[Event], object] | None = None,
        **options: Unpack[CallOptions],
    ) -> Response[Any]:
        """See `Client.complete`. A plain `on_event` runs in this thread, so it may block."""
        arguments = (messages, tools, config, response_schema, tool_choice)
        if on_event is None or inspect.iscoroutinefunction(on_event):
            return Job(self._client.complete(*arguments, on_event=on_event, **options)).result()
        return run_calling_back(
            lambda sink: self._client.complete(*arguments, on_event=sink, **options), on_event
        )

    @overload
    def stream(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: Mapping[str, Any] | None = None,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        **options: Unpack[CallOptions],
    ) -> SyncStream[Any]: ...

    @overload
    def stream(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: type[Parsed] = ...,  # for type checkers that lack TypeForm
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        **options: Unpack[CallOptions],
    ) -> SyncStream[Parsed]: ...

    @overload
    def stream(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: TypeForm[Parsed] = ...,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        **options: Unpack[CallOptions],
    ) -> SyncStream[Parsed]: ...

    def stream(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        response_schema: Any = None,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        **options: Unpack[CallOptions],
    ) -> SyncStream[Any]:
        """The same call as `complete()`, as events: `with client.stream(...) as stream`."""
        arguments = (messages, tools, config, response_schema, tool_choice)
        return SyncStream(self._client._streamed(arguments, options))

    def as_tool(self, name: str, description: str, **options: Any) -> FunctionTool:
        """See `Client.as_tool`. Either kind of client can run the tool."""
        return self._client.as_tool(name, description, **options)

    def map(
        self,
        inputs: Iterable[Input],
        *,
        concurrency: int = 8,
        progress: Progress = False,
        **shared: Any,
    ) -> Generator[Outcome]:
        """See `Client.map`. Inputs are read in this thread, so a database cursor will do."""
        runner = MapRunner(self._client.complete, inputs, concurrency, shared)
        pending: deque[Job[Outcome]] = deque()

        def deliver(keep: int) -> Iterator[Outcome]:
            while len(pending) > keep or (pending and pending[0].done):
                report(outcome := pending.popleft().result())
                yield outcome

        try:
            with reporter(progress, inputs) as report:
                try:
                    for item in inputs:
                        pending.append(Job(runner.run(runner.arguments(item))))
                        yield from deliver(keep=runner.window - 1)
                except Exception:  # the calls already paid for are delivered first
                    yield from deliver(keep=0)
                    raise
                yield from deliver(keep=0)
        finally:
            # The last first, or each cancellation would free a slot for the next call to start.
            cancel_all([*reversed(pending)])

    def bulk(
        self,
        rows: Mapping[Id, Input] | Iterable[tuple[Id, Input]],
        *,
        checkpoint: str | os.PathLike[str],
        concurrency: int = 16,
        batch: bool | Literal["cancel"] = False,
        changed: Literal["reuse", "resend"] | None = None,
        patience: float = 600.0,
        progress: Progress = False,
        **shared: Any,
    ) -> Generator[tuple[Id, Outcome]]:
        """See `Client.bulk`. Rows are read in this thread, so a database cursor will do."""
        job = self._client._bulk_job(checkpoint, concurrency, batch, changed, patience, shared)
        done = iterate(job.run, map(job.reader.snapshot, as_pairs(rows)), ahead=concurrency)

        def reporting() -> Generator[tuple[Id, Outcome]]:  # nested, so that bad arguments raise now
            with reporter(progress, rows) as report, closing(done):
                for id, outcome in done:
                    report(outcome)
                    yield id, outcome

        return reporting()

    def upload(
        self,
        path: str | os.PathLike[str],
        *,
        media_type: str | None = None,
        headers: Mapping[str, str] | None = None,
        max_wait: float = 600.0,
    ) -> MediaBlock:
        call = self._client.upload(path, media_type=media_type, headers=headers, max_wait=max_wait)
        return Job(call).result()

    def delete_upload(self, block: MediaBlock, *, headers: Mapping[str, str] | None = None) -> None:
        Job(self._client.delete_upload(block, headers=headers)).result()

    def ready(self) -> None:
        Job(self._client.ready()).result()

    def explain(self) -> str:
        return self._client.explain()

    def reset(self) -> None:
        self._client.reset()

    def close(self) -> None:
        if not sys.is_finalizing():  # by then the exit hook has closed the connections
            Job(self._client.aclose()).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Sync{self._client!r}"
