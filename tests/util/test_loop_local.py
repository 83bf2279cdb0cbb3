import asyncio
import gc
import itertools
import weakref

from stackllm import LoopLocal


def numbered():
    """A LoopLocal of 1, 2, 3..., and the list of those that it has closed."""
    closed = []

    async def close(number):
        await asyncio.sleep(0)
        closed.append(number)

    return LoopLocal(itertools.count(1).__next__, close), closed


async def test_tasks_of_one_loop_share_a_resource_until_it_is_closed():
    local, closed = numbered()
    assert await asyncio.gather(local.get(), local.get()) == [1, 1]
    await asyncio.gather(local.aclose(), local.aclose())
    assert (await local.get(), closed) == (2, [1])
    await local.aclose()


def test_a_resource_is_closed_when_its_loop_ends():
    local, closed = numbered()
    assert [asyncio.run(local.get()) for _ in range(3)] == closed == [1, 2, 3]


def test_loops_that_have_ended_are_let_go():
    async def use():
        await local.get()
        return weakref.ref(asyncio.get_running_loop())

    local, _ = numbered()
    loops = [asyncio.run(use()) for _ in range(5)]
    gc.collect()
    assert [loop() for loop in loops[:-1]] == [None] * 4


def test_loops_that_are_never_closed_are_let_go_but_a_few_that_alternate_are_kept():
    local, closed = numbered()
    loops = [asyncio.new_event_loop() for _ in range(8)]
    assert [loop.run_until_complete(local.get()) for loop in loops[:2] * 2] == [1, 2, 1, 2]
    for loop in loops[2:]:
        loop.run_until_complete(local.get())
    assert loops[0].run_until_complete(local.get()) == 9
    for loop in loops:
        loop.run_until_complete(asyncio.sleep(0.001))
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
    assert sorted(closed) == list(range(1, 10))
