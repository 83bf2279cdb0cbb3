"""Time that passes only when a test says so, or when every task is waiting for it."""

import asyncio
import heapq
import math
import threading
from typing import Any

from .._util.clock import Clock

_NEW_YEAR_2026 = 1_767_225_600.0
# A task that polls with sleep(0) keeps its loop busy for ever, and must not stop the clock.
_MAX_BUSY_TURNS = 1000

_Sleepers = list[tuple[float, int, asyncio.Future[None]]]


class FakeClock(Clock):
    """A clock for any layer's `clock=`. `monotonic()` starts at 0, and `time()` at `epoch`.

    Once the event loop has nothing else to run, the clock jumps to the earliest sleeper's time and
    wakes it. So sleeps take no real time, and concurrent ones overlap as real ones do. It doesn't
    wait for threads or sockets. `sleeps` lists every sleep's length, in the order asked.
    """

    def __init__(self, epoch: float = _NEW_YEAR_2026) -> None:
        self.sleeps: list[float] = []
        self._epoch = epoch
        self._now = 0.0
        self._tickets = 0  # a counter that orders the sleeps which are due at the same time
        self._sleepers: dict[asyncio.AbstractEventLoop, _Sleepers] = {}
        self._lock = threading.Lock()  # a SyncClient's loop runs in another thread than the test

    def monotonic(self) -> float:
        return self._now

    def time(self) -> float:
        return self._epoch + self._now

    def advance(self, seconds: float) -> None:
        """Move the clock forward. Sleeps that are due end in order when their loop next runs."""
        if not 0 <= seconds < math.inf:
            raise ValueError(f"a clock advances by zero or more seconds, not by {seconds}")
        with self._lock:
            self._now += seconds

    async def sleep(self, seconds: float) -> None:
        if math.isnan(seconds):
            raise ValueError("can't sleep for NaN seconds")
        self.sleeps.append(seconds)
        if seconds <= 0:
            return await asyncio.sleep(0)
        loop = asyncio.get_running_loop()
        alarm: asyncio.Future[None] = loop.create_future()
        if seconds < math.inf:
            with self._lock:
                if loop not in self._sleepers:
                    loop.call_soon(self._tick, loop, 0)
                self._tickets += 1
                # Always advance: a sleep lost to rounding would leave a waiting layer spinning.
                due = max(self._now + seconds, math.nextafter(self._now, math.inf))
                heapq.heappush(self._sleepers.setdefault(loop, []), (due, self._tickets, alarm))
        return await alarm

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_sleepers": {}, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    def __repr__(self) -> str:
        return f"<FakeClock at {self._now:g} s>"

    def _tick(self, loop: asyncio.AbstractEventLoop, busy_turns: int) -> None:
        """Wake the sleepers that are due, and jump to the next one if `loop` is idle."""
        with self._lock:
            sleepers = self._sleepers[loop]
            # asyncio has no public way to ask if a loop is idle. Other loops always count as busy.
            may_jump = not getattr(loop, "_ready", True) or busy_turns >= _MAX_BUSY_TURNS
            while sleepers and (may_jump or sleepers[0][0] <= self._now or sleepers[0][2].done()):
                due, _, alarm = heapq.heappop(sleepers)
                if not alarm.done():
                    self._now = max(self._now, due)
                    alarm.set_result(None)
                    may_jump, busy_turns = False, 0
            if sleepers:
                loop.call_soon(self._tick, loop, busy_turns + 1)
            else:
                del self._sleepers[loop]
