"""The layers that serve chat, around an `Embedder`."""

import asyncio
import json
from decimal import Decimal

import pytest

from stackllm import (
    Azure,
    BudgetExceededError,
    CircuitOpenError,
    Client,
    DeadlineExceededError,
    Embedder,
    GeminiEmbeddings,
    InvalidRequestError,
    OpenAI,
    OpenAIEmbeddings,
    Tokens,
    UnavailableError,
    UserMessage,
)
from stackllm.middleware import (
    Balance,
    Budget,
    Cache,
    CircuitBreaker,
    Compact,
    Cost,
    Fallback,
    Price,
    RateLimit,
    Reask,
    Retry,
    Timeout,
    ToolLoop,
    default_layers,
)
from stackllm.testing import FakeClock, Simulator, disconnect, fail, forever, say
from tests.middleware.telemetry import Telemetry
from tests.providers.hosts.stubs import Server

SMALL = "text-embedding-3-small"
TEXTS = [letter * 400 for letter in "abcdef"]  # 100 simulated tokens each


def simulated(*steps, model=SMALL, **options):
    simulator = Simulator(*steps)
    return OpenAIEmbeddings(model, transport=simulator, **options), simulator


def with_(*added):
    layers = default_layers()
    for layer in added:
        layers = layers.add(layer)
    return layers


def first_letters(simulator):
    return ["".join(m.text[0] for m in call.messages) for call in simulator.embedding_calls]


async def test_retry_sends_only_the_failed_batch_again():
    provider, simulator = simulated(fail(503), disconnect(), batch_size=3)
    result = await Embedder(provider, concurrency=1).embed(TEXTS)
    assert first_letters(simulator) == ["abc", "abc", "abc", "def"]
    assert (len(result.vectors), result.tokens) == (6, Tokens(600, 0))


@pytest.mark.parametrize(
    "limits",
    [
        {"requests_per_minute": 2},
        {"tokens_per_minute": 250},
        {"input_tokens_per_minute": 250},
        {"per_provider": {SMALL: {"tokens_per_minute": 250}}},
    ],
)
async def test_rate_limit_paces_the_batches_and_each_fits_under_it(limits):
    clock = FakeClock()
    provider, _ = simulated(batch_size=1 if "requests_per_minute" in limits else None)
    result = await Embedder(provider, [RateLimit(**limits, clock=clock)]).embed(TEXTS)
    assert (len(result.vectors), clock.monotonic()) == (6, pytest.approx(120, abs=1))


async def test_chat_and_embeddings_share_one_budget():
    budget = Budget(tokens=1000, usd=1, key=lambda request: request.context["tenant"])
    layers, context = with_(budget), {"tenant": "a"}
    provider, simulator = simulated(say("Hi.").with_usage(200, 100), batch_size=2)
    embedder = Embedder(provider, layers)
    await embedder.embed(TEXTS, context=context)
    assert await budget.spent("a") == {"tokens": 600, "usd": 600 * 0.02 / 1e6}
    chat = Client(OpenAI("gpt-5", transport=simulator), layers=layers)
    await chat.complete("Hello", max_tokens=100, context=context)
    assert (await budget.spent("a"))["tokens"] == 900
    with pytest.raises(BudgetExceededError):
        await embedder.embed(TEXTS[:2], context=context)
    await embedder.embed(TEXTS[:1], context=context)  # it fits exactly: no output is reserved
    await embedder.embed(TEXTS, context={"tenant": "b"})


@pytest.mark.parametrize(
    ("model", "per_million"),
    [
        (f"openai:{SMALL}", "0.02"),
        ("openai:text-embedding-3-large", "0.13"),
        ("azure:text-embedding-3-large", "0.13"),
        ("gemini:gemini-embedding-001", "0.15"),
        ("vertex:gemini-embedding-001", "0.15"),
        ("mistral:mistral-embed", "0.10"),
        ("ollama:own", "3"),
    ],
)
async def test_cost_is_the_input_price_of_all_batches(model, per_million):
    with Simulator().patch():
        provider = OpenAIEmbeddings.from_string(model, batch_size=4)
        result = await Embedder(provider, [Cost({"own": Price(3, 0)})]).embed(TEXTS)
    assert result.cost == Decimal(per_million) * 600 / 10**6


