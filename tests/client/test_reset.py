"""`client.reset()` gives the next test layers with no memory."""

import asyncio

import pytest

from stackllm import (
    BudgetExceededError,
    CircuitOpenError,
    Client,
    OpenAI,
    SyncClient,
)
from stackllm.middleware import Balance, Budget, Cache, CircuitBreaker, MemoryStore, RateLimit
from stackllm.testing import FakeClock, Simulator, fail, forever, say


def provider(*steps, **options):
    return OpenAI("m", transport=Simulator(*steps), config={"max_tokens": 10}, **options)


@pytest.mark.parametrize(
    ("store", "after"), [(None, "New."), (MemoryStore, "New."), ("db", "Old.")]
)
def test_a_cache_is_emptied_unless_its_store_is_shared(store, after, tmp_path):
    store = f"sqlite:///{tmp_path}/cache.db" if store == "db" else store and store()
    with SyncClient(provider("Old.", "New."), layers=[Cache(store=store)]) as client:
        assert [client.complete("Hi").text for _ in range(2)] == ["Old.", "Old."]
        client.reset()
        assert client.complete("Hi").text == after


@pytest.mark.parametrize(
    ("layer", "first", "refusal"),
    [
        (lambda: Budget(tokens=100), say("All of it.").with_usage(90, 10), BudgetExceededError),
        (lambda: CircuitBreaker(failures=1), fail(503), CircuitOpenError),
    ],
)
async def test_a_layer_that_refused_calls_admits_them_again(layer, first, refusal):
    client = Client(provider(first, "Again."), layers=[layer()])
    await asyncio.gather(client.complete("Hi"), return_exceptions=True)
    with pytest.raises(refusal):
        await client.complete("Hi")
    client.reset()
    assert (await client.complete("Hi")).text == "Again."


async def test_a_rate_limit_starts_with_a_full_allowance():
    clock = FakeClock()
    limit = RateLimit(requests_per_minute=1, clock=clock)
    client = Client(provider(forever("Hello.")), layers=[limit])
    await client.complete("Hi")
    client.reset()
    await client.complete("Hi")
    assert clock.monotonic() == 0


async def test_a_benched_member_is_tried_again():
    east = provider(fail(401), "East.", name="east", api_key="a")
    west = provider(forever("West."), name="west", api_key="b")
    client = Client(east, layers=[Balance(east, west)])
    assert [(await client.complete("Hi")).text for _ in range(3)] == ["West."] * 3
    client.reset()
    assert (await client.complete("Hi")).text == "East."


def test_a_layer_of_your_own_takes_part_and_a_plain_function_is_passed_over():
    class Remembers(list):
        clear_memory = list.clear

        async def __call__(self, request, call_next):
            self.append(request)
            return await call_next(request)

    async def plain(request, call_next):
        return await call_next(request)

    with SyncClient(provider("Hello."), layers=[plain, remembers := Remembers()]) as client:
        client.complete("Hi")
        assert len(remembers) == 1
        client.reset()
    assert remembers == []
