"""Many calls at once: lazy input, bounded memory, results in order."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sized,
)
from contextlib import contextmanager
from typing import Any

from .._records.config import DECLARED, parse_config
from .._records.messages import Messages
from .._records.response import Response

Input = Messages | Mapping[str, Any]
"""A call's messages, or a dict of `complete()`'s arguments."""
Outcome = Response | Exception
Progress = bool | Callable[[Outcome], object]

_LOOKAHEAD = 4
"""Inputs taken per running call, so that one slow call at the front doesn't idle the rest."""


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
        if concurrency < 1:
            raise ValueError(f"concurrency must be at least 1, not {concurrency}")
        self.window = concurrency * _LOOKAHEAD
        self._complete = complete
        self._shared = _normalised(shared)
        self._slots = asyncio.Semaphore(concurrency)

    async def run(self, item: Input) -> Outcome:
        arguments = item if isinstance(item, Mapping) and "messages" in item else {"messages": item}
        async with self._slots:
            try:
                return await self._complete(**_overlaid(self._shared, _normalised(arguments)))
            except Exception as error:
                return error


def _normalised(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """With the settings that were given as keywords moved into `config`."""
    keywords = {name: value for name, value in arguments.items() if name in DECLARED}
    config = parse_config(arguments.get("config")).merge(parse_config(keywords))
    return {name: arguments[name] for name in arguments.keys() - keywords} | {"config": config}


def _overlaid(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    merged = {**shared, **own, "config": shared["config"].merge(own["config"])}
    for name in ("context", "headers"):
        merged[name] = {**(shared.get(name) or {}), **(own.get(name) or {})}
    return merged


async def map_in_order(
    batch: MapRunner, inputs: Iterable[Input] | AsyncIterable[Input], progress: Progress
) -> AsyncGenerator[Outcome]:
    started: asyncio.Queue[asyncio.Task[Outcome] | None] = asyncio.Queue()
    room = asyncio.Semaphore(batch.window - 1)

    async def feed() -> None:  # a task of its own, so that a slow source holds no result back
        try:
            async for item in inputs if isinstance(inputs, AsyncIterable) else _each(inputs):
                started.put_nowait(asyncio.create_task(batch.run(item)))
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


async def _each(inputs: Iterable[Input]) -> AsyncGenerator[Input]:
    for item in inputs:
        yield item


@contextmanager
def reporter(progress: Progress, inputs: object) -> Iterator[Callable[[Outcome], object]]:
    if progress is not True:
        yield progress or (lambda outcome: None)
        return
    from rich import console
    from rich import progress as bars

    columns = (*bars.Progress.get_default_columns(), bars.MofNCompleteColumn())
    on_stderr = console.Console(stderr=True)
    with bars.Progress(*columns, console=on_stderr, redirect_stdout=False) as bar:
        task = bar.add_task("calls", total=len(inputs) if isinstance(inputs, Sized) else None)
        yield lambda outcome: bar.advance(task)
