import asyncio
import json
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

import genai_prices
import httpx
import pytest
from genai_prices.data_snapshot import get_snapshot

from stackllm import (
    Anthropic,
    Client,
    Gemini,
    OpenAI,
    OpenAIResponses,
    Request,
    Response,
    Tokens,
    UnavailableError,
    Vertex,
)
from stackllm.middleware import (
    Budget,
    Cache,
    Cost,
    Fallback,
    MemoryStore,
    Price,
    RateLimit,
    Retry,
    ToolLoop,
)
from stackllm.testing import FakeClock, Simulator, call, check_layer, fail, forever, say
from stackllm_middleware._accounting.prices import PriceList
from tests.calls import forever_pending
from tests.middleware.stores.support import claude, client_with, flat_estimate
from tests.middleware.telemetry import Telemetry

pytest_plugins = ["tests.middleware.stores.fixtures"]

PRICES = {"claude-opus-4-6": Price(2, 10), "backup": Price(1, 1)}
REPLY = say("a b c").with_usage(1000, 100)


def weather(city: str) -> str:
    """The temperature."""
    return "18"


async def test_the_layer_contract_is_kept():
    await check_layer(Cost)


async def test_a_tool_loop_adds_up_its_turns():
    simulator = Simulator(call("weather", city="Oslo").with_usage(500, 50), REPLY)
    response = await client_with(simulator, Cost(PRICES), ToolLoop([weather])).complete("Hi")
    assert (response.cost, response.total_cost) == (Decimal("0.003"), Decimal("0.0045"))


async def test_cost_is_zero_for_a_hit_and_none_without_a_price_or_the_layer():
    client = client_with(Simulator(REPLY), Cost(PRICES), Cache())
    assert [(await client.complete("Hi")).cost for _ in "ab"] == [Decimal("0.003"), 0]
    assert (await client_with(Simulator(REPLY), Cost(), model="own").complete("Hi")).cost is None
    assert (await client_with(Simulator(REPLY)).complete("Hi")).cost is None


async def test_responses_and_errors_add_up_to_what_the_budget_was_charged():
    def silent(request):
        raise httpx.ReadTimeout("silence")

    budget = Budget(usd=1, prices=PRICES, estimate=flat_estimate)
    replies = Simulator(REPLY, forever(REPLY.cut(after=2)))
    layers = (budget, Cost(PRICES), Fallback(OpenAI("backup", api_key="k", transport=replies)))
    retry = Retry(max_attempts=2, clock=FakeClock())
    client = client_with(httpx.MockTransport(silent), *layers, retry=retry)
    response = await client.complete("Hi")
    assert response.total_cost == 2 * Decimal("0.0016") + Decimal("0.0011")
    with pytest.raises(UnavailableError) as caught:
        await client.complete("Hi", on_event=lambda event: None)
    assert await budget.spent() == {"usd": float(response.total_cost + caught.value.total_cost)}


async def test_the_outcomes_the_counter_and_the_budget_agree(any_store):
    steps = [fail(503), call("weather", city="Oslo"), REPLY, REPLY.cut(after=2), call("unknown")]
    simulator, telemetry = Simulator(*steps, fail(400), REPLY), Telemetry()
    budget = Budget(usd=1, prices=PRICES, store=any_store)
    layers = telemetry.layers(budget, Cost(PRICES), Cache(), ToolLoop([weather]))
    client = Client(claude(simulator), layers=layers.replace(Retry(clock=FakeClock())))

    def broken(event):
        raise ConnectionResetError

    costs = []
    for prompt, sink in (("a", None), ("a", None), ("b", [].append), ("c", None), ("d", broken)):
        [outcome] = await asyncio.gather(
            client.complete(prompt, on_event=sink), return_exceptions=True
        )
        costs.append(outcome.total_tokens.cost)
    assert [bool(cost) for cost in costs] == [True, False, True, True, True]  # one is a hit
    assert await budget.spent() == {"usd": float(sum(costs))}
    assert telemetry.counts("cost.usd") == {(): pytest.approx(float(sum(costs)), abs=1e-12)}


class SlowToWrite(MemoryStore):
    async def write(self, *arguments):
        await forever_pending()

    put = write


@pytest.mark.parametrize(
    "layer",
    [
        lambda store: Budget(tokens=10_000, store=store),
        lambda store: RateLimit(max_concurrency=1, store=store),
        lambda store: Cache(store=store),
    ],
    ids=["budget", "limit", "cache"],
)
async def test_a_call_that_is_cancelled_while_a_store_writes_still_reports_its_cost(layer):
    scope = asyncio.timeout(None)

    async def expire_after_reply(request, call_next):
        response = await call_next(request)
        scope.reschedule(0)
        return response

    layers = [layer(SlowToWrite()), Cost(PRICES), expire_after_reply]
    with pytest.raises(TimeoutError) as caught:
        async with scope:
            await Client(claude(Simulator(REPLY)), layers=layers).complete("Hi")
    assert caught.value.__context__.total_tokens.cost == Decimal("0.003")


