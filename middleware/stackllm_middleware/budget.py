from __future__ import annotations

import inspect
import math
import os
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

from stackllm import (
    BudgetExceededError,
    Clock,
    InvalidRequestError,
    Observer,
    Provider,
    Request,
    StoreUnavailableError,
    Tokens,
)

from ._accounting.attempt import Attempt
from ._accounting.ceiling import Ceiling, Refusal
from ._accounting.estimate import Estimate, choices, output_bound
from ._accounting.ledger import Ledger, OnStoreError
from ._accounting.meter import Metered
from ._accounting.prices import NANO, Price, PriceList, nanodollars
from ._accounting.reservation import Reservation
from ._accounting.wait_queue import Obstacle
from ._shared.settings import require_positive
from ._shared.tenant import EVERYONE, Key, check_key, digest, key_of
from .stores import Entry, Shortfall, Store, Ticket, open_store
from .stores._protocol import MAX_AMOUNT

Cap = float | Mapping[Any, float] | Callable[[Any], float | Awaitable[float | None] | None]

_SHORTEST_REPLY = 32
"""A call with no `max_tokens` is refused if the budget can't pay for this many output tokens."""
_INPUT_HEADROOM = 0.5
"""The share by which the built-in estimate may be too low, for a call that gets all that's left."""
_LONGEST_BATCH_SECONDS = 3 * 86_400
"""A batched request's reservation that no run has settled by then counts as spent."""


