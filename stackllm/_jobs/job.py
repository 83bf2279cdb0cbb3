"""Running a bulk job: read rows, send those that aren't finished, store each reply, yield it."""

import asyncio
import os
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Sequence,
)
from contextlib import AsyncExitStack, aclosing, suppress
from pathlib import Path
from typing import Any

from .._chain import Handler, Layer, compose
from .._records.errors import CheckpointError, ProviderError
from .._records.messages import Message
from .._records.progress import keep_progress
from .._records.request import Request
from .._records.response import Response
from .._records.tokens import Tokens
from .._stack import place_of
from . import stored
from .batched import BatchedRows
from .checkpoint import Checkpoint, Fault
from .journal import Journal
from .map import Outcome, Place, Progress, as_async, reporter, window_for
from .rows import Row, RowReader, Snapshot
from .sender import Mode, check_batchable
from .triage import Triage, Trial

Finished = tuple[Any, Outcome]


class BulkJob:
    """One run of a job. `send(request)` is the client's call, and takes another chain of layers."""

    checkpoint: Checkpoint

    def __init__(
        self,
        reader: RowReader,
        send: Callable[..., Awaitable[Response]],
        checkpoint: str | os.PathLike[str],
        concurrency: int,
        batch: Mode,
        patience: float,
    ) -> None:
        if not isinstance(batch, bool) and batch != "cancel":
            raise ValueError(f"batch must be True, False or 'cancel', not {batch!r}")
        if not (isinstance(patience, int | float) and patience >= 0):
            raise ValueError(f"patience must be 0 or more seconds, not {patience!r}")
        if batch:
            check_batchable(reader.sample, reader.layers)
        self.reader, self._send, self._mode = reader, send, batch
        self._path = Path(checkpoint).absolute()
        if batch == "cancel" and not self._path.exists():
            raise CheckpointError(
                f"the checkpoint {str(self._path)!r} doesn't exist, so nothing was cancelled; "
                "give the path that the job was started with"
            )
        self.triage = Triage(patience, self.stop)
        self.stopped = self.has_stored_answers = False
        # Limits the live rows that have been read and not yet yielded. A sync caller reads another
        # `concurrency` rows ahead, so those are subtracted.
        self._room = asyncio.Semaphore(window_for(concurrency) - concurrency)
        self._slots = asyncio.Semaphore(concurrency)
        self.places = [place_of(layer) for layer in reader.layers]
        self._runs_tools = "ToolLoop" in self.places
        self._finished: asyncio.Queue[tuple[Finished, Place] | None] = asyncio.Queue()
        self._tasks: set[asyncio.Task[None]] = set()
        self._error: BaseException | None = None
        self._unsaved: dict[Any, Response] = {}
        self._batched: BatchedRows | None = None

    async def run(self, rows: AsyncIterable[Snapshot]) -> AsyncGenerator[Finished]:
        async with AsyncExitStack() as closing:
            self.checkpoint = await Checkpoint.open(self._path)
            closing.callback(self.checkpoint.close)
            self.reader.adopt_limit(self.checkpoint)
            if self._mode != "cancel":  # which sends nothing, and may have been given no context
                self.reader.adopt(self.checkpoint)
            if self._mode or self.checkpoint.has_batched_rows():
                self._batched = BatchedRows(self, self._mode)
                closing.push_async_callback(self._batched.aclose)
            closing.push_async_callback(self._leave)
            self._feeder = self.start(self._feed(rows))
            if self._batched:
                self.start(self._batched.collect())
            while item := await self._finished.get():
                finished, place = item
                yield finished
                place.free()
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

    async def unsent(self, rows: Iterable[Any]) -> AsyncGenerator[Any]:
        """The ids of the rows that a run would send. The checkpoint's rows stay as they are."""
        checkpoint = await Checkpoint.open(self._path)
        try:
            checkpoint.execute("BEGIN")  # closing the file rolls it back
            self.reader.adopt_limit(checkpoint)
            self.reader.adopt(checkpoint)
            journal = Journal(checkpoint)
            for pair in rows:
                row = self.reader.read(self.reader.snapshot(pair), checkpoint)
                if not isinstance(row, Row):
                    if isinstance(row[1], Exception):
                        raise row[1]
                elif not journal.is_submitted(row.key):
                    yield row.id
        finally:
            checkpoint.close()

    async def call(self, row: Row, handler: Handler | None) -> Outcome:
        """Pass the row through the layers. A reply that broke off or was blocked is an error."""
        try:
            response = await self._send(row.request, handler)
        except CheckpointError as error:
            self.stop(error)
            return error
        except Exception as error:
            return error
        if problem := stored.UNFINISHED.get(response.finish_reason):
            return ProviderError(problem, response=response)
        return response

    async def send_in_slot(self, send: Handler, request: Request) -> Response:
        async with self._slots:
            if self.stopped:
                raise asyncio.CancelledError
            return await send(request)

    def save(self, row: Row, response: Response) -> bool:
        """Store a reply. Returns False, having stopped the job, if that failed."""
        try:
            self.checkpoint.save(row.key, stored.encode_response(response))
        except CheckpointError as error:
            self._unsaved[row.id] = response
            self.stop(error)
            return False
        return True

    async def verdict(self, row: Row, trial: Trial, error: Exception, place: Place) -> str:
        """Wait until the error is known to be the row's or the job's, and store that verdict."""
        if isinstance(error, CheckpointError):
            return "stopped"
        if not (pending := self.triage.judge(trial, error)).done():
            place.free()  # the evidence has to come from rows that aren't yet read
        if (verdict := await pending) != "again":
            with suppress(CheckpointError):  # the next reply's write reports it
                self.checkpoint.save_fault(row.key, Fault.of(error, is_own=verdict == "failed"))
        return verdict

    def deliver(self, id: Any, outcome: Outcome, place: Place) -> None:
        self._finished.put_nowait(((id, outcome), place))

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` as part of the job, which ends when its last task does."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_task_done)
        return task

    def stop(self, error: Exception) -> None:
        """Send no more rows, and raise `error` once those in flight have ended."""
        if isinstance(error, CheckpointError):
            error.unsaved, self._error = self._unsaved, error
        elif not self.stopped:
            self._error = error
        self.stopped = True
        if self._batched and isinstance(error, ProviderError | CheckpointError):
            self._batched.halt()
        self.triage.close()
        self._feeder.cancel()

    async def _feed(self, rows: AsyncIterable[Snapshot]) -> None:
        """Read rows and start their tasks. It is a task, so a slow source delays no outcome."""
        place = await Place.take(self._room)
        async for snapshot in rows:
            row = self.reader.read(snapshot, self.checkpoint)
            if not isinstance(row, Row):
                if isinstance(row[1], Response):
                    self.has_stored_answers = self.triage.has_answers = True
                self.deliver(*row, place)
            elif self._batched and await self._batched.take(row):
                continue
            else:
                trial = self.triage.enter(self.checkpoint.fault(row.key))
                self.start(self._answer(row, trial, place))
            place = await Place.take(self._room)

    async def _answer(self, row: Row, trial: Trial, place: Place) -> None:
        try:
            spent = Tokens()
            while isinstance(outcome := await self._attempt(row, trial, spent), Exception):
                if (verdict := await self.verdict(row, trial, outcome, place)) == "stopped":
                    return
                if verdict == "failed":
                    break
                spent = getattr(outcome, "total_tokens", spent)
            if outcome is not None:
                self.deliver(row.id, outcome, place)
        finally:
            self.triage.leave(trial)

    async def _attempt(self, row: Row, trial: Trial, spent: Tokens) -> Outcome | None:
        """One live call, after earlier ones that used `spent`. None if the job has stopped."""
        # The slot is held until the reply is stored, which bounds what a kill can lose.
        async with self._slots:
            if not await self.triage.admit(trial):
                return None
            outcome = await self.call(row, self._resuming(row) if self._runs_tools else None)
            if isinstance(outcome, Exception):
                if spent.total:
                    keep_progress(outcome, tokens=spent)
                return outcome
            if spent.total:
                outcome = outcome.replace(earlier_tokens=spent + outcome.earlier_tokens)
            if not outcome.cached:
                self.triage.succeeded(trial)
            return outcome if self.save(row, outcome) else None

    def _resuming(self, row: Row) -> Handler:
        """A chain whose outermost `ToolLoop` resumes from stored turns, so no tool runs twice."""
        turns = stored.decode_turns(self.checkpoint.turns(row.key))
        start = 0

        async def around_the_loop(request: Request, call_next: Handler) -> Response:
            nonlocal start
            start = len(request.messages)
            if turns:  # the approvals were for a turn that has since been answered
                # As in the loop, a forced tool_choice ends with the first call.
                choice = request.tool_choice if request.tool_choice in ("auto", "none") else None
                history = (*request.messages, *turns)
                request = request.replace(messages=history, approvals=None, tool_choice=choice)
            try:
                response = await call_next(request)
            except BaseException as error:
                keep_progress(error, turns)
                # A tool may have finished since the last model turn began.
                if isinstance(done := getattr(error, "new_messages", ()), tuple):
                    keep(done)
                raise
            return response.replace(earlier_messages=(*turns, *response.earlier_messages))

        async def before_each_turn(request: Request, call_next: Handler) -> Response:
            keep(request.messages[start:])
            return await call_next(request)

        def keep(messages: Sequence[Message]) -> None:
            if len(messages) > len(turns):
                self.checkpoint.save_turns(row.key, stored.encode_turns(messages))

        layers = self.reader.layers
        at = self.places.index("ToolLoop")
        resumed: list[Layer] = [around_the_loop, layers[at], before_each_turn]
        return compose([*layers[:at], *resumed, *layers[at + 1 :]])

    async def _leave(self) -> None:
        self.stopped = True
        if self._batched:
            self._batched.halt()
        for task in self._tasks:
            task.cancel()
        self.triage.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if task.cancelled():
            if not self.stopped:  # ending quietly would pass a missing row off as a finished job
                self.stop(RuntimeError("a layer or the source of rows raised CancelledError"))
        elif task is not self._feeder and isinstance(error := task.exception(), Exception):
            self.stop(error)
        else:  # a source's error, or a duplicate id, is raised after the rows that came before it
            self._error = self._error or task.exception()
        if task is self._feeder:
            self.triage.end_of_rows()
            if self._batched:
                self._batched.end_of_rows(is_whole=self._error is None and not self.stopped)
        if not self._tasks:
            self._finished.put_nowait(None)
