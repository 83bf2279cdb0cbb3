"""A loop that closes in mid-call leaves it to the garbage collector, which may run anywhere."""

import gc
import threading

import pytest

from stackllm import OpenAI, Request, UnavailableError
from stackllm.middleware import Balance, CircuitBreaker

PROVIDER = OpenAI("a", api_key="k")


class Suspended:
    def __await__(self):
        yield


async def never_answers(request):
    await Suspended()


async def fails(request):
    raise UnavailableError("down")


@pytest.mark.parametrize(
    "make",
    [lambda: Balance(PROVIDER, OpenAI("b", api_key="k")), lambda: CircuitBreaker(failures=10**6)],
    ids=["balance", "breaker"],
)
def test_collecting_an_abandoned_call_during_another_doesnt_deadlock(make):
    layer, request, thresholds, failed = make(), Request(PROVIDER, "Hi"), gc.get_threshold(), []

    def collect_at_each_allocation():
        for allocations in range(1, 60):
            gc.set_threshold(0)
            gc.collect(0)
            cycle = [layer(request, never_answers)]
            cycle[0].send(None)
            cycle.append(cycle)
            del cycle
            gc.set_threshold(gc.get_count()[0] + allocations)
            try:
                layer(request, fails).send(None)
            except UnavailableError:
                failed.append(allocations)

    thread = threading.Thread(target=collect_at_each_allocation, daemon=True)
    try:
        thread.start()
        thread.join(30)
    finally:
        gc.set_threshold(*thresholds)
    assert len(failed) == 59
