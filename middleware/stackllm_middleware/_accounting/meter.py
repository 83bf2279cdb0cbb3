"""One meter for each attempt, however many layers limit, price or trace it.

Metered layers that stand next to each other act as one. Each adds itself to a `Meter`, and hands
that to the next in place of `call_next`. The last one runs it: the attempt is admitted by all the
limits at one moment, sent, priced and settled. A layer further out therefore never holds a
reservation, and may queue a call for as long as it likes.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from stackllm import Handler, InvalidRequestError, Link, Request, Response

from .._shared.partial_result import carry_tokens
from .admission import admit
from .attempt import Attempt
from .reservation import Reservation

Send = Callable[[Attempt, Handler], Awaitable[Response]]


class MeterUser:
    """A layer that can take a `Meter` as its `call_next`."""


class Metered(MeterUser, ABC):
    """A layer that limits or prices attempts."""

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        outer, call_next = Meter.of(call_next)
        if isinstance(call_next, Link) and isinstance(call_next.layer, MeterUser):
            return await call_next.layer(request, Meter((*outer, self), call_next.call_next))
        return await Meter((*outer, self), call_next)(request)

    @abstractmethod
    async def _join(self, attempt: Attempt) -> Reservation | None:
        """Take part in `attempt`, and return what it must reserve under this layer."""


class Meter(NamedTuple):
    """A handler that makes one attempt under `layers`."""

    layers: tuple[Metered, ...]
    call_next: Handler

    @staticmethod
    def of(handler: Handler) -> "Meter":
        """The meter that outer layers have handed on, or else one with no layers."""
        return handler if isinstance(handler, Meter) else Meter((), handler)

    async def __call__(self, request: Request, send: Send = Attempt.send) -> Response:
        """`send` stands in for `Attempt.send`, for a layer that watches the admitted attempt."""
        try:
            return await self._run(attempt := Attempt(request), send)
        except InvalidRequestError as error:
            refusal = attempt.ceiling and attempt.ceiling.refusal_in(error)
            if not refusal or attempt.delivery.billed:
                raise
        return await self._run(Attempt(request, refusal), send)

    async def _run(self, attempt: Attempt, send: Send) -> Response:
        reservations = []
        try:
            for layer in self.layers:
                if reservation := await layer._join(attempt):
                    reservations.append(reservation)
            await admit(reservations)
            attempt.apply_ceiling()
            response = await send(attempt, self.call_next)
            if attempt.ceiling:
                attempt.ceiling.check(response)
        except BaseException as error:
            await _settle(attempt, reservations, error)
            attempt.mark(error)
            raise
        await _settle(attempt, reservations, response)
        return response


async def _settle(
    attempt: Attempt, reservations: Sequence[Reservation], outcome: Response | BaseException
) -> None:
    """Settle every reservation, even if the call is cancelled while a store is writing."""
    error = outcome if isinstance(outcome, BaseException) else None
    interruption = None
    for reservation in reversed(reservations):
        try:
            await reservation.settle(error)
        except BaseException as raised:
            interruption = raised
    if interruption:
        carry_tokens(outcome, interruption)
        attempt.mark(interruption)
        raise interruption
