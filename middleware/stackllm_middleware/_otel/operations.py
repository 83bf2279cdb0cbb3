"""stackllm's own metrics: what calls cost, and what the layers had to do for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from . import names
from .attributes import Attributes

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter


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
