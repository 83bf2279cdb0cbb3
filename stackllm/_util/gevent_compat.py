"""What changes under gevent's monkey patching, where a "thread" is a greenlet.

asyncio records its running loop per OS thread. A loop in a greenlet would therefore appear to be
running in every other greenlet, which breaks `asyncio.run` and Django's ORM there. So the
background loop gets a real thread, and this module carries work between that and the greenlets.
"""

import contextlib
import os
import queue
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")

_application_hubs: dict[int, Any] = {}
"""By process id: the gevent hub of the thread that started the background loop."""


def is_patched() -> bool:
    """Whether `threading` makes greenlets."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def start_os_thread(target: Callable[[], object]) -> None:
    gevent = import_module("gevent")
    _application_hubs[os.getpid()] = gevent.get_hub()
    gevent.monkey.get_original("_thread", "start_new_thread")(target, ())


def start_greenlet(target: Callable[[], object]) -> None:
    """Run `target` beside the application's greenlets, whose sockets work only in their thread."""
    gevent = import_module("gevent")
    hub = _application_hubs.get(os.getpid()) or gevent.get_hub()
    hub.loop.run_callback_threadsafe(gevent.spawn, target)


class GreenletQueue(Generic[_T]):
    """A queue that any thread may put to. `get()` blocks only the calling greenlet."""

    def __init__(self) -> None:
        self._hub = import_module("gevent").get_hub()
        self._items = import_module("gevent.queue").Queue()

    def put(self, item: _T) -> None:
        self._hub.loop.run_callback_threadsafe(self._items.put, item)

    def empty(self) -> bool:
        return bool(self._items.empty())

    def get(self, *, timeout: float | None = None) -> _T:
        # Always with a timeout, or gevent reports a wait for another OS thread as a deadlock.
        while timeout is None:
            with contextlib.suppress(queue.Empty):
                return self.get(timeout=60)
        item: _T = self._items.get(timeout=timeout)
        return item
