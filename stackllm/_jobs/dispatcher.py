"""Getting a job's requests into batches, and following every batch of its checkpoint."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Hashable, Iterable, Mapping
from functools import partial
from typing import Any, cast

from .._records.request import Request
from ..providers._batches import BatchAPI
from ..providers._provider import Provider
from .journal import Journal
from .rows import Row
from .submitter import Submitter

_log = logging.getLogger("stackllm")

_WAKE_AT_ONCE = 200


class Dispatcher:
    """Gives each request to a submitter, and wakes its row when the batch is over.

    `on_failure` gets any error that stops the job's batches from being submitted or polled.
    `has_answers` tells whether an earlier run has answered any of this run's rows.
    """

    def __init__(
        self,
        journal: Journal,
        *,
        on_failure: Callable[[Exception], None],
        on_batch_end: Callable[[], None],
        has_answers: Callable[[], bool],
        cancelling: bool,
    ) -> None:
        self.journal = journal
        self.cancelling, self.has_answers = cancelling, has_answers
        self.reading = True
        """The source may have more rows, so a batch that isn't full waits longer for them."""
        self.halted = False
        self.pending: set[str] = set()
        """The requests that this run has queued, until their batches are over."""
        self.held = 0
        """The bytes of the requests whose calls are waiting."""
        self._on_failure, self._on_batch_end = on_failure, on_batch_end
        self._submitters: dict[Hashable, Submitter] = {}
        self._followed: set[str] = set()
        self._waiting: dict[str, Callable[[], object]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._idle_since = time.monotonic()
        self._should_warn = not cancelling and bool(journal.open_batches())

    @property
    def providers(self) -> list[Provider]:
        return [submitter.api.provider for submitter in self._submitters.values()]

    def warn_if_superseded(self, row: Row) -> None:
        """Log, once in a run, that a changed row is about to be paid for a second time."""
        if self._should_warn and self.journal.is_superseded(row.key):
            self._should_warn = False
            _log.warning(
                "row %r has changed since it was submitted, and others may have. Changed rows are "
                "sent again, and their earlier batch is billed too unless the job is cancelled",
                row.id,
            )

    def submit(self, id: str, request: Request) -> tuple[Callable[[], None], int]:
        """Queue the request unless a batch has it.

        Returns a function that takes it off the queue if it is still there, and its size.
        """
        if self.halted:
            raise asyncio.CancelledError
        buffered = request.replace(on_event=None) if request.on_event else request
        wire = buffered.wire or request.provider.encode(buffered)
        submitter = self._submitter(request, wire.path, wire.headers)
        if tag := self.journal.state(id)[0]:
            self.follow(submitter, tag)
        elif id not in self.pending:
            submitter.add(id, wire)
        return partial(submitter.withdraw, id), len(wire.body)

    async def wait(self, id: str, size: int) -> None:
        self.when_over(id, (woken := asyncio.Event()).set)
        self.held += size
        try:
            await woken.wait()
        finally:
            self.held -= size
            self._waiting.pop(id, None)

    def when_over(self, id: str, wake: Callable[[], object]) -> None:
        """Call `wake` once the request has a result, or is in no queue or batch."""
        tag, has_result = self.journal.state(id)
        if self.halted or has_result or not (tag or id in self.pending):
            wake()
        else:
            self._waiting[id] = wake

    def is_awaited(self, id: str) -> bool:
        return id in self._waiting

    def follow(self, submitter: Submitter, tag: str) -> None:
        if tag not in self._followed:
            self._followed.add(tag)
            submitter.follow(tag)

    def follow_own(self, request: Request) -> None:
        """Follow the open batches that were submitted with this request's account and model."""
        account = request.provider.key_for(request)
        for tag in self.journal.open_batches():
            if self.journal.batch(tag).account == account:
                self.follow(self._submitter(request, "", {}), tag)

    async def follow_the_rest(self, request: Request) -> None:
        """Wait for the batches that none of this run's rows is in. They are paid for too."""
        for tag in self.journal.open_batches():
            if tag not in self._followed:
                self.follow(self._submitter_of(tag, request), tag)
        if not self.cancelling and (count := len(self.journal.open_batches())):
            _log.warning(
                "the job waits for %d batch(es) that hold none of its present rows, to keep their "
                "results and settle their cost. batch='cancel' ends them early",
                count,
            )
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def wake(self, ids: Iterable[str]) -> None:
        for count, id in enumerate(ids, 1):
            if id in self.pending:
                self.pending.remove(id)
                self.journal.checkpoint.unspool(id)
            if wake := self._waiting.pop(id, None):
                wake()
            if count % _WAKE_AT_ONCE == 0:  # so that a large batch doesn't stall the event loop
                await asyncio.sleep(0)
        self._on_batch_end()

    def seconds_idle(self) -> float:
        return 0.0 if self._tasks else time.monotonic() - self._idle_since

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_task_done)
        if self.halted:
            task.cancel()
        return task

    def halt(self) -> None:
        """Stop submitting and polling. Calls whose results aren't in the journal are cancelled."""
        if not self.halted:
            self.halted = True
            self.pending.clear()
            for task in self._tasks:
                task.cancel()
            for wake in self._waiting.values():
                wake()

    async def aclose(self) -> None:
        self.halt()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _submitter(self, request: Request, path: str, wire_headers: Mapping[str, str]) -> Submitter:
        headers = {**request.headers, **wire_headers}
        key = (request.provider.key, path, *sorted(headers.items()))
        if key not in self._submitters:
            api = BatchAPI(cast(Provider, request.provider), headers)
            self._submitters[key] = Submitter(self, api, path, request.provider.key_for(request))
        return self._submitters[key]

    def _submitter_of(self, tag: str, request: Request) -> Submitter:
        """The submitter for the batch's account if a row has used that, or else `request`'s."""
        batch, format = self.journal.batch(tag), request.provider.codec.batches
        for submitter in self._submitters.values():
            if submitter.account == batch.account:
                return submitter
        if format is None or format.vendor != batch.vendor:
            raise self.journal.checkpoint.error(
                f"has a batch at {batch.vendor}, which {request.provider!r} can't reach; run once "
                "with the provider that submitted it, to collect it or with batch='cancel'"
            )
        return self._submitter(request, "", {})

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._idle_since = time.monotonic()
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._on_failure(error)