async def test_a_deployment_is_priced_as_the_model_that_answered():
    reply = {"data": [{"embedding": [1]}], "model": SMALL, "usage": {"prompt_tokens": 10**6}}
    provider = OpenAIEmbeddings("prod", host=Azure("r"), api_key="k", transport=Server(reply))
    assert (await Embedder(provider, [Cost()]).embed("a")).cost == Decimal("0.02")


async def test_without_reported_usage_the_estimate_is_charged():
    server, budget = Server({"embeddings": [{"values": [1]}]}), Budget(tokens=1000)
    provider = GeminiEmbeddings("gemini-embedding-001", transport=server)
    result = await Embedder(provider, [budget, Cost()]).embed(TEXTS[0])
    assert (await budget.spent(), result.cost) == ({"tokens": 100}, Decimal("0.000015"))


@pytest.mark.parametrize("model", [f"openai:{SMALL}", "gemini:gemini-embedding-001"])
async def test_the_cache_serves_the_same_vectors_for_nothing(model, tmp_path):
    def embedder():
        return Embedder(model, with_(Cache(store=f"sqlite:///{tmp_path}/cache.db"), Cost()))

    with Simulator().patch() as simulator:
        async with embedder() as first, embedder() as second:
            paid, hit = await first.embed(TEXTS, 8), await second.embed(TEXTS, 8)
            assert not (await second.embed(TEXTS, 4)).cached
    assert (hit.vectors, hit.cached, hit.cost, hit.tokens.input) == (paid.vectors, True, 0, 0)
    assert (paid.cached, len(simulator.requests)) == (False, 2)


async def test_the_cache_tells_tasks_apart_and_hits_share_no_list():
    embedder = Embedder(GeminiEmbeddings("m", transport=Simulator()), [Cache()])
    (await embedder.embed("a", 4, "query")).vectors[0].clear()
    assert len((await embedder.embed("a", 4, "query")).vectors[0]) == 4
    assert not (await embedder.embed("a", 4, "document")).cached


async def test_with_a_cache_a_second_call_pays_only_for_the_batches_that_failed():
    provider, simulator = simulated(fail(400), batch_size=2)
    released = asyncio.Barrier(3)

    async def together(request, call_next):
        if simulator.remaining:
            await released.wait()
        return await call_next(request)

    embedder = Embedder(provider, with_(together, Cache()))
    with pytest.raises(InvalidRequestError) as caught:
        await embedder.embed(TEXTS)
    result = await embedder.embed(TEXTS)
    assert (caught.value.total_tokens.input, result.tokens.input) == (400, 200)
    assert (len(result.vectors), result.cached) == (6, False)


async def test_timeout_bounds_the_whole_call_and_reports_the_finished_batches():
    async def hang_after_two(request, call_next):
        if request.messages[0].text[0] not in "ab":
            await asyncio.Event().wait()
        return await call_next(request)

    embedder = Embedder(simulated(batch_size=1)[0], with_(Timeout(0.5), hang_after_two))
    with pytest.raises(DeadlineExceededError) as caught:
        await embedder.embed(TEXTS, 4)
    assert caught.value.total_tokens.input == 200


async def test_the_circuit_breaker_opens():
    provider, simulator = simulated(forever(fail(500)))
    embedder = Embedder(provider, [CircuitBreaker(failures=2), Retry(max_attempts=1)])
    for error in (UnavailableError, UnavailableError, CircuitOpenError):
        with pytest.raises(error):
            await embedder.embed("a")
    assert len(simulator.requests) == 2


async def test_fallback_moves_batches_to_the_same_model_elsewhere():
    primary, _ = simulated(forever(fail(503)))
    options = {"host": Azure("r"), "api_key": "k", "same_as": SMALL, "batch_size": 4}
    backup, simulator = simulated(model="prod", **options)
    result = await Embedder(primary, with_(Fallback(backup)), concurrency=1).embed(TEXTS, 8)
    assert first_letters(simulator) == ["abcd", "ef"]
    assert [len(vector) for vector in result.vectors] == [8] * 6


