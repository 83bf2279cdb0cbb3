"""The three layers keep the layer contract on every store, and say on the span what they did."""

import asyncio
import itertools

import pytest

from stackllm.middleware import Budget, Cache, RateLimit
from stackllm.testing import FakeClock, Simulator, capture_spans, check_layer, forever
from tests.middleware.stores.support import client_with

pytest_plugins = ["tests.middleware.stores.fixtures"]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (RateLimit, {}),
        (RateLimit, {"tokens_per_minute": 10**7, "max_concurrency": 100}),
        (Budget, {"tokens": 10**7, "usd": 1000}),
        (Cache, {}),
    ],
)
async def test_the_layer_contract_is_kept(any_store, kind, settings):
    def fresh():
        own_tenant = next(tenants)
        return kind(**settings, key=lambda request: own_tenant, store=any_store, clock=clock)

    tenants, clock = itertools.count(), FakeClock()
    await check_layer(fresh, timeout=60)


async def test_waits_and_hits_are_events_on_the_calls_span():
    limit = RateLimit(requests_per_minute=1, clock=FakeClock())
    client = client_with(Simulator(forever("Hi.")), limit, Cache())
    with capture_spans() as spans:
        await asyncio.gather(*map(client.complete, ["a", "b", "c"]))
        await client.complete("a")
    events = [(event.name, dict(event.attributes)) for span in spans for event in span.events]
    wait = ("stackllm.rate_limit_wait", {"limit": "requests_per_minute", "wait": 60})
    assert events == [wait, wait, ("stackllm.cache_hit", {})]
