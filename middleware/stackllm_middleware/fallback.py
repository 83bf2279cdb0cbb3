import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from stackllm import (
    AllProvidersFailedError,
    Event,
    Handler,
    Provider,
    Request,
    Response,
    StackLLMError,
    Tap,
    Tokens,
    UnavailableError,
    keep_progress,
)

from ._shared.settings import require_callable, require_positive

_Failures = list[tuple[Provider, StackLLMError]]


def is_transient(error: StackLLMError) -> bool:
    return error.transient


@dataclass(init=False)
class Fallback:
    """Sends the call to each backup in turn, unless the user has already seen part of the reply.

    `when` says which errors to move on after. `timeout` bounds each provider's time to its first
    event, or to its reply if it isn't streamed, retries included. It sits inside `ToolLoop`, so
    that a backup takes over in mid-conversation, and outside every layer that adapts to a vendor.
    """

    providers: tuple[Provider, ...]
    when: Callable[[StackLLMError], bool]
    timeout: float | None

    place = "Fallback"

    def __init__(
        self,
        *providers: Provider,
        when: Callable[[StackLLMError], bool] = is_transient,
        timeout: float | None = None,
    ) -> None:
        if not providers or not all(isinstance(provider, Provider) for provider in providers):
            raise TypeError("Fallback takes one or more providers: Fallback(OpenAI('model'), ...)")
        self.providers, self.when, self.timeout = providers, when, timeout
        require_positive(self, optional=["timeout"])
        require_callable(self, "when", "lambda error: isinstance(error, ...)")

    @property
    def max_calls(self) -> int:
        return 1 + len(self.providers)

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        tap = Tap(request.on_event)
        request = tap.on(request)
        failures: _Failures = []
        for provider in dict.fromkeys((request.provider, *self.providers)):
            if failures:
                category = failures[-1][1].category
                request.observer.note(
                    "fallback", provider=provider.name, model=provider.model, category=category
                )
            try:
                response = await self._try(request.route(provider), call_next)
            except StackLLMError as error:
                if not (tap.emitted or tap.failed) and self.when(error):
                    failures.append((provider, error))
                    continue
                if failures:  # it keeps its class, which an outer layer may be waiting for
                    error.args = (f"{error}\nThat was {provider!r}, after:{_listed(failures)}",)
                    keep_progress(error, tokens=_spent(failures))
                raise
            if failures:
                return response.replace(earlier_tokens=_spent(failures) + response.earlier_tokens)
            return response
        outage = AllProvidersFailedError(
            f"every provider failed:{_listed(failures)}", errors=[error for _, error in failures]
        )
        keep_progress(outage, tokens=_spent(failures))
        raise outage from failures[0][1]

    async def aclose(self) -> None:
        for provider in self.providers:
            await provider.aclose()

    async def _try(self, request: Request, call_next: Handler) -> Response:
        if self.timeout is None:
            return await call_next(request)
        sink, scope = request.on_event, asyncio.timeout(self.timeout)

        async def stop_the_clock(event: Event) -> None:
            assert sink is not None
            if scope.when() is not None and not scope.expired():
                scope.reschedule(None)
            await sink(event)

        request = request.replace(on_event=sink and stop_the_clock, provider_timeout=scope)
        try:
            async with scope:
                return await call_next(request)
        except TimeoutError:
            if not scope.expired():
                raise  # some layer's or sink's own
            name = request.provider.name
            raise UnavailableError(f"{name} gave nothing within {self.timeout:g} s") from None


def _listed(failures: _Failures) -> str:
    return "".join(f"\n- {provider!r}: {error}" for provider, error in failures)


def _spent(failures: _Failures) -> Tokens:
    return sum((error.total_tokens for _, error in failures), Tokens())
