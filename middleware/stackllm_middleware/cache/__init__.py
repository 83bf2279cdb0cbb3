import asyncio
import math
from collections.abc import Awaitable
from contextvars import ContextVar
from dataclasses import dataclass, field

from stackllm import Clock, Handler, Request, Response, replay

from .._shared.correction import problem_of
from .._shared.partial_result import carry_tokens
from .._shared.per_process import PerProcess
from .._shared.settings import require_positive
from .._shared.tenant import Key, check_key, tenant_of
from ..stores import MemoryStore, Store, open_store
from ._entry import dump_entry, load_entry
from ._forgiving_store import ForgivingStore
from ._single_flight import BufferedSink, Flight

_MAX_LEADERS = 3
"""After this many single-flight leaders fail, the waiting calls are all sent at once."""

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
        store = MemoryStore() if self.store is None else self.store
        self._store = ForgivingStore(store, self.clock)
        self._flights: PerProcess[dict[tuple[str, float | None], Flight]] = PerProcess(dict)

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        if (tenant := tenant_of(request, self.key)) is None:
            return await call_next(request)
        name = f"cache:{tenant}:{request.provider.fingerprint(request)}"
        flight = Flight()
        if request.on_event is None:
            response, hit = await self._share(name, flight, request, call_next)
        else:
            sink = BufferedSink(request.on_event, flight)
            response, hit = await self._streamed(name, flight, sink, request, call_next)
        if hit:  # after the flight is over, so that this caller's sink stalls nobody
            request.observer.note("cache_hit")
            await replay(response, request.on_event)
        return response

    async def aclose(self) -> None:
        await self._store.aclose()

    async def _streamed(
        self, name: str, flight: Flight, sink: BufferedSink, request: Request, call_next: Handler
    ) -> tuple[Response, bool]:
        try:
            response, hit = await self._share(
                name, flight, request, lambda request: call_next(request.replace(on_event=sink))
            )
        except Exception as error:
            await _after(error, sink.drain())  # the events that came before the error
            raise
        except asyncio.CancelledError as cancellation:
            await _after(cancellation, sink.abort())
            raise
        await _after(response, sink.drain())
        return response, hit

    async def _share(
        self, name: str, own: Flight, request: Request, call_next: Handler
    ) -> tuple[Response, bool]:
        """Follow the identical call that is in flight, or else lead. Also says if it was a hit."""
        # A leader may sit out a wait that a call with a shorter max_wait has to skip.
        flights, key, failed_leaders = self._flights.get(), (name, request.max_wait), 0
        while failed_leaders < _MAX_LEADERS and name not in _leading.get():
            if (flight := flights.setdefault(key, own)) is own:
                break
            await flight.follow(request)
            if hit := self._usable(flight.entry, request):
                return hit, True
            failed_leaders += not flight.abandoned
        token = _leading.set((*_leading.get(), name))
        try:
            return await self._fetch(name, own, request, call_next)
        except asyncio.CancelledError:
            own.abandoned = own.entry is None
            raise
        finally:
            if flights.get(key) is own:
                del flights[key]
            own.end()
            _leading.reset(token)

    async def _fetch(
        self, name: str, flight: Flight, request: Request, call_next: Handler
    ) -> tuple[Response, bool]:
        stored = await self._store.get(name, request)
        if hit := self._usable(stored, request):
            flight.entry = stored
            return hit, True
        if request.reservations:
            # Or a limit further in could release the leader's slot to one of its own followers.
            request = request.replace(reservations=())
        response = await call_next(request)
        if _is_reusable(response, request):
            flight.entry = dump_entry(response, self.clock.time())
            if flight.entry:
                flight.end()  # the followers needn't wait for the store
                ttl = self.ttl or math.inf
                await _after(response, self._store.put(name, flight.entry, ttl, request))
        return response, False

    def _usable(self, entry: bytes | None, request: Request) -> Response | None:
        # This caller's ttl and checks may be stricter than those of the one who stored it.
        hit = load_entry(entry, self.clock.time() - (self.ttl or math.inf)) if entry else None
        return hit if hit and _is_reusable(hit, request) else None


async def _after(outcome: Response | BaseException, step: Awaitable[None]) -> None:
    """Await a step that follows a paid attempt, whose tokens are kept if the step raises."""
    try:
        await step
    except BaseException as interruption:
        carry_tokens(outcome, interruption)
        raise


def _is_reusable(response: Response, request: Request) -> bool:
    return (
        response.finish_reason in ("stop", "tool_calls")
        and not (response.paused or problem_of(response, request))
        and not any(call.problem or call.arguments is None for call in response.tool_calls)
        and request.accepts(response)
    )
