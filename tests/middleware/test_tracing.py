import os
import pickle

import pytest
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, Decision, StaticSampler
from opentelemetry.trace import NoOpTracerProvider

from stackllm import Anthropic, Client, Gemini, IncompleteStreamError, OpenAI, RateLimitError
from stackllm.middleware import CallSpan, Retry, ToolLoop, Tracing, default_layers
from stackllm.testing import answer, call, check_layer, fail, say
from stackllm_middleware._otel import attributes
from tests.middleware.telemetry import Telemetry, events, in_new_process, scripted


@pytest.fixture
def otel():
    return Telemetry()


def ignore(event):
    pass


def explode(*arguments, **options):
    raise RuntimeError("telemetry is down")


@pytest.mark.parametrize("on_event", [None, ignore])
@pytest.mark.parametrize(
    ("vendor", "operation", "name", "host"),
    [
        (Anthropic, "chat", "anthropic", "api.anthropic.com"),
        (OpenAI, "chat", "openai", "api.openai.com"),
        (Gemini, "generate_content", "gcp.gemini", "generativelanguage.googleapis.com"),
    ],
)
async def test_an_attempt_has_the_conventions_attributes(
    otel, vendor, operation, name, host, on_event
):
    provider = scripted(say("Hi.").with_usage(100, 20, cache_read=60), vendor=vendor)
    response = await Client(provider, layers=otel.layers()).complete(
        "Hi", temperature=0.0, top_p=0.5, stop_sequences=["END"], on_event=on_event
    )

    found = dict(otel.only(f"{operation} m").attributes)
    if on_event:
        assert found.pop("gen_ai.request.stream") is True
        assert found.pop("gen_ai.response.time_to_first_chunk") > 0
    assert found.pop("stackllm.request_id", None) == response.request_id
    assert found == {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": name,
        "gen_ai.request.model": "m",
        "server.address": host,
        "server.port": 443,
        "gen_ai.request.max_tokens": 64,
        "gen_ai.request.temperature": 0.0,
        "gen_ai.request.top_p": 0.5,
        "gen_ai.request.stop_sequences": ("END",),
        "gen_ai.response.id": response.id,
        "gen_ai.response.model": "m",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 60,
        "stackllm.provider": provider.name,
        "stackllm.attempt": 0,
    }


async def test_anthropics_input_count_includes_cache_reads_and_writes(otel):
    step = say("Hi.").with_usage(100, 5, cache_read=60, cache_write=30)
    response = await otel.client(step).complete("Hi")

    assert response.usage.prompt_tokens == 10
    assert otel.attempts[0].attributes["gen_ai.usage.input_tokens"] == 100
    assert otel.attempts[0].attributes["gen_ai.usage.cache_creation.input_tokens"] == 30


async def test_the_rarer_attributes_appear_when_they_apply(otel):
    step = answer({}).with_usage(10, 50, reasoning=40)
    provider = scripted(step, vendor=OpenAI, base_url="http://127.0.0.1:9/v1")
    config = {"seed": 3, "frequency_penalty": 0.1, "presence_penalty": 0.2, "top_k": 40, "n": 2}
    await Client(provider, layers=otel.layers()).complete(
        "Hi", config=config, response_schema={"type": "object"}
    )

    expected = {
        "gen_ai.request.seed": 3,
        "gen_ai.request.frequency_penalty": 0.1,
        "gen_ai.request.presence_penalty": 0.2,
        "gen_ai.request.top_k": 40,
        "gen_ai.request.choice.count": 2,
        "gen_ai.output.type": "json",
        "gen_ai.usage.reasoning.output_tokens": 40,
        "server.address": "127.0.0.1",
        "server.port": 9,
    }
    assert expected.items() <= otel.attempts[0].attributes.items()


async def test_a_failed_attempt_has_its_category_status_and_request_id(otel):
    with pytest.raises(RateLimitError) as caught:
        await otel.client(fail(429, retry_after=600)).complete("Hi")

    [span] = otel.attempts
    assert span.attributes["error.type"] == "provider_rate_limit"
    assert span.attributes["http.response.status_code"] == 429
    assert span.attributes["stackllm.request_id"] == caught.value.request_id
    assert events(span) == [("exception", {"exception.type": "stackllm.RateLimitError"})]
    [point] = otel.metrics()["operation.duration"].data.data_points
    assert point.attributes["error.type"] == "provider_rate_limit"
    assert "token.usage" not in otel.metrics()


