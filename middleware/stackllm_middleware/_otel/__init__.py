"""What the layers tell OpenTelemetry. Outside a recording span of ours, they tell it nothing."""

from collections.abc import Callable

from stackllm import ToolCall, ToolMessage

from . import attributes, content, names
from .span import Span, collector


def note(event: str, **details: str | float | bool | None) -> None:
    """Record something that a layer did as an event on the call's span. Pass no content."""
    if span := collector.get():
        span.event(names.EVENT_PREFIX + event, details)


class tool_span:
    """A span around one run of a tool. An exception that passes through marks it as failed.

    Entering gives a function that takes the tool's result.
    """

    def __init__(self, call: ToolCall) -> None:
        self._call = call
        self._span: Span | None = None

    def __enter__(self) -> Callable[[ToolMessage], None]:
        if owner := collector.get():
            name, known = f"{names.EXECUTE_TOOL} {self._call.name}", attributes.of_tool(self._call)
            # It doesn't collect: the events of a call that the tool makes aren't this call's.
            self._span = Span(owner.tracer, owner.capture, name, known, collect=False).__enter__()
            self._span.quote(content.of_call, self._call)
        return self._finish

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        if self._span:
            self._span.__exit__(kind, error, frames)

    def _finish(self, result: ToolMessage) -> None:
        if self._span:
            self._span.quote(content.of_result, result)
