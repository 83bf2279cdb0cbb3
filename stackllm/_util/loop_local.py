"""One resource per event loop and process."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")
_Key = tuple[int, asyncio.AbstractEventLoop]
_inherited: list[object] = []


class LoopLocal(Generic[_T]):
    """Holds connections, which belong to the loop and the process that opened them.

    Another thread's loop, a second `asyncio.run` and a forked child each get their own from
    `create()`. `close(resource)` is awaited at `aclose()`, or else when the loop shuts down or
    this object is collected.
    """

    def __init__(self, create: Callable[[], _T], close: Callable[[_T], Awaitable[object]]) -> None:
        self._create = create
        self._close = close
        # A child keeps its parent's entries, unused: closing them would close the parent's.
        self._held: dict[_Key, tuple[_T, AsyncGenerator[None]]] = {}
        # Dropped from here, a resource is closed by its loop. As part of a garbage cycle it would
        # be finalised first, still open.
        weakref.finalize(self, _drop, self._held).atexit = False

    async def get(self) -> _T:
        key = (os.getpid(), asyncio.get_running_loop())
        if (held := self._held.get(key)) is None:
            for pid, loop in list(self._held):
                if pid == key[0] and loop.is_closed():
                    self._held.pop((pid, loop), None)
            resource = self._create()
            held = self._held[key] = resource, _hold(resource, self._close)
            await anext(held[1])
        return held[0]

    async def aclose(self) -> None:
        """Close the running loop's resource. The next `get()` makes a new one."""
        if held := self._held.pop((os.getpid(), asyncio.get_running_loop()), None):
            await held[1].aclose()


async def _hold(resource: _T, close: Callable[[_T], Awaitable[object]]) -> AsyncGenerator[None]:
    # A loop has no shutdown hook, but it does close the async generators that are left open, and
    # those that are dropped while it runs.
    owner = os.getpid()
    try:
        yield
    finally:
        if os.getpid() == owner:
            await close(resource)


def _drop(held: dict[_Key, Any]) -> None:
    _inherited.extend(entry for (pid, _), entry in held.items() if pid != os.getpid())
    held.clear()
