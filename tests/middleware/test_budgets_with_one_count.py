"""Two budgets on one attempt, as a sub-agent has, that keep a count in the same place."""

import pytest

from stackllm import BudgetExceededError
from stackllm.middleware import Budget, MemoryStore, Price, RedisStore
from stackllm.testing import Simulator, forever, say
from tests.calls import client_for


@pytest.mark.parametrize("kind", ["memory", "sqlite"])
@pytest.mark.parametrize("order", [1, -1])
async def test_the_count_is_charged_once_and_has_the_lower_cap(tmp_path, kind, order):
    (tmp_path / "link").symlink_to(tmp_path)
    urls = [f"sqlite:///{tmp_path}/{name}" for name in ("b.db", "link/b.db")]
    one, other = urls if kind == "sqlite" else [MemoryStore()] * 2
    prices = {"test-model": Price(input=1, output=1)}
    low = Budget(tokens=3000, store=one)
    high = Budget(tokens=10**6, usd=1, prices=prices, store=other)
    model = Simulator(forever(say("Hi").with_usage(1999, 1)))
    async with client_for(model, *[low, high][::order]) as client:
        await client.complete("Hi")
        await client.complete("Hi")
        with pytest.raises(BudgetExceededError, match="budget of 3,000 tokens"):
            await client.complete("Hi")
        assert await high.spent() == {"tokens": 4000, "usd": 0.004}


def test_a_redis_stores_location_is_its_server_database_and_prefix():
    location = RedisStore("redis://host").location
    assert RedisStore("redis://user:password@host:6379/0").location == location
    assert RedisStore("redis://host?db=1").location != location
    assert RedisStore("redis://host", prefix="other").location != location
