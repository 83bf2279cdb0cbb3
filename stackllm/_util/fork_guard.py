"""Making `os.fork()` wait for a moment at which no other thread is in the middle of our code.

A child inherits every lock as it was, but only the thread that forked. If another thread was
importing a module (ours load at first use) or held a library's lock, the child's calls would hang.
"""

import asyncio
import contextlib
import os
import threading
import time
from weakref import WeakValueDictionary

_LONGEST_WAIT_SECONDS = 5
"""After this the fork goes ahead, since a blocked loop may be waiting for the thread that forks."""
_POLL_SECONDS = 0.001

# Plain containers and polling, because a lock of our own could be inherited while held too.
_guards: WeakValueDictionary[int, "ForkGuard"] = WeakValueDictionary()
_forking_threads: set[int] = set()
_paused_loops: set[asyncio.AbstractEventLoop] = set()


class ForkGuard:
    """While this block runs, another thread's fork waits for it to end or for `loop` to be idle."""

    __slots__ = ("__weakref__", "loop", "thread")

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self.loop = loop
        self.thread = threading.get_ident()

    def __enter__(self) -> None:
        _guards[id(self)] = self
        while _forking_threads - {self.thread}:  # a fork that has begun may miss this guard
            del _guards[id(self)]
            _wait_for_forks(self.loop)
            _guards[id(self)] = self

    def __exit__(self, *exc_info: object) -> None:
        _guards.pop(id(self), None)


def _wait_for_forks(loop: asyncio.AbstractEventLoop | None) -> None:
    """Block this thread until no fork is in progress. Meanwhile `loop` counts as idle."""
    paused = {loop} if loop else set()
    _paused_loops.update(paused)
    try:
        while _forking_threads:
            time.sleep(_POLL_SECONDS)
    finally:
        _paused_loops.difference_update(paused)


def _busy_guards() -> list[ForkGuard]:
    """The guards that a fork must still wait for."""
    guards = filter(None, (reference() for reference in _guards.valuerefs()))
    return [
        guard
        for guard in guards
        if guard.thread not in _forking_threads
        and (guard.loop is None or (guard.loop.is_running() and guard.loop not in _paused_loops))
    ]


def _before_fork() -> None:
    _forking_threads.add(threading.get_ident())
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while (busy := _busy_guards()) and time.monotonic() < deadline:
        for loop in {guard.loop for guard in busy if guard.loop}:
            with contextlib.suppress(RuntimeError):  # the loop has just closed
                loop.call_soon_threadsafe(_wait_for_forks, loop)
        time.sleep(_POLL_SECONDS)


def _after_fork_in_child() -> None:
    _guards.clear()
    _forking_threads.clear()
    _paused_loops.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _forking_threads.discard(threading.get_ident()),
        after_in_child=_after_fork_in_child,
    )
