from dataclasses import dataclass

from stackllm import Handler, Request, Response

from ._otel import attributes, content, names
from ._otel.observer import RecordingObserver
from ._otel.reporting import Reporting, custom_attributes, find_instruments, find_tracer, new_tally
from ._otel.span import Span


@dataclass(frozen=True, kw_only=True)
class CallSpan(Reporting):
    """One parent span for the whole call. It is outermost, so that every attempt is under it.

    It sets `request.observer`, through which the other layers' events become span events and
    metrics, and tool runs become spans. Its settings mean what they do for `Tracing`. The span has
    no token counts, so that none is counted twice.
    """

    place = "CallSpan"

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        tracer = find_tracer(self.tracer_provider)
        instruments = find_instruments(self.meter_provider)
        if tracer is None and instruments is None:
            return await call_next(request)
        tally = new_tally(request, instruments, custom_attributes(self, request))
        with Span(tracer, self, names.CALL_SPAN, tally.custom) as span:
            span.describe(attributes.of_call, request)
            span.quote(content.of_input, request)
            try:
                response = await call_next(request.replace(observer=RecordingObserver(span, tally)))
            except BaseException as error:
                tally.count_call(error)
                raise
            finally:
                if tally.usd is not None:
                    span.describe(dict, {names.COST: tally.usd})
            tally.count_call(response)
            span.describe(attributes.of_answer, response)
            if request.provider.operation != names.EMBEDDINGS:
                span.quote(content.of_response, response)
            return response
