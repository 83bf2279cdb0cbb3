from dataclasses import dataclass, field

from stackllm import Clock, Handler, RateLimitError, Request, Response


@dataclass(frozen=True)
class RateLimit:
    """Holds calls to a provider back while the wait that its last 429 asked for runs."""

    max_wait: float = 60.0
    clock: Clock = field(default_factory=Clock, repr=False)
    _holds: dict[str, float] = field(default_factory=dict, init=False, repr=False)

    place = "RateLimit"

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        key = request.provider.key
        if (wait := self._holds.get(key, 0) - self.clock.time()) > 0:
            await self.clock.sleep(wait)
        try:
            return await call_next(request)
        except RateLimitError as error:
            if error.retry_after:
                self._holds[key] = self.clock.time() + min(error.retry_after, self.max_wait)
            raise
