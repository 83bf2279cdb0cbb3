"""Gathering requests that can share a batch, and submitting them."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from typing import TYPE_CHECKING

import httpx

from .._records.errors import InvalidModelError, InvalidRequestError, ProviderError, RateLimitError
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


class Submitter:
    """Batches the requests that have one provider, path and set of headers."""

    def __init__(self, dispatcher: Dispatcher, api: BatchAPI, path: str, account: str) -> None:
        self.api = api
        self._dispatcher, self._journal = dispatcher, dispatcher.journal
        self._path, self._account = path, account
        self._queue: dict[str, bytes] = {}
        self._queued_bytes = 0
        self._preparing: dict[str, bytes] = {}
        """The requests that have left the queue, and aren't yet a batch in the journal."""
        self._max_requests, self._max_bytes = (
            api.format.max_requests,
            api.format.max_bytes - _ENVELOPE_BYTES,
        )
        self._task: asyncio.Task[None] | None = None
        self._followers: set[asyncio.Task[None]] = set()
        self._one_at_a_time = False
        self._failures, self._backoff = 0, Backoff()
        self._last_error: ProviderError | None = None

    def add(self, id: str, wire: Wire) -> None:
        if id in self._preparing:
            return
        item = self.api.format.item(id, wire)
        if len(item) >= self._max_bytes:
            raise InvalidRequestError(
                f"the request is {len(item):,} bytes, and a batch at {self.api.format.vendor} "
                f"holds {self.api.format.max_bytes:,}; shorten it, or send it without batch=True"
            )
        self._queue[id] = item
        self._queued_bytes += len(item) + 1
        if self._task is None or self._task.done():
            self._task = self._dispatcher.start(self._submit_all())

    def discard(self, id: str) -> None:
        if item := self._queue.pop(id, None):
            self._queued_bytes -= len(item) + 1

    def follow(self, tag: str) -> None:
        self._followers.add(task := self._dispatcher.start(self._follow(tag)))
        task.add_done_callback(self._followers.discard)

    async def _submit_all(self) -> None:
        while self._queue:
            while self._one_at_a_time and self._followers:
                await asyncio.wait(self._followers)
            await self._gather()
            if items := self._take():
                await self._submit(items)

    async def _gather(self) -> None:
        quiet, deadline = 0, time.monotonic() + _MAX_GATHERING_SECONDS
        while (
            len(self._queue) < self._max_requests
            and self._queued_bytes < self._max_bytes
            and quiet < (_QUIET_TICKS_WHILE_READING if self._dispatcher.reading else _QUIET_TICKS)
            and time.monotonic() < deadline
        ):
            before = len(self._queue)
            await asyncio.sleep(_TICK_SECONDS)
            quiet = quiet + 1 if len(self._queue) == before else 0

    def _take(self) -> dict[str, bytes]:
        items: dict[str, bytes] = {}
        room = self._max_bytes
        for id, item in self._queue.items():
            if (room := room - len(item) - 1) < 0 or len(items) == self._max_requests:
                break
            items[id] = item
        for id in items:
            self.discard(id)
        return items

    async def _submit(self, items: dict[str, bytes]) -> None:
        api, tag = self.api, f"stackllm-{os.urandom(12).hex()}"
        batch, may_exist = StoredBatch(tag, None, api.format.vendor, self._account, [*items]), False
        self._preparing = items
        try:
            path, body = await api.prepare(tag, self._path, [*items.values()])
            self._journal.begin(batch)
            self._preparing, may_exist = {}, True
            id = (await api.create(path, body)).id
        except ProviderError as error:
            self._last_error = error
            if not may_exist:
                self._journal.begin(batch)  # so that a failed upload ends as any refusal does
                self._preparing = {}
            if not may_exist or _is_refusal(error):
                await self._end(batch, self._after_refusal(batch, error))
                return
            _log.warning("a batch may or may not have been submitted: %s", error)
        else:
            self._journal.confirm(tag, id)
            _log.info(
                "submitted %d requests to %s as the batch %s", len(items), api.format.vendor, id
            )
        self._dispatcher.follow(self, tag)

    def _after_refusal(self, batch: StoredBatch, error: ProviderError) -> Result | None:
        """The result of a batch that the vendor has refused. None leaves it to `_end` to retry."""
        is_limited = isinstance(error, RateLimitError) and self._failures >= _MAX_FAILURES // 2
        if error.status == 413 or is_limited:
            return Result("over_quota", error.raw, error.status or 429)
        if error.status in (404, 405, 501) and not isinstance(error, InvalidModelError):
            self._last_error = InvalidRequestError(
                f"{self.api.provider!r} seems to have no batch API, so run the job "
                f"without batch=True: {error}",
                status=error.status,
            )
        elif isinstance(error, InvalidRequestError) and error.status:
            refused = Result("errored", error.raw, error.status)
            faulty = self.api.format.named_in(error, batch.requests)
            self._journal.keep(batch.tag, [(id, refused) for id in faulty])
            return refused._replace(kind="skipped") if faulty else refused
        return None

    async def _follow(self, tag: str) -> None:
        batch = self._journal.batch(tag)
        poller = Poller(self.api, self._journal, batch, self._account)
        await self._end(batch, await poller.run(cancel=self._dispatcher.cancelling))

    async def _end(self, batch: StoredBatch, rest: Result | None) -> None:
        """Give `rest` to the requests that have no result, or let them be submitted again."""
        if rest is None:
            self._journal.end(batch, None)
            await self._wait_to_retry()
        elif rest.kind == "over_quota":
            self._journal.end(batch, None)
            if len(batch.requests) == 1:
                raise error_for(rest, self.api.provider)
            self._max_requests = min(self._max_requests, (len(batch.requests) + 1) // 2)
            self._one_at_a_time |= rest.status == 429
        elif rest.kind == "skipped":
            self._failures += 1
            self._journal.end(batch, None if self._failures < _MAX_FAILURES else rest)
        else:
            self._failures, self._backoff = 0, Backoff()
            self._journal.end(batch, rest)
        await self._dispatcher.wake(batch.requests)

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
