from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stackllm import (
    Clock,
    DeadlineExceededError,
    Handler,
    Provider,
    RateLimitError,
    Request,
    Response,
    Tokens,
)

from .._accounting.ledger import Ledger, OnStoreError, Reservation
from .._accounting.metering import Estimate, Usage, estimated
from .._shared.per_process import PerProcess
from .._shared.settings import require_positive
from .._shared.tenant import EVERYONE, Key, check_key, digest, tenant_of
from ..stores import Entry, Shortfall, Store, Ticket, open_store
from ._quota import PARTS, Quota, check_limits
from ._retry_after import held_too_long, hold_after, hold_meter
from ._wait_queue import Waiter, WaitQueue, WaitQueues

# In real seconds. Nothing tells us when another process frees room, so the first in line asks.
_FIRST_POLL, _SLOWEST_POLL = 0.005, 0.2
_TICKET_SECONDS = 3.0


@dataclass(kw_only=True, eq=False)
class RateLimit:
    """Keeps each provider key, and each tenant of it by `key`, within limits over any minute.

    A call reserves its estimate, waits its turn, and settles on what it used. With or without
    limits, a 429's wait holds back every caller that shares `store`, for up to `max_wait`.
    `per_provider` overrides limits by provider object, model or provider name. It sits inside
    `Retry` and `Fallback`, so that every attempt counts, against the provider that gets it.
    """

    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    input_tokens_per_minute: int | None = None
    output_tokens_per_minute: int | None = None
    max_concurrency: int | None = None
    per_provider: Mapping[Any, Mapping[str, int | None]] | None = None
    key: Key | None = None
    store: Store | str | None = None
    max_wait: float = 60.0
    estimate: Estimate | None = None
    on_store_error: OnStoreError = field(default="refuse", repr=False)
    lease: float = field(default=30.0, repr=False)
    clock: Clock = field(default_factory=Clock, repr=False)

    place = "RateLimit"

    def __post_init__(self) -> None:
        require_positive(self, "max_wait", "lease")
        check_key(self, self.key)
        self._limits = check_limits({name: getattr(self, name) for name in PARTS}, "RateLimit")
        self._overrides = {
            which: self._override(which, limits)
            for which, limits in (self.per_provider or {}).items()
        }
        self.store = None if self.store is None else open_store(self.store)
        self._ledger = Ledger(self.store, self.clock, self.lease, self.on_store_error)
        self._lines = PerProcess(WaitQueues)

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        with Usage() as usage:
            if limits := self._limits_of(request.provider):
                quota = Quota(f"{request.provider.key}:{tenant_of(request, self.key)}", limits)
                return await self._within(quota, usage, request, call_next)
            while held := await self._ledger.reserve(
                request.observer, (), {hold_meter(request): 0}
            ):
                await self.clock.sleep(self._wait_for(held, request, announce=True))
        try:
            return await call_next(request)
        except RateLimitError as error:
            if hold := hold_after(error, request, self.clock.time()):
                await self._ledger.record(request.observer, hold)
            raise

    async def remaining(self, provider: Provider, key: object = None) -> dict[str, int]:
        """What is free now under each of `provider`'s limits, for the tenant `key`."""
        tenant = digest(key) if self.key else EVERYONE
        quota = Quota(f"{provider.key}:{tenant}", self._limits_of(provider))
        return dict(zip(quota.limits, await self._ledger.remaining(quota.meters), strict=True))

    async def aclose(self) -> None:
        await self._ledger.aclose()

    def __getstate__(self) -> dict[str, Any]:
        if self._limits or any(self._overrides.values()):
            self._ledger.require_shared(self)
        return self.__dict__

    def _override(self, which: object, limits: Mapping[str, int | None]) -> dict[str, int]:
        if not isinstance(which, Provider | str) or not isinstance(limits, Mapping):
            raise TypeError(
                "per_provider maps a provider, a model or a provider's name to a dict of limits, "
                'such as {"gpt-5": {"requests_per_minute": 500}}'
            )
        return check_limits({**self._limits, **limits}, f"per_provider[{which!r}]")

    def _limits_of(self, provider: Provider) -> Mapping[str, int]:
        if not self._overrides:
            return self._limits
        same = (p for p in self._overrides if isinstance(p, Provider) and p.key == provider.key)
        names = (*same, provider.model, provider.name)
        return next((self._overrides[n] for n in names if n in self._overrides), self._limits)

    async def _within(
        self, quota: Quota, usage: Usage, request: Request, call_next: Handler
    ) -> Response:
        wanted = estimated(request, self.estimate) if quota.counts_tokens else (0, 0)
        reservation, reserved = Reservation(self._ledger, request.observer), quota.fit(*wanted)
        admitted: float | None = None
        hold: list[Entry] = []
        try:
            await self._queue(quota, reservation, reserved, request)
            admitted = self.clock.time()
            return await usage.measure(request, call_next)
        except RateLimitError as error:
            if admitted is not None:
                hold = hold_after(error, request, self.clock.time())
            raise
        finally:
            sent = admitted if usage.delivery.sent else None
            closing = quota.closing(reservation.id, usage.charge(reserved), sent, self.clock.time())
            try:  # in one write, so that whoever takes the freed room sees the hold
                await reservation.settle([*closing, *hold])
            finally:
                self._lines.get().wake_first(quota.scope)

    async def _queue(
        self, quota: Quota, reservation: Reservation, reserved: Tokens, request: Request
    ) -> None:
        lines, waiter, arrived = self._lines.get(), Waiter(request.deadline), self.clock.time()
        meters, poll, waited = {hold_meter(request): 0, **quota.meters}, _FIRST_POLL, False
        line = lines.join(quota.scope, waiter)
        try:
            while not lines.is_first(line, waiter):
                await waiter.wait(self._time_to_queue(line, request))
            while True:
                now = self.clock.time()
                entries = quota.opening(reservation.id, reserved, now)
                ticket = Ticket(arrived, now + _TICKET_SECONDS)
                if not (shortfalls := await reservation.take(entries, meters, ticket)):
                    break
                wait = self._wait_for(shortfalls, request, announce=not waited)
                lines.stall(line, self.clock.monotonic() + wait)
                if wait:
                    await waiter.wait(_TICKET_SECONDS / 3, self.clock.sleep(wait))
                else:
                    await waiter.wait(poll)
                poll, waited = min(2 * poll, _SLOWEST_POLL), True
        finally:
            lines.leave(quota.scope, line, waiter)
        if not waited and (wait := now - arrived) > _SLOWEST_POLL:
            request.observer.note("rate_limit_wait", limit="queue", wait=wait)

    def _time_to_queue(self, line: WaitQueue, request: Request) -> float | None:
        if request.deadline is None:
            return None
        now = self.clock.monotonic()
        if max(now, line.stuck_until) >= request.deadline:
            raise _too_late(request, "the calls ahead of it", max(0.0, line.stuck_until - now))
        return request.deadline - now

    def _wait_for(self, shortfalls: Sequence[Shortfall], request: Request, announce: bool) -> float:
        """The least that the call must wait, which is 0 if it waits for other calls to end."""
        now = self.clock.time()
        waits = {s.meter.partition(":")[0]: max(0.0, s.until - now) for s in shortfalls}
        left = (
            float("inf") if request.deadline is None else request.deadline - self.clock.monotonic()
        )
        # Rounded, so that a wait of exactly max_wait isn't refused over a float's last digit.
        if (held := round(waits.get("hold", 0.0), 3)) > self.max_wait:
            raise held_too_long(request, held, f"max_wait={self.max_wait:g}")
        if held and held >= left:
            raise held_too_long(request, held, "the call's deadline")
        limit = max(waits, key=waits.__getitem__)
        if waits[limit] >= left:
            raise _too_late(request, limit, waits[limit])
        if announce:
            request.observer.note("rate_limit_wait", limit=limit, wait=waits[limit])
        return waits[limit]


def _too_late(request: Request, obstacle: str, wait: float) -> DeadlineExceededError:
    error = DeadlineExceededError(
        f"the call to {request.provider!r} would have to wait past its deadline for {obstacle}, "
        "so it wasn't sent",
        retry_after=wait or None,
    )
    error.transient = wait > 0  # then there is time left, and another provider may have room
    return error
