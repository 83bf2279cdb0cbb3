"""A process's calls that wait for one limit, in the order of their arrival, on whatever loop."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Awaitable
from contextlib import suppress


class Waiter:
    """A task's sleep, which any thread may cut short."""

    def __init__(self, deadline: float | None) -> None:
        self.deadline = deadline
        self._loop = asyncio.get_running_loop()
        self._woken = False
        self._scope: asyncio.Timeout | None = None

    async def wait(self, at_most: float | None, sleep: Awaitable[None] | None = None) -> None:
        """Return once woken, after `at_most` real seconds, or when `sleep` ends."""
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if self._woken else at_most) as self._scope:
                    await (sleep or self._loop.create_future())
        finally:
            self._woken, self._scope = False, None

    def wake(self) -> bool:
        """False if its loop has been closed under it."""
        try:
            self._loop.call_soon_threadsafe(self._interrupt)
        except RuntimeError:
            return False
        return True

    def _interrupt(self) -> None:
        self._woken = True
        if self._scope and not self._scope.expired():
            self._scope.reschedule(0)


class WaitQueue:
    """Only the first asks the store, so a thousand waiting calls load it no more than one."""

    def __init__(self) -> None:
        self.waiters: OrderedDict[Waiter, None] = OrderedDict()
        self.stuck_until = float("-inf")
        """On the monotonic clock: the first can't go before this, and so nor can the rest."""


class WaitQueues:
    """The lines that have someone in them."""

    def __init__(self) -> None:
        # Reentrant, since the collector may end a call of a closed loop at any point.
        self._lock = threading.RLock()
        self._lines: dict[str, WaitQueue] = {}

    def join(self, name: str, waiter: Waiter) -> WaitQueue:
        with self._lock:
            line = self._lines.setdefault(name, WaitQueue())
            line.waiters[waiter] = None
            return line

    def is_first(self, line: WaitQueue, waiter: Waiter) -> bool:
        with self._lock:
            return next(iter(line.waiters)) is waiter

    def stall(self, line: WaitQueue, until: float) -> None:
        """Note that the first must wait, and wake those behind it that can't wait so long."""
        with self._lock:
            news, line.stuck_until = until > line.stuck_until + 1, until
            for waiter in list(line.waiters) if news else ():
                if waiter.deadline is not None and waiter.deadline <= until:
                    waiter.wake()

    def leave(self, name: str, line: WaitQueue, waiter: Waiter) -> None:
        with self._lock:
            was_first = next(iter(line.waiters), None) is waiter
            line.waiters.pop(waiter, None)
            if was_first:
                line.stuck_until = float("-inf")
                self.wake_first(name)

    def wake_first(self, name: str) -> None:
        with self._lock:
            if line := self._lines.get(name):
                while line.waiters and not next(iter(line.waiters)).wake():
                    line.waiters.popitem(last=False)
                if not line.waiters:
                    del self._lines[name]
