"""One meter of the memory store."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence

from ._protocol import Entry, Shortfall, Ticket, room_at


class Meter:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.waiting: dict[str, tuple[int, Ticket]] = {}
        self.sums = {"open": 0, "settled": 0}
        self._by_expiry: list[tuple[float, str]] = []
        self._expired = 0
        """The count of expired items at the front of `_by_expiry`, which are deleted in bulk."""

    def shortfall(
        self, name: str, entries: Sequence[Entry], limit: int, now: float, ticket: Ticket | None
    ) -> Shortfall | None:
        """None if there is room for those of `entries` that are on this meter."""
        self.prune(now)
        room, settled = limit, self.sums["settled"]
        for entry in entries:
            if entry.meter == name and entry.id not in self.entries:
                room -= entry.amount
        used, ahead = settled + self.sums["open"], 0
        if ticket and self.waiting:
            ahead = sum(n for n, other in self.waiting.values() if other.since < ticket.since)
        if used + ahead <= room:
            return None
        return Shortfall(name, used, room_at(settled - room, self._settled(), now))

    def write(self, entry: Entry) -> None:
        meter, id, amount, expires, kind = entry
        if self.waiting:
            self.waiting.pop(id, None)
        if id in self.entries:
            self._remove(id)
        if not amount:
            return
        if kind == "spent":
            id, kind, amount = "spent", "settled", amount + self._remove("spent")
            entry = Entry(meter, id, amount, expires)
        self.entries[id] = entry
        self.sums[kind] += amount
        order, place = self._by_expiry, (expires, id)
        if kind == "open" and expires == math.inf:  # only a later write ends it
            return
        if order and place < order[-1]:
            insort(order, place, self._expired)
        else:
            order.append(place)

    def prune(self, now: float) -> None:
        order = self._by_expiry
        while self._expired < len(order) and order[self._expired][0] <= now:
            entry = self.entries.pop(order[self._expired][1])
            self.sums[entry.kind] -= entry.amount
            self._expired += 1
        if 2 * self._expired > len(order):
            del order[: self._expired]
            self._expired = 0
        if self.waiting:
            self.waiting = {id: w for id, w in self.waiting.items() if w[1].expires > now}

    def _remove(self, id: str) -> int:
        if (entry := self.entries.pop(id, None)) is None:
            return 0
        order, place = self._by_expiry, (entry.expires, id)
        if entry.kind != "open" or entry.expires != math.inf:
            del order[-1 if order[-1] == place else bisect_left(order, place, self._expired)]
        self.sums[entry.kind] -= entry.amount
        return entry.amount

    def _settled(self) -> Iterator[tuple[float, int]]:
        for position in range(self._expired, len(self._by_expiry)):
            entry = self.entries[self._by_expiry[position][1]]
            if entry.kind == "settled":
                yield entry.expires, entry.amount
