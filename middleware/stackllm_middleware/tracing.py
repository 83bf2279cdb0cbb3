from dataclasses import dataclass

from opentelemetry import trace

from stackllm import Handler, Request, Response


@dataclass(frozen=True)
class Tracing:
    """A client span per attempt. It is innermost, so that it times the provider alone."""

    place = "Tracing"

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        name = f"{request.provider.operation} {request.provider.model}"
        with trace.get_tracer("stackllm").start_as_current_span(name, kind=trace.SpanKind.CLIENT):
            return await call_next(request)
