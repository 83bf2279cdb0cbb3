"""The default store."""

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
                if entries or name in state.meters:
                    own = [entry for entry in entries if entry.meter == name]
                    if short := state.meters[name].shortfall(own, limit, now, ticket):
                        shortfalls.append(Shortfall(name, *short))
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
                state.meters[entry.meter].prune(now)
                state.meters[entry.meter].write(entry)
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

    def __repr__(self) -> str:
        return "MemoryStore()"


class _Meter:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.waiting: dict[str, tuple[int, Ticket]] = {}
        self._by_expiry: list[tuple[float, str]] = []
        self._sums = {"open": 0, "settled": 0}

    def shortfall(
        self, own: Sequence[Entry], limit: int, now: float, ticket: Ticket | None
    ) -> tuple[int, float] | None:
        self.prune(now)
        wanted = sum(entry.amount for entry in own if entry.id not in self.entries)
        ahead = sum(n for n, t in self.waiting.values() if ticket and t.since < ticket.since)
        used = sum(self._sums.values())
        if used + ahead + wanted <= limit:
            return None
        return used, room_at(self._sums["settled"] + wanted - limit, self._settled(), now)

    def write(self, entry: Entry) -> None:
        self.waiting.pop(entry.id, None)
        self._remove(entry.id)
        if entry.kind == "spent" and entry.amount:
            entry = Entry(entry.meter, "spent", self._remove("spent") + entry.amount, entry.expires)
        if entry.amount:
            self.entries[entry.id] = entry
            self._sums[entry.kind] += entry.amount
            insort(self._by_expiry, (entry.expires, entry.id))

    def prune(self, now: float) -> None:
        while self._by_expiry and self._by_expiry[0][0] <= now:
            self._remove(self._by_expiry[0][1])
        self.waiting = {id: w for id, w in self.waiting.items() if w[1].expires > now}

    def _remove(self, id: str) -> int:
        if (entry := self.entries.pop(id, None)) is None:
            return 0
        del self._by_expiry[bisect_left(self._by_expiry, (entry.expires, id))]
        self._sums[entry.kind] -= entry.amount
        return entry.amount

    def _settled(self) -> Iterator[tuple[float, int]]:
        entries = (self.entries[id] for _, id in self._by_expiry)
        return ((entry.expires, entry.amount) for entry in entries if entry.kind == "settled")


class _State:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.meters: defaultdict[str, _Meter] = defaultdict(_Meter)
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
