"""One model's rates at one time, and the arithmetic of a bill."""

from collections.abc import Mapping, Sequence
from decimal import Decimal

from stackllm import Tokens

_INCLUDED_IN = {
    "input": None,
    "output": None,
    "cache_read": "input",
    "cache_write": "input",
    "cache_write_1h": "cache_write",
    "cache_write_12h": "cache_write",
    "audio_input": "input",
    "reasoning": "output",
    "audio_output": "output",
    "image_output": "output",
    "web_searches": None,
}
"""For each count of `Tokens`, the count that includes it and supplies its default rate."""
_PER_THOUSAND = ("web_searches", "requests")
BATCH_SHARE = Decimal("0.5")
"""What tokens cost in a batch, where the list doesn't say."""
_FOR_12_HOURS = Decimal("2.5")
"""OpenAI's models charge 2 or 2.5 times their input rate, and a budget needs the higher."""
_SEARCHES = Decimal(10)
"""What Anthropic and OpenAI charge for a thousand searches."""
_SCALE = 10**9
"""Rates are held as integers, in billionths of a nanodollar for each token."""


class Rates:
    """`dollars` is by count of `Tokens`, per million; for searches and `requests`, per thousand.

    `tiers` holds other rates, in rising order of the input above which they apply to every token.
    """

    def __init__(
        self, dollars: Mapping[str, Decimal], tiers: Sequence[tuple[int, "Rates"]] = ()
    ) -> None:
        # The list has no rate for a 12-hour write, and lacks some models' fee for a search.
        kept = dollars.get("input", Decimal(0)) * _FOR_12_HOURS
        dollars = {"cache_write_12h": kept, "web_searches": _SEARCHES, **dollars}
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
        self._multiples: dict[Decimal | int, Rates] = {}

    def times(self, factor: Decimal | int) -> "Rates":
        """These rates with those for tokens multiplied, as in a batch or a dearer region."""
        if factor == 1:
            return self
        if factor not in self._multiples:
            dollars = {n: r if n in _PER_THOUSAND else r * factor for n, r in self._dollars.items()}
            tiers = [(start, tier.times(factor)) for start, tier in reversed(self._tiers)]
            self._multiples[factor] = Rates(dollars, tiers)
        return self._multiples[factor]

    def rebased(self, own: Mapping[str, Decimal], standard: "Rates") -> "Rates":
        """These listed rates, for a user whose `own` rates take the place of the `standard` ones.

        Each rate keeps its proportion to the nearest one that the user gave. So a tier, a batch or
        a cache write costs the usual multiple of the user's price.
        """
        dollars = {name: rate for name, rate in self._dollars.items() if name in _PER_THOUSAND}
        for name in _INCLUDED_IN:
            given: str | None = name
            while given and given not in own:
                given = _INCLUDED_IN[given]
            if given:
                listed = standard._rate(given)
                dollars[name] = own[given] * self._rate(name) / listed if listed else own[given]
        tiers = [(start, tier.rebased(own, standard)) for start, tier in reversed(self._tiers)]
        return Rates(dollars, tiers)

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

    def _rate(self, name: str) -> Decimal:
        if name in self._dollars:
            return self._dollars[name]
        return self._rate(wider) if (wider := _INCLUDED_IN[name]) else Decimal(0)


def _less_parts(tokens: Tokens) -> dict[str, int]:
    def count(of: Tokens, name: str) -> int:
        return getattr(of, name) or 0

    return {
        name: max(0, count(tokens, name) - sum(count(part, name) for _, part in tokens.parts))
        for name in _INCLUDED_IN
    }
