"""The four GenAI histograms."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from . import names
from .attributes import Attributes, Outcome, error_type, response_of, tokens_of
from .operations import SECONDS_BUCKETS, Operations

if TYPE_CHECKING:
    from opentelemetry.metrics import Histogram, Meter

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

    def record(
        self, target: Attributes, outcome: Outcome, seconds: float, arrivals: Sequence[float]
    ) -> None:
        """Everything is recorded at the end, since only then is the answering model known."""
        response = response_of(outcome)
        model = response.model if response else None
        dimensions = target if model is None else target | {names.RESPONSE_MODEL: model}
        failure = {names.ERROR_TYPE: error_type(outcome)} if outcome is not response else {}
        self._duration.record(seconds, dimensions | failure)
        tokens = tokens_of(outcome)
        output = None if target[names.OPERATION] == names.EMBEDDINGS else tokens.output
        for kind, count in (("input", tokens.input), ("output", output)):
            if count is not None:
                self._tokens.record(count, dimensions | {names.TOKEN_TYPE: kind})
        if arrivals:
            self._first.record(arrivals[0], dimensions)
        for earlier, later in pairwise(arrivals):
            self._later.record(later - earlier, dimensions)
