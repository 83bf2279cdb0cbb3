"""The `request.observer` of a call whose span is being recorded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stackllm import Observer, Request, ToolCall, ToolMessage

from . import attributes, content, names
from .span import Span


class SpanObserver(Observer):
    """Puts layers' events on one span, and gives tool spans its tracer and content settings.

    OpenTelemetry's current span won't do: it may be the application's, or a user's layer's.
    """

    def __init__(self, span: Span) -> None:
        self._span = span

    def note(self, event: str, /, **details: str | float | bool | None) -> None:
        self._span.event(names.EVENT_PREFIX + event, details)

    @contextmanager
    def tool_span(self, call: ToolCall) -> Iterator[Callable[[ToolMessage], None]]:
        name = f"{names.EXECUTE_TOOL} {call.name}"
        with Span(self._span.tracer, self._span.capture, name, attributes.of_tool(call)) as span:
            span.quote(content.of_call, call)
            yield lambda result: span.quote(content.of_result, result)


def observed(request: Request, span: Span) -> Request:
    """`request`, reporting to `span` if that is being recorded."""
    return request.replace(observer=SpanObserver(span)) if span.recording else request
