"""What the layers tell OpenTelemetry."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace

from stackllm import ToolCall


def note(event: str, **attributes: str | float | bool) -> None:
    """Record something that a layer did as an event on the current span."""
    span = trace.get_current_span()
    if span.is_recording():
        span.add_event(f"stackllm.{event}", attributes)


@contextmanager
def tool_span(call: ToolCall) -> Iterator[None]:
    """A span around one run of a tool. An exception that passes through marks it as failed."""
    with trace.get_tracer("stackllm").start_as_current_span(f"execute_tool {call.name}"):
        yield
