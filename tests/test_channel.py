"""A user's layer can say and learn everything that a built-in one can."""

import asyncio
import pickle

import pytest

from stackllm import (
    Anthropic,
    Client,
    Delivery,
    Response,
    SyncClient,
    Tap,
    TextDelta,
    Tokens,
    ToolCall,
    ToolMessage,
    UnavailableError,
    UserMessage,
    keep_progress,
)
from stackllm.middleware import Budget, Fallback, Retry, default_layers
from stackllm.testing import Simulator, capture_spans, fail
from tests.calls import client_for, no_retries


async def test_a_layer_adds_events_and_tool_spans_to_the_call():
    async def layer(request, call_next):
        request.observer.note("routed", event="any name will do")
        with request.observer.tool_span(ToolCall(id="1", name="lookup")) as record:
            record(ToolMessage(tool_call_id="1", content="found"))
        return await call_next(request)

    with capture_spans() as spans:
        await client_for(Simulator("Hi"), layer).complete("Hi")
    tool, _, call = spans
    assert (tool.name, tool.parent.span_id) == ("execute_tool lookup", call.context.span_id)
    assert [(e.name, dict(e.attributes)) for e in call.events] == [
        ("stackllm.routed", {"event": "any name will do"})
    ]
    untraced = Client(Anthropic("m", transport=Simulator("Hi")), layers=[layer])
    assert (await untraced.complete("Hi", max_tokens=9)).text == "Hi"


@pytest.mark.parametrize("kind", [UnavailableError, asyncio.CancelledError, ConnectionError])
def test_progress_is_kept_on_any_exception_earliest_first(kind):
    error, first, second = kind("no"), UserMessage(content="1"), UserMessage(content="2")
    keep_progress(error, [second], Tokens(1, 2))
    keep_progress(error, [first], Tokens(10, 20))
    assert (error.new_messages, error.total_tokens) == ((first, second), Tokens(11, 22))


def test_progress_never_overwrites_another_librarys_attribute():
    error = ValueError()
    error.total_tokens = 7
    keep_progress(error, tokens=Tokens(1, 1))
    assert error.total_tokens == 7


async def test_an_error_says_how_far_its_request_got():
    client = client_for(Simulator(fail(500)), no_retries(), Budget(tokens=1000))
    with pytest.raises(UnavailableError) as caught:
        await client.complete("Hi")
    assert pickle.loads(pickle.dumps(caught.value)).delivery == Delivery(sent=True, billed=False)


async def test_a_tap_notices_that_its_sink_raised():
    async def sink(event):
        raise UnavailableError("from a call that the sink made")

    tap = Tap(sink)
    with pytest.raises(UnavailableError):
        await tap(TextDelta("Hi"))
    assert (tap.emitted, tap.failed) == (True, True)


async def test_a_providers_timeout_doesnt_reach_a_nested_call():
    seen = []

    async def look(request, call_next):
        seen.append(request.provider_timeout)
        if len(seen) == 1:
            await Client(request.provider, layers=[look]).complete("Hi", max_tokens=9)
        return await call_next(request)

    provider = Anthropic("m", transport=Simulator("Hi", "Hi"))
    client = Client(provider, layers=[Fallback(provider, timeout=60), look])
    await client.complete("Hi", max_tokens=9)
    assert [type(scope) for scope in seen] == [asyncio.Timeout, type(None)]


@pytest.mark.parametrize("kind", [Client, SyncClient])
def test_assigning_to_a_clients_layers_names_the_fix(kind):
    client = kind(Anthropic("m"))
    with pytest.raises(AttributeError, match=rf"{kind.__name__}\(client.provider, layers="):
        client.layers = client.layers.without(Retry)


def test_a_misspelt_place_is_refused_with_the_nearest_name():
    async def layer(request, call_next): ...

    layer.place = "atempt"
    for build in (default_layers().add, lambda layer: Client(Anthropic("m"), layers=[layer])):
        with pytest.raises(ValueError, match="did you mean 'attempt'"):
            build(layer)


def test_a_pickle_from_before_a_field_was_added_gets_its_default():
    response = Response(message={"content": "Hi"})
    state = response.__getstate__()
    state["__dict__"] = {k: v for k, v in state["__dict__"].items() if k != "metadata"}
    loaded = Response.__new__(Response)
    loaded.__setstate__(state)
    assert loaded == response
    old = pickle.dumps(response, 0).replace(b"stackllm._records.", b"stackllm._")
    assert pickle.loads(old) == response
