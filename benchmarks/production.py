"""Each client as it runs in production: with spans and metrics, limits, a timeout and a fallback.

The OpenTelemetry SDK records and exports nothing, no content is captured, and no limit is reached.
"""

from functools import cache, partial
from typing import Any

from .workloads import KEY, MODEL

BACKUP = "claude-haiku-4-5"
_REQUESTS, _TOKENS, _DOLLARS, _SECONDS = 10**7, 10**10, 10**6, 60
spans_ended = 0


@cache
def telemetry() -> dict[str, Any]:
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    class Counter(SpanProcessor):
        def on_end(self, span: object) -> None:
            global spans_ended
            spans_ended += 1

    tracers = TracerProvider()
    tracers.add_span_processor(Counter())
    return {"tracer_provider": tracers, "meter_provider": MeterProvider([InMemoryMetricReader()])}


def stackllm_layers(provider: Any) -> Any:
    from stackllm import middleware

    limit = middleware.RateLimit(requests_per_minute=_REQUESTS, tokens_per_minute=_TOKENS)
    return (
        middleware.default_layers(**telemetry())
        .replace(limit)
        .add(middleware.Budget(usd=_DOLLARS))
        .add(middleware.Timeout(_SECONDS))
        .add(middleware.Fallback(provider.replace(model=BACKUP)))
        .add(middleware.CircuitBreaker())
    )


def litellm_router(url: str) -> Any:
    """The router's `acompletion`. Its cooldowns, which are on by default, are its breaker."""
    import litellm
    from litellm.integrations.opentelemetry import OpenTelemetry, OpenTelemetryConfig

    config = OpenTelemetryConfig(enable_metrics=True, capture_message_content="NO_CONTENT")
    litellm.callbacks = [OpenTelemetry(config, **telemetry())]
    shared = {"api_key": KEY, "api_base": url, "rpm": _REQUESTS, "tpm": _TOKENS}
    router = litellm.Router(
        [
            {"model_name": model, "litellm_params": {"model": f"anthropic/{model}", **shared}}
            for model in (MODEL, BACKUP)
        ],
        fallbacks=[{MODEL: [BACKUP]}],
        timeout=_SECONDS,
        optional_pre_call_checks=["enforce_model_rate_limits"],
        provider_budget_config={"anthropic": {"budget_limit": _DOLLARS, "time_period": "1d"}},
    )
    return partial(router.acompletion, MODEL)


def pydantic_ai_model(model: Any, backup: Any) -> Any:
    """Its direct API has no rate limit, budget or breaker, so it does less than the other two."""
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.instrumented import InstrumentationSettings, InstrumentedModel

    settings = InstrumentationSettings(include_content=False, **telemetry())
    return InstrumentedModel(FallbackModel(model, backup), settings)
