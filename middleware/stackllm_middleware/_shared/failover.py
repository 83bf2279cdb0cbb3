"""Taking one call to several providers in turn, on behalf of `Fallback` or `Balance`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace

from stackllm import (
    AllProvidersFailedError,
    InvalidRequestError,
    Provider,
    ProviderLike,
    Request,
    Response,
    SkippedWait,
    StackLLMError,
    Tap,
    Tokens,
    UnsupportedContentBlockError,
    keep_progress,
)

from .partial_result import drop_traceback


def providers_from(layer: str, given: Sequence[Provider | str]) -> tuple[Provider, ...]:
    if not given or not all(isinstance(each, Provider | str) for each in given):
        raise TypeError(
            f"{layer} takes one or more providers or model strings: "
            f'{layer}(OpenAI("gpt-6-sol"), "anthropic:claude-opus-4-6")'
        )
    return tuple(Provider.from_string(each) if isinstance(each, str) else each for each in given)


def _was_never_sent(error: StackLLMError) -> bool:
    """Whether stackllm refused the request for this provider, for want of a feature."""
    is_refusal = isinstance(error, InvalidRequestError | UnsupportedContentBlockError)
    return is_refusal and getattr(error, "status", None) is None


class Failover(ABC):
    """One call's progress through its providers.

    While there is another provider to go to, each is tried under `max_wait`. When none is left,
    the call returns to those whose wait it skipped, and this time waits.
    """

    event: str
    """What to note when the call moves to another provider."""

    def __init__(
        self, request: Request, providers: Iterable[ProviderLike], max_wait: float | None
    ) -> None:
        self.tap = Tap(request.on_event)
        self.request = self.tap.on(request)
        self._max_wait = max_wait
        self.untried = list(providers)
        self.skipped: list[ProviderLike] = []
        """Providers that could still answer, after a wait."""
        self.errors: dict[ProviderLike, StackLLMError] = {}
        """Each provider's latest error, in the order of their first tries."""
        self.final: ProviderLike | None = None
        """The provider whose error is to be raised as it is, unless another answers."""
        self._raised: list[StackLLMError] = []
        if isinstance(request.resumes, AllProvidersFailedError):
            self._restore(request.resumes)

    @abstractmethod
    def choose(self) -> ProviderLike:
        """The next provider: one of `untried` if there are any, else one of `skipped`."""

    @abstractmethod
    async def send(self, request: Request) -> Response: ...

    @abstractmethod
    def moves_on(self, error: StackLLMError) -> bool: ...

    @abstractmethod
    def is_unusable(self, provider: ProviderLike, error: StackLLMError) -> bool:
        """Whether a final error says only that this provider can't serve the call."""

    def stop_at(self, provider: ProviderLike) -> None:
        """End the search, because `provider`'s error isn't one to move on after."""
        self.final, self.untried, self.skipped = provider, [], []

    def wait_at(self, provider: ProviderLike) -> float:
        return self.errors[provider].retry_after or 0.0

    async def run(self) -> Response:
        try:
            response = await self._first_answer()
        except BaseException as error:
            keep_progress(error, tokens=self._spent(besides=error))
            raise
        else:
            if not self._raised:
                return response
            for handled in self._raised:
                drop_traceback(handled)
            return response.replace(earlier_tokens=self._spent() + response.earlier_tokens)
        finally:
            # The errors' tracebacks refer to this object, so keeping them would make a cycle.
            self.errors, self._raised = {}, []

    @property
    def _has_others(self) -> bool:
        return bool(self.untried or self.skipped)

    async def _first_answer(self) -> Response:
        last: ProviderLike | None = None
        stays = False
        while self._has_others:
            provider = last if stays and last else self.choose()
            if last is not None and last is not provider:
                self._note(provider, self.errors[last].category)
            last, first_try = provider, provider in self.untried
            (self.untried if first_try else self.skipped).remove(provider)
            hurried = first_try and self._max_wait is not None and self._has_others
            try:
                request = self._request_for(provider, hurried)
            except InvalidRequestError as error:  # it can't honour the call, so it is skipped
                self.errors[provider], stays = error, False
                continue
            try:
                return await self.send(request)
            except StackLLMError as error:
                stays = self._failed(provider, error, hurried)
        raise self.error()

    def _request_for(self, provider: ProviderLike, hurried: bool) -> Request:
        request, bound = self.request.route(provider), self.request.max_wait
        if hurried and self._max_wait is not None:
            bound = min(self._max_wait, math.inf if bound is None else bound)
        return request.replace(max_wait=bound, resumes=self.errors.get(provider))

    def _failed(self, provider: ProviderLike, error: StackLLMError, hurried: bool) -> bool:
        """Record an error. Returns whether the call should wait for the same provider now."""
        if error is not self.errors.get(provider):  # Retry raises it again if it can't resume
            self._raised.append(error)
        self.errors[provider] = error
        has_acted = error.response is not None and provider.has_side_effects(self.request)
        if self.tap.emitted or self.tap.failed or error.may_have_run or has_acted:
            self.final, self.untried, self.skipped = provider, [], []
            return False
        if error.skipped_wait:
            error.skipped_wait = replace(error.skipped_wait, provider_key=provider.key)
            if hurried:
                self.skipped.append(provider)
                return not self.moves_on(error)
        # Raise the last provider's refusal, unless the request was never sent to it: the caller
        # then needs to see the earlier providers' outage.
        may_pass = bool(self.untried) or _was_never_sent(error)
        if not (self.moves_on(error) or (may_pass and self.is_unusable(provider, error))):
            self.stop_at(provider)
        return False

    def _restore(self, outage: AllProvidersFailedError) -> None:
        """Resume with the providers whose waits were skipped under an outer layer's `max_wait`."""
        for error in outage.errors:
            if isinstance(error, StackLLMError) and (skipped := error.skipped_wait):
                self.errors |= {p: error for p in self.untried if p.key == skipped.provider_key}
        if self.errors:
            self.untried, self.skipped = [], list(self.errors)

    def _spent(self, besides: BaseException | None = None) -> Tokens:
        return sum((e.total_tokens for e in self._raised if e is not besides), Tokens())

    def _note(self, provider: ProviderLike, category: str) -> None:
        self.request.observer.note(
            self.event, provider=provider.name, model=provider.model, category=category
        )

    def error(self) -> StackLLMError:
        """What to raise when no provider has answered."""
        if self.final is None:
            return self._outage()
        # Raise the error itself, not a wrapper, since an outer layer may catch it by class.
        error = self.errors.pop(self.final)
        if self.errors:
            error.args = (f"{error}\nThat was {self.final!r}, after:{self._listed()}",)
        return error

    def _outage(self) -> AllProvidersFailedError:
        errors = list(self.errors.values())
        outage = AllProvidersFailedError(f"every provider failed:{self._listed()}", errors=errors)
        outage.__cause__ = errors[0]
        if waits := [error.retry_after or 0.0 for error in errors if error.skipped_wait]:
            outage.retry_after, outage.skipped_wait = min(waits), SkippedWait()
        return outage

    def _listed(self) -> str:
        return "".join(f"\n- {provider!r}: {error}" for provider, error in self.errors.items())
