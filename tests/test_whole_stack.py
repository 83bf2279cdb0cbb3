"""Every built-in layer at once."""

import asyncio
import logging
import pickle

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel

from stackllm import Anthropic, Client, Gemini, OpenAI, StackLLMError, SyncClient, dump_messages
from stackllm.middleware import (
    Budget,
    Cache,
    CircuitBreaker,
    Fallback,
    Logging,
    RateLimit,
    Reask,
    Timeout,
    ToolLoop,
    default_layers,
)
from stackllm.testing import Simulator, answer, call, fail, forever, say, think
from tests.calls import each_mode, each_vendor, text_of

KEY = "sk-planted-0123456789"


class Forecast(BaseModel):
    degrees: int


def weather(city: str) -> str:
    return "18"


def tenant(request):
    return request.context["tenant"]


def everything(backup, store, **tracing):
    return (
        default_layers(**tracing)
        .add(Budget(tokens=10_000, key=tenant, store=store))
        .add(CircuitBreaker(failures=1))
        .add(Cache(store=store, key=tenant))
        .add(Reask())
        .add(Fallback(backup, timeout=60))
        .add(ToolLoop([weather]))
        .add(Timeout(60))
        .add(Logging(content=True))
        .replace(RateLimit(requests_per_minute=100, tokens_per_minute=50_000, store=store))
    )


def eventful_client(kind, store):
    """Anthropic calls a tool and goes down. OpenAI gets the answer wrong, and then right."""
    first = (think("Hm.") + call("weather", city="Paris")).with_usage(100, 10)
    claude = Simulator(fail(429), first, forever(fail(529)))
    gpt = Simulator(say("Mild.").with_usage(200, 20), answer({"degrees": 18}).with_usage(300, 30))
    layers = everything(OpenAI("gpt", transport=gpt), store)
    client = kind(Anthropic("claude", transport=claude), layers=layers, config={"max_tokens": 500})
    return client, claude, gpt


async def run(client, **arguments):
    arguments |= {"response_schema": Forecast, "context": {"tenant": "a"}}
    if isinstance(client, SyncClient):
        return await asyncio.to_thread(client.complete, "Weather?", **arguments)
    return await client.complete("Weather?", **arguments)


async def close(client):
    await (asyncio.to_thread(client.close) if isinstance(client, SyncClient) else client.aclose())


@each_mode
@pytest.mark.parametrize("kind", [Client, SyncClient])
@pytest.mark.parametrize("shared", [False, True], ids=["memory", "sqlite"])
async def test_an_eventful_call_gets_its_answer_and_is_charged_once(
    kind, streamed, shared, tmp_path
):
    client, claude, gpt = eventful_client(kind, f"sqlite:///{tmp_path}/s.db" if shared else None)
    (budget,) = [layer for layer in client.layers if isinstance(layer, Budget)]
    events = []
    on_event = events.append if streamed else None

    response = await run(client, on_event=on_event)
    assert (response.parsed, response.provider) == (Forecast(degrees=18), "openai")
    assert [message.role for message in response.new_messages] == ["assistant", "tool", "assistant"]
    assert (len(claude.requests), len(gpt.requests), response.total_tokens.total) == (5, 2, 660)
    assert await budget.remaining("a") == {"tokens": 10_000 - 660}
    assert text_of(events) == ("Mild." + response.text if streamed else "")

    # Again: the first turn is cached, the circuit is open, and the refused answer wasn't kept.
    gpt.add(answer({"degrees": 19}).with_usage(7, 1))
    assert (await run(client, on_event=on_event)).parsed == Forecast(degrees=19)
    assert (len(claude.requests), len(gpt.requests)) == (5, 3)
    assert await budget.remaining("a") == {"tokens": 10_000 - 668}
    await close(client)
    await budget.aclose()


async def test_the_whole_stack_pickles_when_its_stores_are_shared(tmp_path):
    original, _, _ = eventful_client(Client, f"sqlite:///{tmp_path}/s.db")
    async with pickle.loads(pickle.dumps(original)) as client:
        assert (await run(client)).parsed == Forecast(degrees=18)
    with pytest.raises((TypeError, pickle.PicklingError), match=r"sqlite:///.*redis://"):
        pickle.dumps(eventful_client(Client, None)[0])


@each_vendor
@each_mode
async def test_a_planted_key_shows_up_nowhere(vendor, streamed, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    spans, tracer_provider = InMemorySpanExporter(), TracerProvider()
    tracer_provider.add_span_processor(SimpleSpanProcessor(spans))
    model = Simulator(call("weather", city="Paris"), forever(fail(503, f"Busy, {KEY}")))
    backup = Gemini("g", api_key=KEY, transport=Simulator(fail(401, f"Bad key {KEY}")))
    store = f"sqlite:///{tmp_path}/s.db"
    layers = everything(backup, store, tracer_provider=tracer_provider, content=True)
    provider = vendor("m", api_key=KEY, transport=model, headers={"x-gateway-token": KEY})

    async with Client(provider, layers=layers, config={"max_tokens": 500}) as client:
        with pytest.raises(StackLLMError, match="Bad key") as caught:
            await run(client, on_event=(lambda event: None) if streamed else None)
    assert KEY in str(model.requests[0].headers.raw)
    everywhere = [
        *(client, client.explain(), list(client.layers), provider.key),
        *(caught.getrepr(style="native", chain=True), pickle.dumps(caught.value)),
        dump_messages(caught.value.new_messages),
        *(vars(record) for record in caplog.records),
        *(span.to_json() for span in spans.get_finished_spans()),
        *(file.read_bytes() for file in tmp_path.iterdir()),
    ]
    assert [place for place in everywhere if KEY in str(place)] == []
