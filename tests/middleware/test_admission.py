"""Limits and budgets together, and how long a call waits for them."""

import asyncio
import itertools
import time

import pytest

from stackllm import BudgetExceededError, Client, Observer, RateLimitError
from stackllm.middleware import Budget, RateLimit, RedisStore
from stackllm.testing import FakeClock, Simulator, fail, forever, say
from tests.middleware.stores.support import Gate, claude, flat_estimate, tenant

pytest_plugins = ["tests.middleware.stores.fixtures"]

REPLY = say("Hi.").with_usage(30, 10)


class Notes(Observer):
    """A layer that records the events, and sets `request.max_wait` from the call's context."""

    def __init__(self):
        self.events = []

    def note(self, event, /, **details):
        self.events.append((event, details))

    async def __call__(self, request, call_next):
        max_wait = request.context.get("max_wait")
        return await call_next(request.replace(observer=self, max_wait=max_wait))


class SteppedClock(FakeClock):
    step = 0

    def time(self):
        return super().time() + self.step


def client_of(step, *layers, clock=None):
    return Client(claude(Simulator(forever(step), clock=clock)), layers=layers)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
async def test_each_limit_holds_in_any_order_and_a_queued_tenant_starves_nobody(order):
    clock, sent = FakeClock(), []
    layers = [
        RateLimit(requests_per_minute=2, key=tenant, clock=clock),
        RateLimit(requests_per_minute=5, max_concurrency=3, clock=clock),
        Budget(tokens=2400, estimate=flat_estimate, clock=clock),
    ]

    def respond(call):
        sent.append((call.text, clock.monotonic()))
        return REPLY.delayed(1)

    client = client_of(respond, *(layers[n] for n in order), clock=clock)
    names = ["busy"] * 12 + ["quiet"] + [f"other{n}" for n in range(12)]
    await asyncio.gather(*(client.complete(name, context={"tenant": name}) for name in names))
    for times, limit in ([t for _, t in sent], 5), ([t for who, t in sent if who == "busy"], 2):
        assert max(sum(start <= t < start + 60 for t in times) for start in times) == limit
    assert dict(sent)["quiet"] == 0
    assert await layers[2].spent() == {"tokens": 25 * 40}


async def test_a_job_that_fits_its_budget_finishes_though_its_reservations_dont(any_store):
    budget = Budget(tokens=2000, estimate=flat_estimate, store=any_store)
    client = client_of(REPLY.delayed(0.001), budget, RateLimit(max_concurrency=9, store=any_store))
    await asyncio.gather(*(client.complete("Hi") for _ in range(30)))
    assert (await budget.spent(), await budget.remaining()) == ({"tokens": 1200}, {"tokens": 800})


async def test_calls_behind_a_stuck_reservation_give_up_together():
    clock = FakeClock()
    budget = Budget(tokens=500, estimate=flat_estimate, max_wait=20, clock=clock)
    client = client_of(gate := Gate(), budget)
    running = asyncio.create_task(client.complete("Hi"))
    await gate.reached_by(1)
    errors = await asyncio.gather(*(client.complete("Hi") for _ in "abc"), return_exceptions=True)
    assert [type(error) for error in errors] == [BudgetExceededError] * 3
    assert (clock.monotonic(), await budget.spent()) == (20, {"tokens": 0})
    gate.opened.set()
    await running


@pytest.mark.parametrize(("seconds", "is_admitted"), [(599, True), (601, False)])
async def test_by_default_a_budget_waits_ten_minutes_for_a_running_call(seconds, is_admitted):
    clock = FakeClock()
    budget = Budget(tokens=500, estimate=flat_estimate, clock=clock)
    client = client_of(gate := Gate(), budget)
    running = asyncio.create_task(client.complete("Hi"))
    await gate.reached_by(1)
    waiting = asyncio.create_task(client.complete("Hi"))
    await clock.sleep(seconds)
    assert waiting.done() != is_admitted
    gate.opened.set()
    await running
    if is_admitted:
        assert (await waiting).text == "Done."
    else:
        with pytest.raises(BudgetExceededError, match="within max_wait=600"):
            await waiting


