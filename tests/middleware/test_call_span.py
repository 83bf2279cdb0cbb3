import asyncio

import pytest
from opentelemetry.trace import NoOpTracerProvider, SpanKind, StatusCode

from stackllm import (
    Client,
    DeadlineExceededError,
    InvalidRequestError,
    OpenAI,
    SyncClient,
    UnavailableError,
)
from stackllm.middleware import (
    Cache,
    CallSpan,
    Fallback,
    RateLimit,
    Reask,
    Retry,
    Timeout,
    ToolLoop,
    Tracing,
    default_layers,
)
from stackllm.testing import FakeClock, answer, call, fail, forever, say
from tests.middleware.telemetry import Telemetry, events, scripted

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "additionalProperties": False}


@pytest.fixture
def otel():
    return Telemetry()


async def weather(city: str) -> str:
    await asyncio.sleep(0)
    return f"18 in {city}"


async def test_attempts_and_tool_runs_are_children_of_one_call(otel):
    steps = fail(529), call("weather", city="Paris"), say("It is 18.")
    await otel.client(*steps, add=[ToolLoop([weather])]).complete("Weather?")

    assert otel.call.parent is None
    assert otel.call.kind is SpanKind.INTERNAL
    assert otel.call.status.status_code is StatusCode.UNSET
    assert [(span.name, span.kind, span.status.is_ok) for span in otel.children(otel.call)] == [
        ("chat m", SpanKind.CLIENT, False),
        ("chat m", SpanKind.CLIENT, True),
        ("execute_tool weather", SpanKind.INTERNAL, True),
        ("chat m", SpanKind.CLIENT, True),
    ]
    assert [span.attributes["stackllm.attempt"] for span in otel.attempts] == [0, 1, 0]
    assert events(otel.call) == [
        ("stackllm.retry", {"attempt": 1, "wait": 0, "category": "provider_unavailable"})
    ]


async def test_the_call_says_who_was_asked_and_who_answered_but_counts_no_tokens(otel):
    backup = scripted(say("Hi."), vendor=OpenAI, model="b")
    client = otel.client(forever(fail(529)), add=[Fallback(backup)])
    await client.complete("Hi", context={"conversation_id": 7})

    assert dict(otel.call.attributes) == {
        "stackllm.provider": "anthropic",
        "stackllm.model": "m",
        "gen_ai.conversation.id": "7",
        "stackllm.response.provider": "openai",
        "stackllm.response.model": "b",
        "stackllm.response.finish_reason": "stop",
    }
    assert [span.name for span in otel.children(otel.call)] == ["chat m"] * 3 + ["chat b"]
    moved = {"provider": "openai", "model": "b", "category": "provider_unavailable"}
    assert events(otel.call)[-1] == ("stackllm.fallback", moved)


async def test_the_output_strategy_and_reasks_are_events(otel):
    client = otel.client(answer({"n": "x"}), answer({"n": 1}), add=[Reask()])
    response = await client.complete("n?", response_schema=SCHEMA)

    strategy = ("stackllm.output_strategy", {"strategy": response.output_strategy})
    assert events(otel.call) == [strategy, ("stackllm.reask", {"attempt": 1}), strategy]


async def test_a_cache_hit_is_an_event_with_no_attempt_and_no_tokens(otel):
    client = otel.client(say("Hi."), add=[Cache()])
    for _ in range(2):
        await client.complete("Hi")

    _, _, hit = otel.spans
    assert events(hit) == [("stackllm.cache_hit", {})]
    assert hit.attributes["stackllm.response.cached"] is True
    assert {point.count for point in otel.metrics()["token.usage"].data.data_points} == {1}


async def test_a_limiters_wait_is_an_event(otel):
    layers = otel.layers().replace(RateLimit(requests_per_minute=1, clock=FakeClock()))
    client = Client(scripted(forever(say("Hi."))), layers=layers)
    for _ in range(2):
        await client.complete("Hi")

    [(name, details)] = events(otel.spans[2])
    assert (name, details["limit"]) == ("stackllm.rate_limit_wait", "requests_per_minute")
    assert details["wait"] == pytest.approx(60, abs=2)


async def test_a_tool_span_names_its_call_and_records_its_failure(otel):
    def broken() -> str:
        raise KeyError("city")

    client = otel.client(call("broken"), say("Sorry."), add=[ToolLoop([broken])])
    response = await client.complete("Go")

    span = otel.only("execute_tool broken")
    assert dict(span.attributes) == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "broken",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": response.new_messages[0].tool_calls[0].id,
        "stackllm.tool.outcome": "error",
        "error.type": "KeyError",
    }
    assert span.status.status_code is StatusCode.ERROR
    assert otel.call.status.is_ok


async def test_a_plain_tools_own_spans_go_under_its_span(otel):
    def lookup() -> str:
        with otel.tracer.start_as_current_span("query"):
            return "found"

    await otel.client(call("lookup"), say("Done."), add=[ToolLoop([lookup])]).complete("Go")
    assert [span.name for span in otel.children(otel.only("execute_tool lookup"))] == ["query"]


