import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stackllm import (
    BudgetExceededError,
    Clock,
    Handler,
    InvalidRequestError,
    Provider,
    Request,
    Response,
    Tokens,
)

from ._accounting.ledger import Ledger, OnStoreError, Reservation
from ._accounting.metering import USUAL_OUTPUT, Estimate, Usage, estimated
from ._accounting.prices import NANO, Price, cost, load_price_list, nanodollars
from ._shared.settings import require_positive
from ._shared.tenant import EVERYONE, Key, check_key, digest, tenant_of
from .stores import Entry, Shortfall, Store, open_store


@dataclass(kw_only=True, eq=False)
class Budget:
    """Caps the `tokens` or `usd` that each tenant spends on all providers, ever or per `period`.

    A call reserves its estimate, is refused if that doesn't fit, and settles on what it used.
    `prices`, by model, go before those of genai-prices. It sits inside `Retry` and `Cache`, so that
    every attempt is charged and no hit is, and outside `RateLimit`, so that a refusal is prompt.
    """

    tokens: int | None = None
    usd: float | None = None
    period: float | None = None
    """Seconds, counted from the epoch: 86,400 starts afresh at midnight UTC."""
    key: Key | None = None
    store: Store | str | None = None
    prices: Mapping[str, Price] | None = None
    estimate: Estimate | None = None
    on_store_error: OnStoreError = field(default="refuse", repr=False)
    lease: float = field(default=30.0, repr=False)
    clock: Clock = field(default_factory=Clock, repr=False)

    place = "Budget"

    def __post_init__(self) -> None:
        require_positive(self, "lease", optional=["tokens", "usd", "period"])
        check_key(self, self.key)
        if math.inf in (self.tokens, self.usd, self.period) or not (self.tokens or self.usd):
            raise ValueError("Budget needs a finite cap, such as tokens=1_000_000 or usd=5")
        if not all(isinstance(price, Price) for price in (self.prices or {}).values()):
            raise TypeError("prices maps a model to a Price(input=..., output=...)")
        self._caps = {"tokens": int(self.tokens)} if self.tokens else {}
        if self.usd:
            self._caps["usd"] = nanodollars(self.usd)
            load_price_list()
        self.store = None if self.store is None else open_store(self.store)
        self._ledger = Ledger(self.store, self.clock, self.lease, self.on_store_error)

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        with Usage() as usage:
            period, ends = self._period()
            meters = self._meters(tenant_of(request, self.key), period)
            reservation, reserved = Reservation(self._ledger, request.observer), Tokens()
            try:
                reserved = await self._reserve(reservation, meters, request, ends)
                return await usage.measure(request, call_next)
            finally:
                spent = self._amounts(meters, usage.charge(reserved), request.provider)
                await reservation.settle(
                    [Entry(meter, reservation.id, n, ends, "spent") for meter, n in spent.items()]
                )

    async def remaining(self, key: object = None) -> dict[str, float]:
        """The `tokens` and `usd` that the tenant `key` has neither spent nor reserved."""
        meters = self._meters(digest(key) if self.key else EVERYONE, self._period()[0])
        left = zip(self._caps, await self._ledger.remaining(meters), strict=True)
        return {unit: amount / NANO if unit == "usd" else amount for unit, amount in left}

    async def aclose(self) -> None:
        await self._ledger.aclose()

    def __getstate__(self) -> dict[str, Any]:
        self._ledger.require_shared(self)
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self.usd:
            load_price_list()

    def _period(self) -> tuple[str, float]:
        """The current period's name, and its end."""
        if self.period is None:
            return "ever", math.inf
        number = int(self.clock.time() // self.period)
        return f"{self.period:.15g}x{number}", (number + 1) * self.period

    def _meters(self, tenant: str | None, period: str) -> dict[str, int]:
        if tenant is None:
            raise InvalidRequestError(
                "Budget's key is missing, so there is nobody to charge; "
                "pass what its key function reads, as in context={'tenant': ...}"
            )
        return {f"budget:{unit}:{period}:{tenant}": cap for unit, cap in self._caps.items()}

    def _amounts(
        self, meters: Mapping[str, int], used: Tokens, provider: Provider
    ) -> dict[str, int]:
        money = cost(used, provider, self.prices or {}) if self.usd and used.total else 0
        return {meter: money if _is_money(meter) else used.total for meter in meters}

    async def _reserve(
        self, reservation: Reservation, meters: Mapping[str, int], request: Request, ends: float
    ) -> Tokens:
        input, output = estimated(request, self.estimate)
        # With no max_tokens the reply's size is our guess, which alone mustn't get a call refused.
        for guess in (output,) if output is not None else (USUAL_OUTPUT, USUAL_OUTPUT // 32):
            reserved = Tokens(input, guess)
            wanted = self._amounts(meters, reserved, request.provider)
            entries = [Entry(m, reservation.id, n, math.inf, "open") for m, n in wanted.items()]
            if not (shortfalls := await reservation.take(entries, meters)):
                return reserved
        short = shortfalls[0]
        raise self._exceeded(short, wanted[short.meter], meters[short.meter], ends)

    def _exceeded(
        self, short: Shortfall, wanted: int, cap: int, ends: float
    ) -> BudgetExceededError:
        def show(amount: int) -> str:
            dollars = f"${amount / NANO:,.9f}".rstrip("0").rstrip(".")
            return dollars if _is_money(short.meter) else f"{amount:,} tokens"

        now = self.clock.time()
        renews = wanted <= cap and now < short.until and ends < math.inf
        return BudgetExceededError(
            f"the call may need {show(wanted)}, but {show(max(0, cap - short.used))} of the "
            f"budget of {show(cap)} is left, counting what running calls have reserved; "
            "lower max_tokens or raise the budget",
            retry_after=ends - now if renews else None,
        )


def _is_money(meter: str) -> bool:
    return meter.startswith("budget:usd:")
