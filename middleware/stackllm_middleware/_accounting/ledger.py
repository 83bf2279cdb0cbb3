"""Reserves and settles usage in a store, on behalf of `RateLimit` or `Budget`."""

import asyncio
import itertools
import os
from collections import deque
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar, cast, get_args

from stackllm import Clock, Observer, StoreUnavailableError

from .._shared.per_process import PerProcess
from ..stores import Entry, MemoryStore, Shortfall, Store, Ticket
from ..stores._outage import Outages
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
        self.backlog: deque[Sequence[Entry]] = deque(maxlen=_MAX_BACKLOG)
        """The writes that an outage has kept from the store."""


class Ledger:
    """Writes a layer's entries to its store, so that no cancellation or outage loses them.

    With `steady`, times in a memory store follow the monotonic clock, so that setting the system's
    clock moves no window.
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
        self.shared = not getattr(self.store, "in_memory", False)
        """The store outlives this process, so a running call's entries need a lease."""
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
        # In a task, which the caller's cancellation can't interrupt.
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

    def settled(self, meter: str) -> int:
        """The sum of a meter's final entries, in a store that is in memory."""
        return cast(MemoryStore, self.store).settled(meter, self.now())

    async def expire_by(self, meter: str, latest: float) -> bool:
        """Make the meter's settled entries expire by `latest`. Returns False if the store can't."""
        if (expire_by := getattr(self.store, "expire_by", None)) is None:
            return False
        with suppress(StoreUnavailableError):  # the next refusal tries again
            await expire_by(meter, latest)
        return True

    async def reset(self, meter: str, running: str) -> None:
        """Empty `meter`, but for the entries of running calls, which are on `running` too."""
        if (reset_meter := getattr(self.store, "reset_meter", None)) is None:
            name = type(self.store).__name__
            raise TypeError(f"{name} has no reset_meter(), which a store needs for a reset")
        await self._catch_up()
        await reset_meter(meter, running, self.now())

    def clear_memory(self) -> None:
        if not self.shared:
            cast(MemoryStore, self.store).clear_memory()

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
        if after:  # otherwise a slow reservation could be written after its own release
            await asyncio.wait([after])
            if not after.cancelled():
                after.exception()  # retrieved, so that asyncio doesn't log it
        try:
            await self.store.write(entries, self.now())
        except StoreUnavailableError as error:
            self._unfinished.get().backlog.append(entries)
            self._outages.report(error, observer)

    async def _catch_up(self) -> None:
        """Retry the writes that an outage left in the backlog."""
        backlog = self._unfinished.get().backlog
        while backlog:
            batch: list[Sequence[Entry]] = []
            with suppress(IndexError):  # another thread may be emptying it too
                while len(batch) < _BATCH:
                    batch.append(backlog.popleft())
            entries = [entry for some in batch for entry in some]
            try:
                await self.store.write(entries, self.now())
            except BaseException:
                backlog.extend(batch)
                raise
