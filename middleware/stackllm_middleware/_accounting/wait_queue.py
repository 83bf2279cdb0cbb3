"""Queues of the calls that wait for room, oldest first, shared by all of a process's loops."""

import asyncio
import math
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Awaitable, Hashable
from contextlib import suppress
from typing import NamedTuple, Self

from stackllm import RateLimitError, StackLLMError


def _by_arrival(waiter: "Waiter") -> int:
    return waiter.arrival


class Obstacle(NamedTuple):
    """Why a call can't be admitted yet."""

    limit: str
    """The name of the limit that has no room, or `hold`."""
    until: float
    """The earliest that there can be room, on the monotonic clock.

    It has already passed if the room depends only on running calls ending.
    """
    error: type[StackLLMError] = RateLimitError
    """What to raise for a call that may not wait."""


class WaitQueue:
    """Only the first call asks the store, so a thousand waiting calls load it no more than one."""

    def __init__(self) -> None:
        self.waiters: list[Waiter] = []
        self.obstacle: Obstacle | None = None
        """What blocks the first call, and so the rest. None while it is only asking the store."""
        self.admitted_at = -math.inf
        """When a call was last admitted from this queue."""
        self.stall: tuple[str, float] | None = None
        """The limit that has blocked the queue since that admission, and when it began to."""
        self.unaware: list[Waiter] = []
        """The calls that joined while the queue was unblocked, to be woken if it is blocked."""
        self.soonest_give_up = math.inf
        """A lower bound on the waiters' `give_up_at`, which saves most scans of a long queue."""


class WaitQueues:
    """The queues that have calls in them, by name."""

    def __init__(self) -> None:
        # Reentrant, since the garbage collector may end a call of a closed loop at any point.
        self.lock = threading.RLock()
        self.by_name: dict[Hashable, WaitQueue] = {}

    def wake_first(self, name: Hashable) -> None:
        if name not in self.by_name:
            return
        with self.lock:
            if queue := self.by_name.get(name):
                while queue.waiters and not queue.waiters[0].wake():
                    del queue.waiters[0]
                if not queue.waiters:
                    del self.by_name[name]


class Waiter:
    """A call's place in a queue, for the length of a `with` block. Any thread may wake it."""

    def __init__(self, queues: WaitQueues, name: Hashable, arrival: int) -> None:
        self.arrival = arrival
        self.give_up_at = math.inf
        self._queues, self._name = queues, name
        self._loop = asyncio.get_running_loop()
        self._woken = False
        self._scope: asyncio.Timeout | None = None

    def __enter__(self) -> Self:
        with self._queues.lock:
            self.queue = self._queues.by_name.setdefault(self._name, WaitQueue())
            waiters = self.queue.waiters
            waiters.insert(bisect_right(waiters, self.arrival, key=_by_arrival), self)
        return self

    def __exit__(self, *exception: object) -> None:
        with self._queues.lock:
            waiters = self.queue.waiters
            position = bisect_left(waiters, self.arrival, key=_by_arrival)
            if waiters[position : position + 1] == [self]:
                del waiters[position]
                if position == 0:
                    self.queue.obstacle = None
                    self._queues.wake_first(self._name)

    @property
    def is_first(self) -> bool:
        return self.queue.waiters[0] is self

    def watch(self, give_up_at: float) -> Obstacle | None:
        """Return what blocks the queue, if anything does.

        The call will be woken when an unblocked queue becomes blocked, and when the queue is
        blocked until `give_up_at` or later.
        """
        with self._queues.lock:
            queue, self.give_up_at = self.queue, give_up_at
            queue.soonest_give_up = min(queue.soonest_give_up, give_up_at)
            if queue.obstacle is None:
                queue.unaware.append(self)
                if len(queue.unaware) > 2 * len(queue.waiters):  # drop the calls that have left
                    queue.unaware = queue.waiters.copy()
            return queue.obstacle

    def block(self, obstacle: Obstacle, now: float) -> None:
        """Record what blocks the first call, and wake the calls that `watch()` for it."""
        with self._queues.lock:
            queue = self.queue
            affected, queue.unaware, queue.obstacle = queue.unaware, [], obstacle
            if queue.stall is None or queue.stall[0] != obstacle.limit:
                queue.stall = obstacle.limit, now
            if obstacle.until >= queue.soonest_give_up:
                affected += [w for w in queue.waiters if w.give_up_at <= obstacle.until]
                later = (w.give_up_at for w in queue.waiters if w.give_up_at > obstacle.until)
                queue.soonest_give_up = min(later, default=math.inf)
            for waiter in affected:
                if waiter is not self:
                    waiter.wake()

    def admitted(self, now: float) -> None:
        self.queue.admitted_at, self.queue.stall = now, None

    async def wait(self, at_most: float | None, sleep: Awaitable[None] | None = None) -> None:
        """Return once woken, after `at_most` real seconds, or when `sleep` ends."""
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if self._woken else at_most) as self._scope:
                    await (sleep or self._loop.create_future())
        finally:
            self._woken, self._scope = False, None

    def wake(self) -> bool:
        """Cut short the current or next `wait()`. Returns False if the call's loop has closed."""
        try:
            self._loop.call_soon_threadsafe(self._interrupt)
        except RuntimeError:
            return False
        return True

    def _interrupt(self) -> None:
        self._woken = True
        if self._scope and not self._scope.expired():
            self._scope.reschedule(0)
