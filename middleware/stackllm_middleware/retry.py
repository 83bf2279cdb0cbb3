import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from stackllm import (
    Clock,
    Handler,
    Request,
    Response,
    SkippedWait,
    StackLLMError,
    Tap,
    Tokens,
    keep_progress,
)

from ._shared.partial_result import drop_traceback
from ._shared.settings import require_callable, require_positive


def full_jitter(attempt: int) -> float:
    """A random wait of up to 0.5 s, 1 s, 2 s... and at most 8 s, so callers don't retry in step."""
    return random.uniform(0, 0.5 * 2 ** min(attempt, 4))


@dataclass(frozen=True)
class Retry:
    """Tries again after a retryable error, unless the user has already seen part of the reply.

    `max_attempts` includes the first. The wait is the server's if it names one, and otherwise
    `backoff(attempt)`, counting from 0. If the server's wait is over `max_wait`, or any wait would
    pass the deadline or `request.max_wait`, the error is raised at once. It sits outside
    `RateLimit` and `Tracing`, so that each attempt is limited and traced.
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
        if request.resumes is not None and request.resumes.skipped_wait:
            return await _Retries(self, request, call_next, tap, request.resumes).run()
        # tenacity takes over only after a failure: its controller adds over 10% to a short call.
        try:
            return await call_next(request)
        except StackLLMError as error:
            if not error.retryable:
                raise
            retries = _Retries(self, request, call_next, tap, error)
        return await retries.run()


class _Retries:
    """The attempts of one call that follow `error`."""

    def __init__(
        self, policy: Retry, request: Request, call_next: Handler, tap: Tap, error: StackLLMError
    ) -> None:
        self._policy, self._call_next, self._tap = policy, call_next, tap
        self._request = request.replace(resumes=None) if request.resumes else request
        self._outcome: Response | BaseException = error
        self._attempt = 0
        """The number of the next attempt, from 0."""
        self._wait: float | None = None
        """Seconds until the next attempt, or None if there won't be one."""
        self._spent = Tokens()
        """The tokens of the failed attempts before the latest."""
        self._resumed = request.resumes
        if error is request.resumes:
            self._resume(error)
        else:
            self._plan(error)

    async def run(self) -> Response:
        import tenacity

        try:
            if self._wait is not None:
                await self._sleep(self._wait)
                await tenacity.AsyncRetrying(
                    retry=tenacity.retry_if_result(lambda wait: wait is not None),
                    wait=lambda state: self._wait or 0,
                    sleep=self._sleep,
                )(self._try)
            if isinstance(self._outcome, Response):
                earlier = self._spent + self._outcome.earlier_tokens
                return self._outcome.replace(earlier_tokens=earlier)
            raise self._outcome
        except BaseException as error:
            keep_progress(error, tokens=self._spent)
            raise
        finally:
            # tenacity's controller is a reference cycle. It mustn't keep the request's body alive.
            vars(self).clear()

    async def _try(self) -> float | None:
        """Make one attempt and keep its outcome. Returns the wait, if another is to follow."""
        if isinstance(self._outcome, BaseException):
            drop_traceback(self._outcome)
        self._wait = None
        try:
            self._outcome = await self._call_next(self._request.replace(attempt=self._attempt))
        except BaseException as error:
            self._outcome = error
            if isinstance(error, StackLLMError):
                self._plan(error)
        return self._wait

    async def _sleep(self, seconds: float) -> None:
        error = self._outcome
        assert isinstance(error, StackLLMError)
        if error is not self._resumed:  # the layer that resumed the call has counted that one
            self._spent += error.total_tokens
        if error.retryable:  # a resumed hold or queue isn't a retry, and waits in RateLimit
            self._request.observer.note(
                "retry", attempt=self._attempt, wait=seconds, category=error.category
            )
        try:
            await self._policy.clock.sleep(seconds)
        except asyncio.CancelledError as cancellation:
            raise cancellation from error  # tells CircuitBreaker what the wait was for

    def _plan(self, error: StackLLMError) -> None:
        """Decide what follows a failed attempt."""
        if self._tap.emitted or self._tap.failed:
            return
        if skipped := error.skipped_wait:  # by a layer further in
            error.skipped_wait = replace(skipped, attempt=self._attempt + skipped.attempt)
            return
        self._attempt += 1
        policy, asked = self._policy, error.retry_after
        if not error.retryable or self._attempt >= policy.max_attempts:
            return
        if asked is None:
            self._wait_for(policy.backoff(self._attempt - 1), error)
        elif asked <= policy.max_wait:
            self._wait_for(asked, error)

    def _resume(self, error: StackLLMError) -> None:
        """Go on from where the call stood when its wait was skipped."""
        skipped, error.skipped_wait = error.skipped_wait, None
        assert skipped is not None
        self._attempt = skipped.attempt
        if skipped.until is None:
            self._wait = 0
        else:
            self._wait_for(max(0.0, skipped.until - self._policy.clock.monotonic()), error)

    def _wait_for(self, seconds: float, error: StackLLMError) -> None:
        until = self._policy.clock.monotonic() + seconds
        deadline, bound = self._request.deadline, self._request.max_wait
        if deadline is not None and until >= deadline:
            return
        if bound is not None and (seconds > bound or bound == 0):
            error.retry_after, error.skipped_wait = seconds, SkippedWait(self._attempt, until)
        else:
            self._wait = seconds
