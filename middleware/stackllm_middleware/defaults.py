"""The stack that a client gets unless it is given another."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stackllm import Stack

from ._otel.content import MAX_CONTENT_CHARS
from ._otel.reporting import CustomAttributes
from .call_span import CallSpan
from .rate_limit import RateLimit
from .retry import Retry
from .structured_output import StructuredOutput
from .tracing import Tracing
from .validate import Validate
from .wire_mapping import WireMapping

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider


def default_layers(
    *,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
    content: bool | None = None,
    redact: Callable[[str], str] | None = None,
    max_content_chars: int = MAX_CONTENT_CHARS,
    attributes: CustomAttributes | None = None,
) -> Stack:
    """Seven new layers, outermost first. The arguments are `Tracing`'s, and reach every span."""
    shared: dict[str, Any] = {
        "tracer_provider": tracer_provider,
        "meter_provider": meter_provider,
        "attributes": attributes,
        "content": content,
        "redact": redact,
        "max_content_chars": max_content_chars,
    }
    return Stack(
        [
            CallSpan(**shared),
            Validate(),
            StructuredOutput(),
            WireMapping(),
            Retry(),
            RateLimit(),
            Tracing(**shared),
        ]
    )
