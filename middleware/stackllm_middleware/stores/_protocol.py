"""What `RateLimit`, `Budget` and `Cache` ask of a store."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, runtime_checkable

REPEAT_SECONDS = 3600
"""How long a store that can fail remembers a `spent` entry's id, to count a repeat only once."""
MAX_AMOUNT = 2**53
"""The most that the layers put in one entry, whatever a caller asks for or a server reports.

SQLite and Redis fail on integers past 64 bits, and a Redis script counts exactly only up to this.
"""


class Entry(NamedTuple):
    """An amount on a named meter, which counts until `expires`. An amount of 0 deletes it.

    An `open` entry belongs to a running call, and may yet be refunded. A `settled` one is final.
    A `spent` one takes the place of the entry with its id, and is added to the meter's one running
    sum, which then lasts until `expires`: so a meter that never expires doesn't grow.
    """

    meter: str
    id: str
    amount: int
    expires: float
    """In seconds since the epoch, or infinite."""
    kind: Literal["open", "settled", "spent"] = "settled"


class Ticket(NamedTuple):
    """A caller's place in the queue, which it keeps by asking again before `expires`."""

    since: float
    expires: float


class Shortfall(NamedTuple):
    """A meter that has too little room."""

    meter: str
    used: int
    """The sum of its entries."""
    until: float
    """The soonest that there can be room: `now`, if only open entries or tickets are in the way."""


@runtime_checkable
class Store(Protocol):
    """Meters for limits and budgets, and values for the cache.

    Each method is atomic, never blocks the event loop, may be called from any loop, and raises
    `StoreUnavailableError` if it fails. A store reads no clock: it is told the time. Processes
    that share one have only the wall clock in common, so setting that back restarts a current
    wait, and setting it forward ends one early.

    Two more async methods are optional. `reset_meter(meter, running, now)`, for `Budget.reset`,
    deletes the entries of `meter` whose ids aren't on the meter `running`. `expire_by(meter,
    latest)` brings its settled entries' expiry forward, after the clock was set back. A store is
    taken to be shared between processes unless, like `MemoryStore`, it has a true `in_memory`,
    and then it also needs that class's `settled()` and `clear_memory()`. Two store objects with
    equal `location` attributes hold the same data, so two budgets in them charge a count once.
    """

    async def reserve(
        self,
        entries: Sequence[Entry],
        limits: Mapping[str, int],
        now: float,
        ticket: Ticket | None = None,
    ) -> list[Shortfall]:
        """Write `entries` if that leaves every meter in `limits` within its limit, else none.

        With a ticket, room must also be left for the entries that wait under earlier tickets, and
        refused entries wait under this one until they are written or it expires. Entries that are
        there already have been reserved before: they are not counted twice.
        """

    async def write(self, entries: Sequence[Entry], now: float) -> None:
        """Put each entry in place of the one with its meter and id. Repeating it is harmless."""

    async def get(self, key: str, now: float) -> bytes | None:
        """The value, unless it has expired."""

    async def put(self, key: str, value: bytes, expires: float, now: float) -> None:
        """Keep a value until `expires`, which may be infinite."""

    async def aclose(self) -> None:
        """Close the running loop's connections. A later call opens new ones."""


def room_at(excess: int, settled: Iterable[tuple[float, int]], now: float) -> float:
    """When `excess` will have expired, given the settled entries' expiries and amounts in order."""
    until = now
    for expires, amount in settled:
        if excess <= 0:
            break
        until, excess = expires, excess - amount
    return until
