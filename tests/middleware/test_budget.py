import asyncio
import math
import os
import pickle
import sys
from contextlib import suppress

import genai_prices
import pytest

from stackllm import (
    BudgetExceededError,
    Client,
    Gemini,
    InvalidRequestError,
    LimitExceededError,
    OpenAI,
    StoreUnavailableError,
    UnavailableError,
    UnknownPriceError,
)
from stackllm.middleware import Budget, Fallback, Price, RateLimit, Retry
from stackllm.testing import FakeClock, Simulator, fail, forever, say
from tests.middleware.stores.support import Gate, claude, client_with, flat_estimate, tenant

pytest_plugins = ["tests.middleware.stores.fixtures"]

FULL = say("Hi.").with_usage(300, 100)


async def test_a_call_that_would_go_over_is_refused_before_it_is_sent(any_store):
    budget = Budget(tokens=1000, estimate=flat_estimate, store=any_store)
    client = client_with(simulator := Simulator(forever(FULL)), budget, retry=Retry())
    await client.complete("Hi")
    await client.complete("Hi", on_event=lambda event: None)
    with pytest.raises(BudgetExceededError, match=r"400 tokens.*200 tokens.*1,000") as caught:
        await client.complete("Hi")
    assert caught.value.retry_after is None
    assert (len(simulator.requests), await budget.remaining()) == (2, {"tokens": 200})


async def test_concurrent_calls_cant_overspend_together(any_store):
    budget = Budget(tokens=1000, estimate=flat_estimate, store=any_store, max_wait=0)
    client = client_with(Simulator(forever(gate := Gate())), budget)
    calls = [asyncio.create_task(client.complete("Hi")) for _ in range(10)]
    finished = asyncio.as_completed(calls)
    for _ in range(8):
        with pytest.raises(BudgetExceededError):
            await next(finished)
    gate.opened.set()
    await asyncio.gather(*finished)
    assert await budget.remaining() == {"tokens": 920}


@pytest.mark.parametrize(
    ("step", "left"), [(fail(529), 1000), (say("a b c").with_usage(30, 3).cut(after=2), 870)]
)
async def test_a_refused_call_is_refunded_and_a_cut_one_is_not(any_store, step, left):
    budget = Budget(tokens=1000, estimate=flat_estimate, store=any_store)
    with pytest.raises(UnavailableError):
        await client_with(Simulator(step), budget).complete("Hi", on_event=lambda event: None)
    assert await budget.remaining() == {"tokens": left}


async def test_an_absurd_max_tokens_is_refused_and_not_taken_for_an_outage(any_store):
    budget = Budget(tokens=1000, store=any_store, on_store_error="allow")
    with pytest.raises(BudgetExceededError):
        await client_with(Simulator(), budget).complete("Hi", max_tokens=10**19)


@pytest.mark.parametrize(
    ("kind", "cap"), [(Budget, "tokens"), (RateLimit, "tokens_per_minute")], ids=["budget", "limit"]
)
async def test_an_absurd_usage_report_stops_no_other_tenant(any_store, kind, cap, caplog):
    layer = kind(**{cap: 10_000}, key=tenant, store=any_store)
    client = client_with(Simulator(say("Hi.").with_usage(10**19, 10**19), FULL), layer)
    for name in ("acme", "bolt"):
        assert (await client.complete("Hi", context={"tenant": name})).text == "Hi."
    whose = ("acme",) if kind is Budget else (client.provider, "acme")
    assert (await layer.remaining(*whose), caplog.messages) == ({cap: 0}, [])


async def test_a_call_whose_sink_fails_keeps_its_reservation():
    def sink(event):
        raise InvalidRequestError("from a call of the sink's own")

    budget = Budget(tokens=1000, estimate=flat_estimate)
    with pytest.raises(InvalidRequestError):
        await client_with(Simulator("Hi."), budget).complete("Hi", on_event=sink)
    assert await budget.remaining() == {"tokens": 600}


async def test_a_call_that_never_gets_past_the_rate_limit_costs_nothing():
    budget = Budget(tokens=10_000, estimate=flat_estimate)
    limit = RateLimit(requests_per_minute=1, output_tokens_per_minute=500)
    client = client_with(Simulator(FULL), budget, limit)
    await client.complete("Hi")
    with pytest.raises(LimitExceededError):
        await client.complete("Hi", max_tokens=501)
    with suppress(TimeoutError):
        await asyncio.wait_for(client.complete("Hi"), 0.02)
    assert await budget.remaining() == {"tokens": 9600}


async def test_each_tenant_has_one_budget_for_all_providers():
    budget = Budget(tokens=1000, key=tenant, estimate=flat_estimate)
    backup = OpenAI("m", api_key="k", transport=Simulator(FULL))
    client = client_with(Simulator(FULL, fail(529)), budget, Fallback(backup))
    for _ in range(2):
        await client.complete("Hi", context={"tenant": 7})
    assert await budget.remaining(7) == {"tokens": 200}
    assert await budget.remaining(8) == {"tokens": 1000}


