import asyncio
import math
from contextvars import ContextVar
from dataclasses import dataclass, field

from stackllm import Clock, Handler, Request, Response, StoreUnavailableError, replay

from .._shared.per_process import PerProcess
from .._shared.settings import require_positive
from .._shared.tenant import Key, check_key, tenant_of
from ..stores import MemoryStore, Store, open_store
from ..stores._outage import Outages
from ._entry import dump_entry, load_entry
from ._single_flight import Flight

_MAX_LEADERS = 3
"""After so many leaders have brought nothing, the rest go together rather than one by one."""

# An identical call made from inside the leader's own sink would otherwise wait on itself.
_leading: ContextVar[tuple[str, ...]] = ContextVar("leading", default=())


@dataclass(kw_only=True, eq=False)
class Cache:
    """Answers a request that was answered within `ttl` seconds, or is being answered now.

    Only whole replies that the outer layers accept are kept. Tenants, by `key`, share nothing, and
    a call whose key is missing goes uncached. It sits inside `WireMapping`, so that it keys on what
    is really sent, and outside `Retry`, `Budget` and `RateLimit`, so that a hit costs nothing.
    """

    store: Store | str | None = None
    ttl: float | None = 3600.0
    key: Key | None = None
    clock: Clock = field(default_factory=Clock, repr=False)

    place = "Cache"

    def __post_init__(self) -> None:
        require_positive(self, optional=["ttl"])
        check_key(self, self.key)
        self.store = None if self.store is None else open_store(self.store)
        self._store = MemoryStore() if self.store is None else self.store
        self._outages = Outages("the cache misses until it is back")
        self._flights: PerProcess[dict[str, Flight]] = PerProcess(dict)

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        if (tenant := tenant_of(request, self.key)) is None:
            return await call_next(request)
        name = f"cache:{tenant}:{request.provider.fingerprint(request)}"
        response, hit = await self._share(name, request, call_next)
        if hit:  # after the flight is over, so that this caller's sink holds nobody up
            request.observer.note("cache_hit")
            await replay(response, request.on_event)
        return response

    async def aclose(self) -> None:
        await self._store.aclose()

    async def _share(
        self, name: str, request: Request, call_next: Handler
    ) -> tuple[Response, bool]:
        flights, own, fruitless = self._flights.get(), Flight(), 0
        while fruitless < _MAX_LEADERS and name not in _leading.get():
            if (flight := flights.setdefault(name, own)) is own:
                break
            await flight.follow(request)
            if hit := self._usable(flight.entry, request):
                return hit, True
            fruitless += not flight.abandoned
        token = _leading.set((*_leading.get(), name))
        try:
            return await self._fetch(name, own, request, call_next)
        except asyncio.CancelledError:
            own.abandoned = True
            raise
        finally:
            if flights.get(name) is own:
                del flights[name]
            own.end()
            _leading.reset(token)

    async def _fetch(
        self, name: str, flight: Flight, request: Request, call_next: Handler
    ) -> tuple[Response, bool]:
        stored = await self._get(name, request)
        if hit := self._usable(stored, request):
            flight.entry = stored
            return hit, True
        response = await call_next(flight.leading(request))
        if _is_whole(response) and request.accepts(response):
            flight.entry = dump_entry(response, self.clock.time())
            if flight.entry:
                await self._put(name, flight.entry, request)
        return response, False

    def _usable(self, entry: bytes | None, request: Request) -> Response | None:
        # This caller's ttl and checks may be stricter than those of the one who stored it.
        hit = load_entry(entry, self.clock.time() - (self.ttl or math.inf)) if entry else None
        return hit if hit and _is_whole(hit) and request.accepts(hit) else None

    async def _get(self, name: str, request: Request) -> bytes | None:
        try:
            return await self._store.get(name, self.clock.time())
        except StoreUnavailableError as error:
            self._outages.report(error, request.observer)
            return None

    async def _put(self, name: str, entry: bytes, request: Request) -> None:
        now = self.clock.time()
        try:
            await self._store.put(name, entry, now + (self.ttl or math.inf), now)
            self._outages.ongoing = False
        except StoreUnavailableError as error:
            self._outages.report(error, request.observer)


def _is_whole(response: Response) -> bool:
    return (
        response.finish_reason in ("stop", "tool_calls")
        and not response.paused
        and not any(call.problem or call.arguments is None for call in response.tool_calls)
    )
