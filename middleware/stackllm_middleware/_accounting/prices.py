"""What tokens cost, for `Budget` and `Cost`."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from decimal import Decimal
from typing import Any

from stackllm import Clock, Request, Tokens, UnknownPriceError

from . import listed_prices
from .rates import Rates

NANO = 10**9
"""Money is counted in billionths of a dollar, so that sums are exact."""


@dataclass(frozen=True)
class Price:
    """Dollars per million tokens, and per thousand `web_searches`.

    A rate that is left out is that of the count which includes it: `cache_write` for
    `cache_write_1h`, and otherwise `input` or `output`. Searches are then free.
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    _: KW_ONLY
    cache_write_1h: float | None = None
    audio_input: float | None = None
    audio_output: float | None = None
    image_output: float | None = None
    web_searches: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            rate = getattr(self, field.name)
            if rate is None and field.default is None:
                continue
            if not (isinstance(rate, int | float | Decimal) and 0 <= float(rate) < math.inf):
                raise ValueError(f"a Price's {field.name} must be 0 or more dollars, not {rate!r}")


def nanodollars(dollars: float | Decimal) -> int:
    return math.ceil(Decimal(str(dollars)) * NANO)


class PriceList:
    """The user's prices by model and, with `listed`, those of genai-prices for other models."""

    def __init__(self, prices: Mapping[str, Price] | None, clock: Clock, *, listed: bool) -> None:
        own = {} if prices is None else prices
        if not isinstance(own, Mapping) or not all(isinstance(p, Price) for p in own.values()):
            raise TypeError("prices maps a model to a Price(input=..., output=...)")
        self._own, self._clock, self._listed = own, clock, listed
        self._own_rates: dict[Price, Rates] = {}
        if listed:
            listed_prices.load()

    def cost(self, tokens: Tokens, request: Request, model: str | None = None) -> int:
        """In nanodollars, rounded up. `model` stands in for the request's own."""
        if not tokens.total:
            return 0
        rates = self._rates(request, model or request.provider.model)
        total = 0
        for part_model, part in tokens.parts:
            try:
                total += (self._rates(request, part_model) if part_model else rates).cost(part)
            except UnknownPriceError:  # the vendor bills these tokens, so use the request's rates
                total += rates.cost(part)
        return total + rates.cost(tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._own, self._clock, self._listed)

    def _rates(self, request: Request, model: str) -> Rates:
        batched = request.batch is not None
        if (price := self._own.get(model)) is not None:
            if price not in self._own_rates:
                given = {name: rate for name, rate in vars(price).items() if rate is not None}
                self._own_rates[price] = Rates({n: Decimal(str(r)) for n, r in given.items()})
            return self._own_rates[price].batched if batched else self._own_rates[price]
        provider, extras = request.provider, request.config.extras
        if rates := listed_prices.rates(provider, model, extras, self._clock, batched):
            return rates
        remedy = f"pass prices={{{model!r}: Price(input=..., output=...)}} to Budget"
        if listed_prices.load():
            raise UnknownPriceError(f"genai-prices has no price for {provider!r}; {remedy}")
        raise UnknownPriceError(
            f"{provider!r} has no price; pip install 'stackllm[cost]' for a price list, or {remedy}"
        )


def _restore(prices: Mapping[str, Price], clock: Clock, listed: bool) -> PriceList:
    return PriceList(prices, clock, listed=listed)
