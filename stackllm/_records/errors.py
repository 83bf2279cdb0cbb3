"""Every error that stackllm raises about a call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from decimal import Decimal
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from .tokens import Tokens

if TYPE_CHECKING:
    from .messages import Message
    from .progress import Delivery, SkippedWait
    from .response import Response


class StackLLMError(Exception):
    """The root of our errors."""

    category: str = "error"
    transient: bool = False
    """The same request may succeed later or elsewhere. `Fallback` moves on after these."""
    retryable: bool = False
    """Another attempt at the same provider, soon, is worthwhile. `Retry` acts on these.

    It follows `transient`, but is false for an open circuit, a spent daily quota, a request larger
    than a whole rate limit and an untrusted certificate. A server's `x-should-retry` overrides it.
    """
    may_have_run: bool = False
    """The request has side effects at the vendor, which may have happened. Nothing resends it."""
    _ends_parent: bool = False
    """If a tool raises it, `ToolLoop` ends the call instead of telling the model."""
    retry_after: float | None = None
    """Seconds to wait before trying again, when known."""
    response: Response | None = None
    """The partial or refused reply, when there is one."""
    new_messages: tuple[Message, ...] = ()
    """The turns that a tool loop had finished. Append them to the history to go on from there."""
    total_tokens: Tokens = Tokens()
    """What the call had used when it failed."""
    delivery: Delivery | None = None
    """How far the last request got, if it passed through `RateLimit` or `Budget`."""
    skipped_wait: SkippedWait | None = None
    """Set if a layer raised this instead of waiting longer than `request.max_wait`."""

    def __init__(
        self,
        message: str,
        *,
        response: Response | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        if response is not None:
            self.response = response
            self.total_tokens = response.total_tokens

    @property
    def total_cost(self) -> Decimal | None:
        """The dollars that the call had cost when it failed, from the `Cost` layer."""
        spent = self.total_tokens
        if spent.cost is None and not spent.total and self.delivery and not self.delivery.billed:
            return Decimal(0)
        return spent.cost

    def forbid_repeat(self) -> None:
        """Set `may_have_run`, so that the call is neither retried nor moved."""
        self.may_have_run, self.transient, self.retryable = True, False, False
        self.args = (f"{self}; it wasn't sent again, since a tool at the vendor may have run",)

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls the class with `args` alone, which keyword-only arguments break.
        return type(self).__new__, (type(self), *self.args), self.__dict__


def _restore(cls: type[StackLLMError], args: tuple[Any, ...]) -> StackLLMError:
    """0.1's and 0.2's pickles of an error call this."""
    return cls.__new__(cls, *args)


class ProviderError(StackLLMError):
    """A provider refused or failed a call. `status` is None if no HTTP reply was involved."""

    category = "provider_error"
    provider: str | None = None
    """The name of the provider that was called, which after a fallback isn't the client's."""
    model: str | None = None

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        retry_after: float | None = None,
        request_id: str | None = None,
        raw: Any = None,
        response: Response | None = None,
    ) -> None:
        super().__init__(message, response=response, retry_after=retry_after)
        self.status = status
        self.request_id = request_id or (response.request_id if response else None)
        self.raw = response.raw if raw is None and response else raw
        if response is not None:
            self.provider, self.model = response.provider, response.model


class UnavailableError(ProviderError):
    """The service is down, overloaded or out of reach."""

    category = "provider_unavailable"
    transient = retryable = True


class IncompleteStreamError(UnavailableError):
    """A stream ended before its closing event. `response` holds what had arrived."""


class RateLimitError(ProviderError):
    """Too many requests or tokens for now."""

    category = "provider_rate_limit"
    transient = retryable = True


class ModelNotLoadedError(ProviderError):
    """The server knows the model but isn't serving it yet."""

    category = "provider_model_not_loaded"
    transient = retryable = True


class AuthenticationError(ProviderError):
    """The key is missing, wrong, or not allowed to do this."""

    category = "provider_authentication"


class BillingError(AuthenticationError):
    """The account is out of credit or over a spending cap."""


class InvalidModelError(ProviderError):
    """The model doesn't exist there, or is retired."""

    category = "provider_invalid_model"


class InvalidRequestError(ProviderError):
    """The request is malformed, by our checks or by the service's."""

    category = "provider_invalid_request"


class ContextOverflowError(InvalidRequestError):
    """The request doesn't fit the model's context window."""


class MalformedToolCallError(InvalidRequestError):
    """The service refused the model's own tool call or structured answer, and returned a 400.

    The request was fine, so `ToolLoop` and `Reask` tell the model and ask again. `response.text`
    is what the model wrote, and `response.problem` says what was wrong.
    """


class UnsupportedContentBlockError(ProviderError):
    """The provider or model can't take one of the content blocks."""

    category = "provider_unsupported_content_block"


class InvalidResponseError(ProviderError):
    """The reply can't be read."""

    category = "provider_invalid_response"


class InvalidToolCallError(InvalidResponseError):
    """The model called a tool wrongly. The bad calls in `response` have `problem` set."""

    response: Response


class StructuredOutputError(ProviderError):
    """The reply doesn't match `response_schema`. `finish_reason` tells a refusal or a cut.

    `output_content` is what the model wrote, and `error_message` says what is wrong with it.
    """

    category = "structured_output_invalid"
    response: Response

    def __init__(
        self, error_message: str, *, response: Response, response_schema: dict[str, Any]
    ) -> None:
        super().__init__(f"the reply doesn't match the schema: {error_message}", response=response)
        self.error_message = error_message
        self.response_schema = response_schema
        self.output_content = response.text
        self.finish_reason = response.finish_reason
        self.usage = response.usage


class DeadlineExceededError(StackLLMError):
    """The call ran out of time, or would have had to wait past its deadline."""

    category = "deadline_exceeded"


class LimitExceededError(StackLLMError):
    """A call could never fit one of `RateLimit`'s limits."""

    category = "limit_exceeded"


class BudgetExceededError(StackLLMError):
    """A call would take its key over budget."""

    category = "budget_exceeded"
    _ends_parent = True


class UnknownPriceError(StackLLMError):
    """A money budget met a model whose price it doesn't know."""

    category = "unknown_price"


class StoreUnavailableError(StackLLMError):
    """The store behind a limit or a budget can't be reached."""

    category = "store_unavailable"


class CircuitOpenError(StackLLMError):
    """The provider has been failing, so the call wasn't sent."""

    category = "circuit_open"
    transient = True


class ToolLoopError(StackLLMError):
    """A tool loop couldn't go on. `response` is the turn that it didn't act on."""

    category = "tool_loop"


class CheckpointError(StackLLMError):
    """A bulk job's checkpoint can't be opened, read or written."""

    category = "checkpoint"
    unsaved: Mapping[Any, Response] = MappingProxyType({})
    """Replies that were paid for but couldn't be written, by row id."""


class ToolError(StackLLMError):
    """Raise this in a tool to fail the call with a message that is meant for the model."""

    category = "tool_error"


class AllProvidersFailedError(UnavailableError):
    """Every provider of a `Fallback` failed. `errors` holds their errors, in order."""

    def __init__(self, message: str, *, errors: Sequence[Exception]) -> None:
        super().__init__(message)
        self.errors = tuple(errors)
