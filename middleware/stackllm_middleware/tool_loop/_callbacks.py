"""Calling the user's functions: tools, `approve`, `on_error` and the event sink."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

from stackllm import run_in_thread

_T = TypeVar("_T")


async def invoke(function: Callable[[], Any]) -> Any:
    """Await an async function, or run a plain one in a thread. A generator becomes a list."""
    if inspect.iscoroutinefunction(function):
        return await function()
    # Not a daemon, so that the end of the process doesn't stop a tool half way.
    result = await run_in_thread(_exhaust, function, daemon=False)
    if isinstance(result, AsyncIterator):
        return [item async for item in result]
    return await result if inspect.isawaitable(result) else result


async def isolated(callback: Awaitable[_T]) -> _T:
    """Await a callback whose exception will end the loop.

    If that exception comes from a model call of the callback's own, its `new_messages` belong to
    another conversation, and must not be appended to this one.
    """
    try:
        return await callback
    except BaseException as error:
        if isinstance(vars(error).get("new_messages"), tuple):
            del vars(error)["new_messages"]
        raise


def _exhaust(function: Callable[[], Any]) -> Any:
    """Call `function`. A generator is read in this thread too, since its body may block."""
    result = function()
    return list(result) if isinstance(result, Iterator) else result
