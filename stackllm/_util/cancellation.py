"""Waiting for cleanup in a task that is itself being cancelled."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from typing import Any


async def wait_through_cancellation(tasks: Iterable[asyncio.Task[Any]], seconds: float) -> None:
    """Wait for `tasks`. If the waiter is cancelled, wait up to `seconds` more, and then re-raise.

    It loops because anyio, which Starlette uses, cancels every `await` in a cancelled scope.
    """
    waited_for = list(tasks)
    try:
        if running := _unfinished(waited_for):
            await asyncio.wait(running)
    except asyncio.CancelledError:
        deadline = time.monotonic() + seconds
        while (running := _unfinished(waited_for)) and (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait(running, timeout=left)
        raise


def _unfinished(tasks: list[asyncio.Task[Any]]) -> list[asyncio.Task[Any]]:
    return [task for task in tasks if not task.done()]
