"""What tokens cost."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

from stackllm import Provider, Tokens, UnknownPriceError

NANO = 10**9
"""Money is counted in billionths of a dollar, so that sums are exact."""


@dataclass(frozen=True)
class Price:
    """Dollars per million tokens. Cache reads and writes cost as input does unless given."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for name, rate in vars(self).items():
            unset = rate is None and name.startswith("cache")
            if not unset and not (isinstance(rate, int | float) and 0 <= rate < math.inf):
                raise ValueError(f"a Price's {name} must be 0 or more dollars, not {rate!r}")


def nanodollars(dollars: float | Decimal) -> int:
    return math.ceil(Decimal(str(dollars)) * NANO)


def load_price_list() -> None:
    """Do now what would otherwise stall the event loop at the first call."""
    with suppress(ImportError):
        from genai_prices.data_snapshot import get_snapshot

        get_snapshot()


def cost(tokens: Tokens, provider: Provider, prices: Mapping[str, Price]) -> int:
    """In nanodollars, by the user's price for the model or else the listed one."""
    read, written = tokens.cache_read, tokens.cache_write
    fresh, output = max(0, (tokens.input or 0) - read - written), tokens.output or 0
    if (price := prices.get(provider.model)) is None:
        return nanodollars(_listed(provider, fresh + read + written, output, read, written))
    rates = (price.input, price.output, price.cache_read, price.cache_write)
    millionths = sum(
        count * Decimal(str(price.input if rate is None else rate))
        for count, rate in zip((fresh, output, read, written), rates, strict=True)
    )
    return nanodollars(Decimal(millionths) / 1_000_000)


def _listed(provider: Provider, input: int, output: int, read: int, written: int) -> Decimal:
    remedy = f"pass prices={{{provider.model!r}: Price(input=..., output=...)}} to Budget"
    try:
        from genai_prices import Usage, calc_price
        from genai_prices.data_snapshot import get_snapshot
    except ImportError:
        raise UnknownPriceError(
            f"{provider!r} has no price; pip install 'stackllm[cost]' for a price list, or {remedy}"
        ) from None
    try:
        seller = get_snapshot().find_provider(None, None, provider.base_url).id
    except LookupError:  # a gateway, or a server of the user's own
        seller = provider.vendor
    usage = Usage(
        input_tokens=input, output_tokens=output, cache_read_tokens=read, cache_write_tokens=written
    )
    with suppress(LookupError):
        # The list has models with no rates at all, which mustn't pass for free.
        if total := calc_price(usage, provider.model, provider_id=seller).total_price:
            return total
    raise UnknownPriceError(f"genai-prices has no price for {provider!r}; {remedy}")
