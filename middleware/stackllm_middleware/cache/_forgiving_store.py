"""Reading and writing the cache's store, so that a sick store costs misses and never calls."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from stackllm import Clock, Request, StoreUnavailableError

from ..stores import Store
from ..stores._outage import Outages

_T = TypeVar("_T")


class ForgivingStore:
    """A failure is a miss, and a call spends at most half the time it has left on an operation."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store, self._clock = store, clock
        self._outages = Outages("the cache misses until it is back")

    async def get(self, name: str, request: Request) -> bytes | None:
        return await self._forgiven(self._store.get(name, self._clock.time()), request)

    async def put(self, name: str, entry: bytes, ttl: float, request: Request) -> None:
        await self._forgiven(self._put(name, entry, ttl), request)

    async def aclose(self) -> None:
        await self._store.aclose()

    async def _put(self, name: str, entry: bytes, ttl: float) -> None:
        now = self._clock.time()
        await self._store.put(name, entry, now + ttl, now)
        self._outages.ongoing = False

    async def _forgiven(self, operation: Awaitable[_T], request: Request) -> _T | None:
        try:
            if (seconds := self._time_left(request)) is None:
                return await operation
            async with asyncio.timeout(seconds / 2):
                return await operation
        except TimeoutError:
            late = StoreUnavailableError("the cache's store didn't answer in time for the call")
            self._outages.report(late, request.observer)
        except StoreUnavailableError as error:
            self._outages.report(error, request.observer)
        return None

    def _time_left(self, request: Request) -> float | None:
        """Seconds until the deadline or the provider's timeout, if the call has either."""
        left = []
        if request.deadline is not None:
            left.append(request.deadline - self._clock.monotonic())
        if request.provider_timeout and (due := request.provider_timeout.when()) is not None:
            left.append(due - asyncio.get_running_loop().time())
        return min((seconds for seconds in left if seconds > 0), default=None)