@pytest.mark.parametrize("context", [{}, {"tenant": None}, {"tenant": ""}, {"tenant": ("a", None)}])
async def test_a_call_with_no_key_is_refused(context):
    client = client_with(Simulator(), Budget(tokens=1000, key=tenant))
    with pytest.raises(InvalidRequestError, match="key is missing"):
        await client.complete("Hi", context=context)


async def test_a_key_that_could_differ_between_processes_is_refused():
    client = client_with(Simulator(), Budget(tokens=1000, key=tenant))
    with pytest.raises(TypeError, match="not object"):
        await client.complete("Hi", context={"tenant": object()})


async def test_a_budget_with_a_period_starts_afresh(any_store):
    clock = FakeClock()
    budget = Budget(tokens=500, period=86_400, estimate=flat_estimate, store=any_store, clock=clock)
    client = client_with(Simulator(forever(FULL)), budget)
    clock.advance(400)
    await client.complete("Hi")
    with pytest.raises(BudgetExceededError) as caught:
        await client.complete("Hi")
    assert caught.value.retry_after == 86_000
    clock.advance(86_000)
    await client.complete("Hi")
    assert await budget.remaining() == {"tokens": 100}


async def test_a_small_budget_takes_calls_with_no_max_tokens_until_it_is_spent():
    provider = OpenAI("m", api_key="k", transport=Simulator(forever(FULL)))
    client = Client(provider, layers=[Budget(tokens=600)])
    for _ in range(2):
        await client.complete("Hi")
    with pytest.raises(BudgetExceededError):
        await client.complete("Hi")


@pytest.mark.parametrize(
    ("price", "left"),
    [(Price(2, 10, cache_read=2, cache_write=2), 0.997), (Price(2, 10), 0.99797)],
)
async def test_the_users_prices_count_cached_tokens_at_their_own_rates(any_store, price, left):
    budget = Budget(usd=1, tokens=5000, prices={"claude-opus-4-6": price}, store=any_store)
    step = say("Hi.").with_usage(1000, 100, cache_read=600, cache_write=220)
    await client_with(Simulator(step), budget).complete("Hi")
    assert await budget.remaining() == {"tokens": 3900, "usd": left}


@pytest.mark.parametrize(
    ("provider", "seller"),
    [
        (claude(None, "claude-sonnet-4-5"), "anthropic"),
        (claude(None, "claude-sonnet-4-5", base_url="http://127.0.0.1:1/gateway"), "anthropic"),
        (OpenAI("gpt-4o", api_key="k"), "openai"),
        (Gemini("gemini-2.5-pro", api_key="k"), "google"),
    ],
    ids=repr,
)
async def test_listed_prices_are_used_for_every_vendor(provider, seller):
    budget, step = Budget(usd=1), say("Hi.").with_usage(1000, 100, cache_read=400)
    await Client(provider.replace(transport=Simulator(step)), layers=[budget]).complete("Hi")
    usage = genai_prices.Usage(input_tokens=1000, output_tokens=100, cache_read_tokens=400)
    listed = genai_prices.calc_price(usage, provider.model, provider_id=seller).total_price
    assert listed > 0
    assert await budget.remaining() == {"usd": pytest.approx(float(1 - listed))}


async def test_money_runs_out_with_a_message_in_dollars():
    budget = Budget(usd=0.001, prices={"claude-opus-4-6": Price(2, 10)}, estimate=flat_estimate)
    with pytest.raises(BudgetExceededError, match=r"need \$0\.0016, but \$0\.001 of"):
        await client_with(Simulator(), budget).complete("Hi")


async def test_an_unknown_price_is_an_error_and_a_stated_zero_is_not():
    simulator = Simulator("Hi.")
    with pytest.raises(UnknownPriceError, match=r"prices=\{'homemade': Price"):
        await client_with(simulator, Budget(usd=1), model="homemade").complete("Hi")
    assert simulator.requests == []
    free = Budget(usd=1, prices={"homemade": Price(0, 0)})
    await client_with(simulator, free, model="homemade").complete("Hi")
    assert await free.remaining() == {"usd": 1}


async def test_ready_checks_that_every_backup_has_a_price():
    backup = Fallback(OpenAI("homemade", api_key="k", transport=Simulator()))
    await client_with(Simulator(), backup, Budget(tokens=1)).ready()
    with pytest.raises(UnknownPriceError, match="homemade"):
        await client_with(Simulator(), backup, Budget(usd=1)).ready()


