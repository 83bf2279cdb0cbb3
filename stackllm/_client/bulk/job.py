"""Running a bulk job: read rows, send those that aren't finished, store each reply, yield it."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from contextlib import aclosing
from pathlib import Path
from typing import Any

from ..._chain import Handler
from ..._records.errors import (
    AllProvidersFailedError,
    AuthenticationError,
    BudgetExceededError,
    CheckpointError,
    InvalidModelError,
    ProviderError,
    UnknownPriceError,
)
from ..._records.response import Response
from ..map_runner import as_async, window_for
from ..progress import Progress, reporter
from ..row_arguments import Outcome
from .checkpoint import Checkpoint
from .rows import Row, RowReader

Finished = tuple[Any, Outcome]

_FAIL_EVERY_ROW = (AuthenticationError, InvalidModelError, BudgetExceededError, UnknownPriceError)
_GRACE_SECONDS = 2
"""How long the calls in flight get once the provider has refused the key, account or model.

They may be waiting in a rate limit's queue only to be refused too. After any other stop they are
likely to succeed, and are waited for.
"""


class BulkJob:
    """One run of a job. `send` answers a request, at most `concurrency` at a time."""

    def __init__(
        self, reader: RowReader, send: Handler, checkpoint: str | os.PathLike[str], concurrency: int
    ) -> None:
        self._reader = reader
        self._send = send
        self._path = Path(checkpoint).absolute()
        self._room = asyncio.Semaphore(window_for(concurrency))  # rows read and not yet yielded
        self._slots = asyncio.Semaphore(concurrency)
        self._finished: asyncio.Queue[Finished | None] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()
        self._error: BaseException | None = None
        self._stopped = False
        self._unsaved: dict[Any, Response] = {}
        self._grace: asyncio.TimerHandle | None = None

    async def run(self, rows: Iterable[Any] | AsyncIterable[Any]) -> AsyncGenerator[Finished]:
        self._checkpoint = await Checkpoint.open(self._path)
        try:
            self._feeder = self._track(asyncio.create_task(self._feed(rows)))
            while finished := await self._finished.get():
                yield finished
                self._room.release()
            if self._error is not None:
                raise self._error
        finally:
            try:
                self._cancel_tasks()
                await asyncio.gather(*self._tasks, return_exceptions=True)
            finally:
                self._checkpoint.close()

    async def run_reporting(
        self, rows: Iterable[Any] | AsyncIterable[Any], progress: Progress
    ) -> AsyncGenerator[Finished]:
        with reporter(progress, rows) as report:
            async with aclosing(self.run(rows)) as results:
                async for id, outcome in results:
                    report(outcome)
                    yield id, outcome

    async def _feed(self, rows: Iterable[Any] | AsyncIterable[Any]) -> None:
        """A task of its own, so that a slow source holds no outcome back."""
        await self._room.acquire()
        async for pair in as_async(rows):
            row = self._reader.read(pair, self._checkpoint)
            if isinstance(row, Row):
                self._track(asyncio.create_task(self._answer(row)))
            else:
                self._finished.put_nowait(row)
            await self._room.acquire()

    async def _answer(self, row: Row) -> None:
        # The slot is held until the reply is stored, which bounds what a kill can lose.
        async with self._slots:
            if self._stopped:
                return
            try:
                response = await self._send(row.request)
            except Exception as error:
                if _fails_every_row(error):
                    self._stop(error)
                else:
                    self._finished.put_nowait((row.id, error))
                return
            try:
                row.save(response, self._checkpoint)
            except CheckpointError as error:
                self._unsaved[row.id] = response
                error.unsaved = self._unsaved
                self._stop(error)
            else:
                self._finished.put_nowait((row.id, response))

    def _stop(self, error: Exception) -> None:
        """Send no more rows, and raise `error` once those in flight have ended."""
        if not self._stopped or isinstance(error, CheckpointError):  # it holds unsaved replies
            self._error = error
        if not self._stopped and isinstance(error, ProviderError):
            self._grace = asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._cancel_tasks)
        self._stopped = True
        self._feeder.cancel()

    def _cancel_tasks(self) -> None:
        self._stopped = True
        if self._grace is not None:
            self._grace.cancel()
        for task in self._tasks:
            task.cancel()

    def _track(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        # A source's error, or a duplicate id, is raised after the rows that came before it.
        if not task.cancelled():
            error = task.exception()
            self._error = self._error or error
        elif not self._stopped:  # ending quietly would pass a missing row off as a finished job
            self._stop(RuntimeError("a layer or the source of rows raised CancelledError"))
        if not self._tasks:
            self._finished.put_nowait(None)


def _fails_every_row(error: Exception) -> bool:
    if isinstance(error, AllProvidersFailedError):
        return all(map(_fails_every_row, error.errors))
    return isinstance(error, _FAIL_EVERY_ROW)
