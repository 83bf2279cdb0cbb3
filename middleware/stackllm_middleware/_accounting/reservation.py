"""One attempt's share of one limit or budget, from before it is sent until it is settled."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from ..stores import Entry, Shortfall, Ticket
from .attempt import Attempt
from .ledger import Ledger
from .wait_queue import Obstacle


class Reservation(ABC):
    """Keeps an attempt's entries in one store. A subclass says what they are."""

    asks_in_turn = False
    """Whether calls ask a shared store one at a time, so that they are admitted in order."""
    credential = ""
    held = False

    _id = ""
    """The id of this reservation's entries. Empty while the store has none, waiting or written."""
    _writing: asyncio.Task[object] | None = None
    _renewal: asyncio.TimerHandle | None = None

    def __init__(self, ledger: Ledger, attempt: Attempt, scope: str) -> None:
        self.ledger, self.attempt, self.clock = ledger, attempt, ledger.clock
        self.request = attempt.request
        self.scope = scope
        """Names the allowance. Calls with the same scope share a queue."""
        self.queues = ledger.queues.get()
        self._arrived_at = ledger.now()

    def must_queue(self, has_peers: bool) -> bool:
        """Whether asking the store now could overtake another call.

        `has_peers` says that calls which need the same reservations are waiting.
        """
        in_turn = self.asks_in_turn and self.ledger.shared
        return has_peers or in_turn or self.scope in self.queues.by_name

    async def try_take(self, ticket_seconds: float) -> Obstacle | None:
        """Ask the store once. If refused, keep a place in its queue for `ticket_seconds`."""
        self._id = self._id or self.ledger.new_id()
        now = self.ledger.now()
        obstacle = await self.ask(self._id, now, Ticket(self._arrived_at, now + ticket_seconds))
        self.held = obstacle is None
        if self.held and self.ledger.shared and self.leased(self._id, now):
            self._renew_later()
        return obstacle

    async def settle(self, error: BaseException | None = None) -> None:
        """Replace the entries with the attempt's charge, which is nothing until it is sent."""
        # A closed loop's call is ended by the garbage collector, and can't wait for I/O.
        if not self._id or (isinstance(error, GeneratorExit) and self.ledger.shared):
            return
        entries = self.closing(self._id, error)
        # Asking again takes a new id, so that a delayed write can't remove the new entries.
        self._id, self.held = "", False
        if self._renewal:
            self._renewal.cancel()
        if entries:
            try:
                await self.ledger.record(self.request.observer, entries, after=self._writing)
            finally:
                self.queues.wake_first(self.scope)

    @abstractmethod
    async def ask(self, id: str, now: float, ticket: Ticket) -> Obstacle | None:
        """Reserve the call's entries, or return what blocks them. Raises if no wait could help."""

    @abstractmethod
    def wait_left(self, obstacle: Obstacle, stalled: float) -> float:
        """The seconds that the layer's settings still let the call wait. Raises if none are left.

        `stalled` is the seconds for which `obstacle` has kept the queue from moving.
        """

    @abstractmethod
    def admitted(self) -> None:
        """Every limit has room for the attempt, which is about to be sent."""

    @abstractmethod
    def leased(self, id: str, now: float) -> Sequence[Entry]:
        """The entries to rewrite periodically while the call runs, to renew their lease."""

    @abstractmethod
    def closing(self, id: str, error: BaseException | None) -> Sequence[Entry]:
        """The final entries, which replace those that were reserved."""

    async def reserve(
        self, entries: Sequence[Entry], limits: Mapping[str, int], now: float, ticket: Ticket | None
    ) -> list[Shortfall]:
        if not self.ledger.shared:
            return await self.ledger.store.reserve(entries, limits, now, ticket)
        # In a task, so that a cancelled call's settlement can wait for it and then undo it.
        asking = self.ledger.reserve(self.request.observer, entries, limits, now, ticket)
        self._writing = task = self.ledger.start(asking)
        await asyncio.wait([task])
        return task.result()

    def _renew_later(self) -> None:
        def renew() -> None:
            if self._writing is None or self._writing.done():
                entries = self.leased(self._id, self.ledger.now())
                self._writing = self.ledger.start(self.ledger.renew(entries))
            self._renew_later()

        # Uses the loop's timer, because a fake clock would skip through the sleeps without end.
        self._renewal = asyncio.get_running_loop().call_later(self.ledger.lease / 3, renew)
