from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal

from stackllm import (
    Clock,
    Handler,
    Request,
    Response,
    StackLLMError,
    Tokens,
    UnknownPriceError,
    keep_progress,
)

from ._accounting.estimate import USUAL_OUTPUT, Usage, estimate_tokens
from ._accounting.prices import NANO, Price, PriceList


@dataclass(eq=False)
class Cost:
    """Prices each attempt, for `response.cost` and for `total_cost` on responses and errors.

    `prices`, by model, take precedence over genai-prices. The dollars travel on `Tokens`, so any
    layer that adds up tokens adds up cost. It sits inside `Retry`, so that a failed attempt is
    priced, and inside `Budget`, whose estimate it uses for a count that the server didn't report.
    """

    prices: Mapping[str, Price] | None = None
    clock: Clock = field(default_factory=Clock, repr=False, kw_only=True)

    place = "Cost"

    def __post_init__(self) -> None:
        self._prices = PriceList(self.prices, self.clock, listed=True)

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        with Usage() as usage:
            try:
                response = await usage.measure(request, call_next)
            except BaseException as error:
                reply = error.response if isinstance(error, StackLLMError) else None
                if (cost := self._charge(usage, request, reply)) is not None:
                    _put_on_error(error, cost)
                raise
        cost = self._charge(usage, request, response)
        return response if cost is None else _put_on_response(response, cost)

    def _charge(self, usage: Usage, request: Request, reply: Response | None) -> Decimal | None:
        """What the attempt cost, or None if the price is unknown. It reports the charge too."""
        delivery, provider = usage.delivery, request.provider
        if not delivery.billed:
            return Decimal(0)
        used = delivery.tokens
        if not delivery.whole or used.input is None or used.output is None:
            used = usage.charge(_estimate(request))
        # A deployment or an alias has no listed price, but the reply may name the model behind it.
        for model in (provider.model, reply.model if reply else None):
            try:
                cost = Decimal(self._prices.cost(used, request, model)) / NANO
            except UnknownPriceError:
                continue
            request.observer.note(
                "cost", usd=float(cost), provider=provider.name, model=provider.model
            )
            return cost
        return None


def _estimate(request: Request) -> Tokens:
    for reservation in reversed(request.reservations):
        if estimate := getattr(reservation, "estimate", None):
            return Tokens(estimate.input, estimate.output)
    estimate = estimate_tokens(request)
    return Tokens(estimate.input, USUAL_OUTPUT if estimate.output is None else estimate.output)


def _put_on_response(response: Response, cost: Decimal) -> Response:
    changes = {"tokens": replace(response.tokens, cost=cost)}
    if response.earlier_tokens.total:  # an inner Retry's failed attempts, which `cost` includes
        changes["earlier_tokens"] = replace(response.earlier_tokens, cost=Decimal(0))
    return response.model_copy(update=changes)


def _put_on_error(error: BaseException, cost: Decimal) -> None:
    if isinstance(error, StackLLMError):
        error.total_tokens = replace(error.total_tokens, cost=cost)
        if error.response is not None:
            error.response = _put_on_response(error.response, cost)
    else:
        keep_progress(error, tokens=Tokens(cost=cost))
