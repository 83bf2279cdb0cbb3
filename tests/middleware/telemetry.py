"""An in-memory OpenTelemetry SDK, and clients that report to it."""

import subprocess
import sys
import textwrap
from collections import Counter

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind

from stackllm import Anthropic, Client
from stackllm.middleware import default_layers
from stackllm.testing import Simulator


def scripted(*steps, vendor=Anthropic, model="m", **options):
    return vendor(model, transport=Simulator(*steps), config={"max_tokens": 64}, **options)


class Telemetry:
    def __init__(self, **options):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracer_provider = TracerProvider(shutdown_on_exit=False, **options)
        self.tracer_provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.meter_provider = MeterProvider([self._reader], shutdown_on_exit=False)
        self.tracer = self.tracer_provider.get_tracer("application")

    def layers(self, *added, **settings):
        providers = {"tracer_provider": self.tracer_provider, "meter_provider": self.meter_provider}
        layers = default_layers(**providers | settings)
        for layer in added:
            layers = layers.add(layer)
        return layers

    def client(self, *steps, add=(), **settings):
        return Client(scripted(*steps), layers=self.layers(*add, **settings))

    @property
    def spans(self):
        return sorted(self._exporter.get_finished_spans(), key=lambda span: span.start_time)

    @property
    def attempts(self):
        return [span for span in self.spans if span.kind is SpanKind.CLIENT]

    @property
    def call(self):
        return self.only("stackllm.call")

    def only(self, name):
        [span] = [span for span in self.spans if span.name == name]
        return span

    def children(self, parent):
        return [s for s in self.spans if s.parent and s.parent.span_id == parent.context.span_id]

    def metrics(self):
        data = self._reader.get_metrics_data()
        scopes = data.resource_metrics[0].scope_metrics if data else []
        return {m.name.removeprefix("gen_ai.client."): m for s in scopes for m in s.metrics}

    def counts(self, name, *split_by):
        """The sums of the metric `stackllm.<name>`, by the values of some attributes."""
        sums = Counter()
        for point in self.metrics()[f"stackllm.{name}"].data.data_points:
            amount = point.value if hasattr(point, "value") else point.sum
            sums[tuple(map(point.attributes.get, split_by))] += amount
        return dict(sums)

    def everything(self):
        """All that an exporter would send, as text."""
        return "".join(span.to_json() for span in self.spans) + repr(self.metrics())


def events(span):
    return [(event.name, dict(event.attributes)) for event in span.events]


def in_new_process(code, **options):
    """What `code` prints. A process can set its global providers only once."""
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
