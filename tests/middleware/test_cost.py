from datetime import UTC, datetime
from decimal import Decimal

import genai_prices
import httpx
import pytest
from genai_prices.data_snapshot import get_snapshot

from stackllm import Client, OpenAI, Request, Tokens, UnavailableError
from stackllm.middleware import Budget, Cache, Cost, Fallback, Price, Retry, ToolLoop
from stackllm.testing import FakeClock, Simulator, call, check_layer, forever, say
from stackllm_middleware._accounting.prices import PriceList
from tests.middleware.stores.support import claude, client_with, flat_estimate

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
    request = Request(OpenAI("any", api_key="k", base_url=url), "Hi")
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
                assert 0 <= prices.cost(tokens, request, model.id) - expected * 10**9 < 1, model.id
                compared += 1
    assert compared > 5