async def test_each_turn_is_priced_in_its_own_tier():
    def listed(input):
        usage = genai_prices.Usage(input_tokens=input, output_tokens=10)
        at = datetime.fromtimestamp(clock.time(), UTC)
        return genai_prices.calc_price(usage, model, genai_request_timestamp=at).total_price

    model, clock, inputs = "claude-sonnet-4-5", FakeClock(), (150_000, 200_000, 200_001)
    turns = [call("weather", city="Oslo"), call("weather", city="Rome"), say("Mild.")]
    simulator = Simulator(*(turn.with_usage(n, 10) for turn, n in zip(turns, inputs, strict=True)))
    budget = Budget(usd=10, clock=clock)
    client = client_with(simulator, budget, Cost(clock=clock), ToolLoop([weather]), model=model)
    response = await client.complete("Hi")
    assert listed(200_001) > listed(200_000) * Decimal("1.5")
    assert response.total_cost == sum(map(listed, inputs))
    assert await budget.spent() == {"usd": float(response.total_cost)}


@pytest.mark.parametrize(
    ("model", "url", "change"),
    [
        ("o3", "https://api.openai.com/v1", "2025-06-10T00:00Z"),
        ("deepseek-chat", "https://api.deepseek.com", "2025-06-10T16:30Z"),
    ],
    ids=["dated", "off-peak"],
)
async def test_a_running_client_takes_a_new_price_from_its_first_second(model, url, change):
    clock = FakeClock(epoch=datetime.fromisoformat(change).timestamp() - 1)
    budget, usage = (
        Budget(usd=1, clock=clock),
        genai_prices.Usage(input_tokens=1000, output_tokens=100),
    )
    provider = OpenAI(model, api_key="k", base_url=url, transport=Simulator(forever(REPLY)))
    client, costs = Client(provider, layers=[budget, Cost(clock=clock)]), []
    for _ in range(2):
        at = datetime.fromtimestamp(clock.time(), UTC)
        listed = genai_prices.calc_price(
            usage, model, provider_api_url=url, genai_request_timestamp=at
        )
        costs.append((await client.complete("Hi")).cost)
        assert costs[-1] == listed.total_price
        clock.advance(1)
    assert costs[1] < costs[0]
    assert await budget.spent() == {"usd": float(sum(costs))}


async def test_a_deployment_is_priced_as_the_model_that_the_reply_names():
    body = {
        "model": "backup",
        "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 900, "completion_tokens": 100},
    }
    transport = httpx.MockTransport(lambda request: httpx.Response(200, json=body))
    client = Client(OpenAI("prod", api_key="k", transport=transport), layers=[Cost(PRICES)])
    assert (await client.complete("Hi")).cost == Decimal("0.001")


def test_an_advisors_tokens_are_priced_as_its_own_models():
    tokens = Tokens(1000, 100) + Tokens(5000, 0).as_part("backup")
    prices = PriceList(PRICES, FakeClock(), listed=False)
    assert prices.cost(tokens, Request(claude(None), "Hi")) == 3_000_000 + 5_000_000


@pytest.mark.parametrize("seller", ["anthropic", "openai", "google", "deepseek"])
def test_listed_rates_agree_with_genai_prices_in_every_tier_and_at_any_time(seller):
    listed = get_snapshot().find_provider(None, seller, None)
    hosts = {"google": "generativelanguage.googleapis.com"}
    url = "https://" + hosts.get(seller, f"api.{seller}.com")
    clock, compared = FakeClock(epoch=1_735_700_000), 0
    prices = PriceList(None, clock, listed=True)
    provider = OpenAI("any", api_key="k", base_url=url)
    for input in (9000, 300_000):
        clock.advance(360.5 * 86_400)
        tokens = Tokens(input, 900, 400, 300, 200, cache_write_1h=100, image_output=50)
        usage = genai_prices.Usage(
            input_tokens=input,
            output_tokens=900,
            cache_read_tokens=400,
            cache_write_tokens=300,
            cache_write_1h_tokens=100,
            output_reasoning_tokens=200,
            output_image_tokens=50,
        )
        at = datetime.fromtimestamp(clock.time(), UTC)
        for model in listed.models:
            expected = model.calc_price(usage, listed, genai_request_timestamp=at).total_price
            if expected and listed.find_model(model.id) is model:
                request = Request(provider.replace(model=model.id), "Hi")
                assert 0 <= prices.cost(tokens, request) - expected * 10**9 < 1, model.id
                compared += 1
    assert compared > 5


