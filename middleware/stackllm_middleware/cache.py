from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TypeVar

from pydantic_core import from_json, to_json

from stackllm import (
    Clock,
    Event,
    Handler,
    InvalidRequestError,
    Request,
    Response,
    Sink,
    StoreUnavailableError,
    Tokens,
    replay,
)

from ._shared.correction import problem_of
from ._shared.partial_result import carry_tokens
from ._shared.per_process import PerProcess
from ._shared.settings import require_positive
from ._shared.tenant import Key, check_key, tenant_of
from .stores import MemoryStore, Store, open_store
from .stores._outage import Outages

_MAX_LEADERS = 3
"""After this many single-flight leaders fail, the waiting calls are all sent at once."""

# An identical call made from inside the leader's own sink would otherwise wait on itself.
_leading: ContextVar[tuple[str, ...]] = ContextVar("leading", default=())

_FORMAT = "stackllm.cache"
_VERSION = 1  # of an entry; every later release must still read version 1
# These describe the call that was made, or are worked out anew by the layers further out.
_NOT_KEPT = ("headers", "metadata", "tokens", "earlier_tokens", "cached", "parsed")
_NO_TOKENS, _NO_COST = Tokens(0, 0), Tokens(0, 0, cost=Decimal(0))

_T = TypeVar("_T")


@dataclass(kw_only=True, eq=False)
class Cache:
    """Answers a request that was answered within `ttl` seconds, or is being answered now.

    Only whole replies that the outer layers accept are kept. Tenants, by `key`, share nothing, and
    a call whose key is missing, or that acts at the vendor, goes uncached. It sits inside
    `WireMapping`, so that it keys on what is really sent, and outside `Retry`, `Budget` and
    `RateLimit`, so that a hit costs nothing.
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
        tenant = tenant_of(request, self.key)
        if tenant is None or request.provider.has_side_effects(request):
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

    def clear_memory(self) -> None:
        """Forget every reply, if they are kept in memory."""
        self._store.clear_memory()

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
    raw = response.raw
    return (
        response.finish_reason in ("stop", "tool_calls")
        and not (response.paused or problem_of(response, request))
        and not any(call.problem or call.arguments is None for call in response.tool_calls)
        # 0.2 stored a reply that a host's guardrail had blocked under "stop".
        and not (isinstance(raw, dict) and request.provider.codec.reports_block(raw))
        and request.accepts(response)
    )


def dump_entry(response: Response, now: float) -> bytes | None:
    """None if some layer has put into the response what JSON can't hold."""
    kept = {name: value for name, value in response.to_dict().items() if name not in _NOT_KEPT}
    entry = {"format": _FORMAT, "version": _VERSION, "stored": now, "response": kept}
    if response.cost is not None:  # Cost sits further in, so it never sees a hit to price it at 0
        entry["priced"] = True
    try:
        return to_json(entry)
    except ValueError:
        return None


def load_entry(data: bytes, stored_after: float) -> Response | None:
    """A hit that shares nothing with any other, or None if the entry is too old or unreadable."""
    try:
        entry = from_json(data)
        if (entry["format"], entry["version"]) != (_FORMAT, _VERSION):
            return None
        if entry["stored"] <= stored_after:
            return None
        free = {"cached": True, "tokens": _NO_COST if entry.get("priced") else _NO_TOKENS}
        return Response.parse(entry["response"] | free, "response")
    except (ValueError, LookupError, TypeError, InvalidRequestError):
        return None


