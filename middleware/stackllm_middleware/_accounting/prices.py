"""What tokens cost, for `Budget` and `Cost`."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from decimal import Decimal
from functools import lru_cache
from typing import Any

from stackllm import Clock, ProviderLike, Request, Response, Tokens, UnknownPriceError

from . import listed_prices
from .rates import BATCH_SHARE, Rates

NANO = 10**9
"""Money is counted in billionths of a dollar, so that sums are exact."""
_USUAL = Rates(
    {
        "input": Decimal(4),
        "output": Decimal(4),
        "cache_write": Decimal(5),
        "cache_write_1h": Decimal(8),
    }
)
"""The proportions that stand in for the list, under a user's price for a model that isn't in it."""


@dataclass(frozen=True)
class Price:
    """Dollars per million tokens, and per thousand `web_searches`.

    A rate that is left out comes from the price list, in proportion to the rates given, and so do
    the surcharges for service tiers and long contexts. For a model that isn't listed, a cache write
    costs 1.25 times `input`, 2 times for an hour and 2.5 times for 12; searches cost $10; and the
    rest cost what `input` or `output` does. `Price(0, 0)` is a free model.
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    _: KW_ONLY
    cache_write_1h: float | None = None
    cache_write_12h: float | None = None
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
        if listed:
            listed_prices.load()

    def cost(self, tokens: Tokens, request: Request, reply: Response | None = None) -> int:
        """In nanodollars, rounded up, on the terms that `reply` states, or else the request's."""
        body = reply.raw if reply and isinstance(reply.raw, dict) else {}
        settings, multiplier, lifetime, usd = request.provider.codec.billing(request, body)
        stated = 0
        if reply and usd is not None and reply.finish_reason != "error":
            stated, tokens = nanodollars(usd), reply.earlier_tokens
        if lifetime and tokens.cache_write:
            tokens = _written(tokens, tokens.cache_write, lifetime)
        served_by = reply.model if reply else None
        return stated + self._price(tokens, request, settings, multiplier, served_by)

    def most(self, tokens: Tokens, request: Request) -> int:
        """What to reserve for `tokens`. If the request asks for caching, all may be written."""
        settings, multiplier, lifetime, _ = request.provider.codec.billing(request, {})
        if lifetime:
            tokens = _written(tokens, (tokens.input or 0) - tokens.audio_input, lifetime)
        return self._price(tokens, request, settings, multiplier, None)

    def agrees_with(self, other: "PriceList") -> bool:
        return self._own == other._own and type(self._clock) is type(other._clock)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._own, self._clock, self._listed)

    def _price(
        self,
        tokens: Tokens,
        request: Request,
        settings: Mapping[str, Any],
        multiplier: Decimal | int,
        served_by: str | None,
    ) -> int:
        if not (tokens.input or tokens.output):
            return 0
        provider = request.provider
        rates = self._rates(request, provider.model, settings)
        # A deployment or an alias has no listed price, but the reply may name the model behind it.
        if rates is None and not (
            served_by and (rates := self._rates(request, served_by, settings))
        ):
            raise _unknown(provider)
        premium = multiplier * provider.host.premium(provider)
        total = rates.times(premium).cost(tokens)
        for model, part in tokens.parts:  # billed even if unpriced, so the request's rates stand in
            own = self._rates(request, model, settings) if model else None
            total += (own or rates).times(premium).cost(part)
        return total

    def _rates(self, request: Request, model: str, settings: Mapping[str, Any]) -> Rates | None:
        provider, batched = request.provider, request.batch is not None
        listed = listed_prices.rates(provider, model, settings, self._clock, batched)
        if (price := self._own.get(model)) is None:
            return listed
        standard = listed_prices.rates(provider, model, {}, self._clock)
        if listed is None or standard is None:
            listed, standard = _USUAL.times(BATCH_SHARE) if batched else _USUAL, _USUAL
        return _own_rates(price, listed, standard)


@lru_cache(maxsize=256)
def _own_rates(price: Price, listed: Rates, standard: Rates) -> Rates:
    given = {name: Decimal(str(rate)) for name, rate in vars(price).items() if rate is not None}
    if not (price.input or price.output):  # a free model, which may share a listed one's name
        return Rates({"web_searches": Decimal(0), **given})
    return listed.rebased(given, standard)


def _written(tokens: Tokens, count: int, lifetime: str) -> Tokens:
    """`tokens`, with `count` of the input written to the cache for `lifetime`."""
    hour, half_day = count * (lifetime == "1h"), count * (lifetime == "12h")
    return replace(tokens, cache_write=count, cache_write_1h=hour, cache_write_12h=half_day)


def _unknown(provider: ProviderLike) -> UnknownPriceError:
    remedy = f"pass prices={{{provider.model!r}: Price(input=..., output=...)}} to Budget"
    if listed_prices.load():
        return UnknownPriceError(f"genai-prices has no price for {provider!r}; {remedy}")
    return UnknownPriceError(
        f"{provider!r} has no price; pip install 'stackllm[cost]' for a price list, or {remedy}"
    )


def _restore(prices: Mapping[str, Price], clock: Clock, listed: bool) -> PriceList:
    return PriceList(prices, clock, listed=listed)
