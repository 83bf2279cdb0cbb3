"""One call's share of one limit or budget, from before it is sent until it is settled."""

import asyncio
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from stackllm import Handler, Request, Response, Tokens

from .._shared.partial_result import carry_tokens
from ..stores import Entry, Shortfall, Ticket
from .admission import Admission, peers_name
from .estimate import Usage
from .ledger import Ledger
from .wait_queue import Obstacle

_arrivals = itertools.count()


class Reservation(ABC):
    """What `request.reservations` holds. Other layers use only `release()` and `acquire()`."""

    asks_in_turn = False
    """Whether calls ask a shared store one at a time, so that they are admitted in order."""
    estimate: Tokens | None = None
    """What a budget charges for any count that the reply doesn't report."""
    held = False
    pinned = False
    """A request has been sent under this reservation, so `release()` no longer gives it back."""
    waited = 0.0
    admitted_at = 0.0

    _id = ""
    """The id of this reservation's entries. Empty while the store has none, waiting or written."""
    _writing: asyncio.Task[object] | None = None
    _renewal: asyncio.TimerHandle | None = None

    def __init__(self, ledger: Ledger, request: Request, scope: str, credential: str = "") -> None:
        self.ledger, self.request, self.clock = ledger, request, ledger.clock
        self.scope = scope
        """Names the allowance. Calls with the same scope share a queue."""
        self.credential = credential
        self.queues = ledger.queues.get()
        self.arrival = next(_arrivals)
        self._arrived_at = ledger.now()
        self._task = asyncio.current_task()

    async def release(self) -> None:
        """Give the reserved capacity back, because the call is about to wait."""
        if not self.pinned:
            await self._close(self.closing(self._id, Usage(), None) if self._id else ())

    async def acquire(self) -> None:
        """Reserve the capacity again after `release()`, waiting for it if need be."""
        if not self.held:
            await Admission(self, ()).run()
            self.admitted_at = self.ledger.now()

    async def run(self, usage: Usage, call_next: Handler) -> Response:
        """Admit the call, make it, and settle on what it used."""
        request, outer = self.request, movable(self.request, self._task)
        try:
            await self.admit(outer)
            inner = request.replace(reservations=(*request.reservations, self))
            response = await usage.measure(inner, call_next)
        except BaseException as error:
            pin(outer)
            # A closed loop's call is ended by the garbage collector, and can't wait for I/O.
            if not (isinstance(error, GeneratorExit) and self.ledger.shared):
                await self._settle(usage, error)
            raise
        pin(outer)
        await self._settle(usage, response)
        return response

    async def admit(self, outer: Sequence["Reservation"]) -> None:
        """Return once this reservation and those in `outer` are all held."""
        must_queue = (self.asks_in_turn and self.ledger.shared) or self._others_wait(outer)
        if must_queue or not all(each.held for each in outer) or await self.try_take(0):
            await Admission(self, outer).run()
        for each in (*outer, self):
            each.admitted_at = each.ledger.now()

    async def try_take(self, ticket_seconds: float) -> Obstacle | None:
        """Ask the store once. If refused, keep a place in its queue for `ticket_seconds`."""
        self._id = self._id or self.ledger.new_id()
        now = self.ledger.now()
        obstacle = await self.ask(self._id, now, Ticket(self._arrived_at, now + ticket_seconds))
        self.held = obstacle is None
        if self.held and self.ledger.shared and self.leased(self._id, now):
            self._renew_later()
        return obstacle

    def wait_left(self, obstacle: Obstacle, stalled: float) -> float:
        """The seconds that the layer's settings still let the call wait. Raises if none are left.

        `stalled` is the seconds for which `obstacle` has kept the queue from moving.
        """
        return math.inf

    def announce(self, limit: str, wait: float) -> bool:
        """Put a wait on the call's span, and return whether this kind of reservation does so."""
        return False

    @abstractmethod
    async def ask(self, id: str, now: float, ticket: Ticket) -> Obstacle | None:
        """Reserve the call's entries, or return what blocks them. Raises if no wait could help."""

    @abstractmethod
    def leased(self, id: str, now: float) -> Sequence[Entry]:
        """The entries to rewrite periodically while the call runs, to renew their lease."""

    @abstractmethod
    def closing(self, id: str, usage: Usage, error: BaseException | None) -> Sequence[Entry]:
        """The final entries, which replace those that were reserved."""

    async def reserve(
        self, entries: Sequence[Entry], limits: Mapping[str, int], now: float, ticket: Ticket | None
    ) -> list[Shortfall]:
        asking = self.ledger.reserve(self.request.observer, entries, limits, now, ticket)
        if self.ledger.ordered:
            return await asking
        self._writing = task = self.ledger.start(asking)
        await asyncio.wait([task])
        return task.result()

    def _others_wait(self, outer: Sequence["Reservation"]) -> bool:
        queues = self.queues.by_name
        return bool(queues) and (self.scope in queues or peers_name(self, outer) in queues)

    async def _settle(self, usage: Usage, outcome: Response | BaseException) -> None:
        if not (self._id or usage.delivery.sent):  # another layer has released it for good
            return
        error = outcome if isinstance(outcome, BaseException) else None
        try:
            await self._close(self.closing(self._id or self.ledger.new_id(), usage, error))
        except BaseException as interruption:
            carry_tokens(outcome, interruption)
            raise

    async def _close(self, entries: Sequence[Entry]) -> None:
        # A later attempt gets a new id, so that a delayed write can't remove its entries.
        self._id, self.held = "", False
        if self._renewal:
            self._renewal.cancel()
        if entries:
            try:
                await self.ledger.record(self.request.observer, entries, after=self._writing)
            finally:
                self.queues.wake_first(self.scope)

    def _renew_later(self) -> None:
        def renew() -> None:
            if self._writing is None or self._writing.done():
                entries = self.leased(self._id, self.ledger.now())
                self._writing = self.ledger.start(self.ledger.renew(entries))
            self._renew_later()

        # Uses the loop's timer, because a fake clock would skip through the sleeps without end.
        self._renewal = asyncio.get_running_loop().call_later(self.ledger.lease / 3, renew)


def movable(request: Request, task: object) -> Sequence[Reservation]:
    """The outer layers' reservations that an inner layer may give back while the call waits.

    Those of another task are left alone, since that task may be sending several requests at once.
    """
    return [
        each
        for each in request.reservations
        if isinstance(each, Reservation) and each._task is task and not each.pinned
    ]


def pin(outer: Sequence[Reservation]) -> None:
    """Keep held reservations until they settle, since a request may have been sent under them."""
    for each in outer:
        each.pinned = each.held
