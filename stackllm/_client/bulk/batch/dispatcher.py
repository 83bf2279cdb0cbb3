"""Where a job's requests wait: first for a batch to fill, and then for it to end."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable, Iterable, Mapping
from typing import Any

from ...._records.errors import InvalidRequestError
from ...._records.progress import Delivery
from ...._records.request import Request
from ....providers._batches import open_batch_api
from .journal import Journal
from .lane import Lane

_MAX_HELD_BYTES = 512_000_000
"""No more rows are read while the waiting requests come to this."""
_WAKE_AT_ONCE = 200


class Dispatcher:
    """`on_failure` gets any error that leaves the job's batches out of reach."""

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
        self._lanes: dict[Hashable, Lane] = {}
        self._followed: set[str] = set()
        self._waiting: dict[str, asyncio.Event] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._held_bytes = 0
        self._idle_since = time.monotonic()
        self._halted = False

    async def wait(self, id: str, request: Request) -> None:
        """Submit the request unless a batch has it, and return when that batch is over."""
        buffered = request.replace(on_event=None) if request.on_event else request
        wire = buffered.wire or request.provider.encode(buffered)
        lane, (tag, _) = self._lane(request, wire.path, wire.headers), self.journal.state(id)
        self._waiting[id] = woken = asyncio.Event()
        self._hold(len(wire.body))
        try:
            if self._halted:
                raise asyncio.CancelledError
            if tag is None:
                lane.add(id, wire)
            else:
                self.follow(lane, tag)
            await woken.wait()
        except BaseException as error:
            # Whatever it costs is charged by the run that gets its result.
            vars(error)["delivery"] = Delivery()
            raise
        finally:
            lane.discard(id)
            del self._waiting[id]
            self._hold(-len(wire.body))

    async def cancel_the_rest(self, request: Request) -> None:
        """Cancel the batches that none of this run's rows is in, with the job's own provider."""
        lane = self._lane(request, "", {})
        for tag in self.journal.open_batches():
            if (vendor := self.journal.batch(tag).vendor) != lane.api.vendor:
                raise InvalidRequestError(
                    f"the checkpoint has a batch at {vendor}, which {request.provider!r} can't "
                    "cancel; run again with the provider that submitted it"
                )
            self.follow(lane, tag)
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def follow(self, lane: Lane, tag: str) -> None:
        if tag not in self._followed:
            self._followed.add(tag)
            lane.follow(tag)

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

    def _lane(self, request: Request, path: str, wire_headers: Mapping[str, str]) -> Lane:
        headers = {**request.headers, **wire_headers}
        key = (request.provider.key, path, *sorted(headers.items()))
        if key not in self._lanes:
            api = open_batch_api(request.provider, headers)
            self._lanes[key] = Lane(self, api, path, request.provider.key_for(request))
        return self._lanes[key]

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
