"""One resource per event loop and process."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")
_Key = tuple[int, asyncio.AbstractEventLoop]
_inherited: list[object] = []
"""A forked child keeps its parent's resources alive here, so that it never finalises them."""
_STOPPED_LOOPS_KEPT = 4
"""How many stopped loops keep their resources, for a thread that alternates between loops."""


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
        self._held: dict[_Key, tuple[_T, AsyncGenerator[None], int]] = {}
        # The finalizer keeps the resources out of any garbage cycle, in which they would be
        # finalised while still open. When it drops them, their loops close them.
        weakref.finalize(self, _drop, self._held).atexit = False

    async def get(self) -> _T:
        key = (os.getpid(), asyncio.get_running_loop())
        if (held := self._held.get(key)) is None:
            self._forget_finished_loops()
            resource = self._create()
            held = self._held[key] = resource, _hold(resource, self._close), threading.get_ident()
            await anext(held[1])
        return held[0]

    async def aclose(self) -> None:
        """Close the running loop's resource. The next `get()` makes a new one."""
        if held := self._held.pop((os.getpid(), asyncio.get_running_loop()), None):
            await held[1].aclose()

    def _forget_finished_loops(self) -> None:
        """Drop the resources of loops that are closed, or that seem abandoned.

        Code that makes a loop per job often never closes it, and our reference would keep it
        alive. A stopped loop is abandoned once its thread has ended or moved on to another.
        """
        other_threads = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        closed, abandoned = [], []
        for key, (_, _, thread) in self._held.copy().items():
            pid, loop = key
            if pid == os.getpid() and loop.is_closed():
                closed.append(key)
            elif pid == os.getpid() and not loop.is_running() and thread not in other_threads:
                abandoned.append(key)
        for key in closed + abandoned[:-_STOPPED_LOOPS_KEPT]:
            self._held.pop(key, None)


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