async def test_clearing_memory_forgets_spending_and_usage_but_no_shared_count(store_url):
    own, shared = Budget(tokens=1000), Budget(tokens=1000, store=store_url)
    limit = RateLimit(requests_per_minute=5)
    async with client_with(Simulator(FULL), own, shared, limit) as client:
        await client.complete("Hi")
        for layer in (own, shared, limit):
            layer.clear_memory()
        assert (await own.spent(), await shared.spent()) == ({"tokens": 0}, {"tokens": 400})
        assert await limit.remaining(client.provider) == {"requests_per_minute": 5}


async def test_without_the_price_list_the_error_names_the_extra(monkeypatch):
    for module in ("genai_prices", "genai_prices.data_snapshot"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UnknownPriceError, match=r"stackllm\[cost\]"):
        await client_with(Simulator(), Budget(usd=1)).complete("Hi")


async def test_a_budget_pickles_only_with_a_shared_store(store_url):
    with pytest.raises(TypeError, match=r"Budget kept in memory.*sqlite:///.*redis://"):
        pickle.dumps(client_with(Simulator(), Budget(tokens=1)))
    budget = Budget(tokens=1000, store=store_url)
    async with pickle.loads(pickle.dumps(client_with(Simulator(FULL), budget))) as copy:
        await copy.complete("Hi")
    assert await budget.remaining() == {"tokens": 600}
    await budget.aclose()


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (Budget, "needs a finite cap"),
        (lambda: Budget(usd=float("inf")), "needs a finite cap"),
        (lambda: Budget(tokens=-1), "tokens must be above 0"),
        (lambda: Budget(usd=1, prices={"m": (1, 2)}), "maps a model to a Price"),
        (lambda: Budget(usd={"acme": 1}), "need key="),
        (lambda: Budget(usd=1, ceiling=0), "ceiling must be above 0"),
        (lambda: Price(1, -2), "output must be 0 or more"),
        (lambda: Price(None, 2), "input must be 0 or more"),
    ],
)
def test_a_bad_setting_is_named(make, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        make()


CAPS = {"acme": 500, "bolt": 900, "broke": 0, "staff": math.inf}


async def look_up(key):
    return CAPS[key]


@pytest.mark.parametrize("caps", [CAPS, CAPS.get, look_up], ids=["mapping", "function", "async"])
async def test_each_key_has_its_own_cap_and_one_with_none_is_refused(caps):
    budget = Budget(tokens=caps, key=tenant, estimate=flat_estimate)
    client, answered = client_with(Simulator(forever(FULL)), budget), []
    for name in [*CAPS] * 3:
        with suppress(BudgetExceededError):
            await client.complete("Hi", context={"tenant": name})
            answered.append(name)
    assert [answered.count(name) for name in CAPS] == [1, 2, 0, 3]
    assert [(await budget.cap(name))["tokens"] for name in CAPS] == [*CAPS.values()]
    assert budget.keys == ([*CAPS] if caps is CAPS else [])
    with pytest.raises(BudgetExceededError, match="no cap") as caught:
        await client.complete("Hi", context={"tenant": "sk-stranger"})
    assert "stranger" not in str(caught.value)


async def test_a_reset_forgets_one_tenants_spending_but_not_its_running_calls(any_store):
    budget = Budget(tokens=1000, key=tenant, estimate=flat_estimate, store=any_store)
    client = client_with(Simulator(FULL, FULL, gate := Gate()), budget)
    for name in ("acme", "bolt"):
        await client.complete("Hi", context={"tenant": name})
    running = asyncio.create_task(client.complete("Hi", context={"tenant": "acme"}))
    await gate.reached_by(1)
    await budget.reset("acme")
    assert await budget.remaining("acme") == {"tokens": 600}
    gate.opened.set()
    await running
    assert [(await budget.spent(name))["tokens"] for name in ("acme", "bolt")] == [40, 400]


async def test_a_reset_forgets_a_dead_calls_reservation(store_url):
    clock = FakeClock()
    budget = Budget(tokens=1000, estimate=flat_estimate, store=store_url, clock=clock)
    async with client_with(Simulator(gate := Gate()), budget) as client:
        silent = asyncio.create_task(client.complete("Hi"))
        await gate.reached_by(1)
        clock.advance(31)  # past the lease, with no renewal
        await budget.reset()
        assert await budget.remaining() == {"tokens": 1000}
        gate.opened.set()
        await silent


async def test_a_budget_in_memory_refuses_to_work_in_another_process(store_url, monkeypatch):
    own, shared = Budget(tokens=1000, on_store_error="allow"), Budget(tokens=1000, store=store_url)
    assert (own.in_memory, shared.in_memory) == (True, False)
    monkeypatch.setattr(os, "getpid", lambda: 0)
    with pytest.raises(StoreUnavailableError, match=r"forked.*store="):
        await client_with(Simulator(), own).complete("Hi")
    async with client_with(Simulator("Hi."), shared) as client:
        assert (await client.complete("Hi")).text == "Hi."
