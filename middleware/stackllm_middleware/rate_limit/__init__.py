import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stackllm import Clock, Handler, Provider, RateLimitError, Request, Response

from .._accounting.ledger import Ledger, OnStoreError
from .._accounting.metering import Estimate, Usage, estimated
from .._accounting.reservation import movable, pin
from .._shared.settings import require_positive
from .._shared.tenant import EVERYONE, Key, check_key, digest, tenant_of
from ..stores import Store, open_store
from ._hold import hold_after, hold_meter
from ._quota import PARTS, check_limits, fit
from ._reservation import RateReservation, meters_of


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
        self._ledger = Ledger(self.store, self.clock, self.lease, self.on_store_error, steady=True)

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        if not (limits := self._limits_of(request.provider)):
            return await self._obey_holds(request, call_next)
        with Usage() as usage:
            scope = f"{request.provider.key}:{tenant_of(request, self.key)}"
            reservation = RateReservation(self._ledger, request, scope, limits, self.max_wait)
            if any("tokens" in name for name in limits):
                input, output = estimated(request, self.estimate)
                reservation.tokens = fit(limits, input, output, request.observer)
            return await reservation.run(usage, call_next)

    async def remaining(self, provider: Provider, key: object = None) -> dict[str, int]:
        """What is free now under each of `provider`'s limits, for the tenant `key`."""
        limits, tenant = self._limits_of(provider), digest(key) if self.key else EVERYONE
        room = await self._ledger.remaining(meters_of(f"{provider.key}:{tenant}", limits))
        return dict(zip(limits, room, strict=True))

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

    async def _obey_holds(self, request: Request, call_next: Handler) -> Response:
        """The path with no limits. Every default client takes it, so it reserves nothing."""
        ledger, credential = self._ledger, request.provider.key_for(request)
        outer = movable(request, asyncio.current_task()) if request.reservations else ()
        try:
            with Usage():
                holds = {hold_meter(credential): 0}
                held_back = await ledger.reserve(request.observer, (), holds, ledger.now())
                if held_back or not all(each.held for each in outer):
                    await RateReservation(ledger, request, credential, {}, self.max_wait).admit(
                        outer
                    )
            return await call_next(request)
        except RateLimitError as error:
            if hold := hold_after(error, credential, ledger.now()):
                await ledger.record(request.observer, hold)
            raise
        finally:
            pin(outer)
