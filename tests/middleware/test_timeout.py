import asyncio

import pytest

from stackllm import DeadlineExceededError
from stackllm.middleware import Timeout
from stackllm.testing import FakeClock, Simulator, say, stall
from tests.calls import ask, client_for, each_mode


@each_mode
@pytest.mark.parametrize(
    "step", [stall(), say("word " * 5000).delayed(5, between=0.01)], ids=["silent", "slow"]
)
async def test_a_call_ends_at_its_deadline(step, streamed):
    model = Simulator(step)
    with pytest.raises(DeadlineExceededError, match=r"longer than its 0\.05 s"):
        await ask(client_for(model, Timeout(0.05)), streamed)
    assert asyncio.current_task().cancelling() == 0


async def test_a_stream_that_keeps_sending_ends_too():
    client = client_for(Simulator(say("word " * 5000).delayed(between=0.01)), Timeout(0.1))
    with pytest.raises(DeadlineExceededError):
        await ask(client, streamed=True)


async def test_inner_layers_see_the_earliest_deadline():
    async def report(request, call_next):
        return (await call_next(request)).replace(metadata={"deadline": request.deadline})

    clock = FakeClock()
    client = client_for(Simulator("Hello."), Timeout(30, clock), Timeout(60, clock), report)
    assert (await client.complete("Hi")).metadata == {"deadline": 30}


async def test_the_callers_own_timeout_is_not_taken_for_ours():
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(client_for(Simulator(stall()), Timeout(60)).complete("Hi"), 0.02)