async def test_a_cut_stream_still_reports_what_it_used(otel):
    client = otel.client(say("one two three").with_usage(100).cut(after=2))
    with pytest.raises(IncompleteStreamError):
        await client.complete("Hi", on_event=ignore)

    [span] = otel.attempts
    assert span.attributes["gen_ai.usage.input_tokens"] == 100
    assert span.attributes["gen_ai.response.finish_reasons"] == ("error",)
    assert "gen_ai.response.time_to_first_chunk" in span.attributes


async def test_a_stream_gives_the_four_histograms(otel):
    chunks = []
    step = say("one two three four").with_usage(100, 20).delayed(0.03, between=0.01)
    await otel.client(step).complete("Hi", on_event=chunks.append)

    metrics = otel.metrics()
    del metrics["stackllm.calls"]
    tokens = metrics.pop("token.usage")
    assert tokens.unit == "{token}"
    points = {p.attributes["gen_ai.token.type"]: p for p in tokens.data.data_points}
    assert {kind: point.sum for kind, point in points.items()} == {"input": 100, "output": 20}
    bounds = points["input"].explicit_bounds
    assert (len(bounds), bounds[0], bounds[1], bounds[-1]) == (14, 1, 4, 67108864)

    timings = {name: metric.data.data_points[0] for name, metric in metrics.items()}
    assert {name: point.count for name, point in timings.items()} == {
        "operation.duration": 1,
        "operation.time_to_first_chunk": 1,
        "operation.time_per_output_chunk": len(chunks) - 1,
    }
    first, later = (timings[f"operation.time_{n}_chunk"].sum for n in ("to_first", "per_output"))
    assert first >= 0.03
    assert later >= 0.02
    assert first + later <= timings["operation.duration"].sum
    assert otel.attempts[0].attributes["gen_ai.response.time_to_first_chunk"] == first
    for name, point in timings.items():
        bounds = point.explicit_bounds
        assert (metrics[name].unit, len(bounds), bounds[0], bounds[-1]) == ("s", 14, 0.01, 81.92)
        assert dict(point.attributes) == {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "anthropic",
            "gen_ai.request.model": "m",
            "gen_ai.response.model": "m",
            "server.address": "api.anthropic.com",
            "server.port": 443,
        }


async def test_metrics_need_no_tracer_and_a_buffered_call_times_no_chunks(otel):
    client = otel.client(fail(529), say("Hi."), tracer_provider=NoOpTracerProvider())
    await client.complete("Hi")

    assert otel.metrics().keys() == {
        "token.usage",
        "operation.duration",
        "stackllm.calls",
        "stackllm.retries",
    }
    assert sum(point.count for point in otel.metrics()["operation.duration"].data.data_points) == 2


async def test_a_sampler_is_shown_the_target():
    class Watching(StaticSampler):
        def should_sample(self, context, trace_id, name, kind=None, attributes=None, *more):
            seen[name] = attributes
            return super().should_sample(context, trace_id, name, kind, attributes, *more)

    seen = {}
    await Telemetry(sampler=Watching(Decision.RECORD_AND_SAMPLE)).client("Hi.").complete("Hi")
    assert seen["chat m"].keys() == {
        "gen_ai.operation.name",
        "gen_ai.provider.name",
        "gen_ai.request.model",
        "server.address",
        "server.port",
    }


async def test_nothing_is_built_for_a_span_that_isnt_sampled(monkeypatch):
    built = []
    for name in ("of_call", "of_answer", "of_attempt", "of_outcome"):
        monkeypatch.setattr(attributes, name, built.append)
    otel = Telemetry(sampler=ALWAYS_OFF)
    await otel.client("Hi.", content=True, redact=built.append).complete("Hi", on_event=ignore)

    assert built == []
    assert "operation.time_to_first_chunk" in otel.metrics()


@pytest.mark.parametrize("tracer_provider", [None, Telemetry(sampler=ALWAYS_OFF).tracer_provider])
async def test_the_sink_isnt_wrapped_when_nothing_records(tracer_provider):
    async def spy(request, call_next):
        sinks.append(request.on_event)
        return await call_next(request)

    sinks = []
    layers = [spy, *(cls(tracer_provider=tracer_provider) for cls in (CallSpan, Tracing)), spy]
    await Client(scripted("Hi."), layers=layers).complete("Hi", on_event=ignore)
    assert sinks[0] is sinks[1]


