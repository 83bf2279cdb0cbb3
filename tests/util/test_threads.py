import asyncio
import contextvars
import threading

import pytest

from stackllm import run_in_thread


async def test_functions_run_together_with_the_callers_context():
    user, everyone = contextvars.ContextVar("user"), threading.Barrier(50, timeout=60)

    def meet(number):
        everyone.wait()
        return user.get(), number

    user.set("a")
    results = await asyncio.gather(*(run_in_thread(meet, number) for number in range(50)))
    assert results == [("a", number) for number in range(50)]


async def test_an_exception_is_raised_in_the_caller_and_stop_iteration_doesnt_hang():
    with pytest.raises(ZeroDivisionError):
        await run_in_thread(divmod, 1, 0)
    with pytest.raises(RuntimeError, match="StopIteration"):
        await run_in_thread(next, iter([]))