async def test_a_call_refused_before_sending_has_a_failed_span_and_no_attempt(otel):
    with pytest.raises(InvalidRequestError):
        await otel.client().complete("Hi", frequency_penalty=1.0)
    assert otel.spans == [otel.call]
    assert otel.call.attributes["error.type"] == "provider_invalid_request"


async def test_a_deadline_fails_the_call_and_cancels_the_attempt(otel):
    async def hang(_):
        await asyncio.Event().wait()

    with pytest.raises(DeadlineExceededError):
        await otel.client(hang, add=[Timeout(0.05)]).complete("Hi")
    assert [(span.attributes["error.type"], span.status.is_ok) for span in otel.spans] == [
        ("deadline_exceeded", False),
        ("cancelled", True),
    ]


async def test_leaving_a_stream_ends_its_spans_as_cancelled(otel):
    async with otel.client(say("one two three").delayed(between=30)).stream("Hi"):
        pass
    assert [span.attributes["error.type"] for span in otel.spans] == ["cancelled"] * 2


async def test_concurrent_calls_keep_their_own_parents_and_events(otel):
    def reply(received):
        last = received.messages[-1]
        if last.role == "tool":
            return say("Done.")
        if last.text not in failed:
            failed.add(last.text)
            return fail(529)
        return call("weather", city="a") + call("weather", city="b")

    failed = set()
    client = otel.client(forever(reply), add=[ToolLoop([weather])])

    async def handle(name):
        with otel.tracer.start_as_current_span(name):
            async with client.stream(name, context={"conversation_id": name}) as stream:
                await stream.response()

    names = [f"request {n}" for n in range(12)]
    await asyncio.gather(*map(handle, names))

    for name in names:
        [ours] = otel.children(otel.only(name))
        chats = [span for span in otel.children(ours) if span.name == "chat m"]
        assert [span.attributes["gen_ai.conversation.id"] for span in chats] == [name] * 3
        assert len(otel.children(ours)) == 5
        assert len(ours.events) == 1


def test_sync_calls_and_streams_go_under_the_callers_span(otel):
    with SyncClient(scripted(forever(say("Hi."))), layers=otel.layers()) as client:
        with otel.tracer.start_as_current_span("first"):
            client.complete("Hi")
        with otel.tracer.start_as_current_span("second"), client.stream("Hi") as stream:
            stream.response()
        client.complete("Hi")

    for name in ("first", "second"):
        [ours] = otel.children(otel.only(name))
        assert [span.name for span in otel.children(ours)] == ["chat m"]
    assert otel.spans[-2].parent is None


async def test_events_pass_over_a_span_that_a_users_layer_opened(otel):
    async def audit(request, call_next):
        with otel.tracer.start_as_current_span("audit"):
            return await call_next(request)

    await otel.client(fail(529), say("Hi."), add=[audit]).complete("Hi")
    assert events(otel.only("audit")) == []
    assert [event.name for event in otel.call.events] == ["stackllm.retry"]


@pytest.mark.parametrize(
    "layers",
    [
        [ToolLoop([weather]), Retry()],
        default_layers(tracer_provider=NoOpTracerProvider()).add(ToolLoop([weather])),
    ],
)
async def test_an_untraced_stack_leaves_the_applications_span_alone(otel, layers):
    provider = scripted(fail(529), call("weather", city="Paris"), say("Hi."))
    with otel.tracer.start_as_current_span("application"):
        await Client(provider, layers=layers).complete("Hi")
    assert [(span.name, events(span)) for span in otel.spans] == [("application", [])]


async def test_a_call_made_by_a_tool_puts_no_events_on_the_outer_call(otel):
    async def delegate() -> str:
        inner = Client(scripted(fail(529), say("Hi.")), layers=[Retry()])
        return (await inner.complete("Hi")).text

    await otel.client(call("delegate"), say("Done."), add=[ToolLoop([delegate])]).complete("Go")
    assert [events(span) for span in otel.spans] == [[]] * 4


async def test_an_untraced_call_made_by_a_layer_takes_nothing_from_the_outer_call(otel):
    untraced = default_layers(tracer_provider=NoOpTracerProvider()).add(ToolLoop([weather]))
    inner = Client(scripted(fail(529), call("weather", city="Oslo"), "Ok."), layers=untraced)

    async def moderate(request, call_next):
        await inner.complete("Is this fine?")
        return await call_next(request)

    await otel.client(fail(500), say("Hi."), add=[moderate], content=True).complete("Hi")
    assert "Oslo" not in otel.everything()
    assert len(otel.call.events) == 1


async def test_tracing_outside_retry_is_one_span_that_takes_the_events(otel):
    layers = [Tracing(tracer_provider=otel.tracer_provider), Retry()]
    await Client(scripted(fail(529), say("Hi.")), layers=layers).complete("Hi")

    [span] = otel.spans
    assert span.status.is_ok
    assert [event.name for event in span.events] == ["stackllm.retry"]


async def test_the_callers_error_comes_through_unchanged(otel):
    layers = [CallSpan(tracer_provider=otel.tracer_provider)]
    with pytest.raises(UnavailableError, match="Busy"):
        await Client(scripted(fail(529, "Busy")), layers=layers).complete("Hi")
    assert otel.call.status.description == "UnavailableError (HTTP 529)"
