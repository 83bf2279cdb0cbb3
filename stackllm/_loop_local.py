"""One resource per event loop and process."""

import asyncio
import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")
_Key = tuple[int, asyncio.AbstractEventLoop]


class LoopLocal(Generic[_T]):
    """Holds connections, which belong to the loop and the process that opened them.

    Another thread's loop, a second `asyncio.run` and a forked child each get their own from
    `create()`. `close(resource)` is awaited at `aclose()`, or else when the loop shuts down.
    """

    def __init__(self, create: Callable[[], _T], close: Callable[[_T], Awaitable[object]]) -> None:
        self._create = create
        self._close = close
        # A child keeps its parent's entries, unused: closing them would close the parent's.
        self._held: dict[_Key, tuple[_T, AsyncGenerator[None]]] = {}

    async def get(self) -> _T:
        key = (os.getpid(), asyncio.get_running_loop())
        if key not in self._held:
            for pid, loop in list(self._held):
                if pid == key[0] and loop.is_closed():
                    self._held.pop((pid, loop), None)
            resource = self._create()
            self._held[key] = resource, _hold(resource, self._close, self._held, key)
            await anext(self._held[key][1])
        return self._held[key][0]

    async def aclose(self) -> None:
        """Close the running loop's resource. The next `get()` makes a new one."""
        if held := self._held.get((os.getpid(), asyncio.get_running_loop())):
            await held[1].aclose()


async def _hold(
    resource: _T,
    close: Callable[[_T], Awaitable[object]],
    held: dict[_Key, tuple[_T, AsyncGenerator[None]]],
    key: _Key,
) -> AsyncGenerator[None]:
    # A loop has no shutdown hook, but it does close the async generators that are left open.
    try:
        yield
    finally:
        held.pop(key, None)
        await close(resource)