class ForgivingStore:
    """A failure is a miss, and a call spends at most half the time it has left on an operation."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store, self._clock = store, clock
        self._outages = Outages("the cache misses until it is back")

    async def get(self, name: str, request: Request) -> bytes | None:
        return await self._forgiven(self._store.get(name, self._clock.time()), request)

    async def put(self, name: str, entry: bytes, ttl: float, request: Request) -> None:
        await self._forgiven(self._put(name, entry, ttl), request)

    def clear_memory(self) -> None:
        if hasattr(self._store, "clear_memory"):
            self._store.clear_memory()

    async def aclose(self) -> None:
        await self._store.aclose()

    async def _put(self, name: str, entry: bytes, ttl: float) -> None:
        now = self._clock.time()
        await self._store.put(name, entry, now + ttl, now)
        self._outages.ongoing = False

    async def _forgiven(self, operation: Awaitable[_T], request: Request) -> _T | None:
        try:
            if (seconds := self._time_left(request)) is None:
                return await operation
            async with asyncio.timeout(seconds / 2):
                return await operation
        except TimeoutError:
            late = StoreUnavailableError("the cache's store didn't answer in time for the call")
            self._outages.report(late, request.observer)
        except StoreUnavailableError as error:
            self._outages.report(error, request.observer)
        return None

    def _time_left(self, request: Request) -> float | None:
        """Seconds until the deadline or the provider's timeout, if the call has either."""
        left = []
        if request.deadline is not None:
            left.append(request.deadline - self._clock.monotonic())
        if request.provider_timeout and (due := request.provider_timeout.when()) is not None:
            left.append(due - asyncio.get_running_loop().time())
        return min((seconds for seconds in left if seconds > 0), default=None)


class Flight:
    """One call, the leader, which identical calls on any event loop can follow and wait for."""

    def __init__(self) -> None:
        self.entry: bytes | None = None
        """The reply, if it can be shared."""
        self.abandoned = False
        """The leader was cancelled, which says nothing about the next leader's chances."""
        self._begun, self._ended = _Signal(), _Signal()

    async def follow(self, request: Request) -> None:
        await self._begun.wait()
        # On its own, a streamed call would have had its first event by now.
        with _timeout_paused(request) if request.on_event else nullcontext():
            await self._ended.wait()

    def begin(self) -> None:
        """Mark the start of the leader's reply: its first event, or its end if not streamed."""
        self._begun.set()

    def end(self) -> None:
        self._begun.set()
        self._ended.set()


class _Signal:
    """An `asyncio.Event` for waiters on any loop. It costs almost nothing if nobody waits."""

    def __init__(self) -> None:
        self._is_set = False
        self._waiters: list[Future[None]] = []

    async def wait(self) -> None:
        waiter: Future[None] = Future()
        self._waiters.append(waiter)  # before the flag is read, so that set() can't miss it
        if not self._is_set:
            await asyncio.wrap_future(waiter)

    def set(self) -> None:
        self._is_set = True
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if waiter.set_running_or_notify_cancel():  # false for a follower who has left
                waiter.set_result(None)


class BufferedSink:
    """Feeds the leader's sink from a task of its own, so that a slow sink stalls no follower.

    An exception from the sink is raised at the next event, or by `drain()`.
    """

    def __init__(self, sink: Sink, flight: Flight) -> None:
        self._sink, self._flight = sink, flight
        self._events: deque[Event] = deque()
        self._feeder: asyncio.Task[None] | None = None

    async def __call__(self, event: Event) -> None:
        self._flight.begin()
        self._events.append(event)
        if self._feeder is None or self._feeder.done():
            await self.drain()
            self._feeder = asyncio.create_task(self._feed())
            await asyncio.sleep(0)  # a sink that never waits gets each event as it arrives

    async def drain(self) -> None:
        """Wait until the sink has taken every event."""
        feeder, self._feeder = self._feeder, None
        if feeder is not None:
            await feeder

    async def abort(self) -> None:
        """Interrupt the sink, and wait until it has stopped."""
        feeder, self._feeder = self._feeder, None
        if feeder is not None:
            feeder.cancel()
            await asyncio.gather(feeder, return_exceptions=True)

    async def _feed(self) -> None:
        while self._events:
            await self._sink(self._events.popleft())


@contextmanager
def _timeout_paused(request: Request) -> Iterator[None]:
    """Stop a provider's timeout, for a wait during which the provider is known to be answering."""
    scope = request.provider_timeout
    due, now = scope.when() if scope else None, asyncio.get_running_loop().time
    if scope is None or due is None:
        yield
        return
    left = due - now()
    with suppress(RuntimeError):  # the timeout may have ended already
        scope.reschedule(None)
    try:
        yield
    finally:
        with suppress(RuntimeError):
            scope.reschedule(now() + left)
