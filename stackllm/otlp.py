"""Sending spans and metrics to an OpenTelemetry collector. It needs the `otlp` extra."""

import os
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

try:
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
except ImportError as error:
    raise ImportError("stackllm.otlp needs an exporter: pip install 'stackllm[otlp]'") from error

__all__ = ["Export", "setup"]

_PREFIX = "OTEL_EXPORTER_OTLP"


@dataclass(frozen=True)
class Export:
    """What `setup()` started. It shuts down when the program exits, or at the end of `with`."""

    tracer_provider: TracerProvider
    meter_provider: MeterProvider

    def flush(self) -> None:
        """Send what is waiting now, as a function must before its platform freezes it."""
        self.tracer_provider.force_flush()
        self.meter_provider.force_flush()

    def shutdown(self) -> None:
        """Send what is waiting, and stop."""
        self.tracer_provider.shutdown()
        self.meter_provider.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()


def setup(
    service_name: str | None = None, *, endpoint: str | None = None, set_global: bool = True
) -> Export:
    """Export over OTLP/HTTP in the background, as the standard `OTEL_*` variables say.

    `endpoint` is the collector's base URL. There is no default, so nothing goes to an address that
    you didn't name. OTEL_SERVICE_NAME overrides `service_name`, so that a deployment has the last
    word. With `set_global=False`, hand the result's providers to `default_layers()`.
    """
    traces_url, metrics_url = _url("traces", endpoint), _url("metrics", endpoint)
    if not (traces_url or metrics_url or (_is_off("traces") and _is_off("metrics"))):
        raise ValueError(
            f"there is no collector to export to; set {_PREFIX}_ENDPOINT or pass endpoint=, "
            "or set OTEL_SDK_DISABLED=true to run without one"
        )
    if set_global and not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        raise RuntimeError(
            "a global tracer provider is already set, and stackllm uses it without setup(); "
            "for a second destination, pass set_global=False"
        )
    named = service_name and not _variable("OTEL_SERVICE_NAME")
    resource = Resource.create({"service.name": str(service_name)} if named else {})
    tracer_provider = TracerProvider(resource=resource)
    if traces_url:
        tracer_provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(traces_url)))
    readers = (
        [PeriodicExportingMetricReader(OTLPMetricExporter(metrics_url))] if metrics_url else []
    )
    meter_provider = MeterProvider(readers, resource)
    if set_global:
        trace.set_tracer_provider(tracer_provider)
        if metrics_url:
            metrics.set_meter_provider(meter_provider)
    return Export(tracer_provider, meter_provider)


def _url(signal: str, endpoint: str | None) -> str | None:
    """Where one signal goes, or None if it is switched off or has no address."""
    own = f"{_PREFIX}_{signal.upper()}"
    whole = None if endpoint else _variable(f"{own}_ENDPOINT")
    base = endpoint or _variable(f"{_PREFIX}_ENDPOINT")
    if _is_off(signal) or not (whole or base):
        return None
    protocol = _variable(f"{own}_PROTOCOL") or _variable(f"{_PREFIX}_PROTOCOL")
    if protocol not in ("", "http/protobuf"):
        raise ValueError(
            f"the OTLP protocol for {signal} is {protocol!r}, but setup() speaks http/protobuf; "
            "use the collector's HTTP port, or set up the SDK yourself"
        )
    url = whole or f"{base.rstrip('/')}/v1/{signal}"
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        where = "endpoint" if endpoint else f"{own if whole else _PREFIX}_ENDPOINT"
        raise ValueError(f"{where} must be an http:// or https:// URL")
    return url


def _is_off(signal: str) -> bool:
    exporters = _variable(f"OTEL_{signal.upper()}_EXPORTER").lower() or "otlp"
    disabled = _variable("OTEL_SDK_DISABLED").lower() == "true"
    return disabled or "otlp" not in exporters


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