async def test_a_dead_calls_reservation_is_spent_and_nobody_waits_for_it(store_url):
    clock = FakeClock()
    budget = Budget(tokens=500, estimate=flat_estimate, store=store_url, clock=clock)
    async with client_of(gate := Gate(), budget) as client:
        silent = asyncio.create_task(client.complete("Hi"))
        await gate.reached_by(1)
        assert await budget.spent() == {"tokens": 0}
        clock.advance(31)  # past the lease, with no renewal
        with pytest.raises(BudgetExceededError):
            await client.complete("Hi")
        assert (await budget.spent(), clock.sleeps) == ({"tokens": 400}, [])
        gate.opened.set()
        await silent


@pytest.mark.parametrize(
    ("kind", "settings", "limit", "raised_at", "retry_after"),
    [
        (RateLimit, {"requests_per_minute": 1}, "requests_per_minute", 0, 60),
        (RateLimit, {"max_concurrency": 1}, "max_concurrency", 5, None),
        (Budget, {"tokens": 500, "estimate": flat_estimate}, "budget_tokens", 5, None),
    ],
)
async def test_the_requests_max_wait_bounds_a_queue(kind, settings, limit, raised_at, retry_after):
    clock, notes = FakeClock(), Notes()
    client = client_of(gate := Gate(), notes, kind(**settings, clock=clock))
    running = asyncio.create_task(client.complete("Hi"))
    await gate.reached_by(1)
    calls = [client.complete("Hi", context={"max_wait": 5}) for _ in "ab"]
    for error in await asyncio.gather(*calls, return_exceptions=True):
        assert (error.transient, error.retryable, error.retry_after) == (True, False, retry_after)
        assert error.skipped_wait
        assert not error.delivery.sent
    assert clock.monotonic() == raised_at
    assert notes.events.count(("refused", {"limit": limit})) == 2
    assert notes.events.count(("queued", {"limit": limit, "seconds": 5})) == (2 if raised_at else 0)
    gate.opened.set()
    await running


async def test_a_wait_just_over_max_wait_is_slept_and_not_spun_through():
    clock = FakeClock()
    client = client_of(REPLY, Notes(), RateLimit(requests_per_minute=2, clock=clock))
    await asyncio.gather(client.complete("Hi"), client.complete("Hi"))
    ahead = asyncio.create_task(client.complete("Hi"))
    await clock.sleep(59.9999)
    await asyncio.gather(
        ahead, client.complete("Hi", context={"max_wait": 0}), return_exceptions=True
    )
    assert 0 not in clock.sleeps


async def test_a_max_wait_of_zero_refuses_no_call_for_which_there_is_room(any_store):
    client = client_of(REPLY, Notes(), RateLimit(max_concurrency=20, store=any_store))
    calls = [client.complete("Hi", context={"max_wait": 0}) for _ in range(20)]
    assert [response.text for response in await asyncio.gather(*calls)] == ["Hi."] * 20


@pytest.mark.parametrize("limits", [{}, {"max_concurrency": 1}])
async def test_a_hold_stops_only_the_credential_that_met_the_429(limits):
    clock = FakeClock()
    simulator = Simulator(fail(429, retry_after=30), forever(lambda _: f"{clock.monotonic():.0f}"))
    client = Client(claude(simulator), layers=[RateLimit(**limits, clock=clock)])
    with pytest.raises(RateLimitError):
        await client.complete("Hi", headers={"x-api-key": "a"})
    replies = await asyncio.gather(*(client.complete("Hi", headers={"x-api-key": k}) for k in "ab"))
    assert [reply.text for reply in replies] == ["30", "0"]


@pytest.mark.parametrize(("first", "wait"), [(REPLY, 60), (fail(429, retry_after=10), 10)])
async def test_setting_the_clock_back_lengthens_no_wait(any_store, first, wait):
    clock = SteppedClock()
    limit = RateLimit(requests_per_minute=1 if wait == 60 else 9, store=any_store, clock=clock)
    client = Client(claude(Simulator(first, REPLY)), layers=[limit])
    await asyncio.gather(client.complete("Hi"), return_exceptions=True)
    clock.step = -3600
    await client.complete("Hi")
    assert clock.monotonic() == pytest.approx(wait)


async def test_a_busy_loop_is_not_taken_for_an_outage(redis_server):
    store = RedisStore(redis_server.url, timeout=1)
    reads = asyncio.gather(*(store.get("k", 0) for _ in range(500)))
    await asyncio.sleep(0)
    time.sleep(1.1)
    assert await reads == [None] * 500
    await store.aclose()
