"""Many calls at once: lazy input, bounded memory, results in order."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

from .._records.response import Response
from .progress import Progress, reporter
from .row_arguments import Input, Outcome, SharedArguments

_T = TypeVar("_T")
_LOOKAHEAD = 4
"""Inputs read ahead per slot, so that the slots stay busy while a call or the reader is slow."""


class MapRunner:
    """Runs each input as one call, `concurrency` at a time, and turns a failure into a value."""

    def __init__(
        self,
        complete: Callable[..., Awaitable[Response]],
        inputs: object,
        concurrency: int,
        shared: Mapping[str, Any],
    ) -> None:
        if isinstance(inputs, str | Mapping):
            raise TypeError("map() takes a list or an iterator of inputs; complete() takes one")
        self.window = window_for(concurrency)
        self._complete = complete
        self._shared = SharedArguments(shared)
        self._slots = asyncio.Semaphore(concurrency)

    def arguments(self, item: Input) -> dict[str, Any] | Exception:
        """Take a snapshot of an input. Call this before reading the next one."""
        try:
            return self._shared.merged_with(item)
        except Exception as error:
            return error

    async def run(self, arguments: dict[str, Any] | Exception) -> Outcome:
        if isinstance(arguments, Exception):
            return arguments
        async with self._slots:
            try:
                return await self._complete(**arguments)
            except Exception as error:
                return error


def window_for(concurrency: int) -> int:
    """How many inputs may have been read and not yet yielded."""
    if concurrency < 1:
        raise ValueError(f"concurrency must be at least 1, not {concurrency}")
    return concurrency * _LOOKAHEAD


async def map_in_order(
    runner: MapRunner, inputs: Iterable[Input] | AsyncIterable[Input], progress: Progress
) -> AsyncGenerator[Outcome]:
    started: asyncio.Queue[asyncio.Task[Outcome] | None] = asyncio.Queue()
    room = asyncio.Semaphore(runner.window - 1)

    async def feed() -> None:  # a task of its own, so that a slow source holds no result back
        try:
            async for item in as_async(inputs):
                started.put_nowait(asyncio.create_task(runner.run(runner.arguments(item))))
                await room.acquire()
        finally:
            started.put_nowait(None)

    feeder = asyncio.create_task(feed())
    try:
        with reporter(progress, inputs) as report:
            while task := await started.get():
                report(outcome := await task)
                yield outcome
                room.release()
        await feeder  # a source's error comes after the calls that were already paid for
    finally:
        waiting = (started.get_nowait() for _ in range(started.qsize()))
        unfinished: list[asyncio.Task[Any]] = [feeder, *filter(None, waiting)]
        for each in unfinished:
            each.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)


def as_async(inputs: Iterable[_T] | AsyncIterable[_T]) -> AsyncIterable[_T]:
    async def each(items: Iterable[_T]) -> AsyncGenerator[_T]:
        for item in items:
            yield item

    return inputs if isinstance(inputs, AsyncIterable) else each(inputs)
