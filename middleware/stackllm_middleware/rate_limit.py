import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from stackllm import (
    Clock,
    Handler,
    LimitExceededError,
    Observer,
    Provider,
    ProviderLike,
    RateLimitError,
    Request,
    Response,
    Tokens,
)

from ._accounting.admission import HOLD
from ._accounting.attempt import Attempt
from ._accounting.estimate import USUAL_OUTPUT, Estimate
from ._accounting.ledger import Ledger, OnStoreError
from ._accounting.meter import Meter, Metered
from ._accounting.reservation import Reservation
from ._accounting.wait_queue import Obstacle
from ._shared.settings import require_positive
from ._shared.tenant import EVERYONE, Key, check_key, digest, tenant_of
from .stores import Entry, Shortfall, Store, Ticket, open_store
from .stores._protocol import MAX_AMOUNT

_MINUTE = 60.0
_PARTS = {
    "requests_per_minute": ("request",),
    "tokens_per_minute": ("input", "output"),
    "input_tokens_per_minute": ("input",),
    "output_tokens_per_minute": ("output",),
    "max_concurrency": ("slot",),
}
"""What each limit counts."""
_TOKEN_LIMITS = frozenset(name for name in _PARTS if "tokens" in name)
_SKEW = 1.0
"""Seconds by which the clocks of machines that share a store may differ unnoticed."""
_LONGEST_HOLD = 3600.0
"""The longest hold, in seconds, in case the server names a wait that is far too long."""
_PER_SECOND = 1_000_000
"""A hold's amount is its length in microseconds, from which a clock step can be recognised."""


@dataclass(kw_only=True, eq=False)
class RateLimit(Metered):
    """Keeps each provider key, and each tenant of it by `key`, within limits over any minute.

    A call reserves its estimate, waits its turn, and settles on what it used. With or without
    limits, a 429's wait holds back every caller that shares `store`, for up to `max_wait`.
    `per_provider` overrides limits by provider object, model or provider name. It sits inside
    `Retry` and `Fallback`, so that every attempt counts, against the provider that gets it.
    """

    requests_per_minute: int | None = None
    """Every attempt that is sent counts, even one that fails."""
    tokens_per_minute: int | None = None
    input_tokens_per_minute: int | None = None
    """Tokens that are read from the prompt cache count."""
    output_tokens_per_minute: int | None = None
    """They count while the reply is generated, and for a minute after.

    A call with no `max_tokens` reserves up to 1,024.
    """
    max_concurrency: int | None = None
    per_provider: Mapping[Any, Mapping[str, int | None]] | None = None
    key: Key | None = None
    store: Store | str | None = None
    max_wait: float = 60.0
    """The longest 429 hold to wait out, in seconds.

    A hold lasts an hour at most, and a credential in a call's `headers` has its own.
    """
    estimate: Estimate | None = None
    on_store_error: OnStoreError = field(default="refuse", repr=False)
    lease: float = field(default=30.0, repr=False)
    """Seconds until a killed process's concurrency slots are freed.

    A running call renews its lease three times in that period.
    """
    clock: Clock = field(default_factory=Clock, repr=False)

    place = "RateLimit"

    def __post_init__(self) -> None:
        require_positive(self, "max_wait", "lease")
        check_key(self, self.key)
        self._limits = _check_limits({name: getattr(self, name) for name in _PARTS}, "RateLimit")
        self._overrides = {
            which: self._override(which, limits)
            for which, limits in (self.per_provider or {}).items()
        }
        self.store = None if self.store is None else open_store(self.store)
        self._ledger = Ledger(self.store, self.clock, self.lease, self.on_store_error, steady=True)

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        ledger, provider = self._ledger, request.provider
        if ledger.shared or isinstance(call_next, Meter) or self._limits_of(provider):
            return await super().__call__(request, call_next)
        # Every default client comes this way. It has nothing to reserve, so only a hold matters.
        credential = provider.key_for(request)
        if await ledger.store.reserve((), {_hold_meter(credential): 0}, ledger.now()):
            return await super().__call__(request, call_next)
        try:
            return await call_next(request)
        except RateLimitError as error:
            if hold := _hold_after(error, credential, ledger.now()):
                await ledger.record(request.observer, hold)
            raise

    async def remaining(self, provider: ProviderLike, key: object = None) -> dict[str, int]:
        """What is free now under each of `provider`'s limits, for the tenant `key`."""
        limits, tenant = self._limits_of(provider), digest(key) if self.key else EVERYONE
        room = await self._ledger.remaining(_meters_of(f"{provider.key}:{tenant}", limits))
        return dict(zip(limits, room, strict=True))

    def clear_memory(self) -> None:
        """Forget all usage and holds, if they are kept in memory."""
        self._ledger.clear_memory()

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
                'such as {"gpt-6-sol": {"requests_per_minute": 500}}'
            )
        return _check_limits({**self._limits, **limits}, f"per_provider[{which!r}]")

    def _limits_of(self, provider: ProviderLike) -> Mapping[str, int]:
        if not self._overrides:
            return self._limits
        same = (p for p in self._overrides if isinstance(p, Provider) and p.key == provider.key)
        names = (*same, provider.model, provider.name)
        return next((self._overrides[n] for n in names if n in self._overrides), self._limits)

    async def _join(self, attempt: Attempt) -> Reservation:
        request = attempt.request
        limits = self._limits_of(request.provider)
        scope = request.provider.key_for(request)
        if limits:
            scope = f"{request.provider.key}:{tenant_of(request, self.key)}"
        reservation = _RateReservation(self._ledger, attempt, scope, limits, self.max_wait)
        if not _TOKEN_LIMITS.isdisjoint(limits):
            reservation.tokens = _fit(limits, attempt.estimate(self.estimate), request.observer)
        return reservation


