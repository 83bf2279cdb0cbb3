import asyncio
import threading
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any

from stackllm import (
    CircuitOpenError,
    Clock,
    Delivery,
    Event,
    Handler,
    ModelNotLoadedError,
    ProviderError,
    Request,
    Response,
    Tap,
    UnavailableError,
)

from ._shared.per_process import PerProcess
from ._shared.settings import require_positive

_MAX_CIRCUITS = 10_000


@dataclass
class _Circuit:
    failures: int = 0
    open_until: float | None = None
    """When the next probe may go. None while the circuit is closed."""
    probe: object = None
    """Identifies the latest probe, while it is in flight."""


@dataclass
class _Circuits:
    lock: threading.RLock = field(default_factory=threading.RLock)
    """Reentrant, since the garbage collector may end a call of a closed loop at any point."""
    failing: dict[str, _Circuit] = field(default_factory=dict)


@dataclass
class CircuitBreaker:
    """Stops calling a provider after `failures` outages in a row, for `cooldown` seconds.

    Then one call probes it while the others keep failing fast, until the probe's first event or its
    reply. A probe with neither after another `cooldown` makes way for a new one. It sits outside
    `Retry`, so that a call counts once and an open circuit isn't retried, and inside `Cache`, so
    that hits still work. Its state is the process's own.
    """

    failures: int = 5
    cooldown: float = 30.0
    clock: Clock = field(default_factory=Clock, repr=False)

    place = "CircuitBreaker"

    def __post_init__(self) -> None:
        require_positive(self, "failures", "cooldown")
        self._circuits = PerProcess(_Circuits)

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        key = request.provider.key_for(request)
        # A call that comes back to finish its retries was admitted, and counted, the first time.
        skipped = request.resumes.skipped_wait if request.resumes else None
        resumed = skipped is not None and skipped.attempt > 0
        probe = None if resumed else self._admit(key, request)
        if probe and request.on_event:
            request = self._closing_at_first_event(key, probe, request)
        healthy, tap = None, Tap(request.on_event)
        try:
            response = await call_next(tap.on(request))
            healthy = True
            return response
        except BaseException as error:
            healthy = None if tap.failed else _shows_health(error, request)
            raise
        finally:
            if healthy or not resumed:
                self._record(key, healthy, probe or resumed, request)

    def clear_memory(self) -> None:
        """Close every circuit, and forget its failures."""
        self._circuits.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.failures, self.cooldown, self.clock)

    def _admit(self, key: str, request: Request) -> object:
        """Raise if the circuit is open. Returns a token if this call is the probe, else None."""
        circuits = self._circuits.get()
        with circuits.lock:
            circuit = circuits.failing.get(key)
            if circuit is None or circuit.open_until is None:
                return None
            now = self.clock.monotonic()
            if (wait := circuit.open_until - now) <= 0:
                circuit.probe, circuit.open_until = object(), now + self.cooldown
                return circuit.probe
            failures, probing = circuit.failures, circuit.probe is not None
        request.observer.note("refused", limit="circuit")
        until = "until a probe is answered" if probing else f"for another {wait:.1f} s"
        raise CircuitOpenError(
            f"{request.provider!r} failed {failures} times in a row, so it isn't being called "
            + until,
            retry_after=None if probing else wait,
        )

    def _closing_at_first_event(self, key: str, probe: object, request: Request) -> Request:
        circuits, sink = self._circuits.get(), request.on_event
        assert sink is not None

        def watch(event: Event) -> Awaitable[None]:
            with circuits.lock:
                if (circuit := circuits.failing.get(key)) and circuit.probe is probe:
                    # The count stays, so the circuit reopens at once if this stream then fails.
                    circuit.probe = circuit.open_until = None
            return sink(event)

        return request.replace(on_event=watch)

    def _record(self, key: str, healthy: bool | None, probe: object, request: Request) -> None:
        circuits = self._circuits.get()
        with circuits.lock:
            circuit = circuits.failing.get(key) or _Circuit()
            if healthy and (probe or circuit.open_until is None):
                circuits.failing.pop(key, None)
                return
            if circuit.open_until is not None and (not probe or probe is not circuit.probe):
                return  # a call from before the circuit opened, or a probe that was replaced
            circuit.probe = None
            if healthy is None:
                if circuit.open_until is not None:  # the probe was inconclusive, so allow another
                    circuit.open_until = self.clock.monotonic()
                return
            circuit.failures += 1
            circuits.failing[key] = circuit
            if len(circuits.failing) > _MAX_CIRCUITS:
                del circuits.failing[next(iter(circuits.failing))]
            if circuit.failures < self.failures:
                return
            circuit.open_until = self.clock.monotonic() + self.cooldown
        provider = request.provider
        request.observer.note("circuit_opened", provider=provider.name, model=provider.model)


def _shows_health(error: BaseException, request: Request) -> bool | None:
    """True if `error` shows that the provider is up, False if down, and None if neither."""
    if isinstance(error, UnavailableError | ModelNotLoadedError):
        return False
    if isinstance(error, ProviderError):
        return True if error.status else None
    timed_out = request.provider_timeout is not None and request.provider_timeout.expired()
    delivery: Delivery | None = getattr(error, "delivery", None)
    if isinstance(error, asyncio.CancelledError) and timed_out and (not delivery or delivery.sent):
        # If it was cancelled between attempts, Retry gives the last one's error as the cause.
        cause = error.__cause__
        return _shows_health(cause, request) if isinstance(cause, ProviderError) else False
    return None
