"""An event loop on a fake clock, so that deadlines, polls and leases take no real time."""

import asyncio
import selectors

from stackllm.testing import FakeClock


class LoopClock(FakeClock):
    """Sleeps on the loop's timers, and so stays in order with `asyncio.timeout`."""

    async def sleep(self, seconds):
        await asyncio.sleep(seconds)


class VirtualLoop(asyncio.SelectorEventLoop):
    """Jumps to its next timer whenever it has nothing to run. It doesn't wait for threads."""

    def __init__(self, clock):
        class Selector(selectors.DefaultSelector):
            turns = 0

            def select(self, timeout=None):
                self.turns = 0 if timeout else self.turns + 1
                assert self.turns < 10_000, "a task is spinning, so time can't pass"
                assert timeout is not None, "every task is waiting, and no timer is set"
                clock.advance(timeout)
                return []

        self.time = clock.monotonic
        super().__init__(Selector())
