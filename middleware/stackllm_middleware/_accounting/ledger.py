"""Reserves and settles usage in a store, on behalf of `RateLimit` or `Budget`."""

import asyncio
import itertools
import math
import os
import time
from collections import deque
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar, get_args

from stackllm import Clock, Observer, StoreUnavailableError

from .._shared.per_process import PerProcess
from ..stores import Entry, MemoryStore, RedisStore, Shortfall, SQLiteStore, Store, Ticket
from ..stores._outage import Outages
from ..stores._protocol import REPEAT_SECONDS
from .wait_queue import WaitQueues

OnStoreError = Literal["refuse", "allow"]

_T = TypeVar("_T")
_MAX_BACKLOG = 10_000
_BATCH = 100
_CANCEL_GRACE = 1.0
"""Seconds for which a cancelled call waits for its write, which then goes on in the background."""

_local_ids = itertools.count()


class _Unfinished:
    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()
        self.backlog: deque[tuple[Sequence[Entry], float]] = deque(maxlen=_MAX_BACKLOG)
        """The writes that may not have reached the store, each with the last moment to retry."""


class Ledger:
    """Writes a layer's entries to its store, so that no cancellation or outage loses them.

    With `steady`, times in a memory store follow the monotonic clock, so that setting the system's
    clock moves no window. Processes that share a store have only the wall clock in common.
    """

    def __init__(
        self,
        store: Store | None,
        clock: Clock,
        lease: float,
        on_error: OnStoreError,
        *,
        steady: bool = False,
    ) -> None:
        if on_error not in get_args(OnStoreError):
            raise ValueError(f"on_store_error is 'refuse' or 'allow', not {on_error!r}")
        self.store = MemoryStore() if store is None else store
        self.shared = not isinstance(self.store, MemoryStore)
        """The store outlives this process, so a running call's entries need a lease."""
        self.ordered = not self.shared or type(self.store) in (SQLiteStore, RedisStore)
        """The store runs every command that it was given, in order, even if the caller leaves.

        Any other store is called in tasks, which a caller's cancellation can't interrupt.
        """
        self.clock = clock
        self.lease = lease
        self.queues = PerProcess(WaitQueues)
        self._epoch = clock.time() - clock.monotonic() if steady and not self.shared else None
        self._on_error = on_error
        self._outages = Outages("usage is recorded once it is back")
        self._unfinished = PerProcess(_Unfinished)

    def now(self) -> float:
        """The time by which the store's entries expire."""
        return self.clock.time() if self._epoch is None else self._epoch + self.clock.monotonic()

    def new_id(self) -> str:
        return os.urandom(9).hex() if self.shared else f"#{next(_local_ids)}"

    async def reserve(
        self,
        observer: Observer,
        entries: Sequence[Entry],
        limits: Mapping[str, int],
        now: float,
        ticket: Ticket | None = None,
    ) -> list[Shortfall]:
        """`Store.reserve`, except that `on_store_error="allow"` admits the call in an outage."""
        if not self.shared:
            return await self.store.reserve(entries, limits, now, ticket)
        try:
            await self._catch_up()
            shortfalls = await self.store.reserve(entries, limits, now, ticket)
        except StoreUnavailableError as error:
            if self._on_error == "refuse":
                observer.note("store_unavailable", message=str(error))
                raise
            self._outages.report(error, observer)
            return []
        self._outages.ongoing = False
        return shortfalls

    async def used(self, meters: Iterable[str]) -> dict[str, int]:
        """The sum of each meter, all read at one moment."""
        await self._catch_up()
        # No meter is within a limit of -1, so each one reports its sum.
        limits = dict.fromkeys(meters, -1)
        full = await self.store.reserve((), limits, self.now())
        return dict.fromkeys(limits, 0) | {shortfall.meter: shortfall.used for shortfall in full}

    async def remaining(self, limits: Mapping[str, int]) -> list[int]:
        """The room on each meter."""
        used = await self.used(limits)
        return [max(0, limit - used[meter]) for meter, limit in limits.items()]

    async def record(
        self, observer: Observer, entries: Sequence[Entry], after: asyncio.Task[Any] | None = None
    ) -> None:
        """Write final entries, now or once the store is back. An outage never loses a paid reply.

        `after` is a task that writes the same entries, and must not land later than this.
        """
        if not self.shared:
            await self.store.write(entries, self.now())
            return
        caller = asyncio.current_task()
        grace = _CANCEL_GRACE if caller and caller.cancelling() else None
        if self.ordered:
            await self._record_directly(observer, entries, after, grace)
            return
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

    async def renew(self, entries: Sequence[Entry]) -> None:
        with suppress(StoreUnavailableError):  # the next renewal puts back what has lapsed
            await self.store.write(entries, self.now())

    async def expire_by(self, meter: str, latest: float) -> bool:
        """Make the meter's settled entries expire by `latest`. Returns False if the store can't."""
        if not isinstance(self.store, MemoryStore | SQLiteStore | RedisStore):
            return False
        with suppress(StoreUnavailableError):  # the next refusal tries again
            await self.store._expire_by(meter, latest)
        return True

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

    async def _record_directly(
        self,
        observer: Observer,
        entries: Sequence[Entry],
        renewal: asyncio.Task[Any] | None,
        grace: float | None,
    ) -> None:
        if renewal:  # the store has either queued it ahead of this write, or will never get it
            renewal.cancel()
        try:
            async with asyncio.timeout(grace):
                await self._record(observer, entries, None)
        except (TimeoutError, asyncio.CancelledError) as error:
            # The write continues, but its result is lost, so queue a repeat. A repeat is safe
            # only while the store remembers the entry's id.
            until = time.monotonic() + REPEAT_SECONDS / 2
            self._unfinished.get().backlog.append((entries, until))
            if isinstance(error, asyncio.CancelledError):
                raise

    async def _record(
        self, observer: Observer, entries: Sequence[Entry], after: asyncio.Task[Any] | None
    ) -> None:
        if after:  # otherwise a slow reservation could be written after its own release
            await asyncio.wait([after])
            if not after.cancelled():
                after.exception()  # retrieved, so that asyncio doesn't log it
        try:
            await self.store.write(entries, self.now())
        except StoreUnavailableError as error:
            self._unfinished.get().backlog.append((entries, math.inf))
            self._outages.report(error, observer)

    async def _catch_up(self) -> None:
        """Retry the writes that an outage or a cancellation left in the backlog."""
        backlog = self._unfinished.get().backlog
        while backlog:
            batch: list[tuple[Sequence[Entry], float]] = []
            with suppress(IndexError):  # another thread may be emptying it too
                while len(batch) < _BATCH:
                    batch.append(backlog.popleft())
            entries = [e for some, until in batch if time.monotonic() < until for e in some]
            try:
                await self.store.write(entries, self.now())
            except BaseException:
                backlog.extend(batch)
                raise
