"""Following one submitted batch to its end, and storing its results."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from .._records.errors import CheckpointError, InvalidRequestError, ProviderError
from ..formats._batch import RemoteBatch, Result
from ..providers._batches import BatchAPI
from .journal import Journal, StoredBatch

_log = logging.getLogger("stackllm")
_T = TypeVar("_T")

_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.25, 60.0
_LISTING_DELAY_SECONDS = 5.0
"""How long a new batch may take to be listed. Each 5,000 requests add as much again."""
_TRIES = 3
"""Attempts after errors that aren't retryable, such as a 404 for a batch that was just made."""
_RESULTS_PER_COMMIT = 500


class Backoff:
    def __init__(self) -> None:
        self._seconds = _FIRST_WAIT_SECONDS

    async def wait(self, at_least: float | None = None) -> None:
        await asyncio.sleep(max(self._seconds, at_least or 0))
        self._seconds = min(2 * self._seconds, _LONGEST_WAIT_SECONDS)


class Poller:
    """`account` is the `key` of the provider behind `api`."""

    def __init__(self, api: BatchAPI, journal: Journal, batch: StoredBatch, account: str) -> None:
        self._api, self._journal, self._batch, self._account = api, journal, batch, account

    async def run(self, *, cancel: bool) -> Result | None:
        """Wait for the batch to end, and store its results.

        Returns the result for any request that got none, or None if the batch was never created.
        """
        id = self._batch.id
        try:
            if (id := id or await self._find()) is not None:
                return await self._collect(await self._ended(id, cancel=cancel))
            if self._account == self._batch.account:
                return None
            why = "the job now has another credential or address, under which it isn't listed"
        except ProviderError as error:
            if not isinstance(error, InvalidRequestError) and error.status not in (200, 404):
                raise
            why = str(error)
        problem = f"the batch {id or self._batch.tag} at {self._batch.vendor} can't be read: {why}"
        if not cancel:
            raise CheckpointError(
                f"{problem}. It may have been paid for, so it wasn't sent again. Run the job with "
                "the account that submitted it, or give the batch up with batch='cancel'"
            )
        _log.warning("%s. It has been given up, and may still be billed", problem)
        return Result("missing")

    async def _find(self) -> str | None:
        """The vendor's id for a batch whose submission got no answer, if the vendor took it."""
        batch, backoff = self._batch, Backoff()
        others: set[str] = set()

        async def search() -> str | None:
            async for candidate in self._api.candidates(batch.tag, len(batch.requests)):
                if candidate.id in others:
                    continue
                if not (self._api.format.keeps_tags or candidate.ended):
                    candidate = await self._ended(candidate.id, cancel=False)
                if await self._api.has_any(candidate, batch.requests):
                    return candidate.id
                others.add(candidate.id)
            return None

        listed_by = time.monotonic() + _LISTING_DELAY_SECONDS * (1 + len(batch.requests) / 5000)
        while True:
            is_last = time.monotonic() >= listed_by
            if id := await _retrying(search):
                self._journal.confirm(batch.tag, id)
            if id or is_last:
                return id
            await backoff.wait()

    async def _ended(self, id: str, *, cancel: bool) -> RemoteBatch:
        backoff = Backoff()
        while True:
            cancel = cancel and not await self._try_to_cancel(id)
            await backoff.wait()
            if (remote := await _retrying(lambda: self._api.poll(id))).ended:
                return remote

    async def _try_to_cancel(self, id: str) -> bool:
        """Returns False if it is worth asking again."""
        try:
            await self._api.cancel(id)
        except ProviderError as error:
            if error.status == 409 or isinstance(error, InvalidRequestError):
                return True  # it has ended, or is being cancelled already
            if error.retryable:
                return False
            raise
        return True

    async def _collect(self, remote: RemoteBatch) -> Result:
        results: list[tuple[str, Result]] = []

        def commit() -> None:
            self._journal.keep(self._batch.tag, results)
            results.clear()

        def keep(id: str, result: Result) -> None:
            results.append((id, result))
            if len(results) >= _RESULTS_PER_COMMIT:
                commit()

        polled = [remote]

        async def download() -> Result:
            try:
                # Results that come with the batch's state are fetched again by another poll.
                latest = polled.pop() if polled else await self._api.poll(remote.id)
                return await self._api.results(latest, self._batch.requests, keep)
            finally:
                commit()

        return await _retrying(download)


async def _retrying(attempt: Callable[[], Awaitable[_T]]) -> _T:
    """Repeat `attempt` after retryable errors with no limit, since the batch is paid for."""
    backoff, tries = Backoff(), 0
    while True:
        try:
            return await attempt()
        except ProviderError as error:
            tries += not error.retryable
            if tries >= _TRIES:
                raise
            if error.retryable:
                _log.warning("a batch couldn't be reached, and will be tried again: %s", error)
            wait = error.retry_after
        await backoff.wait(wait)
