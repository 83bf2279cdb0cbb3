"""One model's rates at one time, and the arithmetic of a bill."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cached_property

from stackllm import Tokens

_INCLUDED_IN = {
    "input": None,
    "output": None,
    "cache_read": "input",
    "cache_write": "input",
    "cache_write_1h": "cache_write",
    "audio_input": "input",
    "reasoning": "output",
    "audio_output": "output",
    "image_output": "output",
    "web_searches": None,
}
"""For each count of `Tokens`, the count that includes it and supplies its default rate."""
_PER_THOUSAND = ("web_searches", "requests")
_SCALE = 10**9
"""Rates are held as integers, in billionths of a nanodollar for each token."""


class Rates:
    """`dollars` is by count of `Tokens`, per million; for searches and `requests`, per thousand.

    `tiers` holds other rates, in rising order of the input above which they apply to every token.
    """

    def __init__(
        self, dollars: Mapping[str, Decimal], tiers: Sequence[tuple[int, "Rates"]] = ()
    ) -> None:
        each = {
            name: int(rate * _SCALE * (10**6 if name in _PER_THOUSAND else 10**3))
            for name, rate in dollars.items()
        }
        # An included count has been charged at the wider rate, so it adds only the difference.
        self._surcharges: list[tuple[str, int]] = []
        for name, wider in _INCLUDED_IN.items():
            base = each[wider] if wider else 0
            if surcharge := each.setdefault(name, base) - base:
                self._surcharges.append((name, surcharge))
        self._per_request = each.get("requests", 0)
        self._dollars, self._tiers = dollars, tiers[::-1]

    @cached_property
    def batched(self) -> "Rates":
        """The rates in a batch, where none are listed: tokens cost half, and searches the same."""
        dollars = {n: r if n in _PER_THOUSAND else r / 2 for n, r in self._dollars.items()}
        return Rates(dollars, [(start, tier.batched) for start, tier in reversed(self._tiers)])

    def cost(self, tokens: Tokens) -> int:
        """Nanodollars, rounded up, for all of `tokens` but its separately priced `parts`."""
        counts = vars(tokens) if not tokens.parts else _less_parts(tokens)
        cached = counts["cache_read"] + counts["cache_write"]
        if cached > (counts["input"] or 0):  # a server that leaves the cache out of its input
            counts = counts | {"input": cached}
        rates = self
        for start, tier in self._tiers:
            if (counts["input"] or 0) > start:
                rates = tier
                break
        total = rates._per_request
        for name, surcharge in rates._surcharges:
            total += (counts.get(name) or 0) * surcharge
        return max(0, -(-total // _SCALE))


def _less_parts(tokens: Tokens) -> dict[str, int]:
    def count(of: Tokens, name: str) -> int:
        return getattr(of, name) or 0

    return {
        name: max(0, count(tokens, name) - sum(count(part, name) for _, part in tokens.parts))
        for name in _INCLUDED_IN
    }
