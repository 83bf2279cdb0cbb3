"""What decides a request's price besides its token counts, and the parts that formats share."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from .._records.request import Request
from .._util.json import Json
from ._families import family_of

REGIONAL_PREMIUM = Decimal("1.1")
"""What Claude costs when it is pinned to one region, as a multiple of its list price."""

_REASONING_EXTRAS = ("thinking", "reasoning", "reasoning_effort", "thinkingConfig")
_DETAILS = ("input_tokens_details", "prompt_tokens_details")
_TICKS_PER_DOLLAR = 10**10


class Billing(NamedTuple):
    """The terms on which a request was served: the reply's where it names them, else its own."""

    settings: Mapping[str, Any]
    """What selects a variant of the listed price, such as `service_tier` or `speed`."""
    multiplier: Decimal | int = 1
    """A premium on all token rates."""
    cache_lifetime: str | None = None
    """How long the request asks the prompt to be cached, unless the reply itemises its writes."""
    usd: Decimal | None = None
    """The charge that the reply states."""


def billing(request: Request, reported: object = None, *names: str) -> Billing:
    """The request's own terms, but for any of `names` that the reply has in `reported`."""
    hint, settings = request.config.prompt_cache, request.config.extras
    if isinstance(reported, dict):
        for name in names:
            if isinstance(value := reported.get(name), str):
                settings = settings | {name: value}
    return Billing(settings, 1, "5m" if hint is True else hint or None)


def openai_billing(request: Request, body: Json) -> Billing:
    """For Chat Completions and Responses, and the routers that add their charge to `usage`."""
    settings, usage = billing(request, body, "service_tier").settings, body.get("usage")
    lifetime = member(settings, "prompt_cache_options", "ttl")
    if lifetime and any(member(usage, name, "cache_write_tokens_details") for name in _DETAILS):
        lifetime = None
    return Billing(
        settings, 1, lifetime, _stated_charge(usage) if isinstance(usage, dict) else None
    )


def hides_reasoning(request: Request) -> bool:
    """Whether the model may be billed for reasoning that its reply omits or only summarises."""
    config = request.config
    if config.reasoning:
        return config.reasoning.effort != "none"
    for setting in filter(None, map(config.extras.get, _REASONING_EXTRAS)):
        mode = member(setting, "type") or member(setting, "effort") or setting
        return mode not in ("none", "disabled")
    return family_of(request).reasons_unasked


def member(value: Any, *path: str) -> Any:
    """The value at `path` in nested objects, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _stated_charge(usage: Json) -> Decimal | None:
    if "cost" not in usage:
        ticks = _amount(usage.get("cost_in_usd_ticks"))  # xAI
        return ticks and ticks / _TICKS_PER_DOLLAR
    charge = _amount(usage["cost"])  # OpenRouter
    if charge is None:
        return _amount(member(usage, "cost", "total_cost"))  # Perplexity
    if usage.get("is_byok"):  # `cost` is then the router's fee, and the vendor bills the rest
        upstream = _amount(member(usage, "cost_details", "upstream_inference_cost"))
        return None if upstream is None else charge + upstream
    return charge


def _amount(value: object) -> Decimal | None:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return Decimal(str(value))
    return None