@dataclass(kw_only=True, eq=False)
class Budget(Metered):
    """Caps the `tokens` or `usd` that each tenant spends on all providers, ever or per `period`.

    A cap is a number, or else a mapping or a function, plain or async, from a tenant's `key` to
    its number. A key with no cap is refused.

    A call reserves its input's estimate and its `max_tokens`, and settles on what it used. If that
    doesn't fit beside what is spent, the call is refused. If only running calls' reservations are
    in the way, it waits for them, and gives up after `max_wait` seconds in which no waiting call
    was admitted.

    `prices`, by model, take precedence over genai-prices. It sits inside `Retry` and `Cache`, so
    that every attempt is charged and no hit is, and outside `RateLimit`, so that refusal is prompt.
    """

    tokens: Cap | None = None
    usd: Cap | None = None
    period: float | None = None
    """Seconds, counted from the epoch: 86,400 starts afresh at midnight UTC."""
    key: Key | None = None
    store: Store | str | None = None
    prices: Mapping[str, Price] | None = None
    estimate: Estimate | None = None
    ceiling: int = field(default=32_000, repr=False)
    """The `max_tokens` of a call that sets none, on top of its thinking budget if it has one.

    If the service refuses it as too large, the model's own limit is smaller, so the call is sent
    again without one.
    """
    max_wait: float = field(default=600.0, repr=False)
    """Long enough for a running call to generate a reply as long as `ceiling`.

    With 0, a call never waits for running calls.
    """
    on_store_error: OnStoreError = field(default="refuse", repr=False)
    lease: float = field(default=30.0, repr=False)
    clock: Clock = field(default_factory=Clock, repr=False)

    place = "Budget"

    def __post_init__(self) -> None:
        given = {
            unit: cap for unit in ("tokens", "usd") if (cap := getattr(self, unit)) is not None
        }
        self._by_key = {u: c for u, c in given.items() if isinstance(c, Mapping) or callable(c)}
        fixed = [unit for unit in given if unit not in self._by_key]
        require_positive(self, "lease", "ceiling", *fixed, optional=["period"])
        check_key(self, self.key)
        if math.inf in (self.tokens, self.usd, self.period) or not given:
            raise ValueError("Budget needs a finite cap, such as tokens=1_000_000 or usd=5")
        if self._by_key and self.key is None:
            raise ValueError(
                'caps by tenant need key=, such as lambda request: request.context["tenant"]'
            )
        if not isinstance(self.ceiling, int):
            raise ValueError(f"Budget's ceiling is a whole number of tokens, not {self.ceiling!r}")
        if not (isinstance(self.max_wait, int | float) and self.max_wait >= 0):
            raise ValueError(f"Budget's max_wait must be 0 or more seconds, not {self.max_wait!r}")
        self._caps = {u: _amount(u, cap) if u in fixed else 0 for u, cap in given.items()}
        self._prices = PriceList(self.prices, self.clock, listed="usd" in given)
        self._refusals: dict[str, Refusal] = {}
        self._pid = os.getpid()
        self.store = None if self.store is None else open_store(self.store)
        self._ledger = Ledger(self.store, self.clock, self.lease, self.on_store_error)

    @property
    def in_memory(self) -> bool:
        """Whether the count is this process's alone."""
        return not self._ledger.shared

    @property
    def keys(self) -> list[Any]:
        """The keys that a mapping of caps names. A store knows tenants only by their digests."""
        mappings = (caps for caps in self._by_key.values() if isinstance(caps, Mapping))
        return list(dict.fromkeys(key for caps in mappings for key in caps))

    async def cap(self, key: object = None) -> dict[str, float]:
        """The `tokens` and `usd` that the tenant `key` may spend in a period."""
        caps = await self._caps_of(key)
        by_unit = self._by_unit(list(caps.values()))
        return {u: math.inf if caps[u] == MAX_AMOUNT else cap for u, cap in by_unit.items()}

    async def remaining(self, key: object = None) -> dict[str, float]:
        """The `tokens` and `usd` that the tenant `key` has neither spent nor reserved."""
        meters = self._account(self._tenant(key), await self._caps_of(key)).current()[0]
        return self._by_unit(await self._ledger.remaining(meters))

    async def spent(self, key: object = None) -> dict[str, float]:
        """The `tokens` and `usd` that the tenant `key` has been charged in this period."""
        account = self._account(self._tenant(key), self._caps)
        return self._by_unit(await account.spent(account.current()[0]))

    async def reset(self, key: object = None) -> None:
        """Forget what the tenant `key` has spent in this period. Running calls still count."""
        account = self._account(self._tenant(key), self._caps)
        for meter in account.current()[0]:
            await self._ledger.reset(meter, _running(meter))
        self._ledger.queues.get().wake_first(account.tenant)

    def check_providers(self, providers: Iterable[Provider]) -> None:
        """Raise `UnknownPriceError` if a dollar cap would refuse one of `providers` as unpriced."""
        for provider in providers if "usd" in self._caps else ():
            self._prices.cost(Tokens(1, 1), Request(provider, ()))

    def clear_memory(self) -> None:
        """Forget every tenant's spending, if it is kept in memory."""
        self._refusals.clear()
        self._ledger.clear_memory()

    async def aclose(self) -> None:
        await self._ledger.aclose()

    def __getstate__(self) -> dict[str, Any]:
        self._ledger.require_shared(self)
        return self.__dict__

    async def _join(self, attempt: Attempt) -> Reservation:
        request = attempt.request
        key = key_of(request, self.key)
        tenant, batch = self._tenant(key), request.batch
        account = self._account(batch.payer(tenant) if batch else tenant, self._caps)
        if self._by_key and not (batch and batch.submitted):  # too late to refuse that
            try:
                account = account._replace(caps=await self._caps_of(key))
            except BudgetExceededError:
                request.observer.note("refused", limit="budget_key")
                raise
        for outer in attempt.budgets:
            account = outer.hand_over(account)
        reservation = (_BatchReservation if batch else _BudgetReservation)(self, account, attempt)
        attempt.budgets += (reservation,)
        return reservation

    def _tenant(self, key: object) -> str | None:
        return digest(key) if self.key else EVERYONE

    def _account(self, tenant: str | None, caps: Mapping[str, int]) -> _Account:
        if self._pid != os.getpid() and self.in_memory:
            raise StoreUnavailableError(
                "a Budget kept in memory can't be used in a forked process, since each process "
                "would have the whole allowance to itself; give it store='sqlite:///path' to "
                "share it on one machine, or store='redis://host' to share it across many"
            )
        if tenant is None:
            raise InvalidRequestError(
                "Budget's key is missing, so there is nobody to charge; "
                "pass what its key function reads, as in context={'tenant': ...}"
            )
        return _Account(self._ledger, tenant, caps, self.period)

    async def _caps_of(self, key: object) -> dict[str, int]:
        caps = self._caps.copy()
        for unit, source in self._by_key.items():
            try:
                cap = source[key] if isinstance(source, Mapping) else source(key)
                cap = await cap if inspect.isawaitable(cap) else cap
            except KeyError:
                cap = None
            if cap is None:
                # The key isn't quoted, since a tenant may be known by a credential.
                raise BudgetExceededError(
                    f"this key has no cap; give it one in Budget({unit}=), where it is looked up "
                    f"as the {type(key).__name__} that key= returned"
                )
            caps[unit] = _amount(unit, cap)
        return caps

    def _by_unit(self, amounts: list[int]) -> dict[str, float]:
        pairs = zip(self._caps, amounts, strict=True)
        return {unit: amount / NANO if unit == "usd" else amount for unit, amount in pairs}


