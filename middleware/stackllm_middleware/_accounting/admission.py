"""Admitting an attempt under all of its limits and budgets at one moment.

If one limit has no room, the call gives back what it took from the others while it waits. So a
queued call holds nothing, and every limit counts the call at the time when it is really sent.
"""

import itertools
import math
from collections.abc import Hashable, Sequence

from stackllm import Clock, DeadlineExceededError, RateLimitError, SkippedWait, StackLLMError

from .reservation import Reservation
from .wait_queue import Obstacle, Waiter

HOLD = "hold"
TICKET_SECONDS = 3.0
"""How long a store keeps a waiting call's place in the queue after the call last asked."""

# In real seconds. A store doesn't announce freed capacity, so the call at a queue's head polls.
_FIRST_POLL, _SLOWEST_POLL = 0.005, 0.2
_arrivals = itertools.count()


async def admit(reservations: Sequence[Reservation]) -> None:
    """Return once all of `reservations` are held. Raises if the call is refused."""
    for each in reservations:
        queues = each.queues.by_name
        has_peers = bool(queues) and _peers_name(reservations) in queues
        if each.must_queue(has_peers) or await each.try_take(0):
            await _Wait(reservations).run(each.clock)
            break
    for each in reservations:
        each.admitted()


def _peers_name(reservations: Sequence[Reservation]) -> Hashable:
    """Names the queue of the calls that need the same reservations.

    Only the first of them competes for room. Otherwise, with two full limits, every one of them
    would move from one limit's queue to the other's each time a call ended.
    """
    return tuple((id(each.ledger), each.scope, each.credential) for each in reservations)


class _Wait:
    """One call's wait until it holds all of its reservations."""

    def __init__(self, reservations: Sequence[Reservation]) -> None:
        self._all, self._request = reservations, reservations[0].request
        self._arrival = next(_arrivals)
        self._blocked: tuple[Obstacle, Clock, float] | None = None
        """What first blocked the call, that limit's clock, and the time."""
        self._announced = False

    async def run(self, clock: Clock) -> None:
        try:
            with Waiter(self._all[-1].queues, _peers_name(self._all), self._arrival) as peers:
                await self._reach_front(peers, clock)
                while missing := next((each for each in self._all if not each.held), None):
                    await self._take(missing, peers)
                peers.admitted(clock.monotonic())
        finally:
            if self._blocked:
                seconds = self._waited()
                self._request.observer.note("queued", limit=self._blocked[0].limit, seconds=seconds)
        if self._blocked and seconds > _SLOWEST_POLL:
            self._announce(self._blocked[0]._replace(limit="queue"), seconds)

    async def _take(self, reservation: Reservation, peers: Waiter) -> None:
        """Wait in one limit's queue until `reservation` is held, or until a hold has run out."""
        clock, poll = reservation.clock, _FIRST_POLL
        with Waiter(reservation.queues, reservation.scope, self._arrival) as place:
            while True:
                await self._reach_front(place, clock, peers)
                obstacle = await reservation.try_take(TICKET_SECONDS)
                now = clock.monotonic()
                if obstacle is None:
                    place.admitted(now)
                    return
                peers.block(obstacle, now)
                stalled_since = max((peers.queue.stall or ("", now))[1], place.queue.admitted_at)
                wait_left = reservation.wait_left(obstacle, now - stalled_since)
                wait_left = min(wait_left, await self._begin_wait(obstacle, clock, reservation))
                wait = max(0.0, obstacle.until - now)
                self._announce(obstacle, wait)
                if obstacle.limit == HOLD:
                    break
                place.block(obstacle, now)
                if wait:  # wake before the ticket expires, to renew it by asking again
                    await place.wait(TICKET_SECONDS / 3, clock.sleep(wait))
                else:
                    await place.wait(poll, clock.sleep(wait_left) if wait_left < math.inf else None)
                    poll = min(2 * poll, _SLOWEST_POLL)
        # Wait out a hold outside the queue, where it would block calls with other credentials.
        await reservation.settle()
        await clock.sleep(wait)

    async def _reach_front(self, place: Waiter, clock: Clock, peers: Waiter | None = None) -> None:
        """Wait to be first in the queue. `max_wait` runs only while a limit blocks the queue."""
        deadline = math.inf if self._request.deadline is None else self._request.deadline
        while not place.is_first:
            now, wait_left = clock.monotonic(), self._wait_left()
            if obstacle := place.watch(min(deadline, now + wait_left)):
                if peers:
                    peers.block(obstacle, now)
                wait_left = await self._begin_wait(obstacle, clock)
            timer = clock.sleep(wait_left) if obstacle and wait_left < math.inf else None
            await place.wait(deadline - now if now < deadline < math.inf else None, timer)

    async def _begin_wait(
        self, obstacle: Obstacle, clock: Clock, asking: Reservation | None = None
    ) -> float:
        """Raise if the call may not wait for `obstacle`, or else give back what it holds.

        Returns the seconds left of `request.max_wait`. `asking` is the reservation that was
        refused, or None if the obstacle was met by a call ahead of this one.
        """
        request, now = self._request, clock.monotonic()
        wait, wait_left = max(0.0, obstacle.until - now), self._wait_left()
        cause = obstacle.limit if asking else f"the calls ahead of it, under {obstacle.limit}"
        error: StackLLMError
        if request.deadline is not None and now + wait >= request.deadline:
            error = DeadlineExceededError(
                f"the call to {request.provider!r} would have to wait past its deadline for "
                f"{cause}, so it wasn't sent"
            )
            error.transient = wait > 0  # there is time left, and another provider may have room
        elif round(wait - wait_left, 3) > 0 or (wait_left <= 0 and not wait):
            cause = "a 429's wait to end" if obstacle.limit == HOLD else cause
            error = obstacle.error(
                f"the call to {request.provider!r} would have to wait longer than "
                f"max_wait={request.max_wait:g} for {cause}, so it wasn't sent"
            )
            error.transient, error.retryable, error.skipped_wait = True, False, SkippedWait()
        else:
            self._blocked = self._blocked or (obstacle, clock, now)
            for reservation in reversed(self._all):
                if reservation is not asking:
                    await reservation.settle()
            return max(wait_left, wait)  # `wait` may be the greater by a rounding error
        error.retry_after = wait or None
        request.observer.note("refused", limit=obstacle.limit)
        raise error

    def _announce(self, obstacle: Obstacle, wait: float) -> None:
        """Put the first wait for a rate limit on the call's span."""
        if not self._announced and obstacle.error is RateLimitError:
            self._request.observer.note("rate_limit_wait", limit=obstacle.limit, wait=wait)
            self._announced = True

    def _waited(self) -> float:
        return self._blocked[1].monotonic() - self._blocked[2] if self._blocked else 0.0

    def _wait_left(self) -> float:
        """The seconds left of `request.max_wait`."""
        if self._request.max_wait is None:
            return math.inf
        return round(self._request.max_wait - self._waited(), 6)
