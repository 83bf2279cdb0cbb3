"""Gathering requests that can share a batch, and submitting them."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import httpx

from .._records.errors import (
    BillingError,
    InvalidModelError,
    InvalidRequestError,
    ProviderError,
    RateLimitError,
)
from .._records.wire import Wire
from ..formats._batch import Result
from ..providers._batches import BatchAPI, error_for
from .journal import StoredBatch
from .polling import Backoff, Poller

if TYPE_CHECKING:
    from .dispatcher import Dispatcher

_log = logging.getLogger("stackllm")

_TICK_SECONDS = 0.02
_QUIET_TICKS, _QUIET_TICKS_WHILE_READING = 10, 250
"""A batch that isn't full is submitted after this many ticks with no new request.

Ticks are counted instead of seconds, so that a busy event loop doesn't split a batch.
"""
_MAX_GATHERING_SECONDS = 600
_ENVELOPE_BYTES = 1000
_MAX_FAILURES = 6
"""Consecutive failed submissions after which the error is passed on."""
_MAX_LONE_REFUSALS = 10
"""Once this many batches of one request are refused, and none accepted, the error is the job's."""
_USUAL_BYTES = 32_000_000
"""A batch is put together in memory, so it takes no more requests once it has this size."""


class Submitter:
    """Batches the requests that have one provider, path and set of headers."""

    def __init__(self, dispatcher: Dispatcher, api: BatchAPI, path: str, account: str) -> None:
        self.api = api
        self._dispatcher, self._journal = dispatcher, dispatcher.journal
        self._path, self.account = path, account
        self._queue: dict[str, int] = {}
        """Each waiting request's size. The requests themselves are spooled."""
        self._queued_bytes = 0
        self._max_requests = api.format.max_requests
        self._max_bytes = api.format.max_bytes - _ENVELOPE_BYTES
        self._trial_size = self._max_requests
        """A cap on a batch's requests, halved by a refusal for a bad one and doubled by success."""
        self._lone_refusals, self._was_accepted = 0, False
        self._task: asyncio.Task[None] | None = None
        self._followers: set[asyncio.Task[None]] = set()
        self._one_at_a_time = False
        self._failures, self._backoff = 0, Backoff()
        self._last_error: ProviderError | None = None

    def add(self, id: str, wire: Wire) -> None:
        item = self.api.format.item(id, wire)
        if len(item) >= self._max_bytes:
            raise InvalidRequestError(
                f"the request is {len(item):,} bytes, and a batch at {self.api.format.vendor} "
                f"holds {self.api.format.max_bytes:,}; shorten it, or send it without batch=True"
            )
        self._journal.checkpoint.spool(id, item)
        self._dispatcher.pending.add(id)
        self._enqueue(id, len(item))

    def withdraw(self, id: str) -> None:
        """Take a request off the queue, unless it is already on its way to the vendor."""
        if size := self._queue.pop(id, None):
            self._queued_bytes -= size
            self._dispatcher.pending.discard(id)

    def follow(self, tag: str) -> None:
        self._followers.add(task := self._dispatcher.start(self._follow(tag)))
        task.add_done_callback(self._followers.discard)

    def _enqueue(self, id: str, size: int) -> None:
        self._queue[id] = size + 1  # with its separator
        self._queued_bytes += size + 1
        if self._task is None or self._task.done():
            self._task = self._dispatcher.start(self._submit_all())

    async def _submit_all(self) -> None:
        while self._queue:
            while self._one_at_a_time and self._followers:
                await asyncio.wait(self._followers)
            await self._gather()
            if ids := self._take():
                await self._submit(ids)

    async def _gather(self) -> None:
        quiet, deadline = 0, time.monotonic() + _MAX_GATHERING_SECONDS
        while (
            len(self._queue) < min(self._max_requests, self._trial_size)
            and self._queued_bytes < min(self._max_bytes, _USUAL_BYTES)
            and quiet < (_QUIET_TICKS_WHILE_READING if self._dispatcher.reading else _QUIET_TICKS)
            and time.monotonic() < deadline
        ):
            before = len(self._queue)
            await asyncio.sleep(_TICK_SECONDS)
            quiet = quiet + 1 if len(self._queue) == before else 0

    def _take(self) -> list[str]:
        ids: list[str] = []
        size, most = 0, min(self._max_requests, self._trial_size)
        for id, needed in self._queue.items():
            if size + needed > self._max_bytes or size >= _USUAL_BYTES or len(ids) == most:
                break
            ids.append(id)
            size += needed
        self._queued_bytes -= sum(map(self._queue.pop, ids))
        return ids

    async def _submit(self, ids: list[str]) -> None:
        api, tag = self.api, f"stackllm-{os.urandom(12).hex()}"
        batch, may_exist = StoredBatch(tag, None, api.format.vendor, self.account, ids), False
        try:
            spooled = self._journal.checkpoint.spooled
            path, body = await api.prepare(tag, self._path, [*map(spooled, ids)])
            self._journal.begin(batch)
            may_exist = True
            id = (await api.create(path, body)).id
        except ProviderError as error:
            self._last_error = error
            if not may_exist:
                self._journal.begin(batch)  # so that a failed upload ends as any refusal does
            if not may_exist or _is_refusal(error):
                is_the_jobs = error.status == 403 and await api.is_forbidden()
                await self._end(batch, None if is_the_jobs else self._after_refusal(batch, error))
                return
            _log.warning("a batch may or may not have been submitted: %s", error)
        else:
            self._journal.confirm(tag, id)
            self._trial_size = min(2 * self._trial_size, self._max_requests)
            self._was_accepted = True
            _log.info("submitted %d requests to %s as the batch %s", len(ids), batch.vendor, id)
        self._dispatcher.follow(self, tag)

    def _after_refusal(self, batch: StoredBatch, error: ProviderError) -> Result | None:
        """The result of a batch that the vendor has refused. None leaves it to `_end` to retry."""
        is_limited = isinstance(error, RateLimitError) and self._failures >= _MAX_FAILURES // 2
        is_alone = len(batch.requests) == 1
        if is_limited or (error.status == 413 and not is_alone):
            return Result("over_quota", error.raw, error.status or 429)
        if error.status in (404, 405, 501) and not isinstance(error, InvalidModelError):
            self._last_error = InvalidRequestError(
                f"{self.api.provider!r} seems to have no batch API, so run the job "
                f"without batch=True: {error}",
                status=error.status,
            )
            return None
        # A 403 may be a proxy's, for the content of one request.
        is_about_content = isinstance(error, InvalidRequestError) or error.status == 403
        if not error.status or not is_about_content or isinstance(error, BillingError):
            return None
        # A vendor names at most the first bad request, so the rest are found by bisection.
        self._trial_size = (len(batch.requests) + 1) // 2
        self._lone_refusals += is_alone
        is_doubtful = not (self._was_accepted or self._dispatcher.has_answers())
        if is_doubtful and self._lone_refusals >= _MAX_LONE_REFUSALS:
            return None
        faulty = batch.requests if is_alone else self.api.format.named_in(error, batch.requests)
        refused = Result("errored", error.raw, error.status)
        self._journal.keep(batch.tag, [(id, refused) for id in faulty])
        return refused._replace(kind="skipped")

    async def _follow(self, tag: str) -> None:
        batch = self._journal.batch(tag)
        poller = Poller(self.api, self._journal, batch, self.account)
        await self._end(batch, await poller.run(cancel=self._dispatcher.cancelling))

    async def _end(self, batch: StoredBatch, rest: Result | None) -> None:
        """Give `rest` to the requests that have no result, or let them be submitted again."""
        is_final = rest is not None and rest.kind not in ("over_quota", "skipped")
        self._journal.end(batch, rest if is_final else None)
        if rest is None:
            await self._wait_to_retry()
        elif rest.kind == "over_quota":
            if len(batch.requests) == 1:
                raise error_for(rest, self.api.provider)
            self._max_requests = min(self._max_requests, (len(batch.requests) + 1) // 2)
            self._one_at_a_time |= rest.status == 429
        if is_final:
            self._failures, self._backoff = 0, Backoff()
        else:
            self._requeue(batch.requests)
        await self._dispatcher.wake([id for id in batch.requests if id not in self._queue])

    def _requeue(self, ids: Sequence[str]) -> None:
        """Queue again this run's requests that still have a row waiting, and no result."""
        dispatcher = self._dispatcher
        for id in sorted(ids):  # ids are random, so this spreads a run of bad rows out
            is_wanted = id in dispatcher.pending and dispatcher.is_awaited(id)
            if is_wanted and not self._journal.state(id)[1]:
                self._enqueue(id, len(self._journal.checkpoint.spooled(id)))

    async def _wait_to_retry(self) -> None:
        if error := self._last_error:  # None if the failed submission was an earlier run's
            self._failures += 1
            if self._failures >= _MAX_FAILURES or not error.transient:
                raise error
            await self._backoff.wait(error.retry_after)


def _is_refusal(error: ProviderError) -> bool:
    """Whether the vendor is known not to have acted. A timeout or a 5xx leaves that open."""
    if error.status is None:
        never_connected = isinstance(error.__cause__, httpx.ConnectError | httpx.ConnectTimeout)
        return never_connected or not error.transient
    return 300 <= error.status < 500 or error.status in (501, 529)
