"""The user's own attributes, and the metrics of what the layers did."""

import asyncio
import contextlib
import uuid

import pytest
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from stackllm import Client, OpenAI, ToolCall, ToolMessage, UnavailableError
from stackllm.middleware import Cache, Fallback, Retry, ToolLoop, Tracing, default_layers
from stackllm.testing import call, fail, forever, say
from tests.middleware.telemetry import Telemetry, scripted


@pytest.fixture
def otel():
    return Telemetry()


def by_tenant(request):
    return {"tenant": request.context["tenant"]}


def lookup() -> str:
    return "found"


async def test_custom_attributes_are_on_every_span_and_metric(otel):
    steps = fail(529), call("lookup"), say("Done.")
    client = otel.client(*steps, add=[ToolLoop([lookup])], attributes=by_tenant)
    await client.complete("Go", context={"tenant": "acme"}, on_event=id)

    assert [span.attributes["tenant"] for span in otel.spans] == ["acme"] * 5
    points = [point for metric in otel.metrics().values() for point in metric.data.data_points]
    assert len(otel.metrics()) >= 6
    assert {point.attributes["tenant"] for point in points} == {"acme"}


@pytest.mark.parametrize("function", [by_tenant, lambda request: "acme", lambda request: None])
async def test_an_attributes_function_that_fails_never_fails_the_call(otel, function, caplog):
    assert (await otel.client("Hi.", attributes=function).complete("Hi")).text == "Hi."
    assert len(otel.spans) == 2
    assert otel.counts("calls") == {(): 1}
    assert "attributes=" in caplog.text


async def test_custom_values_are_made_exportable_and_never_replace_ours(otel):
    given = {"id": uuid.UUID(int=1), "big": 2**70, "odd": "\ud800", "none": None, "n": 3}
    given["stackllm.provider"] = "forged"
    await otel.client("Hi.", attributes=lambda request: given).complete("Hi")

    for span in otel.spans:
        assert [span.attributes.get(name) for name in given] == [
            *("00000000-0000-0000-0000-000000000001", str(2**70), "\\ud800", None, 3, "anthropic")
        ]


def test_attributes_must_be_a_plain_function():
    with pytest.raises(TypeError, match="attributes must be a plain function"):
        default_layers(attributes={"tenant": "acme"})


async def test_retries_fallbacks_and_calls_are_counted_even_when_no_span_is_sampled():
    otel = Telemetry(sampler=ALWAYS_OFF)
    backup = scripted("Hi.", forever(fail(500)), vendor=OpenAI)
    client = otel.client("Hi.", forever(fail(529)), add=[Fallback(backup)])
    await client.complete("Hi")
    await client.complete("Hi")
    with pytest.raises(UnavailableError):
        await client.complete("Hi")

    assert otel.counts("calls", "stackllm.fell_back", "error.type") == {
        (False, None): 1,
        (True, None): 1,
        (True, "provider_unavailable"): 1,
    }
    assert otel.counts("fallbacks", "stackllm.category") == {("provider_unavailable",): 2}
    assert otel.counts("retries") == {(): 6}


async def test_cache_hits_are_counted(otel):
    client = otel.client("Hi.", add=[Cache()])
    for _ in range(3):
        await client.complete("Hi")
    assert otel.counts("cache.hits") == {(): 2}


async def test_tracing_alone_counts_the_retries_inside_it(otel):
    layers = [Tracing(meter_provider=otel.meter_provider), Retry()]
    await Client(scripted(fail(529), "Hi."), layers=layers).complete("Hi")
    assert otel.counts("retries") == {(): 1}


async def test_tool_calls_are_counted_by_outcome(otel):
    async def layer(request, call_next):
        for name, not_run, ending in [
            ("a", None, False),
            ("a", None, True),
            ("a", None, ValueError()),
            ("a", None, asyncio.CancelledError()),
            ("a", "denied", True),
            ("the model's invention", "unknown_tool", True),
        ]:
            span = request.observer.tool_span(ToolCall(id="1", name=name), not_run)
            with contextlib.suppress(ValueError, asyncio.CancelledError), span as record:
                if isinstance(ending, BaseException):
                    raise ending
                record(ToolMessage(tool_call_id="1", content="x", is_error=ending))
        return await call_next(request)

    await otel.client("Hi.", add=[layer]).complete("Hi")
    assert otel.counts("tool.calls", "gen_ai.tool.name", "stackllm.tool.outcome") == {
        ("a", "ok"): 1,
        ("a", "error"): 2,
        ("a", "cancelled"): 1,
        ("a", "denied"): 1,
        ("unknown", "unknown_tool"): 1,
    }
    assert "invention" not in otel.everything()
