import asyncio
import threading
from dataclasses import dataclass, field
from typing import Any

from stackllm import (
    CircuitOpenError,
    Clock,
    Delivery,
    Handler,
    ModelNotLoadedError,
    ProviderError,
    Request,
    Response,
    Tap,
    UnavailableError,
)

from ._shared.settings import require_positive

_MAX_CIRCUITS = 10_000


@dataclass
class _Circuit:
    failures: int = 0
    open_until: float | None = None
    probing: bool = False


@dataclass
class CircuitBreaker:
    """Stops calling a provider after `failures` outages in a row, for `cooldown` seconds.

    Then one call probes it while the others keep failing fast. It sits outside `Retry`, so that a
    call counts once and an open circuit isn't retried, and inside `Cache`, so that hits still work.
    Its state is the process's own.
    """

    failures: int = 5
    cooldown: float = 30.0
    clock: Clock = field(default_factory=Clock, repr=False)

    place = "CircuitBreaker"

    def __post_init__(self) -> None:
        require_positive(self, "failures", "cooldown")
        self._circuits: dict[str, _Circuit] = {}  # of failing providers only
        self._lock = threading.Lock()

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        probe = self._admit(request)
        healthy, sink = None, Tap(request.on_event)
        try:
            response = await call_next(sink.on(request))
            healthy = True
            return response
        except BaseException as error:
            healthy = None if sink.failed else _verdict(error, request)
            raise
        finally:
            self._record(request.provider.key, healthy, probe)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.failures, self.cooldown, self.clock)

    def _admit(self, request: Request) -> bool:
        """Whether this call is the probe."""
        with self._lock:
            circuit = self._circuits.get(request.provider.key)
            if circuit is None or circuit.open_until is None:
                return False
            wait = max(0.0, circuit.open_until - self.clock.monotonic())
            if wait or circuit.probing:
                raise CircuitOpenError(
                    f"{request.provider!r} failed {circuit.failures} times in a row, so it isn't "
                    + (
                        f"being called for another {wait:.1f} s"
                        if wait
                        else "called until a probe ends"
                    ),
                    retry_after=wait or None,
                )
            circuit.probing = True
            return True

    def _record(self, key: str, healthy: bool | None, probe: bool) -> None:
        with self._lock:
            circuit = self._circuits.get(key) or _Circuit()
            if circuit.open_until is not None and not probe:
                return  # a call from before the circuit opened
            circuit.probing = False
            if healthy:
                self._circuits.pop(key, None)
            elif healthy is False:
                circuit.failures += 1
                if circuit.failures >= self.failures:
                    circuit.open_until = self.clock.monotonic() + self.cooldown
                self._circuits[key] = circuit
                if len(self._circuits) > _MAX_CIRCUITS:
                    del self._circuits[next(iter(self._circuits))]


def _verdict(error: BaseException, request: Request) -> bool | None:
    """Whether `error` shows the provider to be up. Most say nothing either way."""
    if isinstance(error, UnavailableError | ModelNotLoadedError):
        return False
    if isinstance(error, ProviderError):
        return True if error.status else None
    timed_out = request.provider_timeout is not None and request.provider_timeout.expired()
    delivery: Delivery | None = getattr(error, "delivery", None)
    if isinstance(error, asyncio.CancelledError) and timed_out and (not delivery or delivery.sent):
        # Between attempts, Retry gives the last one's error as the cause.
        cause = error.__cause__
        return _verdict(cause, request) if isinstance(cause, ProviderError) else False
    return None
