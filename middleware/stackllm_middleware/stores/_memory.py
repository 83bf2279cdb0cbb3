"""The default store."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence

from .._shared.per_process import PerProcess
from .._shared.settings import require_positive
from ._meter import Meter
from ._protocol import Entry, Shortfall, Ticket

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

    def __repr__(self) -> str:
        return "MemoryStore()"

    def _settled(self, meter: str, now: float) -> int:
        state = self._state.get()
        with state.lock:
            state.meters[meter].prune(now)
            return state.meters[meter].sums["settled"]

    async def _expire_by(self, meter: str, latest: float) -> None:
        state = self._state.get()
        with state.lock:
            for entry in list(state.meters[meter].entries.values()):
                if entry.kind == "settled" and entry.expires > latest:
                    state.meters[meter].write(entry._replace(expires=latest))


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