async def test_balance_spreads_the_batches_of_one_call():
    (one, first), (other, second) = (simulated(api_key=key, batch_size=1) for key in "12")
    await Embedder(one, with_(Balance(one, other)), concurrency=1).embed(TEXTS)
    assert (len(first.requests), len(second.requests)) == (3, 3)


@pytest.mark.parametrize(
    ("backup", "problem"),
    [
        (OpenAIEmbeddings("text-embedding-3-large"), "different models can't be compared"),
        (OpenAI("gpt-5"), "is a chat provider"),
        (f"openai:{SMALL}", r"takes objects such as OpenAIEmbeddings"),
    ],
)
def test_a_backup_whose_vectors_differ_is_refused_at_once(backup, problem):
    provider = OpenAIEmbeddings(SMALL)
    for layer in (Fallback(backup), Balance(provider, backup)):
        with pytest.raises(InvalidRequestError, match=problem):
            Embedder(provider, with_(layer))


async def test_a_layer_cannot_route_a_batch_to_another_model():
    async def reroute(request, call_next):
        return await call_next(request.replace(provider=request.provider.replace(model="other")))

    with pytest.raises(InvalidRequestError, match="same_as="):
        await Embedder(simulated()[0], [reroute]).embed("a")


@pytest.mark.parametrize("layer", [ToolLoop([]), Compact(1000), Reask()])
def test_a_layer_for_conversations_is_refused(layer):
    name = type(layer).__name__
    with pytest.raises(ValueError, match=rf"{name} works on conversations.*without\({name}\)"):
        Embedder(f"openai:{SMALL}", with_(layer))


async def test_a_users_layer_may_rewrite_the_texts_but_not_make_a_conversation():
    def mapping(change):
        async def layer(request, call_next):
            return await call_next(request.replace(messages=change(request.messages)))

        return with_(layer)

    provider, simulator = simulated()
    upper = mapping(lambda messages: [UserMessage(content=m.text.upper()) for m in messages])
    await Embedder(provider, upper).embed(["a", "b"])
    assert first_letters(simulator) == ["AB"]
    prompted = mapping(lambda messages: [{"role": "system", "content": "Be brief."}, *messages])
    with pytest.raises(InvalidRequestError, match=r"messages\[0\] a system message"):
        await Embedder(provider, prompted).embed("a")


async def test_each_request_is_an_embeddings_span_under_one_call():
    telemetry = Telemetry()
    await Embedder(simulated(batch_size=4)[0], telemetry.layers(Cost())).embed(TEXTS, 8)
    first, second = telemetry.attempts
    assert telemetry.children(telemetry.call) == [first, second]
    assert first.name == f"embeddings {SMALL}"
    assert {k: v for k, v in first.attributes.items() if not k.startswith("stackllm.")} == {
        "gen_ai.operation.name": "embeddings",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": SMALL,
        "gen_ai.request.encoding_formats": ("base64",),
        "gen_ai.embeddings.dimension.count": 8,
        "gen_ai.response.model": SMALL,
        "gen_ai.usage.input_tokens": 400,
        "server.address": "api.openai.com",
        "server.port": 443,
    }
    assert telemetry.call.attributes["stackllm.cost.usd"] == pytest.approx(600 * 0.02 / 1e6)
    [point] = telemetry.metrics()["token.usage"].data.data_points
    assert (point.attributes["gen_ai.token.type"], point.sum) == ("input", 600)
    assert TEXTS[0] not in telemetry.everything()


async def test_captured_content_is_the_texts_and_never_the_vectors():
    telemetry = Telemetry()
    await Embedder(simulated()[0], telemetry.layers(content=True)).embed("A text.")
    for span in (telemetry.call, *telemetry.attempts):
        [message] = json.loads(span.attributes["gen_ai.input.messages"])
        assert message["parts"][0]["content"] == "A text."
        assert "gen_ai.output.messages" not in span.attributes


async def test_a_layer_that_listens_for_events_gets_none_and_the_call_works():
    events = []

    async def sink(event):
        events.append(event)

    async def listen(request, call_next):
        return await call_next(request.replace(on_event=sink))

    result = await Embedder(simulated()[0], with_(listen)).embed(TEXTS, 4)
    assert (len(result.vectors), events) == (6, [])
