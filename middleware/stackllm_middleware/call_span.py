from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from stackllm import Handler, Request, Response

from ._otel import attributes, names
from ._otel.backend import find_tracer
from ._otel.capture import Capture
from ._otel.observer import observed
from ._otel.span import Span

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider


@dataclass(frozen=True, kw_only=True)
class CallSpan(Capture):
    """One parent span for the whole call. It is outermost, so that every attempt is under it.

    The other layers' events go on it, and tool spans use its provider and its content settings,
    which mean what they do for `Tracing`. It has no token counts, so that none is counted twice.
    """

    tracer_provider: TracerProvider | None = None

    place = "CallSpan"

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        tracer = find_tracer(self.tracer_provider)
        if tracer is None:
            return await call_next(request)
        with Span(tracer, self, names.CALL_SPAN) as span:
            span.describe(attributes.of_call, request)
            response = await call_next(observed(request, span))
            span.describe(attributes.of_answer, response)
            return response
