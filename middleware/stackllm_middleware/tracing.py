from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from stackllm import Handler, Request, Response

from ._accounting.attempt import Attempt
from ._accounting.meter import Meter, MeterUser
from ._otel import attributes, content, names
from ._otel.metrics import Instruments
from ._otel.observer import RecordingObserver
from ._otel.reporting import Reporting, custom_attributes, find_instruments, find_tracer, new_tally
from ._otel.span import Span, guard

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer


@dataclass(frozen=True, kw_only=True)
class Tracing(Reporting, MeterUser):
    """A GenAI client span and metrics per attempt. It is innermost, to time the provider alone.

    Placed outside `Retry`, it gives one per call. The providers default to the global ones.
    Messages, tools and error texts are recorded only with `content=True`, or if that is None and
    OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT is `true`, `span_only` or `span_and_event`.
    Each text then goes through `redact`, and no attribute is longer than `max_content_chars`.

    `attributes(request)` returns your own attributes, for every span and metric. None values are
    left out, values other than text, numbers and booleans become text, and stackllm's own
    attributes win. A hook that fails is logged on `stackllm.tracing`, by its error's class alone.
    """

    place = "Tracing"

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        tracer = find_tracer(self.tracer_provider)
        instruments = find_instruments(self.meter_provider)
        if tracer is None and instruments is None:
            return await call_next(request)
        meter = Meter.of(call_next)
        return await meter(request, partial(self._watch, tracer, instruments, bool(meter.layers)))

    async def _watch(
        self,
        tracer: Tracer | None,
        instruments: Instruments | None,
        is_metered: bool,
        attempt: Attempt,
        call_next: Handler,
    ) -> Response:
        """Send the admitted attempt inside its span, so that no wait for a limit is timed."""
        request = attempt.request
        custom = custom_attributes(self, request)
        target = custom | attributes.target(request.provider)
        name = f"{request.provider.operation} {request.provider.model}"
        embeds = request.provider.operation == names.EMBEDDINGS
        of_attempt = attributes.of_embedding_attempt if embeds else attributes.of_attempt
        of_outcome = attributes.of_embedding_outcome if embeds else attributes.of_outcome
        with Span(tracer, self, name, target, kind="CLIENT") as span:
            span.describe(of_attempt, request)
            span.quote(content.of_request, request)
            # Any layers further in report to this span, and to the call's metrics.
            outer = request.observer
            if isinstance(outer, RecordingObserver):
                tally = outer.tally
            else:
                tally = new_tally(request, instruments, custom)
            attempt.request = request.replace(observer=RecordingObserver(span, tally))
            if not (instruments or span.recording or is_metered):  # nobody would read the record
                return await call_next(attempt.request)

            def report(outcome: attributes.Outcome) -> None:
                if instruments:
                    with guard:
                        instruments.record_attempt(target, outcome, attempt)
                span.describe(of_outcome, outcome)
                if attempt.first_chunk is not None:
                    span.describe(dict, {names.TIME_TO_FIRST_CHUNK: attempt.first_chunk})
                if not embeds and attempt.reply:
                    span.quote(content.of_response, attempt.reply)

            try:
                response = await attempt.send(call_next)
            except BaseException as error:
                report(error)
                raise
            report(response)
            return response
