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
from decimal import Decimal
from typing import Any, Self, TypeVar

from .._records.config import DECLARED, parse_config
from .._records.errors import InvalidRequestError
from .._records.messages import Messages, parse_messages
from .._records.response import Response

Input = Messages | Mapping[str, Any]
"""A call's messages, or a dict of `complete()`'s arguments."""
Outcome = Response | Exception
Progress = bool | Callable[[Outcome], object]
Id = TypeVar("Id")
_T = TypeVar("_T")

_LOOKAHEAD = 4
"""Inputs read ahead per slot, so that the slots stay busy while a call or the reader is slow."""


class SharedArguments:
    def __init__(self, shared: Mapping[str, Any]) -> None:
        self._shared = _snapshot(shared)

    def merged_with(self, item: Input) -> dict[str, Any]:
        """`complete()`'s arguments for `item`, which its source is then free to change or reuse."""
        given = item if isinstance(item, Mapping) and "messages" in item else {"messages": item}
        own, shared = _snapshot(given), self._shared
        merged = {**shared, **own, "config": shared["config"].merge(own["config"])}
        for name in ("context", "headers"):
            if shared.get(name) or own.get(name):
                merged[name] = {**(shared.get(name) or {}), **(own.get(name) or {})}
        merged["messages"] = parse_messages(merged["messages"])
        return merged


def as_pairs(rows: Any) -> Any:
    """A mapping's `(id, input)` pairs. Any other `rows` are pairs already."""
    return rows.items() if isinstance(rows, Mapping) else rows


def _snapshot(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, with the settings that were given as keywords moved into `config`."""
    try:
        # The values in `context` are the caller's own objects, which tools may be meant to change.
        copy = {name: x if name == "context" else _copied(x) for name, x in arguments.items()}
    except RecursionError:
        raise InvalidRequestError("an input holds itself, or is nested too deeply") from None
    keywords = {name: copy.pop(name) for name in DECLARED if name in copy}
    config = parse_config(copy.get("config"))
    return copy | {"config": config.merge(parse_config(keywords)) if keywords else config}


def _copied(value: Any) -> Any:
    """Copies plain data at every depth. Records, functions and providers stay as they are."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        return [_copied(item) for item in value]
    return bytes(value) if isinstance(value, bytearray) else value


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


class Place:
    """A row's place in a bounded window. It can be freed early, and is freed only once."""

    def __init__(self, room: asyncio.Semaphore) -> None:
        self._room: asyncio.Semaphore | None = room

    @classmethod
    async def take(cls, room: asyncio.Semaphore) -> Self:
        await room.acquire()
        return cls(room)

    def free(self) -> None:
        room, self._room = self._room, None
        if room is not None:
            room.release()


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


@contextmanager
def reporter(progress: Progress, inputs: object) -> Iterator[Callable[[Outcome], object]]:
    """A function to call with each outcome. For True, it draws a bar on stderr."""
    if progress is not True:
        yield progress or (lambda outcome: None)
        return
    from rich import console
    from rich import progress as bars

    columns = (
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TextColumn("rows, {task.fields[tally]}"),
        bars.TimeRemainingColumn(),
    )
    tally, on_stderr = _Tally(), console.Console(stderr=True)
    with bars.Progress(*columns, console=on_stderr, redirect_stdout=False) as bar:
        task = bar.add_task(
            "", total=len(inputs) if isinstance(inputs, Sized) else None, tally=tally
        )

        def report(outcome: Outcome) -> None:
            tally.add(outcome)
            bar.advance(task)

        yield report


class _Tally:
    """Failures and dollars so far. Dollars are shown once the `Cost` layer has priced a call."""

    def __init__(self) -> None:
        self._failures = 0
        self._dollars: Decimal | None = None

    def add(self, outcome: Outcome) -> None:
        self._failures += isinstance(outcome, Exception)
        if isinstance(cost := getattr(outcome, "total_cost", None), Decimal):
            self._dollars = cost + (self._dollars or 0)

    def __str__(self) -> str:
        dollars = "" if self._dollars is None else f", ${self._dollars:,.4f}"
        return f"{self._failures} failed{dollars}"
