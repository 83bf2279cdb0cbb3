"""A job's batched rows, and where each waits for its batch.

A row waits inside its layers, where it takes some 20 KB. Once many rows do, further calls are
unwound as soon as their requests are queued. Those rows are shelved on disk, and pass through the
layers again when their batches end, as the rows of a resumed job do.
"""

from __future__ import annotations

import asyncio
from collections import deque
from functools import partial
from typing import TYPE_CHECKING

from .._records.errors import AuthenticationError, CheckpointError, ProviderError
from .dispatcher import Dispatcher
from .journal import Journal
from .map import Outcome, Place
from .rows import Row, ShelvedRow
from .sender import BatchSender, Mode, NeedsMaxTokensError, RowEntries
from .triage import Trial, is_fatal

if TYPE_CHECKING:
    from .job import BulkJob

_MAX_WAITING_CALLS = 2000
_MAX_WAITING_BYTES = 32_000_000
"""Rows are shelved, too, while the requests of the calls that wait come to this."""
_MAX_PASSING_CALLS = 64
"""The calls that may be on their way through the layers, besides those that wait there."""
_MAX_SHELVED_ROWS = 200_000
"""A shelved row keeps its id and digests in memory, so a still larger job goes in waves."""


class BatchedRows:
    def __init__(self, job: BulkJob, mode: Mode) -> None:
        self._job, self._mode, self._checkpoint = job, mode, job.checkpoint
        self._journal = Journal(job.checkpoint)
        self._dispatcher = Dispatcher(
            self._journal,
            on_failure=self._fail,
            on_batch_end=self._settle_in_background,
            has_answers=lambda: job.has_stored_answers,
            cancelling=mode == "cancel",
        )
        self._sender = BatchSender(
            self._dispatcher, job.reader.layers, job.reader.sample, mode, job.send_in_slot
        )
        self._waiting_room = asyncio.Semaphore(_MAX_WAITING_CALLS)
        self._new_room = asyncio.Semaphore(_MAX_PASSING_CALLS)
        self._resumed_room = asyncio.Semaphore(_MAX_PASSING_CALLS)
        self._open = 0
        """Rows that have been taken and have no outcome yet."""
        self._ready: deque[ShelvedRow] = deque()
        self._changed, self._has_room = asyncio.Event(), asyncio.Event()
        self._is_whole = False
        self._has_cache = "Cache" in job.places
        self._twins: dict[tuple[str, str], tuple[str, list[ShelvedRow]]] = {}
        """Under `Cache`, by request and origin: the row that is sent, and those waiting for it."""

    async def take(self, row: Row) -> bool:
        """Start a batched row. Returns False for a row that is to be sent live."""
        self._dispatcher.warn_if_superseded(row)
        while self._open >= _MAX_SHELVED_ROWS:
            self._has_room.clear()
            await self._has_room.wait()
        async with self._sender.settling:
            is_resumed = self._sender.hold(row.key)
            if self._has_cache and not is_resumed:
                if twins := self._twins.get(row.key[1:]):
                    self._open += 1
                    twins[1].append(self._job.reader.shelve(row, self._checkpoint))
                    return True
                is_resumed = self._sender.adopt(row.key)
        if not (self._mode or is_resumed):
            return False
        waits = not self._waiting_room.locked() and self._dispatcher.held < _MAX_WAITING_BYTES
        place = await Place.take(self._waiting_room if waits else self._new_room)
        if self._has_cache:
            self._twins.setdefault(row.key[1:], (row.key.id, []))
        self._open += 1
        self._start(row, place, waits=waits, is_resumed=is_resumed)
        await asyncio.sleep(0)  # or the loop would stall until the whole window had been read
        return True

    def end_of_rows(self, *, is_whole: bool) -> None:
        self._dispatcher.reading, self._is_whole = False, is_whole
        self._changed.set()

    async def collect(self) -> None:
        """Resume shelved rows as their batches end, and then see every other batch to its end."""
        dispatcher, sample = self._dispatcher, self._job.reader.sample
        dispatcher.follow_own(sample)
        self._settle_in_background()
        while self._ready or ((dispatcher.reading or self._open) and not dispatcher.halted):
            if not self._ready:
                self._changed.clear()
                await self._changed.wait()
                continue
            shelved = self._ready.popleft()
            if dispatcher.halted and not self._journal.has_result(shelved.key):
                continue
            place = await Place.take(self._resumed_room)
            row = self._job.reader.restore(shelved, self._checkpoint)
            self._start(row, place, waits=False, is_resumed=self._sender.hold(row.key), again=True)
            await asyncio.sleep(0)
        if self._is_whole and not self._job.stopped:
            await dispatcher.follow_the_rest(sample)
        if not dispatcher.halted:
            await self._sender.settle(is_final=self._is_whole)
            if self._mode == "cancel":
                # Otherwise the next run would report those rows as cancelled, and not send them.
                self._journal.reset_cancelled()

    def halt(self) -> None:
        self._dispatcher.halt()
        self._changed.set()

    async def aclose(self) -> None:
        await self._dispatcher.aclose()
        await self._sender.release_unsubmitted()

    def _fail(self, error: Exception) -> None:
        self._job.stop(error)
        self.halt()

    def _settle_in_background(self) -> None:
        self._dispatcher.start(self._sender.settle(is_final=False))

    def _start(
        self, row: Row, place: Place, *, waits: bool, is_resumed: bool, again: bool = False
    ) -> None:
        triage = self._job.triage
        trial = None if is_resumed else triage.enter(self._checkpoint.fault(row.key))
        entries = RowEntries(self._sender, row.key, waits=waits)
        if trial:  # a queued request has passed its budget, and its result is hours away
            entries.on_queued = partial(triage.succeeded, trial)
        if again:  # a further request may wait for a budget, which only other resumed rows free
            entries.on_new_request = place.free
        # A call that is sure to be unwound is kept out of logs and traces, which get the next one.
        is_quiet = not (waits or again or self._journal.has_result(row.key))
        self._job.start(self._answer(row, entries, trial, place, is_quiet=is_quiet))

    async def _answer(
        self, row: Row, entries: RowEntries, trial: Trial | None, place: Place, *, is_quiet: bool
    ) -> None:
        job, is_shelved = self._job, False
        try:
            outcome = None
            if trial is None or await job.triage.admit(trial):
                outcome = await self._call(row, entries, is_quiet=is_quiet)
            if entries.awaited:
                shelved = job.reader.shelve(row, self._checkpoint)
                self._dispatcher.when_over(entries.awaited, partial(self._resume, shelved))
                is_shelved = True
            elif outcome is not None and await self._is_final(row, trial, outcome, place):
                await entries.finish()
                job.deliver(row.id, outcome, place)
                return
            else:
                await entries.suspend()
            place.free()
        finally:
            if trial:
                job.triage.leave(trial)
            if not is_shelved:
                self._close(row)

    async def _call(self, row: Row, entries: RowEntries, *, is_quiet: bool) -> Outcome | None:
        try:
            return await self._job.call(row, self._sender.handler(entries, is_quiet=is_quiet))
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if not entries.awaited or (task and task.cancelling()):
                raise
            return None

    async def _is_final(
        self, row: Row, trial: Trial | None, outcome: Outcome, place: Place
    ) -> bool:
        """Store a reply, or judge an error. Returns False if the job stops instead."""
        job = self._job
        if not isinstance(outcome, Exception):
            return job.save(row, outcome)
        if isinstance(outcome, NeedsMaxTokensError):
            job.stop(outcome)
            return False
        if not is_fatal(outcome):
            return not isinstance(outcome, CheckpointError)
        if trial and job.triage.is_in_flight(trial):
            return await job.verdict(row, trial, outcome, place) == "failed"
        if type(outcome) is AuthenticationError and outcome.status == 403:
            return True  # the submitter stops the job for a 403 that is the account's
        if isinstance(outcome, ProviderError) and self._journal.has_success:
            return True
        job.stop(outcome)
        return False

    def _resume(self, row: ShelvedRow) -> None:
        self._ready.append(row)
        self._changed.set()

    def _close(self, row: Row) -> None:
        self._open -= 1
        if (twins := self._twins.get(row.key[1:])) and twins[0] == row.key.id:
            self._ready += self._twins.pop(row.key[1:])[1]
        self._changed.set()
        self._has_room.set()
