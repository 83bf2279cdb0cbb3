"""Reservations on a store, kept right through cancellation, long calls and outages."""

import asyncio
import math
import os
from collections import deque
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar, get_args

from stackllm import Clock, Observer, StoreUnavailableError

from .._shared.per_process import PerProcess
from ..stores import Entry, MemoryStore, Shortfall, Store, Ticket
from ..stores._outage import Outages

OnStoreError = Literal["refuse", "allow"]

_T = TypeVar("_T")
_MAX_BACKLOG = 10_000
_BATCH = 100
_CANCEL_GRACE = 1.0
"""Seconds for which a cancelled call waits for the store. After that, the write goes on alone."""


class _Unfinished:
    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()
        self.backlog: deque[Sequence[Entry]] = deque(maxlen=_MAX_BACKLOG)


class Ledger:
    """A layer's way to its store.

    A memory store answers without suspending, and dies with its callers, so it is called directly.
    Any other is called in tasks that a cancellation can't interrupt, and its entries are leased.
    """

    def __init__(
        self, store: Store | None, clock: Clock, lease: float, on_error: OnStoreError
    ) -> None:
        if on_error not in get_args(OnStoreError):
            raise ValueError(f"on_store_error is 'refuse' or 'allow', not {on_error!r}")
        self.store = MemoryStore() if store is None else store
        self.shared = not isinstance(self.store, MemoryStore)
        self.clock = clock
        self.lease = lease
        self._on_error = on_error
        self._outages = Outages("usage is recorded once it is back")
        self._unfinished = PerProcess(_Unfinished)

    async def reserve(
        self,
        observer: Observer,
        entries: Sequence[Entry],
        limits: Mapping[str, int],
        ticket: Ticket | None = None,
    ) -> list[Shortfall]:
        try:
            if self.shared:
                await self._catch_up()
            shortfalls = await self.store.reserve(entries, limits, self.clock.time(), ticket)
        except StoreUnavailableError as error:
            if self._on_error == "refuse":
                raise
            self._outages.report(error, observer)
            return []
        self._outages.ongoing = False
        return shortfalls

    async def remaining(self, limits: Mapping[str, int]) -> list[int]:
        """The room on each meter."""
        await self._catch_up()
        # No meter is within a limit of -1, so each one reports its use.
        full = await self.store.reserve((), dict.fromkeys(limits, -1), self.clock.time())
        used = {shortfall.meter: shortfall.used for shortfall in full}
        return [max(0, limit - used.get(meter, 0)) for meter, limit in limits.items()]

    async def record(
        self, observer: Observer, entries: Sequence[Entry], after: asyncio.Task[Any] | None = None
    ) -> None:
        """Write final entries, now or once the store is back. A paid reply is never lost to it."""
        if not self.shared:
            await self.store.write(entries, self.clock.time())
            return
        caller = asyncio.current_task()
        grace = _CANCEL_GRACE if caller and caller.cancelling() else None
        task = self.start(self._record(observer, entries, after))
        try:
            await asyncio.wait([task], timeout=grace)
        except asyncio.CancelledError:
            # A loop that shuts down cancels every task, ours included. A repeat is harmless.
            again = (
                self.start(self._record(observer, entries, after)) if task.cancelling() else task
            )
            await asyncio.wait([again], timeout=_CANCEL_GRACE)
            raise
        if task.done():
            task.result()

    def start(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task, tasks = asyncio.create_task(work), self._unfinished.get().tasks
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        return task

    async def aclose(self) -> None:
        loop = asyncio.get_running_loop()
        while mine := [t for t in self._unfinished.get().tasks.copy() if t.get_loop() is loop]:
            await asyncio.wait(mine)
        with suppress(StoreUnavailableError):
            await self._catch_up()
        await self.store.aclose()

    def require_shared(self, layer: object) -> None:
        if not self.shared:
            raise TypeError(
                f"a {type(layer).__name__} kept in memory can't be pickled, since each copy would "
                "have the whole allowance to itself; give it store='sqlite:///path' to share it "
                "on one machine, or store='redis://host' to share it across many"
            )

    async def _record(
        self, observer: Observer, entries: Sequence[Entry], after: asyncio.Task[Any] | None
    ) -> None:
        if after:  # or a slow reservation could land after its own release
            await asyncio.wait([after])
            if not after.cancelled():
                after.exception()  # its caller has seen it, or has left
        try:
            await self.store.write(entries, self.clock.time())
        except StoreUnavailableError as error:
            self._unfinished.get().backlog.append(entries)
            self._outages.report(error, observer)

    async def _catch_up(self) -> None:
        backlog = self._unfinished.get().backlog
        while backlog:
            batch: list[Sequence[Entry]] = []
            with suppress(IndexError):  # another thread may be emptying it too
                while len(batch) < _BATCH:
                    batch.append(backlog.popleft())
            try:
                await self.store.write([e for some in batch for e in some], self.clock.time())
            except BaseException:
                backlog.extend(batch)
                raise


class Reservation:
    """One call's entries. Those that never expire are leased, and renewed until `settle()`."""

    def __init__(self, ledger: Ledger, observer: Observer) -> None:
        self._observer = observer
        self.id = os.urandom(9).hex()
        self._ledger = ledger
        self._asking: asyncio.Task[Any] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._asked = False

    async def take(
        self, entries: Sequence[Entry], limits: Mapping[str, int], ticket: Ticket | None = None
    ) -> list[Shortfall]:
        ledger, self._asked = self._ledger, True
        if not ledger.shared:
            return await ledger.reserve(self._observer, entries, limits, ticket)
        asking = ledger.start(ledger.reserve(self._observer, self._leased(entries), limits, ticket))
        self._asking = asking
        await asyncio.wait([asking])
        shortfalls = asking.result()
        if not shortfalls and (running := [e for e in entries if e.expires == math.inf]):
            self._renew_later(running)
        return shortfalls

    async def settle(self, entries: Sequence[Entry]) -> None:
        """Replace whatever was taken, or is being taken, with `entries`."""
        if self._timer:
            self._timer.cancel()
        if self._asked:
            await self._ledger.record(self._observer, entries, after=self._asking)

    def _leased(self, entries: Sequence[Entry]) -> list[Entry]:
        expires = self._ledger.clock.time() + self._ledger.lease
        return [e._replace(expires=expires) if e.expires == math.inf else e for e in entries]

    def _renew_later(self, running: Sequence[Entry]) -> None:
        def renew() -> None:
            if self._asking is None or self._asking.done():
                self._asking = self._ledger.start(self._renew(running))
            self._renew_later(running)

        # On the loop's timer: a fake clock would race through an endless run of sleeps.
        self._timer = asyncio.get_running_loop().call_later(self._ledger.lease / 3, renew)

    async def _renew(self, running: Sequence[Entry]) -> None:
        with suppress(StoreUnavailableError):  # the next renewal puts back what has lapsed
            await self._ledger.store.write(self._leased(running), self._ledger.clock.time())
