"""Rates from genai-prices. Each model is looked up once, since `calc_price` is slow."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from stackllm import Clock, ProviderLike

from .rates import BATCH_SHARE, Rates

if TYPE_CHECKING:
    from genai_prices.data_snapshot import DataSnapshot
    from genai_prices.types import ModelInfo, ModelPrice

_PRICE_KEYS = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cache_read": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
    "audio_input": "input_audio_mtok",
    "reasoning": "output_reasoning_mtok",
    "audio_output": "output_audio_mtok",
    "image_output": "output_image_mtok",
    "web_searches": "web_searches_kcount",
    "requests": "requests_kcount",
}
_MAX_LISTINGS = 4096
_BATCH = {"processing": "batch"}


class _Listing:
    """A model's entry in one snapshot of the list, which `UpdatePrices` may replace."""

    def __init__(self, snapshot: DataSnapshot, model: ModelInfo | None, own_seller: bool) -> None:
        self.snapshot = snapshot
        self._model = model
        # As in calc_price, a reseller's listing doesn't inherit the maker's service tiers.
        variants = (model.price_variants or ()) if model and own_seller else ()
        self._conditions = {condition for variant in variants for condition in variant.when.items()}
        self._rates: dict[tuple[tuple[str, str], ...], tuple[int, Rates | None]] = {}

    def rates(self, settings: Mapping[str, Any], clock: Clock) -> Rates | None:
        if self._model is None:
            return None
        met = [c for c in self._conditions if settings.get(c[0]) == c[1]] if settings else ()
        variant = tuple(met)
        # Prices change on a date or at a time of day, and so never within a second.
        second = int(clock.time())
        known = self._rates.get(variant)
        if known is None or known[0] != second:
            price = self._model.get_prices(datetime.fromtimestamp(second, UTC), dict(variant))
            known = self._rates[variant] = second, _rates_of(price)
        return known[1]

    def batch_rates(self, settings: Mapping[str, Any], clock: Clock) -> Rates | None:
        if _BATCH.items() <= self._conditions:
            return self.rates({**settings, **_BATCH}, clock)
        live = self.rates(settings, clock)
        return live and live.times(BATCH_SHARE)


_Seller = tuple[str, str | None, str]
_sellers: WeakKeyDictionary[ProviderLike, _Seller] = WeakKeyDictionary()
_listings: dict[tuple[str, _Seller], _Listing] = {}


def load() -> bool:
    """Read the list now, or the first call would stall the event loop. False if not installed."""
    try:
        from genai_prices.data_snapshot import get_snapshot
    except ImportError:
        return False
    get_snapshot()
    return True


def rates(
    provider: ProviderLike,
    model: str,
    settings: Mapping[str, Any],
    clock: Clock,
    batched: bool = False,
) -> Rates | None:
    """None if the model isn't listed. `settings` may choose a variant, as `service_tier` does."""
    if (module := sys.modules.get("genai_prices.data_snapshot")) is None:
        return None
    snapshot = module.get_snapshot()
    if (seller := _sellers.get(provider)) is None:
        seller = _sellers[provider] = (provider.base_url, provider.price_list, provider.vendor)
    key = (model, seller)
    listing = _listings.get(key)
    if listing is None or listing.snapshot is not snapshot:
        if len(_listings) >= _MAX_LISTINGS:
            _listings.clear()
        listing = _listings[key] = _look_up(snapshot, provider, model)
    return listing.batch_rates(settings, clock) if batched else listing.rates(settings, clock)


def _look_up(snapshot: DataSnapshot, provider: ProviderLike, model: str) -> _Listing:
    try:
        seller = provider.price_list or snapshot.find_provider(None, None, provider.base_url).id
    except LookupError:  # a gateway, or a server of the user's own
        seller = provider.vendor
    # A resource name, such as models/gemini-2.5-flash or an ARN, ends in the model's own name.
    is_resource = "models/" in model or model.startswith("arn:")
    for name in (model, model.rpartition("/")[2]) if is_resource else (model,):
        with suppress(LookupError):
            listed, found = snapshot.find_provider_model(name, None, seller, None)
            return _Listing(snapshot, found, any(found is each for each in listed.models))
    return _Listing(snapshot, None, False)


def _rates_of(price: ModelPrice) -> Rates | None:
    rates = {name: getattr(price, key, None) for name, key in _PRICE_KEYS.items()}
    listed = {name: rate for name, rate in rates.items() if rate is not None}
    if not (rates["input"] or rates["output"] or rates["requests"]):
        return None  # the list has models with no rates at all, which mustn't pass for free

    def above(input: int) -> dict[str, Decimal]:
        return {name: _tier_price(rate, input) for name, rate in listed.items()}

    starts = {tier.start for rate in listed.values() for tier in getattr(rate, "tiers", ())}
    return Rates(above(-1), [(start, Rates(above(start))) for start in sorted(starts)])


def _tier_price(rate: Any, start: int) -> Decimal:
    """The price in the tier that begins at `start`. `rate` is a `Decimal` or `TieredPrices`."""
    if isinstance(rate, Decimal):
        return rate
    reached: list[Decimal] = [rate.base, *(t.price for t in rate.tiers if t.start <= start)]
    return reached[-1]
