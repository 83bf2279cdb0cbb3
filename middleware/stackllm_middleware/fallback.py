import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from stackllm import (
    AuthenticationError,
    Event,
    Handler,
    InvalidModelError,
    InvalidRequestError,
    LimitExceededError,
    Provider,
    ProviderLike,
    Request,
    Response,
    StackLLMError,
    Tokens,
    UnavailableError,
    UnknownPriceError,
    UnsupportedContentBlockError,
    keep_progress,
)

from ._shared.failover import Failover, providers_from
from ._shared.partial_result import progress_of
from ._shared.settings import require_callable, require_positive

_UNUSABLE = (
    AuthenticationError,
    InvalidModelError,
    InvalidRequestError,
    LimitExceededError,
    UnknownPriceError,
    UnsupportedContentBlockError,
)


def is_transient(error: StackLLMError) -> bool:
    return error.transient


@dataclass(init=False)
class Fallback:
    """Sends the call to each backup in turn, unless the user has already seen part of the reply.

    `when` says which errors to move on after. Any other error from the last provider is raised as
    it is. A backup that can't serve the call, or can't honour its guardrail, is passed over.
    `timeout` bounds each provider's time to its first event, or to its reply if it isn't streamed,
    retries included.

    A backoff, hold or queue longer than `max_wait` is skipped while there is another provider to
    try. With None each provider gets all its waits, and with 0 it gets no retry first. If they all
    fail, the call returns to wait, unless that would pass `Retry`'s own `max_wait` or the deadline.
    Returning restarts `Reask`'s count.

    It sits inside `ToolLoop`, so that a backup takes over in mid-conversation, and outside every
    layer that adapts to a vendor.
    """

    providers: tuple[Provider, ...]
    when: Callable[[StackLLMError], bool]
    timeout: float | None
    max_wait: float | None = 5.0

    place = "Fallback"

    def __init__(
        self,
        *providers: Provider | str,
        when: Callable[[StackLLMError], bool] = is_transient,
        timeout: float | None = None,
        max_wait: float | None = 5.0,
    ) -> None:
        self.providers = providers_from("Fallback", providers)
        self.when, self.timeout, self.max_wait = when, timeout, max_wait
        require_positive(self, optional=["timeout"])
        require_callable(self, "when", "lambda error: isinstance(error, ...)")
        if not (max_wait is None or (isinstance(max_wait, int | float) and max_wait >= 0)):
            raise ValueError(f"Fallback's max_wait must be 0 or more, or None, not {max_wait!r}")

    @property
    def max_calls(self) -> int:
        return 1 + len(self.providers)

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        return await _InOrder(self, request, call_next).run()

    async def aclose(self) -> None:
        for provider in self.providers:
            await provider.aclose()


class _InOrder(Failover):
    event = "fallback"

    def __init__(self, layer: Fallback, request: Request, call_next: Handler) -> None:
        self._layer, self._call_next = layer, call_next
        self._order = list(dict.fromkeys((request.provider, *layer.providers)))
        super().__init__(request, self._order, layer.max_wait)

    def choose(self) -> ProviderLike:
        return self.untried[0] if self.untried else min(self.skipped, key=self.wait_at)

    def moves_on(self, error: StackLLMError) -> bool:
        return self._layer.when(error)

    def is_unusable(self, provider: ProviderLike, error: StackLLMError) -> bool:
        # An error with a response is the model's mistake, for an outer layer to correct.
        is_backup = provider is not self._order[0]
        return is_backup and isinstance(error, _UNUSABLE) and error.response is None

    def stop_at(self, provider: ProviderLike) -> None:
        # Still return to earlier providers whose wait was skipped: they might have answered.
        earlier = [p for p in self.skipped if self._order.index(p) < self._order.index(provider)]
        super().stop_at(provider)
        self.skipped = earlier

    async def send(self, request: Request) -> Response:
        if (seconds := self._layer.timeout) is None:
            return await self._call_next(request)
        sink, scope = request.on_event, asyncio.timeout(seconds)

        async def stop_timeout(event: Event) -> None:
            assert sink is not None
            if scope.when() is not None and not scope.expired():
                scope.reschedule(None)
            await sink(event)

        request = request.replace(on_event=sink and stop_timeout, provider_timeout=scope)
        try:
            async with scope:
                return await self._call_next(request)
        except TimeoutError as timeout:
            if not scope.expired():
                raise  # raised by an inner layer or by the sink
            _, tokens = progress_of(timeout.__context__ or timeout)
            raise _timed_out(request, seconds, tokens) from None


def _timed_out(request: Request, seconds: float, tokens: Tokens) -> UnavailableError:
    provider = request.provider
    error = UnavailableError(f"{provider.name} gave nothing within {seconds:g} s")
    error.provider, error.model = provider.name, provider.model
    if provider.has_side_effects(request):
        error.forbid_repeat()
    keep_progress(error, tokens=tokens)
    return error
