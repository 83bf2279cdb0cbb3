import asyncio
import math
import pickle

import pytest

from stackllm import Clock, OpenAI, SyncClient
from stackllm.testing import FakeClock, Simulator, say


def in_a_new_loop(work):
    # asyncio.run would unset the loop that older pytest-asyncio leaves, and so leak it.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(work)


async def test_time_passes_by_sleeping_and_by_advancing():
    clock = FakeClock(epoch=1000)
    await clock.sleep(3600)
    await clock.sleep(0)
    await clock.sleep(-1)
    clock.advance(0.5)
    assert isinstance(clock, Clock)
    assert (clock.monotonic(), clock.time(), clock.sleeps) == (3600.5, 4600.5, [3600, 0, -1])


async def test_concurrent_sleepers_overlap_and_wake_in_order():
    clock, woken = FakeClock(), []

    async def sleeper(name, *naps, hops=0):
        for nap in naps:
            for _ in range(hops):  # work that takes turns of the loop, but no time
                await asyncio.sleep(0)
            await clock.sleep(nap)
        woken.append((name, clock.monotonic()))

    await asyncio.gather(
        sleeper("a", 10), sleeper("b", 1, 1, hops=200), sleeper("c", 5), sleeper("d", 5)
    )
    assert woken == [("b", 2), ("c", 5), ("d", 5), ("a", 10)]


async def test_advancing_wakes_those_who_are_due():
    clock = FakeClock()
    early, late = (asyncio.create_task(clock.sleep(seconds)) for seconds in (1, 9))
    await asyncio.sleep(0)
    clock.advance(2)
    await early
    assert (clock.monotonic(), late.done()) == (2, False)
    await late
    assert clock.monotonic() == 9


@pytest.mark.parametrize("seconds", [100, math.inf])
async def test_a_cancelled_sleep_moves_no_time(seconds):
    clock = FakeClock()
    task = asyncio.create_task(clock.sleep(seconds))
    await clock.sleep(1)
    task.cancel()
    await asyncio.wait([task])
    await asyncio.sleep(0.01)
    assert clock.monotonic() == 1


async def test_a_polling_task_does_not_stop_time():
    clock = FakeClock()
    task = asyncio.create_task(clock.sleep(5))
    while not task.done():
        await asyncio.sleep(0)
    assert clock.monotonic() == 5


async def test_the_shortest_sleep_still_moves_time():
    clock = FakeClock()
    clock.advance(1e9)
    await clock.sleep(1e-12)
    assert clock.monotonic() > 1e9


def test_one_clock_serves_several_loops_and_pickles():
    clock = FakeClock()
    in_a_new_loop(clock.sleep(1))
    with SyncClient(OpenAI("m", transport=Simulator(say("a").delayed(2), clock=clock))) as client:
        client.complete("Hi")
    copy = pickle.loads(pickle.dumps(clock))
    in_a_new_loop(copy.sleep(4))
    assert (clock.monotonic(), copy.monotonic()) == (3, 7)


@pytest.mark.parametrize("seconds", [-1, math.nan, math.inf])
def test_it_never_goes_back_or_to_the_end_of_time(seconds):
    with pytest.raises(ValueError, match="zero or more seconds"):
        FakeClock().advance(seconds)
