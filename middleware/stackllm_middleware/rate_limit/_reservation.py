"""What one call puts on `RateLimit`'s meters."""

import math
from collections.abc import Mapping
from typing import Literal

from stackllm import Request, Tokens

from .._accounting.admission import HOLD
from .._accounting.ledger import Ledger
from .._accounting.metering import Usage
from .._accounting.reservation import Reservation
from .._accounting.wait_queue import Obstacle
from ..stores import Entry, Shortfall, Ticket
from ..stores._protocol import MAX_AMOUNT
from ._hold import held_too_long, hold_after, hold_meter, longest_hold
from ._quota import MINUTE, PARTS

_SKEW = 1.0
"""Seconds by which the clocks of machines that share a store may differ unnoticed."""


def meters_of(scope: str, limits: Mapping[str, int]) -> dict[str, int]:
    return {f"{name}:{scope}": limit for name, limit in limits.items()}


class RateReservation(Reservation):
    tokens = Tokens(0, 0)

    def __init__(
        self,
        ledger: Ledger,
        request: Request,
        scope: str,
        limits: Mapping[str, int],
        longest_wait: float,
    ) -> None:
        super().__init__(ledger, request, scope, request.provider.key_for(request))
        self.asks_in_turn = bool(limits)
        self._longest_wait = longest_wait
        meters = meters_of(scope, limits)
        self._meters = {hold_meter(self.credential): 0, **meters}
        self._parts = [
            (meter, part)
            for name, meter in zip(limits, meters, strict=True)
            for part in PARTS[name]
        ]

    async def ask(self, id: str, now: float, ticket: Ticket) -> Obstacle | None:
        shortfalls = await self.reserve(self._opening(id, now), self._meters, now, ticket)
        if not shortfalls:
            return None
        waits = {s.meter.partition(":")[0]: await self._wait_for(s) for s in shortfalls}
        limit = HOLD if HOLD in waits else max(waits, key=waits.__getitem__)
        return Obstacle(limit, self.clock.monotonic() + waits[limit])

    def wait_left(self, obstacle: Obstacle, stalled: float) -> float:
        if obstacle.limit == HOLD:
            request = self.request
            # Rounded, so that a wait of exactly max_wait isn't refused over a float's last digit.
            wait = round(obstacle.until - self.clock.monotonic(), 3)
            too_long = wait > self._longest_wait
            if too_long or (request.deadline is not None and obstacle.until >= request.deadline):
                request.observer.note("refused", limit=HOLD)
                bound = f"max_wait={self._longest_wait:g}" if too_long else "the call's deadline"
                raise held_too_long(request, wait, bound)
        return math.inf

    def announce(self, limit: str, wait: float) -> bool:
        self.request.observer.note("rate_limit_wait", limit=limit, wait=wait)
        return True

    def leased(self, id: str, now: float) -> list[Entry]:
        return [entry for entry in self._opening(id, now) if entry.id.endswith(("output", "slot"))]

    def closing(self, id: str, usage: Usage, error: BaseException | None) -> list[Entry]:
        """Input counts from when it was sent, and output from when the last of it was generated."""
        used, now = usage.charge(self.tokens), self.ledger.now()
        entries = self._entries(
            id,
            request=(int(usage.delivery.sent), self.admitted_at + MINUTE, "settled"),
            input=(min(used.input or 0, MAX_AMOUNT), self.admitted_at + MINUTE, "settled"),
            output=(min(used.output or 0, MAX_AMOUNT), now + MINUTE, "settled"),
            slot=(0, now, "settled"),
        )
        # The hold goes in the same write, so that the call that takes the freed slot sees it.
        return entries + hold_after(error, self.credential, now)

    def _opening(self, id: str, now: float) -> list[Entry]:
        # If the process is killed, its slot comes free with the lease. The server may go on
        # generating until then, so the output counts for a minute more.
        lapses = now + self.ledger.lease if self.ledger.shared else math.inf
        return self._entries(
            id,
            request=(1, now + MINUTE, "settled"),
            input=(self.tokens.input or 0, now + MINUTE, "open"),
            output=(self.tokens.output or 0, lapses + MINUTE, "open"),
            slot=(1, lapses, "open"),
        )

    def _entries(
        self, id: str, **parts: tuple[int, float, Literal["open", "settled"]]
    ) -> list[Entry]:
        return [Entry(meter, f"{id}.{part}", *parts[part]) for meter, part in self._parts]

    async def _wait_for(self, shortfall: Shortfall) -> float:
        """Minimum seconds until the meter has room. 0 when only running calls are in the way."""
        now = self.ledger.now()
        wait = max(0.0, shortfall.until - now)
        longest = longest_hold(shortfall) if shortfall.meter.startswith(HOLD) else MINUTE
        # No entry lasts longer than `longest`, so a longer wait means that the clock was set back.
        if wait > longest + _SKEW and await self.ledger.expire_by(shortfall.meter, now + longest):
            return longest
        return wait
