"""The four GenAI histograms, and stackllm's own metrics of cost and of the layers' work."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .._accounting.attempt import Attempt
from . import names
from .attributes import Attributes, Outcome, error_type, tokens_of

if TYPE_CHECKING:
    from opentelemetry.metrics import Histogram, Meter


class _Metric(NamedTuple):
    name: str
    unit: str
    description: str
    split_by: tuple[str, ...] = ()
    """The event's details that become attributes. Each must have few distinct values."""
    amount: str | None = None
    """The detail that holds the measurement. Without one, the metric counts events."""


_WHO = ("provider", "model")
_BY_EVENT = {
    "retry": _Metric("retries", "{retry}", "Attempts that were repeated.", ("category",)),
    "fallback": _Metric("fallbacks", "{fallback}", "Moves to a backup.", ("category",)),
    "rebalance": _Metric("rebalances", "{move}", "Moves to another member.", ("category",)),
    "reask": _Metric("reasks", "{reask}", "Invalid answers that were asked for again."),
    "compact": _Metric("compactions", "{cut}", "Times that a history was cut."),
    "cache_hit": _Metric("cache.hits", "{hit}", "Turns that the cache answered."),
    "refused": _Metric("refusals", "{refusal}", "Requests that a layer didn't send.", ("limit",)),
    "circuit_opened": _Metric("circuits.opened", "{circuit}", "Circuits that opened.", _WHO),
    "store_unavailable": _Metric("store.outages", "{failure}", "Failed store operations."),
    "queued": _Metric("queue.duration", "s", "Time spent queued.", ("limit",), "seconds"),
    "cost": _Metric("cost.usd", "{USD}", "Dollars spent.", _WHO, "usd"),
}
EVENTS_WITH_AN_AMOUNT = frozenset(event for event, metric in _BY_EVENT.items() if metric.amount)
SECONDS_BUCKETS = [0.01 * 2**n for n in range(14)]


class Operations:
    """One meter's instruments for calls, tool calls and layers' events."""

    def __init__(self, meter: Meter) -> None:
        self.calls = meter.create_counter(names.CALLS_METRIC, "{call}", "Calls that have ended.")
        self.tool_calls = meter.create_counter(names.TOOL_CALLS_METRIC, "{call}", "Tool calls.")
        self._recorders = {event: _recorder(meter, metric) for event, metric in _BY_EVENT.items()}

    def record(self, event: str, details: Mapping[str, Any], dimensions: Attributes) -> None:
        """Measure a layer's event, if it has a metric."""
        if metric := _BY_EVENT.get(event):
            split = {names.PREFIX + k: details[k] for k in metric.split_by if details.get(k)}
            amount = details[metric.amount] if metric.amount else 1
            self._recorders[event](amount, dimensions | split)


def _recorder(meter: Meter, metric: _Metric) -> Callable[[float, Attributes], None]:
    described = (names.PREFIX + metric.name, metric.unit, metric.description)
    if metric.unit != "s":
        return meter.create_counter(*described).add
    return meter.create_histogram(
        *described, explicit_bucket_boundaries_advisory=SECONDS_BUCKETS
    ).record


_BUCKETS = {"s": SECONDS_BUCKETS, "{token}": [4.0**n for n in range(14)]}


class Instruments:
    def __init__(self, meter: Meter) -> None:
        def histogram(name: str, unit: str, description: str) -> Histogram:
            return meter.create_histogram(
                name, unit, description, explicit_bucket_boundaries_advisory=_BUCKETS[unit]
            )

        self.operations = Operations(meter)
        self._tokens = histogram(names.TOKEN_USAGE_METRIC, "{token}", "Tokens used by a request.")
        self._duration = histogram(names.DURATION_METRIC, "s", "Duration of a request.")
        self._first = histogram(names.FIRST_CHUNK_METRIC, "s", "Wait for a stream's first chunk.")
        self._later = histogram(names.LATER_CHUNK_METRIC, "s", "Wait for each later chunk.")

    def record(self, target: Attributes, outcome: Outcome, attempt: Attempt) -> None:
        """Everything is recorded at the end, since only then is the answering model known."""
        response = attempt.reply
        model = response.model if response else None
        dimensions = target if model is None else target | {names.RESPONSE_MODEL: model}
        failure = (
            {names.ERROR_TYPE: error_type(outcome)} if isinstance(outcome, BaseException) else {}
        )
        self._duration.record(attempt.ended - attempt.started, dimensions | failure)
        tokens = tokens_of(outcome)
        output = None if target[names.OPERATION] == names.EMBEDDINGS else tokens.output
        for kind, count in (("input", tokens.input), ("output", output)):
            if count is not None:
                self._tokens.record(count, dimensions | {names.TOKEN_TYPE: kind})
        if attempt.arrivals and attempt.first_chunk is not None:
            self._first.record(attempt.first_chunk, dimensions)
            for gap in attempt.arrivals.gaps:
                self._later.record(gap, dimensions)
