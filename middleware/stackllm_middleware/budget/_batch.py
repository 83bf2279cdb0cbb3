"""What a request in a vendor's batch puts on a budget's meters. It may outlive this process."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from stackllm import Observer, Request, StoreUnavailableError, Tokens

from .._accounting.ledger import Ledger
from .._accounting.metering import Usage
from .._accounting.prices import PriceList
from .._accounting.reservation import Reservation
from .._accounting.wait_queue import Obstacle
from ..stores import Entry, Ticket
from ._account import Account
from ._reservation import BudgetReservation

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