def processor(**methods):
    return type("Broken", (SpanProcessor,), methods)()


BREAKAGES = {
    "exporter": lambda otel: otel.tracer_provider.add_span_processor(
        SimpleSpanProcessor(type("Broken", (SpanExporter,), {"export": explode})())
    ),
    "on_start": lambda otel: otel.tracer_provider.add_span_processor(processor(on_start=explode)),
    "on_end": lambda otel: otel.tracer_provider.add_span_processor(processor(on_end=explode)),
    "sampler": lambda otel: setattr(
        otel.tracer_provider, "sampler", type("Broken", (), {"should_sample": explode})()
    ),
    "get_tracer": lambda otel: setattr(otel.tracer_provider, "get_tracer", explode),
    "get_meter": lambda otel: setattr(otel.meter_provider, "get_meter", explode),
    "histogram": lambda otel: setattr(
        otel.meter_provider._measurement_consumer, "consume_measurement", explode
    ),
}


@pytest.mark.parametrize("part", BREAKAGES)
async def test_broken_telemetry_is_logged_and_fails_no_call(otel, part, caplog):
    def ping() -> str:
        return "pong"

    BREAKAGES[part](otel)
    client = otel.client(fail(529), call("ping"), say("Done."), add=[ToolLoop([ping])])
    response = await client.complete("Go", on_event=ignore)

    assert [message.text for message in response.new_messages] == ["", "pong", "Done."]
    assert "RuntimeError" in caplog.text


@pytest.mark.parametrize("layer", [CallSpan, Tracing])
async def test_a_recording_layer_keeps_the_contract(otel, layer):
    await check_layer(lambda: layer(tracer_provider=otel.tracer_provider, content=True))
    assert otel.spans


async def test_the_default_layers_pickle_with_their_settings():
    layers = default_layers(content=True, redact=str.upper, max_content_chars=100)
    await Client(scripted("Hi."), layers=layers).complete("Hi")

    copy = pickle.loads(pickle.dumps(layers))
    assert copy[0] == CallSpan(content=True, redact=str.upper, max_content_chars=100)
    assert copy[-1] == Tracing(content=True, redact=str.upper, max_content_chars=100)
    assert any(isinstance(layer, Retry) for layer in copy)


CLIENT = """
        import sys
        from stackllm import OpenAI, SyncClient
        from stackllm.middleware import default_layers
        from stackllm.testing import Simulator, forever
        provider = OpenAI("m", transport=Simulator(forever("Hi.")))
"""


def test_an_untraced_program_never_imports_opentelemetry():
    code = """
        SyncClient(provider).complete("Hi")
        print([name for name in sys.modules if name.startswith("opentelemetry")])
    """
    assert in_new_process(CLIENT + code) == "[]"


def test_global_providers_set_after_the_first_call_are_used():
    code = """
        client = SyncClient(provider)
        client.complete("before the import")
        from opentelemetry import metrics, trace
        early = default_layers(
            tracer_provider=trace.get_tracer_provider(), meter_provider=metrics.get_meter_provider()
        )
        clients = [client, SyncClient(provider, layers=early)]
        [client.complete("before the set-up") for client in clients]

        from tests.middleware.telemetry import Telemetry
        otel = Telemetry()
        trace.set_tracer_provider(otel.tracer_provider)
        metrics.set_meter_provider(otel.meter_provider)
        [client.complete("after") for client in clients]
        print(len(otel.spans), otel.metrics()["operation.duration"].data.data_points[0].count)
    """
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    assert in_new_process(CLIENT + code, cwd=root) == "4 2"


def test_a_provider_named_by_the_environment_is_used():
    code = """
        async def show(request, call_next):
            print(sys.modules["opentelemetry.trace"].get_current_span().name)
            return await call_next(request)
        SyncClient(provider, layers=default_layers().add(show)).complete("Hi")
    """
    variables = {**os.environ, "OTEL_PYTHON_TRACER_PROVIDER": "sdk_tracer_provider"}
    assert in_new_process(CLIENT + code, env=variables) == "stackllm.call"
