from __future__ import annotations

import time
from collections.abc import Awaitable
from dataclasses import dataclass

from stackllm import Event, Handler, Request, Response, Sink

from ._otel import attributes, content, names
from ._otel.observer import RecordingObserver
from ._otel.reporting import Reporting, custom_attributes, find_instruments, find_tracer, new_tally
from ._otel.span import Span, guard

# The other events are produced by the client, so they say nothing of the server's pace.
_CHUNKS = frozenset({"text_delta", "thinking_delta", "tool_call_start", "tool_call_delta"})


@dataclass(frozen=True, kw_only=True)
class Tracing(Reporting):
    """A GenAI client span and metrics per attempt. It is innermost, to time the provider alone.

    Placed outside `Retry`, it gives one per call. The providers default to the global ones.
    Messages, tools and error texts are recorded only with `content=True`, or if that is None and
    OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT asks. Each text then goes through `redact`,
    and no attribute is longer than `max_content_chars`. `attributes(request)` returns your own
    attributes, for every span and metric.
    """

    place = "Tracing"

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        tracer = find_tracer(self.tracer_provider)
        instruments = find_instruments(self.meter_provider)
        if tracer is None and instruments is None:
            return await call_next(request)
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
            request = request.replace(observer=RecordingObserver(span, tally))
            watch = _Stopwatch()
            if request.on_event and (instruments or span.recording):
                request = request.replace(on_event=watch.timing(request.on_event))

            def report(outcome: attributes.Outcome) -> None:
                if instruments:
                    with guard:
                        instruments.record(target, outcome, watch.elapsed(), watch.arrivals)
                span.describe(of_outcome, outcome)
                if watch.arrivals:
                    span.describe(attributes.of_first_chunk, watch.arrivals[0])
                if not embeds and (response := attributes.response_of(outcome)):
                    span.quote(content.of_response, response)

            try:
                response = await call_next(request)
            except BaseException as error:
                report(error)
                raise
            report(response)
            return response


class _Stopwatch:
    def __init__(self) -> None:
        self._started = time.perf_counter()
        self.arrivals: list[float] = []

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def timing(self, sink: Sink) -> Sink:
        def timed(event: Event) -> Awaitable[None]:
            if event.type in _CHUNKS:
                self.arrivals.append(self.elapsed())
            return sink(event)

        return timed
