from dataclasses import dataclass

from opentelemetry import trace

from stackllm import Handler, Request, Response


@dataclass(frozen=True)
class CallSpan:
    """One parent span for the whole call. It is outermost, so that every attempt is under it."""

    place = "CallSpan"

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        with trace.get_tracer("stackllm").start_as_current_span("stackllm.call"):
            return await call_next(request)
