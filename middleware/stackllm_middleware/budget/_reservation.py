"""What one call puts on a budget's meters."""

import math
from contextlib import suppress

from stackllm import BudgetExceededError, Request, StoreUnavailableError, Tokens

from .._accounting.metering import USUAL_OUTPUT, Usage
from .._accounting.prices import NANO, PriceList
from .._accounting.reservation import Reservation
from .._accounting.wait_queue import Obstacle
from ..stores import Entry, Shortfall, Ticket
from ..stores._protocol import MAX_AMOUNT
from ._account import Account, is_money, running_meter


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
