import asyncio

from stackllm._transports._turnstile import GROUP, Turnstile


async def passed_by_turn(waits):
    counts = []
    while not all(wait.done() for wait in waits):
        await asyncio.sleep(0)
        done = [wait.done() for wait in waits]
        assert done == sorted(done, reverse=True), "a call overtook another"
        counts.append(sum(done))
    return counts


async def test_a_burst_leaves_in_order_over_a_few_turns():
    turnstile = Turnstile()
    counts = await passed_by_turn([turnstile.wait() for _ in range(5000)])
    assert counts[:2] == [1000, 1800]
    assert len(counts) <= 25


async def test_a_group_waits_for_one_turn_however_often_the_line_empties():
    turnstile = Turnstile()
    for _ in range(3):
        assert await passed_by_turn([turnstile.wait() for _ in range(GROUP)]) == [GROUP]


async def test_cancelled_calls_hold_up_nobody():
    turnstile = Turnstile()
    waits = [turnstile.wait() for _ in range(100)]
    for wait in waits[:-1]:
        wait.cancel()
    await asyncio.wait_for(waits[-1], 5)
    assert [wait.cancelled() for wait in waits] == [True] * 99 + [False]