MILLION = Tokens(1_000_000, 0)
WRITTEN = Tokens(1_000_000, 0, cache_write=1_000_000)
SONNET = Anthropic("claude-sonnet-4-6", api_key="k")


def dollars(provider, raw=None, tokens=MILLION, prices=None, **config):
    reply = Response(message={"content": "Hi"}, tokens=tokens, raw=raw or {})
    price_list = PriceList(prices, FakeClock(epoch=1_798_000_000), listed=True)
    return price_list.cost(tokens, Request(provider, "Hi", config=config), reply) / 10**9


@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        ({"cost": 0.5}, 0.5),
        ({"cost": 0}, 0),
        ({"cost": {"total_cost": 0.5}}, 0.5),
        ({"cost_in_usd_ticks": 5 * 10**9}, 0.5),
        ({"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, 2.1),
        *[({"cost": odd}, 1) for odd in (-1, "free", True, float("inf"), [])],
    ],
)
def test_a_charge_that_the_reply_states_comes_first(usage, cost):
    assert dollars(OpenAI("backup", api_key="k"), {"usage": usage}, prices=PRICES) == cost


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_budget_is_charged_what_the_reply_states(streamed):
    reply = {"usage": {"prompt_tokens": 9, "completion_tokens": 1, "cost": 0.25}}
    choice = {"delta" if streamed else "message": {"content": "Hi"}, "finish_reason": "stop"}
    text = json.dumps(reply | {"choices": [choice]})
    body = f"data: {text}\n\ndata: [DONE]\n\n" if streamed else text
    transport = httpx.MockTransport(lambda request: httpx.Response(200, text=body))
    budget = Budget(usd=1, prices=PRICES)
    client = Client(OpenAI("backup", api_key="k", transport=transport), layers=[budget, Cost()])
    response = await client.complete("Hi", on_event=[].append if streamed else None)
    assert (response.cost, await budget.spent()) == (Decimal("0.25"), {"usd": 0.25})


@pytest.mark.parametrize("own", [False, True], ids=["listed", "own price"])
@pytest.mark.parametrize(
    ("provider", "key", "served", "multiple"),
    [
        (OpenAI("gpt-5", api_key="k"), "service_tier", lambda tier: {"service_tier": tier}, 2),
        (
            Gemini("gemini-4-argon", api_key="k"),
            "serviceTier",
            lambda tier: {"usageMetadata": {"serviceTier": tier}},
            1.8,
        ),
    ],
    ids=["openai", "gemini"],
)
def test_the_tier_that_served_a_call_beats_the_one_it_asked_for(
    provider, key, served, multiple, own
):
    cost = partial(dollars, provider, prices={provider.model: Price(7, 9)} if own else None)
    standard, asks = cost(), {key: "priority"}
    assert (standard == 7) == own
    assert cost(**asks) == cost(served("priority")) == pytest.approx(standard * multiple)
    assert cost(served("default"), **asks) == standard


def test_a_region_costs_more_where_the_vendor_says_so():
    def on_vertex(location, model=SONNET.model):
        return dollars(Anthropic(model, host=Vertex("shop", location), api_key="k"))

    assert dollars(SONNET, inference_geo="us") == 3.3
    assert dollars(SONNET, {"usage": {"inference_geo": "us"}}) == 3.3
    assert dollars(SONNET, {"usage": {"inference_geo": "global"}}, inference_geo="us") == 3
    assert (on_vertex("global"), on_vertex("europe-west1")) == (3, 3.3)
    assert on_vertex("europe-west1", "claude-3-7-sonnet") == on_vertex(
        "global", "claude-3-7-sonnet"
    )


def test_a_cache_write_has_the_lifetime_that_the_reply_reports_or_else_the_requests():
    itemised = {"usage": {"cache_creation": {"ephemeral_5m_input_tokens": 1_000_000}}}
    assert dollars(SONNET, itemised, WRITTEN, prompt_cache="1h") == 3.75
    assert dollars(SONNET, None, WRITTEN, prompt_cache="1h") == 6
    gpt = partial(dollars, OpenAIResponses("backup", api_key="k"), None, WRITTEN, PRICES)
    assert (gpt(), gpt(prompt_cache_options={"ttl": "12h"})) == (1.25, 2.5)


@pytest.mark.parametrize("model", ["claude-sonnet-4-6", "unlisted"])
def test_a_rate_that_a_price_leaves_out_is_not_zero_unless_the_model_is_free(model):
    tokens = Tokens(1_000_000, 0, cache_write=1_000_000, cache_write_1h=1_000_000, web_searches=100)
    cost = partial(dollars, SONNET.replace(model=model), None, tokens)
    assert cost({model: Price(1, 5)}) == 2 + 1
    assert cost({model: Price(1, 5, cache_write_1h=4, web_searches=0)}) == 4
    assert cost({model: Price(0, 0)}) == 0
