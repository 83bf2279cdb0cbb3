"""Holding a job's requests while their batch fills, is submitted and runs."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Hashable, Iterable, Mapping
from typing import Any

from .._records.errors import InvalidRequestError
from .._records.progress import Delivery
from .._records.request import Request
from ..providers._batches import BatchAPI
from .journal import Journal
from .rows import Row
from .submitter import Submitter

_log = logging.getLogger("stackllm")

_MAX_HELD_BYTES = 512_000_000
"""No more rows are read while the waiting requests come to this."""
_WAKE_AT_ONCE = 200


class Dispatcher:
    """Gives each request to a submitter, and wakes its call when the batch is over.

    `on_failure` gets any error that stops the job's batches from being submitted or polled.
    """

    def __init__(
        self, journal: Journal, on_failure: Callable[[Exception], None], *, cancelling: bool
    ) -> None:
        self.journal = journal
        self.cancelling = cancelling
        self.reading = True
        """The source may have more rows, so a batch that isn't full waits longer for them."""
        self.has_room = asyncio.Event()
        self.has_room.set()
        self._on_failure = on_failure
        self._submitters: dict[Hashable, Submitter] = {}
        self._followed: set[str] = set()
        self._waiting: dict[str, asyncio.Event] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._held_bytes = 0
        self._idle_since = time.monotonic()
        self._halted = False
        self._should_warn = not cancelling and bool(journal.open_batches())

    def warn_if_superseded(self, row: Row) -> None:
        """Log, once in a run, that a changed row is about to be paid for a second time."""
        if self._should_warn and self.journal.is_superseded(row.stored_id, row.digest):
            self._should_warn = False
            _log.warning(
                "row %r has changed since it was submitted, and others may have. Changed rows are "
                "sent again, and their earlier batch is billed too unless the job is cancelled",
                row.id,
            )

    async def wait(self, id: str, request: Request) -> None:
        """Submit the request unless a batch has it, and return when that batch is over."""
        buffered = request.replace(on_event=None) if request.on_event else request
        wire = buffered.wire or request.provider.encode(buffered)
        submitter = self._submitter(request, wire.path, wire.headers)
        tag, _ = self.journal.state(id)
        self._waiting[id] = woken = asyncio.Event()
        self._hold(len(wire.body))
        try:
            if self._halted:
                raise asyncio.CancelledError
            if tag is None:
                submitter.add(id, wire)
            else:
                self.follow(submitter, tag)
            await woken.wait()
        except BaseException as error:
            # Marked as unbilled, since the run that collects its result charges for it.
            vars(error)["delivery"] = Delivery()
            raise
        finally:
            submitter.discard(id)
            del self._waiting[id]
            self._hold(-len(wire.body))

    async def cancel_the_rest(self, request: Request) -> None:
        """Cancel the batches that none of this run's rows is in, with the job's own provider."""
        submitter = self._submitter(request, "", {})
        for tag in self.journal.open_batches():
            if (vendor := self.journal.batch(tag).vendor) != submitter.api.format.vendor:
                raise InvalidRequestError(
                    f"the checkpoint has a batch at {vendor}, which {request.provider!r} can't "
                    "cancel; run again with the provider that submitted it"
                )
            self.follow(submitter, tag)
        await asyncio.gather(*self._tasks, return_exceptions=True)
        # Otherwise the next run would report those rows as cancelled, instead of sending them.
        self.journal.reset_cancelled()

    def follow(self, submitter: Submitter, tag: str) -> None:
        if tag not in self._followed:
            self._followed.add(tag)
            submitter.follow(tag)

    async def wake(self, ids: Iterable[str]) -> None:
        for count, id in enumerate(ids, 1):
            if woken := self._waiting.get(id):
                woken.set()
            if count % _WAKE_AT_ONCE == 0:  # so that a large batch doesn't stall the event loop
                await asyncio.sleep(0)

    def seconds_idle(self) -> float:
        return 0.0 if self._waiting else time.monotonic() - self._idle_since

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_task_done)
        return task

    def halt(self) -> None:
        """Stop submitting and polling. Calls whose results aren't in the journal are cancelled."""
        if not self._halted:
            self._halted = True
            for task in self._tasks:
                task.cancel()
            for woken in self._waiting.values():
                woken.set()

    async def aclose(self) -> None:
        self.halt()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _submitter(self, request: Request, path: str, wire_headers: Mapping[str, str]) -> Submitter:
        headers = {**request.headers, **wire_headers}
        key = (request.provider.key, path, *sorted(headers.items()))
        if key not in self._submitters:
            api = BatchAPI(request.provider, headers)
            self._submitters[key] = Submitter(self, api, path, request.provider.key_for(request))
        return self._submitters[key]

    def _hold(self, size: int) -> None:
        self._held_bytes += size
        self._idle_since = time.monotonic()
        if self._held_bytes < _MAX_HELD_BYTES:
            self.has_room.set()
        else:
            self.has_room.clear()

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._on_failure(error)
            self.halt()
