"""One record for each attempt: a budget's ceiling, and charges for usage that isn't reported."""

import asyncio
import itertools
import json
import random
import statistics

import httpx
import pytest

from stackllm import (
    BudgetExceededError,
    Client,
    ContextOverflowError,
    Gemini,
    InvalidRequestError,
    OpenAI,
    OpenAIResponses,
    TextDelta,
    Tokens,
    ToolCallEnd,
)
from stackllm.middleware import Budget, Cache, Cost, Price, RateLimit, default_layers
from stackllm.testing import Simulator, check_layer, fail, forever, say
from stackllm_middleware._accounting import attempt
from stackllm_middleware._otel import metrics
from tests.calls import ask, each_mode, stack_with
from tests.middleware.stores.support import Gate

pytest_plugins = ["tests.middleware.stores.fixtures"]


def ten_in(request):
    return Tokens(10, None)


def writes(wanted):
    """A model that writes `wanted` tokens, unless the request's limit cuts it short."""

    def step(call):
        output = min(wanted, call.max_tokens or wanted)
        reply = say("Hi.").with_usage(10, output)
        return reply.truncated() if output < wanted else reply

    return Simulator(forever(step))


def client_of(transport, *layers, vendor=OpenAI, model="m"):
    return Client(vendor(model, api_key="k", transport=transport), layers=stack_with(*layers))


def limits(simulator):
    return [call.max_tokens for call in simulator.calls]


@pytest.mark.parametrize("kind", [lambda: Budget(tokens=10**6), RateLimit])
async def test_the_layer_contract_is_kept(kind):
    await check_layer(kind)


@each_mode
@pytest.mark.parametrize("vendor", [OpenAI, OpenAIResponses, Gemini])
async def test_a_call_with_no_limit_gets_the_ceiling_and_then_what_is_left(vendor, streamed):
    budget, simulator = Budget(tokens=50_000, estimate=ten_in), writes(20_000)
    client = client_of(simulator, budget, vendor=vendor)
    for _ in range(2):
        await ask(client, streamed)
    with pytest.raises(BudgetExceededError, match="all that the budget had left") as cut:
        await ask(client, streamed)
    with pytest.raises(BudgetExceededError) as refused:
        await ask(client, streamed)
    assert limits(simulator) == [32_000, 29_980, 9970]
    assert (cut.value.response.text, cut.value.total_tokens.output) == ("Hi.", 9970)
    assert (refused.value.response, await budget.spent()) == (None, {"tokens": 50_000})


async def test_a_lowered_limit_leaves_room_for_an_input_that_was_underestimated():
    def step(call):
        return say("Hi.").with_usage(1300, call.max_tokens).truncated()

    budget = Budget(tokens=5000)
    with pytest.raises(BudgetExceededError, match="all that the budget had left"):
        await client_of(Simulator(step), budget).complete("word" * 1000)
    assert 4500 < (await budget.spent())["tokens"] <= 5000


async def test_running_calls_are_waited_for_and_lower_no_limit(any_store):
    budget = Budget(tokens=40_000, estimate=ten_in, store=any_store)
    client = client_of(simulator := writes(100), budget)
    await asyncio.gather(*(client.complete("Hi") for _ in range(4)))
    assert limits(simulator) == [32_000] * 4


async def test_the_tightest_of_several_budgets_sets_the_limit():
    money = Budget(usd=0.01, prices={"m": Price(0, 10)}, estimate=ten_in)
    others = (Budget(tokens=cap, estimate=ten_in) for cap in (5010, 10**6))
    await client_of(simulator := writes(5), next(others), money, *others).complete("Hi")
    assert limits(simulator) == [1000]


@pytest.mark.parametrize("own", [{"max_tokens": 500}, {"max_completion_tokens": 500}])
async def test_the_callers_own_limit_is_never_changed(own):
    client = client_of(simulator := writes(9000), Budget(tokens=900, estimate=ten_in))
    assert (await client.complete("Hi", config=own)).finish_reason == "length"
    with pytest.raises(BudgetExceededError, match="lower max_tokens"):
        await client.complete("Hi", config=own)
    assert limits(simulator) == [500]


async def test_every_choice_is_reserved():
    client = client_of(simulator := writes(5), Budget(tokens=1010, estimate=ten_in))
    with pytest.raises(BudgetExceededError):
        await client.complete("Hi", config={"n": 4, "max_tokens": 300})
    await client.complete("Hi", config={"n": 4})
    assert limits(simulator) == [250]


