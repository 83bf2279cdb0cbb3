from __future__ import annotations

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stackllm import Clock, Handler, Request, Response, StackLLMError, Tap

from ._shared.settings import require_callable, require_positive

if TYPE_CHECKING:
    import tenacity


def full_jitter(attempt: int) -> float:
    """Anything up to 0.5 s, 1 s, 2 s... and at most 8 s, so that callers don't retry in step."""
    return random.uniform(0, 0.5 * 2 ** min(attempt, 4))


@dataclass(frozen=True)
class Retry:
    """Tries again after a retryable error, unless the user has already seen part of the reply.

    `max_attempts` includes the first. The wait is the server's if it names one, and otherwise
    `backoff(attempt)`, counting from 0. If the server's wait is over `max_wait`, or any wait would
    pass the deadline, the error is raised at once. It sits outside `RateLimit` and `Tracing`, so
    that each attempt is counted and seen.
    """

    max_attempts: int = 3
    backoff: Callable[[int], float] = full_jitter
    max_wait: float = 60.0
    clock: Clock = field(default_factory=Clock, repr=False)

    place = "Retry"

    def __post_init__(self) -> None:
        require_positive(self, "max_attempts", "max_wait")
        require_callable(self, "backoff", "lambda attempt: seconds")

    @property
    def max_calls(self) -> int:
        return self.max_attempts

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        tap = Tap(request.on_event)
        request = tap.on(request)
        try:
            return await call_next(request)
        except StackLLMError as error:
            first_error = error
        return await self._retry(first_error, request, call_next, tap)

    async def _retry(
        self, first_error: StackLLMError, request: Request, call_next: Handler, tap: Tap
    ) -> Response:
        # tenacity takes over only after a failure: its controller adds over 10% to a short call.
        import tenacity

        last_error: BaseException = first_error

        def worth_retrying(error: BaseException) -> bool:
            # Named errors only: a list of exclusions would retry cancellation too.
            nonlocal last_error
            last_error = error
            retryable = isinstance(error, StackLLMError) and error.retryable
            return retryable and not (tap.emitted or tap.failed)

        async def sleep(seconds: float) -> None:
            try:
                await self.clock.sleep(seconds)
            except asyncio.CancelledError as cancellation:
                raise cancellation from last_error  # says why we were waiting

        # One controller per call: it holds the call's state, so concurrent calls can't share it.
        attempts = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(worth_retrying),
            wait=self._wait,
            stop=lambda state: self._gives_up(state, request.deadline),
            before_sleep=lambda state: _note_wait(state, request),
            sleep=sleep,
            reraise=True,
        )
        async for attempt in attempts:
            with attempt:
                if number := attempt.retry_state.attempt_number - 1:
                    return await call_next(request.replace(attempt=number))
                raise first_error
        raise AssertionError("tenacity ends by raising")

    def _wait(self, state: tenacity.RetryCallState) -> float:
        asked = _error(state).retry_after
        return self.backoff(state.attempt_number - 1) if asked is None else asked

    def _gives_up(self, state: tenacity.RetryCallState, deadline: float | None) -> bool:
        return (
            state.attempt_number >= self.max_attempts
            or (_error(state).retry_after or 0) > self.max_wait
            or (deadline is not None and self.clock.monotonic() + state.upcoming_sleep >= deadline)
        )


def _error(state: tenacity.RetryCallState) -> StackLLMError:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, StackLLMError)
    return error


def _note_wait(state: tenacity.RetryCallState, request: Request) -> None:
    category = _error(state).category
    request.observer.note(
        "retry", attempt=state.attempt_number, wait=state.upcoming_sleep, category=category
    )
