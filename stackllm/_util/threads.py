"""Running a blocking function without blocking the event loop."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from . import gevent_compat

_T = TypeVar("_T")


def run_in_thread(
    function: Callable[..., _T], /, *args: Any, daemon: bool = True
) -> asyncio.Future[_T]:
    """Start `function(*args)` in a thread of its own, with the caller's context variables.

    Unlike `asyncio.to_thread`, it never queues behind other work, and it still works after the
    main thread has ended, when Python's executors refuse new work. Cancelling the future doesn't
    stop the function. With `daemon=False` the process waits for it before exiting.
    """
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    future: asyncio.Future[_T] = loop.create_future()

    def settle(setter: Callable[[Any], None], value: object) -> None:
        if not future.done():
            setter(value)

    def run() -> None:
        outcome: tuple[Callable[[Any], None], object]
        try:
            outcome = future.set_result, context.run(function, *args)
        except StopIteration as error:  # a future refuses it, and so would never finish
            replacement = RuntimeError("the function raised StopIteration")
            replacement.__cause__ = error
            outcome = future.set_exception, replacement
        except BaseException as error:
            outcome = future.set_exception, error
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            loop.call_soon_threadsafe(settle, *outcome)

    if gevent_compat.is_patched():
        gevent_compat.start_greenlet(run)
    else:
        threading.Thread(target=run, name="stackllm-worker", daemon=daemon).start()
    return future
