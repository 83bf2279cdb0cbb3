"""Time, as an object that tests can replace."""

import asyncio
import time


class Clock:
    """The real clock. Layers that wait take `clock=`; see `stackllm.testing.FakeClock`."""

    def monotonic(self) -> float:
        """Monotonic seconds, for durations and `Request.deadline`."""
        return time.monotonic()

    def time(self) -> float:
        """Seconds since the epoch, for timestamps that other processes read."""
        return time.time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