async def test_only_a_cut_by_the_budgets_own_limit_is_its_error():
    simulator = Simulator(*(say("Hi.").with_usage(10, n).truncated() for n in (40, 100)))
    client = client_of(simulator, Budget(tokens=10**6, ceiling=100))
    assert (await client.complete("Hi")).finish_reason == "length"
    with pytest.raises(BudgetExceededError, match=r"Budget\(ceiling=\)"):
        await client.complete("Hi")


async def test_the_ceiling_leaves_room_for_a_thinking_budget():
    client = client_of(simulator := writes(5), Budget(tokens=10**6, ceiling=100), vendor=Gemini)
    await client.complete("Hi", reasoning=2000)
    assert limits(simulator) == [2100]


async def test_the_ceiling_changes_no_cache_key_and_fills_no_rate_limit():
    cache, simulator = Cache(), writes(5)
    limit = RateLimit(tokens_per_minute=2000)
    await client_of(simulator, cache, Budget(tokens=10**6), limit).complete("Hi")
    assert (await client_of(simulator, cache).complete("Hi")).cached


@pytest.mark.parametrize("vendor", [OpenAI, Gemini])
async def test_the_ceiling_keeps_a_layers_edit_of_the_wire(vendor):
    async def redact(request, call_next):
        body = request.wire.body.replace(b"secret", b"******")
        return await call_next(request.replace(wire=request.wire.replace(body=body)))

    layers = default_layers().add(redact, at="wire").add(Budget(tokens=10**6))
    await Client(vendor("m", transport=(simulator := writes(5))), layers=layers).complete(
        "A secret"
    )
    assert [(call.text, call.max_tokens) for call in simulator.calls] == [("A ******", 32_000)]


@pytest.mark.parametrize(
    "refusal",
    [
        fail(400, "max_tokens is too large: 32000. This model supports at most 16384"),
        fail(400, "`max_completion_tokens` must be less than or equal to `8192`"),
        fail(400, "it has a maxOutputTokens value of 32000 but the supported range is from 1"),
        fail(400, "The maximum tokens you requested exceeds the model limit of 4096"),
        fail(ContextOverflowError),
    ],
)
async def test_a_limit_above_the_models_own_is_dropped_and_not_sent_again(refusal):
    budget, simulator = (
        Budget(tokens=10**6),
        Simulator(refusal, forever(say("Hi.").with_usage(9, 1))),
    )
    client = client_of(simulator, budget)
    assert [(await client.complete("Hi")).text for _ in range(2)] == ["Hi."] * 2
    assert (limits(simulator), await budget.spent()) == ([32_000, None, None], {"tokens": 20})


async def test_a_long_prompts_overflow_doesnt_uncap_a_short_one():
    client = client_of(
        simulator := Simulator(fail(ContextOverflowError), forever("Hi.")), Budget(tokens=10**6)
    )
    await client.complete("word " * 1000)
    await client.complete("Hi")
    assert limits(simulator) == [32_000, None, 32_000]


@pytest.mark.parametrize(
    "message", ["Unsupported parameter: 'max_tokens'", "temperature must be less than 2"]
)
async def test_no_other_refusal_drops_the_limit(message):
    with pytest.raises(InvalidRequestError):
        await client_of(simulator := Simulator(fail(400, message)), Budget(tokens=10**6)).complete(
            "Hi"
        )
    assert simulator.call_count == 1


@pytest.mark.parametrize(
    ("ending", "model", "output"),
    [
        ("whole", "m", 1000),
        ("cut", "m", 1000 + attempt.MARGIN),
        ("left", "m", 100 + attempt.MARGIN),
        ("whole", "gpt-6-sol", 32_000),
        ("left", "gpt-6-sol", 32_000),
    ],
)
async def test_a_stream_with_no_usage_is_charged_what_arrived_unless_reasoning_is_hidden(
    ending, model, output
):
    def sink(event):
        if ending == "left":
            raise ConnectionResetError

    choices = [{"delta": {"content": "abc " * 100}}] * 10
    choices += [{"delta": {}, "finish_reason": "stop"}] * (ending != "cut")
    text = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
    prices = {model: Price(0, 1)}
    budget = Budget(tokens=10**6, usd=1, prices=prices, estimate=ten_in)
    transport = httpx.MockTransport(lambda request: httpx.Response(200, text=text))
    call = client_of(transport, budget, Cost(prices), model=model).complete("Hi", on_event=sink)
    [outcome] = await asyncio.gather(call, return_exceptions=True)
    assert await budget.spent() == {"tokens": 10 + output, "usd": output / 10**6}
    assert outcome.total_tokens.cost * 10**6 == output