def _amount(unit: str, cap: object) -> int:
    """A cap as its meter counts it: in tokens, or in nanodollars."""
    if isinstance(cap, bool) or not isinstance(cap, int | float | Decimal) or not float(cap) >= 0:
        raise ValueError(f"a key's cap in Budget({unit}=) must be 0 or more, not {cap!r}")
    if cap == math.inf:
        return MAX_AMOUNT
    return nanodollars(cap) if unit == "usd" else int(cap)


def _running(meter: str) -> str:
    """The meter on which a shared store keeps a leased copy of each reservation on `meter`.

    The reservation itself never lapses, because the vendor bills a call whose process was killed.
    Its copy does, which tells a dead call, whose reservation is spent, from a running one.
    """
    return f"running:{meter}"


def _is_money(meter: str) -> bool:
    return meter.startswith("budget:usd:")


class _Account(NamedTuple):
    """One tenant's meters."""

    ledger: Ledger
    tenant: str
    caps: Mapping[str, int]
    """By unit: `tokens`, and `usd` in nanodollars."""
    period: float | None

    @property
    def place(self) -> tuple[object, ...]:
        """Accounts with equal places have the same meter for each unit."""
        store = self.ledger.store
        return getattr(store, "location", store), self.tenant, self.period

    def current(self, at: float | None = None) -> tuple[dict[str, int], float]:
        """The cap on each meter of the period that holds `at`, or now, and when it ends."""
        name, ends = "ever", math.inf
        if self.period is not None:
            number = int((self.ledger.now() if at is None else at) // self.period)
            name, ends = f"{self.period:.15g}x{number}", (number + 1) * self.period
        return {f"budget:{unit}:{name}:{self.tenant}": cap for unit, cap in self.caps.items()}, ends

    async def spent(self, meters: Collection[str]) -> list[int]:
        """Each meter's sum, less the reservations of the calls that are still running."""
        if not self.ledger.shared:
            return [self.ledger.settled(meter) for meter in meters]
        used = await self.ledger.used([*meters, *map(_running, meters)])
        return [max(0, used[meter] - used[_running(meter)]) for meter in meters]


class _BudgetReservation(Reservation):
    """What one attempt puts on a budget's meters."""

    _short: Shortfall
    """The latest refusal."""

    def __init__(self, budget: Budget, account: _Account, attempt: Attempt) -> None:
        super().__init__(account.ledger, attempt, account.tenant)
        self._budget, self._account, self._lease = budget, account, budget.lease
        self._caps, self._ends = account.current()
        self._prices = budget._prices if "usd" in account.caps else None
        self._amounts: dict[str, int] = {}
        self._wanted = attempt.estimate(budget.estimate)
        self._limits = range(0)
        """The token limits that the budget may give a request that has none, in rising order."""
        if output_bound(self.request) is None:
            reasoning = self.request.config.reasoning
            thinking = (reasoning and reasoning.budget_tokens) or 0
            shortest = min(_SHORTEST_REPLY, budget.ceiling)
            self._limits = range(thinking + shortest, thinking + budget.ceiling + 1)
            self._wanted = self._tokens_with(self._limits[-1])
        self._tokens = self._wanted

    def hand_over(self, inner: _Account) -> _Account:
        """Stop charging the meters that `inner` has too, and return it with the lower of the caps.

        Two budgets, such as a sub-agent's and its parent's, may keep one count in one store.
        """
        own = self._account
        if own.place != inner.place:
            return inner
        rest = {unit: cap for unit, cap in own.caps.items() if unit not in inner.caps}
        self._account = own._replace(caps=rest)
        self._caps, self._ends = self._account.current()
        lower = {unit: min(cap, own.caps.get(unit, cap)) for unit, cap in inner.caps.items()}
        return inner._replace(caps=lower)

    async def ask(self, id: str, now: float, ticket: Ticket) -> Obstacle | None:
        if now >= self._ends:  # the call has waited into the next period
            self._caps, self._ends = self._account.current()
        self._choose(self._wanted)
        while shortfalls := await self.reserve(self._opening(id, now), self._caps, now, ticket):
            room = await self._unspent()
            lasting = [s for s in shortfalls if self._amounts[s.meter] > room[s.meter]]
            self._short = (lasting or shortfalls)[0]
            if not lasting:
                return Obstacle(self._limit_name(), self.clock.monotonic(), BudgetExceededError)
            if not self._lower_to(room):
                # Running calls aren't the cause, so the error counts only what is spent.
                spent = self._caps[self._short.meter] - room[self._short.meter]
                self._short = self._short._replace(used=spent)
                wanted, cap = self._amounts[self._short.meter], self._caps[self._short.meter]
                renews = wanted <= cap and self._ends < math.inf
                raise self._exceeded("", self._ends - self.ledger.now() if renews else None)
        return None

    def wait_left(self, obstacle: Obstacle, stalled: float) -> float:
        max_wait = self._budget.max_wait
        if (left := round(max_wait - stalled, 6)) <= 0:
            raise self._exceeded(
                ", counting what running calls have reserved and didn't free within "
                f"max_wait={max_wait:g}",
                None,
            )
        return min(left, self._ends - self.ledger.now())

    def admitted(self) -> None:
        attempt, tokens = self.attempt, self._tokens
        attempt.reserved = attempt.reserved or tokens
        if self._limits and self.request.batch is None:
            limit = (tokens.output or 0) // choices(self.request)
            if attempt.ceiling is None or limit < attempt.ceiling.limit:
                lowered = limit < self._limits[-1]
                input = self._wanted.input or 0
                attempt.ceiling = Ceiling(limit, lowered, input, self._budget._refusals)

    def leased(self, id: str, now: float) -> list[Entry]:
        return self._opening(id, now)  # all of them, in case the store has lost its contents

    def closing(self, id: str, error: BaseException | None) -> list[Entry]:
        used, prices = self.attempt.charge(self._tokens), self._prices
        spent = self._by_meter(used.total, self.attempt.cost(prices, used) if prices else 0)
        entries = [Entry(meter, id, amount, self._ends, "spent") for meter, amount in spent.items()]
        if self.ledger.shared:
            entries += [Entry(_running(meter), id, 0, self._ends) for meter in spent]
        return entries

    def _opening(self, id: str, now: float) -> list[Entry]:
        amounts = self._amounts.items()
        entries = [Entry(meter, id, amount, self._ends, "open") for meter, amount in amounts]
        if self.ledger.shared:
            entries += [Entry(_running(m), id, n, now + self._lease, "open") for m, n in amounts]
        return entries

    def _choose(self, tokens: Tokens) -> None:
        """Make `tokens` what this reservation asks for."""
        self._tokens = tokens
        money = self._prices.most(tokens, self.request) if self._prices else 0
        self._amounts = self._by_meter(tokens.total, money)

    def _lower_to(self, room: Mapping[str, int]) -> bool:
        """Choose the highest token limit that fits `room`. Returns False if none does."""
        if not self._limits:
            return False
        input = self._wanted.input or 0
        if self._budget.estimate is None:  # or the least error in it would take us over the cap
            input += math.ceil(input * _INPUT_HEADROOM)

        def is_too_high(limit: int) -> bool:
            self._choose(replace(self._tokens_with(limit), input=input))
            return any(amount > room[meter] for meter, amount in self._amounts.items())

        fitting = bisect_left(self._limits, True, key=is_too_high)
        return not is_too_high(self._limits[max(0, fitting - 1)])

    def _tokens_with(self, limit: int) -> Tokens:
        return replace(self._wanted, output=limit * choices(self.request))

    def _by_meter(self, tokens: int, nanodollars: int) -> dict[str, int]:
        return {m: min(nanodollars if _is_money(m) else tokens, MAX_AMOUNT) for m in self._caps}

    async def _unspent(self) -> dict[str, int]:
        """The room that each meter would have if every running call were refunded."""
        spent = [0] * len(self._caps)
        with suppress(StoreUnavailableError):  # the next `ask()` reports the outage
            spent = await self._account.spent(self._caps)
        return {meter: cap - n for (meter, cap), n in zip(self._caps.items(), spent, strict=True)}

    def _limit_name(self) -> str:
        return "budget_usd" if _is_money(self._short.meter) else "budget_tokens"

    def _exceeded(self, waited: str, retry_after: float | None) -> BudgetExceededError:
        meter, used, _ = self._short

        def show(amount: int) -> str:
            dollars = f"${amount / NANO:,.9f}".rstrip("0").rstrip(".")
            return dollars if _is_money(meter) else f"{amount:,} tokens"

        cap, remedy = self._caps[meter], "raise the budget"
        if self._limits and waited:
            remedy = f"set max_tokens or {remedy}"
        elif self._tokens.output and not self._limits:
            remedy = f"lower max_tokens or {remedy}"
        self.request.observer.note("refused", limit=self._limit_name())
        return BudgetExceededError(
            f"the call may need {show(self._amounts[meter])}, but {show(max(0, cap - used))} of "
            f"the budget of {show(cap)} is left{waited}; {remedy}",
            retry_after=retry_after,
        )


class _BatchReservation(_BudgetReservation):
    """A request in a vendor's batch, which may outlive this process.

    Its entries have the id of `request.batch`, so each run's replace those of the last.
    """

    def __init__(self, budget: Budget, account: _Account, attempt: Attempt) -> None:
        super().__init__(budget, account, attempt)
        batch = self.request.batch
        assert batch is not None
        self._batch, self._lease = batch, _LONGEST_BATCH_SECONDS
        if self._limits and not batch.submitted:
            raise InvalidRequestError(
                "a batched request under a Budget needs max_tokens, since the budget must reserve "
                "the longest reply of every request until its batch ends"
            )

    def must_queue(self, has_peers: bool) -> bool:
        return not self._batch.submitted and super().must_queue(has_peers)

    async def ask(self, id: str, now: float, ticket: Ticket) -> Obstacle | None:
        if not self._batch.submitted:
            self._batch.record_reservation(now)
            return await super().ask(self._batch.id, now, ticket)
        # It will be billed whatever we say, and belongs to the period in which it was admitted.
        self._caps, self._ends = self._account.current(self._batch.reserved_at)
        self._choose(self._wanted)
        await self.ledger.record(self.request.observer, self._opening(self._batch.id, now))
        return None

    def wait_left(self, obstacle: Obstacle, stalled: float) -> float:
        # The reservations in the way may be the job's own, which a batch holds for hours.
        return super().wait_left(obstacle, min(stalled, self._batch.seconds_idle()))

    def leased(self, id: str, now: float) -> list[Entry]:
        return []  # a batch goes on without this process, so there is no lease to renew

    def closing(self, id: str, error: BaseException | None) -> list[Entry]:
        if self._batch.submitted and not self._batch.ended:
            return []
        # A store forgets which ids its running sum includes, so a charge is kept under its id
        # for as long as a later run might settle it again.
        entries = super().closing(self._batch.id, error)
        if spent := [entry for entry in entries if entry.amount]:
            self._batch.when_finished(partial(_add_to_sum, self.ledger, spent))
        return [entry._replace(kind="settled") for entry in entries]


async def _add_to_sum(ledger: Ledger, spent: Sequence[Entry]) -> None:
    # Unlike record(), reserve() lands after any write that an outage has delayed. If it fails, the
    # charge stays under its id, where it counts the same.
    with suppress(StoreUnavailableError):
        await ledger.reserve(Observer(), spent, {}, ledger.now())
