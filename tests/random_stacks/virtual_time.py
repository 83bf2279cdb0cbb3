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
            def select(self, timeout=None):
                assert timeout is not None, "every task is waiting, and no timer is set"
                clock.advance(timeout)
                return []

        self.time = clock.monotonic
        super().__init__(Selector())
