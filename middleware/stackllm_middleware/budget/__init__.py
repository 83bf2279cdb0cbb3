import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stackllm import Clock, Handler, InvalidRequestError, Request, Response

from .._accounting.ledger import Ledger, OnStoreError
from .._accounting.metering import Estimate, Usage, estimated
from .._accounting.prices import NANO, Price, PriceList, nanodollars
from .._shared.settings import require_positive
from .._shared.tenant import EVERYONE, Key, check_key, digest, tenant_of
from ..stores import Store, open_store
from ._account import Account
from ._batch import BatchReservation
from ._reservation import BudgetReservation


@dataclass(kw_only=True, eq=False)
class Budget:
    """Caps the `tokens` or `usd` that each tenant spends on all providers, ever or per `period`.

    A call reserves its estimate and settles on what it used. If the estimate doesn't fit beside
    what is spent, the call is refused. If only running calls' reservations are in the way, it
    waits for them, and gives up after `max_wait` seconds in which no waiting call was admitted.

    `prices`, by model, take precedence over genai-prices. It sits inside `Retry` and `Cache`, so
    that every attempt is charged and no hit is, and outside `RateLimit`, so that refusal is prompt.
    """

    tokens: int | None = None
    usd: float | None = None
    period: float | None = None
    """Seconds, counted from the epoch: 86,400 starts afresh at midnight UTC."""
    key: Key | None = None
    store: Store | str | None = None
    prices: Mapping[str, Price] | None = None
    estimate: Estimate | None = None
    max_wait: float = field(default=60.0, repr=False)
    on_store_error: OnStoreError = field(default="refuse", repr=False)
    lease: float = field(default=30.0, repr=False)
    clock: Clock = field(default_factory=Clock, repr=False)

    place = "Budget"

    def __post_init__(self) -> None:
        require_positive(self, "lease", optional=["tokens", "usd", "period"])
        check_key(self, self.key)
        if math.inf in (self.tokens, self.usd, self.period) or not (self.tokens or self.usd):
            raise ValueError("Budget needs a finite cap, such as tokens=1_000_000 or usd=5")
        if not (isinstance(self.max_wait, int | float) and self.max_wait >= 0):
            raise ValueError(f"Budget's max_wait must be 0 or more seconds, not {self.max_wait!r}")
        self._prices = PriceList(self.prices, self.clock, listed=bool(self.usd))
        self._caps = {"tokens": int(self.tokens)} if self.tokens else {}
        if self.usd:
            self._caps["usd"] = nanodollars(self.usd)
        self.store = None if self.store is None else open_store(self.store)
        self._ledger = Ledger(self.store, self.clock, self.lease, self.on_store_error)

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        with Usage() as usage:
            account = self._account(tenant_of(request, self.key))
            wanted = estimated(request, self.estimate)
            kind = BudgetReservation if request.batch is None else BatchReservation
            reservation = kind(account, request, wanted, self._prices, self.max_wait)
            return await reservation.run(usage, call_next)

    async def remaining(self, key: object = None) -> dict[str, float]:
        """The `tokens` and `usd` that the tenant `key` has neither spent nor reserved."""
        meters = self._account(digest(key) if self.key else EVERYONE).current()[0]
        return self._by_unit(await self._ledger.remaining(meters))

    async def spent(self, key: object = None) -> dict[str, float]:
        """The `tokens` and `usd` that the tenant `key` has been charged in this period."""
        account = self._account(digest(key) if self.key else EVERYONE)
        return self._by_unit(await account.spent(account.current()[0]))

    async def aclose(self) -> None:
        await self._ledger.aclose()

    def __getstate__(self) -> dict[str, Any]:
        self._ledger.require_shared(self)
        return self.__dict__

    def _account(self, tenant: str | None) -> Account:
        if tenant is None:
            raise InvalidRequestError(
                "Budget's key is missing, so there is nobody to charge; "
                "pass what its key function reads, as in context={'tenant': ...}"
            )
        return Account(self._ledger, tenant, self._caps, self.period)

    def _by_unit(self, amounts: list[int]) -> dict[str, float]:
        pairs = zip(self._caps, amounts, strict=True)
        return {unit: amount / NANO if unit == "usd" else amount for unit, amount in pairs}
