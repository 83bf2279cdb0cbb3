import threading
from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TypeVar

from stackllm import (
    AuthenticationError,
    Clock,
    Handler,
    InvalidModelError,
    LimitExceededError,
    Provider,
    ProviderLike,
    Request,
    Response,
    StackLLMError,
    UnknownPriceError,
)

from ._shared.failover import Failover, providers_from
from ._shared.per_process import PerProcess
from ._shared.settings import require_positive
from ._shared.tenant import Key, check_key, tenant_of

_T = TypeVar("_T")

_BENCHING = (AuthenticationError, InvalidModelError)
_REMEMBERED = 50_000
"""The most conversations, calls or benched credentials that are kept. The oldest go first."""
_ABOUT_AS_SOON = 1.0
"""Members whose waits end within this many seconds of the soonest share the waiting calls."""


@dataclass(init=False, eq=False)
class Balance:
    """Spreads the calls made to any of `members` over all of them.

    A call goes to the member with the fewest calls in flight. If that one is held, queued or
    failing, it goes to another, and if all are busy it waits for the soonest. A member with a key,
    billing or model error is left out for `cooldown` seconds. A conversation, named by `key`, stays
    with its member while that is healthy, and so do the turns of one call. It sits just inside
    `Fallback`, whose backups then serve only when no member can. Its state is the process's own.

    A provider with a member's address, model, credential, name and config counts as that member.
    A call's `model=` makes another provider, so add a second `Balance` to spread a second model.
    A member that is down is still tried by its share of the calls, unless there is a
    `CircuitBreaker`.
    """

    members: tuple[Provider, ...]
    key: Key | None
    cooldown: float
    clock: Clock = field(repr=False)

    place = "Balance"

    def __init__(
        self,
        *members: Provider | str,
        key: Key | None = None,
        cooldown: float = 30.0,
        clock: Clock | None = None,
    ) -> None:
        self.members = tuple(dict.fromkeys(providers_from("Balance", members)))
        self.key, self.cooldown, self.clock = key, cooldown, clock or Clock()
        require_positive(self, "cooldown")
        check_key(self, key)
        self._pool = PerProcess(_Pool)

    @property
    def max_calls(self) -> int:
        return len(self.members)

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        if not any(_is_same(request.provider, member) for member in self.members):
            return await call_next(request)
        return await _LeastBusy(self, self._pool.get(), request, call_next).run()

    def clear_memory(self) -> None:
        """Forget which members are benched, and which conversation each one serves."""
        self._pool.clear()

    async def aclose(self) -> None:
        for member in self.members:
            await member.aclose()


def _is_same(one: ProviderLike, other: ProviderLike) -> bool:
    """Compares by value too, since one model string given twice makes two objects."""
    return one is other or (
        one.key == other.key and one.name == other.name and one.config == other.config
    )


@dataclass
class _Pool:
    """What the calls of one process know about the members."""

    lock: threading.RLock = field(default_factory=threading.RLock)
    """Reentrant, since the garbage collector may end a call of a closed loop at any point."""
    in_flight: Counter[ProviderLike] = field(default_factory=Counter)
    picks: int = 0
    last_picked: Counter[ProviderLike] = field(default_factory=Counter)
    """The value of `picks` when each member was last chosen, to rotate ties."""
    benched_until: OrderedDict[Hashable, float] = field(default_factory=OrderedDict)
    by_conversation: OrderedDict[Hashable, ProviderLike] = field(default_factory=OrderedDict)
    by_call: OrderedDict[Hashable, ProviderLike] = field(default_factory=OrderedDict)


class _LeastBusy(Failover):
    event = "rebalance"

    def __init__(self, layer: Balance, pool: _Pool, request: Request, call_next: Handler) -> None:
        self._layer, self._pool, self._call_next = layer, pool, call_next
        conversation = tenant_of(request, layer.key) if layer.key else None
        self._homes = pool.by_conversation if conversation else pool.by_call
        self._name = conversation or request.call_id
        # A bad key in one call's headers says nothing about the member's own, or another tenant's.
        used = request.provider.key_for(request)
        self._credential = None if used == request.provider.key else used
        now, until = layer.clock.monotonic(), pool.benched_until
        active = [m for m in layer.members if until.get((m, self._credential), now) <= now]
        # If every member is benched, try them all: one may work again, or give the real error.
        super().__init__(request, active or layer.members, max_wait=0)

    def choose(self) -> ProviderLike:
        pool = self._pool
        with pool.lock:
            if not self.untried:
                soonest = min(map(self.wait_at, self.skipped))
                soon = [m for m in self.skipped if self.wait_at(m) <= soonest + _ABOUT_AS_SOON]
                return min(soon, key=lambda m: (pool.in_flight[m], self.wait_at(m)))
            if (home := self._homes.get(self._name)) in self.untried:
                assert home is not None
                return home
            member = min(self.untried, key=lambda m: (pool.in_flight[m], pool.last_picked[m]))
            pool.last_picked[member] = pool.picks = pool.picks + 1
            return member

    def moves_on(self, error: StackLLMError) -> bool:
        return error.transient or isinstance(error, _BENCHING)

    def is_unusable(self, provider: ProviderLike, error: StackLLMError) -> bool:
        return isinstance(error, UnknownPriceError | LimitExceededError)

    async def send(self, request: Request) -> Response:
        pool, member = self._pool, request.provider
        with pool.lock:
            pool.in_flight[member] += 1
            _remember(self._homes, self._name, member)
        try:
            return await self._call_next(request)
        except _BENCHING:
            if not self.tap.failed:
                until = self._layer.clock.monotonic() + self._layer.cooldown
                with pool.lock:
                    _remember(pool.benched_until, (member, self._credential), until)
            raise
        finally:
            with pool.lock:
                pool.in_flight[member] -= 1

    def error(self) -> StackLLMError:
        if self.final is None and not any(error.transient for error in self.errors.values()):
            self.final = next(reversed(self.errors))  # not an outage: raise the last error
        return super().error()


def _remember(recent: OrderedDict[Hashable, _T], key: Hashable, value: _T) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > _REMEMBERED:
        recent.popitem(last=False)
