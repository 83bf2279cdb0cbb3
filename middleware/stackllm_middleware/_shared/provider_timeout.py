"""`Fallback`'s timeout for the provider being tried, as the layers inside it need to know it.

To them, its running out and a caller leaving are both a cancellation, but only the first says
anything about the provider.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

patience: ContextVar[asyncio.Timeout | None] = ContextVar("patience", default=None)


def ran_out() -> bool:
    scope = patience.get()
    return scope is not None and scope.expired()


@contextmanager
def paused() -> Iterator[None]:
    """Stops the timeout, for a wait during which the provider is known to be answering."""
    scope, now = patience.get(), asyncio.get_running_loop().time
    due = scope.when() if scope else None
    if scope is None or due is None:
        yield
        return
    left = due - now()
    with suppress(RuntimeError):  # it may be over already
        scope.reschedule(None)
    try:
        yield
    finally:
        with suppress(RuntimeError):
            scope.reschedule(now() + left)
