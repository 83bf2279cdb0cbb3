from collections.abc import Mapping
from dataclasses import dataclass, field

from stackllm import Clock

from ._accounting.attempt import Attempt
from ._accounting.meter import Metered
from ._accounting.prices import Price, PriceList


@dataclass(eq=False)
class Cost(Metered):
    """Prices each attempt, for `response.cost` and for `total_cost` on responses and errors.

    A charge that the reply states comes first, then `prices`, by model, then genai-prices. If the
    request's model has no price, it tries the model that the reply names, which prices an Azure
    deployment. Each attempt is rounded up to a billionth of a dollar.

    The dollars travel on `Tokens`, so any layer that adds up tokens adds up cost. It sits inside
    `Retry`, so that a failed attempt is priced.
    """

    prices: Mapping[str, Price] | None = None
    clock: Clock = field(default_factory=Clock, repr=False, kw_only=True)

    place = "Cost"

    def __post_init__(self) -> None:
        self._prices = PriceList(self.prices, self.clock, listed=True)

    async def _join(self, attempt: Attempt) -> None:
        attempt.prices = attempt.prices or self._prices
