"""The `request.observer` of a call whose spans or metrics are being recorded."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from stackllm import Observer, ToolCall, ToolMessage

from . import attributes, content, names
from .attributes import Attributes, Outcome
from .metrics import EVENTS_WITH_AN_AMOUNT, Instruments
from .span import Span, guard


@dataclass(slots=True)
class Tally:
    """One call's running totals, and where its metrics go."""

    instruments: Instruments | None
    custom: Attributes
    """The user's own attributes."""
    dimensions: Attributes
    """What every metric of the call is split by."""
    usd: float | None = None
    fell_back: bool = False

    def count_call(self, outcome: Outcome) -> None:
        if self.instruments:
            ending: Attributes = {names.FELL_BACK: self.fell_back}
            if isinstance(outcome, BaseException):
                ending[names.ERROR_TYPE] = attributes.error_type(outcome)
            with guard:
                self.instruments.count_calls(1, self.dimensions | ending)


class RecordingObserver(Observer):
    """Puts layers' events on one span and into the metrics, and makes the tool spans.

    OpenTelemetry's current span won't do: it may be the application's, or a user's layer's.
    """

    def __init__(self, span: Span, tally: Tally) -> None:
        self._span = span
        self.tally = tally

    def note(self, event: str, /, **details: str | float | bool | None) -> None:
        tally = self.tally
        if event not in EVENTS_WITH_AN_AMOUNT:
            self._span.event(names.PREFIX + event, details)
        if event == "fallback":
            tally.fell_back = True
        elif event == "cost" and isinstance(usd := details.get("usd"), int | float):
            tally.usd = (tally.usd or 0) + usd
        if tally.instruments:
            with guard:
                tally.instruments.record_event(event, details, tally.dimensions)

    @contextmanager
    def tool_span(
        self, call: ToolCall, not_run: str | None = None
    ) -> Iterator[Callable[[ToolMessage], None]]:
        outcome = not_run or "ok"
        # An invented name is the model's own text: unbounded, and perhaps private.
        tool = "unknown" if not_run == "unknown_tool" else call.name
        known = self.tally.custom | attributes.of_tool(call) | {names.TOOL_NAME: tool}
        tracer = self._span.tracer if self._span.recording else None

        def record(result: ToolMessage) -> None:
            nonlocal outcome
            if result.is_error and not not_run:
                outcome = "error"
            span.quote(content.of_result, result)

        with Span(tracer, self._span.capture, f"{names.EXECUTE_TOOL} {tool}", known) as span:
            span.quote(content.of_call, call)
            try:
                yield record
            except BaseException as error:
                outcome = "cancelled" if isinstance(error, asyncio.CancelledError) else "error"
                raise
            finally:
                ending = {names.TOOL_NAME: tool, names.TOOL_OUTCOME: outcome}
                span.describe(dict, ending)
                if self.tally.instruments:
                    with guard:
                        self.tally.instruments.count_tool_calls(1, self.tally.dimensions | ending)
