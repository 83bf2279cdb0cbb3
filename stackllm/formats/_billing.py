"""What decides a request's price besides its token counts, and the parts that formats share."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from .._records.request import Request
from .._util.json import Json

REGIONAL_PREMIUM = Decimal("1.1")
"""What Claude costs when it is pinned to one region, as a multiple of its list price."""

_REASONS_BY_DEFAULT = re.compile(
    r"(^|[/.])o\d|gpt-([5-9]|\d\d)|codex|gemini-(?!1\.|2\.0)|grok-(?![12]\b)"
    r"|claude-([a-z]+-)?[5-9]|fable|mythos"
)
_REASONING_EXTRAS = ("thinking", "reasoning", "reasoning_effort", "thinkingConfig")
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


def billing(request: Request, **reported: object) -> Billing:
    """The request's own terms, less the settings that the reply has `reported` otherwise."""
    hint, given = request.config.prompt_cache, request.config.extras
    named = {name: value for name, value in reported.items() if isinstance(value, str)}
    return Billing(given | named if named else given, 1, "5m" if hint is True else hint or None)


def openai_billing(request: Request, body: Json) -> Billing:
    """For Chat Completions and Responses, and the routers that add their charge to `usage`."""
    usage = body.get("usage")
    details = member(usage, "input_tokens_details") or member(usage, "prompt_tokens_details")
    asked = member(request.config.extras, "prompt_cache_options", "ttl")
    lifetime = None if member(details, "cache_write_tokens_details") else asked
    settings = billing(request, service_tier=body.get("service_tier")).settings
    return Billing(settings, 1, lifetime, _stated_charge(usage))


def hides_reasoning(request: Request) -> bool:
    """Whether the model may be billed for reasoning that its reply omits or only summarises."""
    config = request.config
    if config.reasoning:
        return config.reasoning.effort != "none"
    for setting in filter(None, map(config.extras.get, _REASONING_EXTRAS)):
        mode = member(setting, "type") or member(setting, "effort") or setting
        return mode not in ("none", "disabled")
    return bool(_REASONS_BY_DEFAULT.search(request.provider.model.lower()))


def member(value: Any, *path: str) -> Any:
    """The value at `path` in nested objects, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _stated_charge(usage: object) -> Decimal | None:
    if (ticks := _amount(member(usage, "cost_in_usd_ticks"))) is not None:  # xAI
        return ticks / _TICKS_PER_DOLLAR
    charge = _amount(member(usage, "cost"))  # OpenRouter
    if charge is None:
        return _amount(member(usage, "cost", "total_cost"))  # Perplexity
    if member(usage, "is_byok"):  # `cost` is then the router's fee, and the vendor bills the rest
        upstream = _amount(member(usage, "cost_details", "upstream_inference_cost"))
        return None if upstream is None else charge + upstream
    return charge


def _amount(value: object) -> Decimal | None:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return Decimal(str(value))
    return None