def _check_limits(limits: Mapping[str, object], where: str) -> dict[str, int]:
    """Validate the limits, and return those that are set."""
    checked = {}
    for name, limit in limits.items():
        if name not in _PARTS:
            raise ValueError(f"{where} has no limit {name!r}; the limits are {', '.join(_PARTS)}")
        if limit is None:
            continue
        if not isinstance(limit, int | float) or not 1 <= limit < math.inf:
            raise ValueError(f"{name} of {where} must be 1 or more, or None, not {limit!r}")
        checked[name] = int(limit)
    return checked


def _fit(limits: Mapping[str, int], wanted: Tokens, observer: Observer) -> Tokens:
    """The tokens to reserve. With no `max_tokens`, the guess at the reply shrinks to fit."""
    input, output, guess = wanted.input or 0, wanted.output, USUAL_OUTPUT
    for name, limit in limits.items():
        parts = _PARTS[name]
        needed = input * ("input" in parts) + (output or 0) * ("output" in parts)
        if needed > limit:
            observer.note("refused", limit=name)
            raise LimitExceededError(
                f"the call needs about {needed:,} tokens ({input:,} of input, "
                f"max_tokens={output}), so it can never fit {name}={limit:,}; "
                f"shorten it{', lower max_tokens' if output else ''} or raise the limit"
            )
        if "output" in parts:
            guess = min(guess, (limit - needed) // 4)
    return Tokens(input, guess) if output is None else wanted


def _meters_of(scope: str, limits: Mapping[str, int]) -> dict[str, int]:
    return {f"{name}:{scope}": limit for name, limit in limits.items()}


@lru_cache(maxsize=1024)
def _layout(
    scope: str, credential: str, *limits: tuple[str, int]
) -> tuple[Mapping[str, int], Sequence[tuple[str, str]]]:
    """The limit of each meter that a call must fit, and the meter of each part that is counted."""
    meters = _meters_of(scope, dict(limits))
    named = zip(dict(limits), meters, strict=True)
    parts = [(meter, part) for name, meter in named for part in _PARTS[name]]
    return {_hold_meter(credential): 0, **meters}, parts


class _RateReservation(Reservation):
    """What one attempt puts on a limit's meters."""

    tokens = Tokens(0, 0)
    _admitted_at = 0.0

    def __init__(
        self,
        ledger: Ledger,
        attempt: Attempt,
        scope: str,
        limits: Mapping[str, int],
        longest_wait: float,
    ) -> None:
        super().__init__(ledger, attempt, scope)
        self.credential = self.request.provider.key_for(self.request)
        self.asks_in_turn = bool(limits)
        self._longest_wait = longest_wait
        self._meters, self._parts = _layout(scope, self.credential, *limits.items())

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
                raise _held_too_long(request, wait, bound)
        return math.inf

    def admitted(self) -> None:
        self._admitted_at = self.ledger.now()

    def leased(self, id: str, now: float) -> list[Entry]:
        return [entry for entry in self._opening(id, now) if entry.id.endswith(("output", "slot"))]

    def closing(self, id: str, error: BaseException | None) -> list[Entry]:
        """Input counts from when it was sent, and output from when the last of it was generated."""
        used, now = self.attempt.charge(self.tokens), self.ledger.now()
        entries = self._entries(
            id,
            request=(int(self.attempt.delivery.sent), self._admitted_at + _MINUTE, "settled"),
            input=(min(used.input or 0, MAX_AMOUNT), self._admitted_at + _MINUTE, "settled"),
            output=(min(used.output or 0, MAX_AMOUNT), now + _MINUTE, "settled"),
            slot=(0, now, "settled"),
        )
        # The hold goes in the same write, so that the call that takes the freed slot sees it.
        return entries + _hold_after(error, self.credential, now)

    def _opening(self, id: str, now: float) -> list[Entry]:
        # If the process is killed, its slot comes free with the lease. The server may go on
        # generating until then, so the output counts for a minute more.
        lapses = now + self.ledger.lease if self.ledger.shared else math.inf
        return self._entries(
            id,
            request=(1, now + _MINUTE, "settled"),
            input=(self.tokens.input or 0, now + _MINUTE, "open"),
            output=(self.tokens.output or 0, lapses + _MINUTE, "open"),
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
        longest = _longest_hold(shortfall) if shortfall.meter.startswith(HOLD) else _MINUTE
        # No entry lasts longer than `longest`, so a longer wait means that the clock was set back.
        if wait > longest + _SKEW and await self.ledger.expire_by(shortfall.meter, now + longest):
            return longest
        return wait


def _hold_meter(credential: str) -> str:
    """The meter of the pauses that 429s put on a credential. Any entry on it stops every call."""
    return f"hold:{credential}"


def _hold_after(error: BaseException | None, credential: str, now: float) -> list[Entry]:
    """The entry to write if `error` is a server's 429 that names a wait."""
    if not isinstance(error, RateLimitError) or not error.retry_after:
        return []
    if error.status is None and not error.retryable:  # a RateLimit's own refusal
        return []
    seconds = min(error.retry_after, _LONGEST_HOLD)
    amount = math.ceil(seconds) * _PER_SECOND
    return [Entry(_hold_meter(credential), os.urandom(9).hex(), amount, now + seconds)]


def _longest_hold(shortfall: Shortfall) -> float:
    """An upper bound, in seconds, on the time left of the holds on a meter."""
    # The first release wrote an amount of 1, which says nothing about the length.
    known = shortfall.used % _PER_SECOND == 0
    return min(shortfall.used / _PER_SECOND, _LONGEST_HOLD) if known else _LONGEST_HOLD


def _held_too_long(request: Request, wait: float, bound: str) -> RateLimitError:
    error = RateLimitError(
        f"{request.provider!r} answered an earlier call with a 429 whose wait has {wait:.1f} s to "
        f"run, which is past {bound}, so this call wasn't sent",
        retry_after=wait,
    )
    error.retryable = False  # a retry would meet the same hold, but another provider wouldn't
    return error
