import asyncio
from dataclasses import dataclass, field

from stackllm import Clock, DeadlineExceededError, Handler, Request, Response, keep_progress

from ._shared.partial_result import progress_of
from ._shared.settings import require_positive


@dataclass(frozen=True)
class Timeout:
    """One deadline for the whole call: every turn, tool, fallback, attempt and wait.

    It sits outside all of those, and sets `request.deadline`, so that `Retry` and `RateLimit` fail
    at once where they would otherwise wait past it.
    """

    seconds: float
    clock: Clock = field(default_factory=Clock, repr=False)

    place = "Timeout"

    def __post_init__(self) -> None:
        require_positive(self, "seconds")

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        deadline = self.clock.monotonic() + self.seconds
        if request.deadline is None or deadline < request.deadline:
            request = request.replace(deadline=deadline)
        try:
            async with asyncio.timeout(self.seconds) as scope:
                return await call_next(request)
        except TimeoutError as timeout:
            if not scope.expired():
                raise  # raised by an inner layer or by the sink
            error = DeadlineExceededError(f"the call took longer than its {self.seconds:g} s")
            keep_progress(error, *progress_of(timeout.__context__ or timeout))
            raise error from None
