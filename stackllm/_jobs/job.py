"""Running a bulk job: read rows, send those that aren't finished, store each reply, yield it."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import Any

from .._chain import Handler
from .._records.errors import (
    AllProvidersFailedError,
    AuthenticationError,
    BudgetExceededError,
    CheckpointError,
    InvalidModelError,
    ProviderError,
    UnknownPriceError,
)
from .._records.request import Request
from .._records.response import Response
from .checkpoint import Checkpoint
from .dispatcher import Dispatcher
from .journal import Journal
from .map import Outcome, Progress, as_async, reporter, window_for
from .rows import Row, RowReader, Snapshot
from .sender import BatchSender, Mode, RowEntries, check_batchable

Finished = tuple[Any, Outcome]

_FAIL_EVERY_ROW = (
    *(AuthenticationError, InvalidModelError),
    *(BudgetExceededError, UnknownPriceError, CheckpointError),
)
_MAX_BATCHED_ROWS = 50_000
"""A batched row stays in memory, as a call waiting inside its layers, until its batch ends."""
_GRACE_SECONDS = 2
"""How long the calls in flight get once the provider has refused the key, account or model.

They may be waiting in a rate limit's queue only to be refused too. After any other stop they are
likely to succeed, and are waited for.
"""


class BulkJob:
    """One run of a job. `send(request)` is the client's call, and takes another chain of layers."""

    def __init__(
        self,
        reader: RowReader,
        send: Callable[..., Awaitable[Response]],
        checkpoint: str | os.PathLike[str],
        concurrency: int,
        batch: Mode,
    ) -> None:
        if not isinstance(batch, bool) and batch != "cancel":
            raise ValueError(f"batch must be True, False or 'cancel', not {batch!r}")
        if batch:
            check_batchable(reader.sample, reader.layers)
        self.reader, self._send, self._mode = reader, send, batch
        self._path = Path(checkpoint).absolute()
        if batch == "cancel" and not self._path.exists():
            raise CheckpointError(
                f"the checkpoint {str(self._path)!r} doesn't exist, so nothing was cancelled; "
                "give the path that the job was started with"
            )
        # These two bound the live and the batched rows that have been read and not yet yielded.
        # The first leaves out the `concurrency` rows that a sync caller reads ahead.
        self._room = asyncio.Semaphore(window_for(concurrency) - concurrency)
        self._batch_room = asyncio.Semaphore(_MAX_BATCHED_ROWS)
        self._slots = asyncio.Semaphore(concurrency)
        self._finished: asyncio.Queue[tuple[Finished, asyncio.Semaphore] | None] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()
        self._error: BaseException | None = None
        self._stopped = False
        self._unsaved: dict[Any, Response] = {}
        self._grace: asyncio.TimerHandle | None = None
        self._batches: Dispatcher | None = None
        self._batched_tasks: set[asyncio.Task[None]] = set()

    async def run(self, rows: AsyncIterable[Snapshot]) -> AsyncGenerator[Finished]:
        async with AsyncExitStack() as closing:
            self._checkpoint = await Checkpoint.open(self._path)
            closing.callback(self._checkpoint.close)
            if self._mode or self._checkpoint.has_batched_rows():
                journal, cancelling = Journal(self._checkpoint), self._mode == "cancel"
                self._batches = Dispatcher(journal, self._stop, cancelling=cancelling)
                self._sender = BatchSender(
                    self._batches, self.reader.layers, self._mode, self._send_in_slot
                )
                closing.push_async_callback(self._batches.aclose)
            closing.push_async_callback(self._leave)
            self._feeder = self._track(asyncio.create_task(self._feed(rows)))
            while item := await self._finished.get():
                finished, room = item
                yield finished
                room.release()
            if self._batches and self._mode == "cancel" and not self._stopped:
                await self._batches.cancel_the_rest(self.reader.sample)
            if self._error is not None:
                raise self._error

    async def run_reporting(
        self, rows: Iterable[Any] | AsyncIterable[Any], progress: Progress
    ) -> AsyncGenerator[Finished]:
        snapshots = (self.reader.snapshot(pair) async for pair in as_async(rows))
        with reporter(progress, rows) as report:
            async with aclosing(self.run(snapshots)) as results:
                async for id, outcome in results:
                    report(outcome)
                    yield id, outcome

    async def _feed(self, rows: AsyncIterable[Snapshot]) -> None:
        """Read rows and start their tasks. It is a task, so a slow source delays no outcome."""
        try:
            await self._room.acquire()
            async for snapshot in rows:
                row = self.reader.read(snapshot, self._checkpoint)
                if not isinstance(row, Row):
                    self._finished.put_nowait((row, self._room))
                elif self._batches and await self._start_batched(row, self._batches):
                    continue
                else:
                    self._track(asyncio.create_task(self._answer(row)))
                await self._room.acquire()
        finally:
            if self._batches:
                self._batches.reading = False

    async def _answer(self, row: Row) -> None:
        # The slot is held until the reply is stored, which bounds what a kill can lose.
        async with self._slots:
            if not self._stopped and (outcome := await self._outcome(row)) is not None:
                self._finished.put_nowait(((row.id, outcome), self._room))

    async def _start_batched(self, row: Row, batches: Dispatcher) -> bool:
        """Start a batched row's task. Returns False for a row that is to be sent live."""
        batches.warn_if_superseded(row)
        entries = RowEntries(batches, row)
        if not (self._mode or entries.is_resumed):
            return False
        await batches.has_room.wait()
        await self._batch_room.acquire()
        self._batched_tasks.add(
            self._track(asyncio.create_task(self._answer_batched(row, entries)))
        )
        await asyncio.sleep(0)  # or the loop would stall until the whole window had been read
        return True

    async def _answer_batched(self, row: Row, entries: RowEntries) -> None:
        if (outcome := await self._outcome(row, self._sender.handler(entries))) is None:
            await entries.suspend()
        else:
            await entries.finish()
            self._finished.put_nowait(((row.id, outcome), self._batch_room))

    async def _send_in_slot(self, send: Handler, request: Request) -> Response:
        async with self._slots:
            if self._stopped:
                raise asyncio.CancelledError
            return await send(request)

    async def _outcome(self, row: Row, handler: Handler | None = None) -> Outcome | None:
        """Send the row and store its reply. None if that has stopped the job."""
        try:
            response = await self._send(row.request, handler)
        except Exception as error:
            if not _fails_every_row(error):
                return error
            self._stop(error)
            return None
        try:
            row.save(response, self._checkpoint)
        except CheckpointError as error:
            self._unsaved[row.id] = response
            self._stop(error)
            return None
        return response

    def _stop(self, error: Exception) -> None:
        """Send no more rows, and raise `error` once those in flight have ended."""
        if isinstance(error, CheckpointError):
            error.unsaved, self._error = self._unsaved, error
        elif not self._stopped:
            self._error = error
        if not self._stopped and isinstance(error, ProviderError):
            self._grace = asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._end_grace)
        if self._batches and isinstance(error, ProviderError | CheckpointError):
            self._batches.halt()
        self._stopped = True
        self._feeder.cancel()

    def _end_grace(self) -> None:
        # Batched rows are spared: the dispatcher has halted, so they only read stored results.
        for task in self._tasks - self._batched_tasks:
            task.cancel()

    async def _leave(self) -> None:
        self._stopped = True
        if self._grace is not None:
            self._grace.cancel()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _track(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._batched_tasks.discard(task)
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
