from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from stackllm import (
    BudgetExceededError,
    Clock,
    Handler,
    InvalidRequestError,
    Observer,
    Request,
    Response,
    StoreUnavailableError,
    Tokens,
)

from ._accounting.estimate import USUAL_OUTPUT, Estimate, Usage, estimated
from ._accounting.ledger import Ledger, OnStoreError
from ._accounting.prices import NANO, Price, PriceList, nanodollars
from ._accounting.reservation import Reservation
from ._accounting.wait_queue import Obstacle
from ._shared.settings import require_positive
from ._shared.tenant import EVERYONE, Key, check_key, digest, tenant_of
from .stores import Entry, MemoryStore, Shortfall, Store, Ticket, open_store
from .stores._protocol import MAX_AMOUNT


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


def running_meter(meter: str) -> str:
    """The meter on which a shared store keeps a leased copy of each reservation on `meter`.

    The reservation itself never lapses, because the vendor bills a call whose process was killed.
    Its copy does, which tells a dead call, whose reservation is spent, from a running one.
    """
    return f"running:{meter}"


def is_money(meter: str) -> bool:
    return meter.startswith("budget:usd:")


class Account(NamedTuple):
    ledger: Ledger
    tenant: str
    caps: Mapping[str, int]
    """By unit: `tokens`, and `usd` in nanodollars."""
    period: float | None

    def current(self, at: float | None = None) -> tuple[dict[str, int], float]:
        """The cap on each meter of the period that holds `at`, or now, and when it ends."""
        name, ends = "ever", math.inf
        if self.period is not None:
            number = int((self.ledger.now() if at is None else at) // self.period)
            name, ends = f"{self.period:.15g}x{number}", (number + 1) * self.period
        return {f"budget:{unit}:{name}:{self.tenant}": cap for unit, cap in self.caps.items()}, ends

    async def spent(self, meters: Collection[str]) -> list[int]:
        """Each meter's sum, less the reservations of the calls that are still running."""
        store = self.ledger.store
        if isinstance(store, MemoryStore):
            return [store._settled(meter, self.ledger.now()) for meter in meters]
        used = await self.ledger.used([*meters, *map(running_meter, meters)])
        return [max(0, used[meter] - used[running_meter(meter)]) for meter in meters]


class BudgetReservation(Reservation):
    estimate: Tokens = Tokens()

    _short: Shortfall
    """The latest refusal."""

    def __init__(
        self,
        account: Account,
        request: Request,
        wanted: tuple[int, int | None],
        prices: PriceList,
        max_wait: float,
    ) -> None:
        super().__init__(account.ledger, request, account.tenant)
        self._account, self._prices, self._max_wait = account, prices, max_wait
        self._input, output = wanted
        # With no max_tokens the reply's size is a guess, so try a smaller one before refusing.
        self._guesses = (USUAL_OUTPUT, USUAL_OUTPUT // 32) if output is None else (output,)
        self._caps, self._ends = account.current()
        self._amounts: dict[str, int] = {}

    async def ask(self, id: str, now: float, ticket: Ticket) -> Obstacle | None:
        if now >= self._ends:  # the call has waited into the next period
            self._caps, self._ends = self._account.current()
        for guess in self._guesses:
            self.estimate = Tokens(self._input, guess)
            self._amounts = self._measure(self.estimate)
            shortfalls = await self.reserve(self._opening(id, now), self._caps, now, ticket)
            if not shortfalls:
                return None
            lasting = await self._lasting(shortfalls, now)
            self._short = (lasting or shortfalls)[0]
            if not lasting:
                return Obstacle(self._limit(), self.clock.monotonic(), BudgetExceededError)
        wanted, cap = self._amounts[self._short.meter], self._caps[self._short.meter]
        renews = wanted <= cap and self._ends < math.inf
        raise self._exceeded("", self._ends - self.ledger.now() if renews else None)

    def wait_left(self, obstacle: Obstacle, stalled: float) -> float:
        if (left := round(self._max_wait - stalled, 6)) <= 0:
            raise self._exceeded(f" and didn't free within max_wait={self._max_wait:g}", None)
        return min(left, self._ends - self.ledger.now())

    def leased(self, id: str, now: float) -> list[Entry]:
        return self._opening(id, now)  # all of them, in case the store has lost its contents

    def closing(self, id: str, usage: Usage, error: BaseException | None) -> list[Entry]:
        spent = self._measure(usage.charge(self.estimate))
        entries = [Entry(meter, id, amount, self._ends, "spent") for meter, amount in spent.items()]
        if self.ledger.shared:
            entries += [Entry(running_meter(meter), id, 0, self._ends) for meter in spent]
        return entries

    def _opening(self, id: str, now: float) -> list[Entry]:
        amounts = self._amounts.items()
        entries = [Entry(meter, id, amount, self._ends, "open") for meter, amount in amounts]
        if self.ledger.shared:
            lapses = now + self._lease_seconds()
            entries += [Entry(running_meter(meter), id, n, lapses, "open") for meter, n in amounts]
        return entries

    def _lease_seconds(self) -> float:
        return self.ledger.lease

    def _measure(self, tokens: Tokens) -> dict[str, int]:
        """The amount that `tokens` add to each meter: tokens, or nanodollars."""
        amounts = {}
        for meter in self._caps:
            amount = self._prices.cost(tokens, self.request) if is_money(meter) else tokens.total
            amounts[meter] = min(amount, MAX_AMOUNT)
        return amounts

    async def _lasting(self, shortfalls: list[Shortfall], now: float) -> list[Shortfall]:
        """The shortfalls that would remain even if every running call were refunded."""
        room = {meter: cap - self._amounts[meter] for meter, cap in self._caps.items()}
        lasting = [s for s in shortfalls if s.until > now or room[s.meter] < 0]
        if not lasting and self.ledger.shared:  # the open reservations may be those of dead calls
            with suppress(StoreUnavailableError):  # the next `ask()` reports the outage
                spent = await self._account.spent([s.meter for s in shortfalls])
                return [s for s, n in zip(shortfalls, spent, strict=True) if n > room[s.meter]]
        return lasting

    def _limit(self) -> str:
        return "budget_usd" if is_money(self._short.meter) else "budget_tokens"

    def _exceeded(self, waited: str, retry_after: float | None) -> BudgetExceededError:
        meter, used, _ = self._short

        def show(amount: int) -> str:
            dollars = f"${amount / NANO:,.9f}".rstrip("0").rstrip(".")
            return dollars if is_money(meter) else f"{amount:,} tokens"

        cap = self._caps[meter]
        self.request.observer.note("refused", limit=self._limit())
        return BudgetExceededError(
            f"the call may need {show(self._amounts[meter])}, but {show(max(0, cap - used))} of "
            f"the budget of {show(cap)} is left, counting what running calls have reserved"
            f"{waited}; {'lower max_tokens or ' if self.estimate.output else ''}raise the budget",
            retry_after=retry_after,
        )


_LONGEST_BATCH_SECONDS = 3 * 86_400
"""A reservation that no run has settled by then counts as spent."""


class BatchReservation(BudgetReservation):
    """Its entries have the id of `request.batch`, so each run's replace those of the last."""

    def __init__(
        self,
        account: Account,
        request: Request,
        wanted: tuple[int, int | None],
        prices: PriceList,
        max_wait: float,
    ) -> None:
        super().__init__(account, request, wanted, prices, max_wait)
        assert request.batch is not None
        self._batch = request.batch

    async def admit(self, outer: Sequence[Reservation]) -> None:
        if not self._batch.submitted:
            await super().admit(outer)
            return
        # It will be billed whatever we say, and belongs to the period in which it was admitted.
        self._caps, self._ends = self._account.current(self._batch.reserved_at)
        self.estimate = Tokens(self._input, self._guesses[0])
        self._amounts = self._measure(self.estimate)
        self._id, self.held, self.pinned = self._batch.id, True, True
        opening = self._opening(self._id, self.ledger.now())
        await self.ledger.record(self.request.observer, opening)

    async def ask(self, id: str, now: float, ticket: Ticket) -> Obstacle | None:
        self._batch.record_reservation(now)
        return await super().ask(self._batch.id, now, ticket)

    def wait_left(self, obstacle: Obstacle, stalled: float) -> float:
        # The reservations in the way may be the job's own, which a batch holds for hours.
        return super().wait_left(obstacle, min(stalled, self._batch.seconds_idle()))

    def leased(self, id: str, now: float) -> list[Entry]:
        return []  # a batch goes on without this process, so there is no lease to renew

    def closing(self, id: str, usage: Usage, error: BaseException | None) -> list[Entry]:
        if self._batch.submitted and not self._batch.ended:
            return []
        # A store forgets which ids its running sum includes, so a charge is kept under its id
        # for as long as a later run might settle it again.
        entries = super().closing(self._batch.id, usage, error)
        if spent := [entry for entry in entries if entry.amount]:
            self._batch.when_finished(partial(_add_to_sum, self.ledger, spent))
        return [entry._replace(kind="settled") for entry in entries]

    def _lease_seconds(self) -> float:
        return _LONGEST_BATCH_SECONDS


async def _add_to_sum(ledger: Ledger, spent: Sequence[Entry]) -> None:
    # Unlike record(), reserve() lands after any write that an outage has delayed. If it fails, the
    # charge stays under its id, where it counts the same.
    with suppress(StoreUnavailableError):
        await ledger.reserve(Observer(), spent, {}, ledger.now())
