"""A real exporter, and a collector on loopback that decodes what it sends."""

import gzip
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from stackllm import Client, otlp
from stackllm.middleware import default_layers
from stackllm.testing import say
from tests.middleware.telemetry import in_new_process, scripted


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Receiver)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.status = 200
        self.received = []

    def paths(self):
        return {path for path, _, _ in self.received}

    def traces(self):
        bodies = (body for path, _, body in self.received if path.endswith("traces"))
        return [r for b in bodies for r in ExportTraceServiceRequest.FromString(b).resource_spans]

    def metrics(self):
        [*_, body] = (body for path, _, body in self.received if path.endswith("metrics"))
        [resource] = ExportMetricsServiceRequest.FromString(body).resource_metrics
        return {metric.name: metric for s in resource.scope_metrics for metric in s.metrics}


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.headers["content-encoding"] == "gzip":
            body = gzip.decompress(body)
        self.server.received.append((self.path, self.headers, body))
        self.send_response(self.server.status)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def collector():
    with Collector() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def values(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}


async def call_through(export):
    providers = {"tracer_provider": export.tracer_provider, "meter_provider": export.meter_provider}
    client = Client(scripted(say("Hi.")), layers=default_layers(**providers))
    return await client.complete("Hi")


def test_one_call_exports_a_programs_spans_and_metrics_by_the_time_it_exits(collector):
    program = """
        from stackllm import Anthropic, SyncClient, otlp
        from stackllm.testing import Simulator, fail, say

        script = Simulator(fail(529), say("It is private.").with_usage(100, 20, cache_read=60))
        client = SyncClient(Anthropic("m", transport=script, api_key="sk-private"))
        otlp.setup("in-code")
        client.complete("Also private", max_tokens=64, on_event=lambda event: None)
        try:
            otlp.setup()
        except RuntimeError as error:
            print(error)
    """
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url + "/",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-team=search",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_SERVICE_NAME": "checkout",
    }
    assert "already set" in in_new_process(program, env=os.environ | variables)

    assert collector.paths() == {"/v1/traces", "/v1/metrics"}
    for _, headers, body in collector.received:
        assert (headers["x-team"], headers["content-encoding"]) == ("search", "gzip")
        assert b"private" not in body
    assert values(collector.traces()[0].resource.attributes)["service.name"] == "checkout"
    scopes = [scope for resource in collector.traces() for scope in resource.scope_spans]
    assert scopes[0].scope.name == "stackllm"
    assert scopes[0].schema_url.endswith("/1.41.1")
    failed, answered, call = [span for scope in scopes for span in scope.spans]
    assert failed.parent_span_id == answered.parent_span_id == call.span_id
    assert (failed.kind, failed.status.code) == (Span.SPAN_KIND_CLIENT, Status.STATUS_CODE_ERROR)
    assert values(failed.attributes)["error.type"] == "provider_unavailable"
    assert values(answered.attributes)["gen_ai.usage.input_tokens"] == 100
    assert [event.name for event in call.events] == ["stackllm.retry"]
    metrics = collector.metrics()
    assert len([name for name in metrics if name.startswith("gen_ai.client.")]) == 4
    points = metrics["gen_ai.client.token.usage"].histogram.data_points
    assert sorted(point.sum for point in points) == [20, 100]
    assert points[0].explicit_bounds[:3] == [1, 4, 16]


async def test_arguments_stand_in_for_the_variables_and_flush_sends_at_once(collector):
    with otlp.setup("search", endpoint=f"{collector.url}/otel", set_global=False) as export:
        await call_through(export)
        export.flush()
        assert collector.paths() == {"/otel/v1/traces", "/otel/v1/metrics"}
    assert values(collector.traces()[0].resource.attributes)["service.name"] == "search"


@pytest.mark.parametrize(
    ("variables", "paths"),
    [
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "{}/just/traces"}, {"/just/traces"}),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "{}", "OTEL_TRACES_EXPORTER": "none"}, {"/v1/metrics"}),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "{}", "OTEL_SDK_DISABLED": "TRUE"}, set()),
        ({"OTEL_SDK_DISABLED": "true"}, set()),
    ],
)
async def test_each_signal_goes_only_where_it_is_sent(collector, monkeypatch, variables, paths):
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(collector.url))
    with otlp.setup(set_global=False) as export:
        await call_through(export)
    assert collector.paths() == paths


async def test_a_collector_that_refuses_fails_no_call(collector):
    collector.status = 400
    with otlp.setup(endpoint=collector.url, set_global=False) as export:
        await call_through(export)
        export.flush()
        assert "/v1/traces" in collector.paths()
        assert (await call_through(export)).text == "Hi."


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "no collector to export to"),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "{host}"}, "OTLP_ENDPOINT must be an http"),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "{url}", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "'grpc'"),
    ],
)
def test_a_set_up_that_cant_work_says_why(collector, monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(url=collector.url, host=collector.url[7:]))
    with pytest.raises(ValueError, match=message):
        otlp.setup(set_global=False)


def test_without_the_extra_the_import_says_how_to_get_it():
    program = """
        import sys
        sys.modules["opentelemetry.exporter"] = None
        try:
            import stackllm.otlp
        except ImportError as error:
            print(error)
    """
    assert "pip install 'stackllm[otlp]'" in in_new_process(program)
