"""The default store."""

import math
import threading
from bisect import bisect_left, insort
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from .._shared.per_process import PerProcess
from .._shared.settings import require_positive
from ._protocol import Entry, Shortfall, Ticket, room_at

_FIRST_SWEEP = 256
_VALUE_OVERHEAD = 300  # bytes for a value's key and bookkeeping


class MemoryStore:
    """The process's own store: a forked or unpickled copy starts empty.

    Past `max_bytes` of cached replies, the least recently used go. Meters go once they are empty.
    """

    in_memory = True

    def __init__(self, max_bytes: int = 64 * 1024 * 1024) -> None:
        self.max_bytes = max_bytes
        require_positive(self, "max_bytes")
        self._state = PerProcess(_State)

    async def reserve(
        self,
        entries: Sequence[Entry],
        limits: Mapping[str, int],
        now: float,
        ticket: Ticket | None = None,
    ) -> list[Shortfall]:
        state = self._state.get()
        with state.lock:
            shortfalls = []
            for name, limit in limits.items():
                meter = state.meters[name] if entries else state.meters.get(name)
                if meter and (short := meter.shortfall(name, entries, limit, now, ticket)):
                    shortfalls.append(short)
            for entry in entries:
                if not shortfalls:
                    state.meters[entry.meter].write(entry)
                elif ticket:
                    state.meters[entry.meter].waiting[entry.id] = entry.amount, ticket
            state.sweep(now)
            return shortfalls

    async def write(self, entries: Sequence[Entry], now: float) -> None:
        state = self._state.get()
        with state.lock:
            for entry in entries:
                meter = state.meters[entry.meter]
                meter.prune(now)
                meter.write(entry)
            state.sweep(now)

    async def get(self, key: str, now: float) -> bytes | None:
        state = self._state.get()
        with state.lock:
            value, expires = state.values.get(key, (None, now))
            if expires <= now:
                state.forget(key)
                return None
            state.values.move_to_end(key)
            return value

    async def put(self, key: str, value: bytes, expires: float, now: float) -> None:
        state = self._state.get()
        with state.lock:
            state.forget(key)
            if _size(value) <= self.max_bytes:
                state.values[key] = value, expires
                state.size += _size(value)
            while state.size > self.max_bytes:
                state.forget(next(iter(state.values)))

    async def aclose(self) -> None:
        """There is nothing to close, and the contents stay."""

    def clear_memory(self) -> None:
        """Forget all meters and values."""
        self._state = PerProcess(_State)

    async def reset_meter(self, meter: str, running: str, now: float) -> None:
        await self.expire_by(meter, now)  # every open entry here is a running call's

    def settled(self, meter: str, now: float) -> int:
        state = self._state.get()
        with state.lock:
            state.meters[meter].prune(now)
            return state.meters[meter].sums["settled"]

    async def expire_by(self, meter: str, latest: float) -> None:
        state = self._state.get()
        with state.lock:
            for entry in list(state.meters[meter].entries.values()):
                if entry.kind == "settled" and entry.expires > latest:
                    state.meters[meter].write(entry._replace(expires=latest))

    def __repr__(self) -> str:
        return "MemoryStore()"


class _State:
    def __init__(self) -> None:
        # Reentrant, since the garbage collector may settle a closed loop's call at any point.
        self.lock = threading.RLock()
        self.meters: defaultdict[str, Meter] = defaultdict(Meter)
        self.values: OrderedDict[str, tuple[bytes, float]] = OrderedDict()
        self.size = 0
        self._sweep_at = _FIRST_SWEEP

    def sweep(self, now: float) -> None:
        """Drop the meters of tenants that have gone quiet, each time the count has doubled."""
        if len(self.meters) >= self._sweep_at:
            for name, meter in list(self.meters.items()):
                meter.prune(now)
                if not meter.entries and not meter.waiting:
                    del self.meters[name]
            self._sweep_at = max(_FIRST_SWEEP, 2 * len(self.meters))

    def forget(self, key: str) -> None:
        if key in self.values:
            self.size -= _size(self.values.pop(key)[0])


def _size(value: bytes) -> int:
    return len(value) + _VALUE_OVERHEAD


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