async def test_neighbouring_layers_estimate_once():
    def estimate(request):
        asked.append(request)
        return Tokens(10, 10)

    asked = []
    limit = RateLimit(tokens_per_minute=1000, estimate=estimate)
    await client_of(writes(5), Budget(tokens=1000, estimate=estimate), limit).complete("Hi")
    assert len(asked) == 1


async def test_a_call_that_a_users_layer_has_queued_holds_nothing():
    lock, budget = asyncio.Lock(), Budget(tokens=10**6, estimate=ten_in)

    async def one_at_a_time(request, call_next):
        async with lock:
            return await call_next(request)

    layers = default_layers().add(budget).add(one_at_a_time, at="attempt")
    client = Client(OpenAI("m", transport=Simulator(forever(gate := Gate()))), layers=layers)
    calls = asyncio.gather(*(client.complete("Hi", max_tokens=90) for _ in range(5)))
    await gate.reached_by(1)
    assert await budget.remaining() == {"tokens": 10**6 - 100}
    gate.opened.set()
    await calls


async def test_a_subclass_and_a_layer_between_two_limits_still_see_every_call():
    seen = []

    class Audited(RateLimit):
        async def __call__(self, request, call_next):
            seen.append("subclass")
            return await super().__call__(request, call_next)

    async def between(request, call_next):
        seen.append(request.config.max_tokens)
        return await call_next(request)

    budgets = [Budget(tokens=1000, estimate=ten_in) for _ in "ab"]
    layers = [budgets[0], Audited(max_concurrency=1), between, budgets[1]]
    await Client(OpenAI("m", transport=writes(5)), layers=layers).complete("Hi")
    assert seen == ["subclass", 990]
    assert [await budget.spent() for budget in budgets] == [{"tokens": 15}] * 2


def sampled_gaps(monkeypatch, streams):
    """What the histogram would get from each of `streams`, which are lists of gaps."""
    monkeypatch.setattr(attempt, "_random", random.Random(0).random)
    monkeypatch.setattr(metrics, "_random", random.Random(1))
    sampler, samples, times, chunk = metrics.GapSampler(), [], [], TextDelta("a")
    monkeypatch.setattr(attempt, "perf_counter", times.pop)
    for gaps in streams:
        times += reversed([0, *itertools.accumulate(gaps)])
        arrivals = attempt.Arrivals(lambda event: None)
        arrivals(ToolCallEnd(None))  # not a chunk
        while times:
            arrivals(chunk)
        samples.append(sampler.sample(arrivals))
    return samples


def test_a_streams_sample_of_gaps_is_unbiased(monkeypatch):
    """Every fourth gap is long, as when chunks come in bursts, and the second half is slower."""
    gaps = [(4.0 if n % 4 == 0 else 0.0) + (n >= 500) for n in range(1000)]
    samples = sampled_gaps(monkeypatch, [gaps] * 100)
    assert set(map(len, samples)) == {16}
    for value in set(gaps):
        share = statistics.mean(gap == value for sample in samples for gap in sample)
        assert share == pytest.approx(gaps.count(value) / len(gaps), abs=0.03)


def test_sampled_gaps_have_the_quantiles_of_all_gaps_in_streams_of_mixed_lengths(monkeypatch):
    """Most streams are short and fast, but most gaps are in the long, slow ones."""
    dice = random.Random(2)
    lengths = dice.choices([0, 3, 40, 900], weights=[1, 10, 8, 2], k=1000)
    streams = [[dice.uniform(0, length**0.5) for _ in range(length)] for length in lengths]
    samples = sampled_gaps(monkeypatch, streams)
    sampled = list(itertools.chain(*samples))
    for tenths, decile in enumerate(statistics.quantiles(itertools.chain(*streams), n=10), 1):
        below = sum(gap < decile for gap in sampled) / len(sampled)
        assert below == pytest.approx(tenths / 10, abs=0.02)
    assert len(sampled) / sum(map(bool, lengths)) == pytest.approx(16, rel=0.15)


def test_one_very_long_stream_records_a_bounded_number_of_gaps(monkeypatch):
    samples = sampled_gaps(monkeypatch, [[1.0] * 5] * 200 + [[1.0] * 20_000])
    assert list(map(len, samples)) == [5] * 200 + [512]
