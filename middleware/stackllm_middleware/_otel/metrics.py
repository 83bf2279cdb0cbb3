"""The four GenAI histograms, and stackllm's own metrics of cost and of the layers' work."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .._accounting.attempt import Arrivals, Attempt
from . import names
from .attributes import Attributes, Outcome, error_type, tokens_of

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
_BUCKETS = {"s": [0.01 * 2**n for n in range(14)], "{token}": [4.0**n for n in range(14)]}
"""By unit. A metric in any other unit is a counter."""

_GAPS_PER_STREAM = 16
_DECAY = 0.999
"""The mean length of a stream follows about the last thousand."""
_random = random.Random()  # not the global generator, which the application may have seeded


class GapSampler:
    """Picks the waits between chunks to record: `_GAPS_PER_STREAM` for a stream of average length.

    Every gap has the same chance, so that a long stream has its true weight in the histogram. Only
    a stream whose share would be over the `KEPT_GAPS` that it keeps has less.
    """

    def __init__(self) -> None:
        # Decaying sums. They need no lock, since a lost update only shifts the rate a little.
        self._streams = self._gaps = 0.0

    def sample(self, arrivals: Arrivals) -> list[float]:
        if not (kept := arrivals.gaps):
            return []
        gaps = arrivals.chunks - 1
        self._streams, self._gaps = self._streams * _DECAY + 1, self._gaps * _DECAY + gaps
        share = gaps * _GAPS_PER_STREAM * self._streams / self._gaps
        # Rounded at random, or a short stream's fraction of a gap would always be lost.
        return _random.sample(kept, min(len(kept), int(share + _random.random())))


class Instruments:
    """One meter's instruments, for attempts, calls, tool calls and layers' events."""

    def __init__(self, meter: Meter) -> None:
        def recorder(name: str, unit: str, description: str) -> Callable[[float, Attributes], None]:
            if unit not in _BUCKETS:
                return meter.create_counter(name, unit, description).add
            return meter.create_histogram(
                name, unit, description, explicit_bucket_boundaries_advisory=_BUCKETS[unit]
            ).record

        self.count_calls = recorder(names.CALLS_METRIC, "{call}", "Calls that have ended.")
        self.count_tool_calls = recorder(names.TOOL_CALLS_METRIC, "{call}", "Tool calls.")
        self._by_event = {
            event: recorder(names.PREFIX + metric.name, metric.unit, metric.description)
            for event, metric in _BY_EVENT.items()
        }
        self._tokens = recorder(names.TOKEN_USAGE_METRIC, "{token}", "Tokens used by a request.")
        self._duration = recorder(names.DURATION_METRIC, "s", "Duration of a request.")
        self._first = recorder(names.FIRST_CHUNK_METRIC, "s", "Wait for a stream's first chunk.")
        self._later = recorder(names.LATER_CHUNK_METRIC, "s", "Wait for each later chunk.")
        self._gaps = GapSampler()

    def record_event(self, event: str, details: Mapping[str, Any], dimensions: Attributes) -> None:
        """Measure a layer's event, if it has a metric."""
        if metric := _BY_EVENT.get(event):
            split = {names.PREFIX + k: details[k] for k in metric.split_by if details.get(k)}
            amount = details[metric.amount] if metric.amount else 1
            self._by_event[event](amount, dimensions | split)

    def record_attempt(self, target: Attributes, outcome: Outcome, attempt: Attempt) -> None:
        """Everything is recorded at the end, since only then is the answering model known."""
        response = attempt.reply
        model = response.model if response else None
        dimensions = target if model is None else target | {names.RESPONSE_MODEL: model}
        failure = (
            {names.ERROR_TYPE: error_type(outcome)} if isinstance(outcome, BaseException) else {}
        )
        self._duration(attempt.ended - attempt.started, dimensions | failure)
        tokens = tokens_of(outcome)
        output = None if target[names.OPERATION] == names.EMBEDDINGS else tokens.output
        for kind, count in (("input", tokens.input), ("output", output)):
            if count is not None:
                self._tokens(count, dimensions | {names.TOKEN_TYPE: kind})
        if attempt.arrivals and attempt.first_chunk is not None:
            self._first(attempt.first_chunk, dimensions)
            for gap in self._gaps.sample(attempt.arrivals):
                self._later(gap, dimensions)
