"""What a failed call had finished and spent, kept on its exception."""

from collections.abc import Sequence
from dataclasses import dataclass

from .errors import InvalidToolCallError, StackLLMError
from .messages import Message
from .tokens import Tokens

_NO_TOKENS = Tokens()


@dataclass(frozen=True)
class Delivery:
    """How far one request got. `RateLimit` and `Budget` put it on exceptions, as `delivery`.

    An outer layer can then tell a call that was cancelled in a queue, and cost nothing, from one
    that was cancelled after the model had begun to answer.
    """

    sent: bool = False
    """The request may have reached the server."""
    billed: bool = False
    """The model may have generated tokens for it."""
    whole: bool = False
    """The reply arrived in full, so `tokens` is its final count and not a lower bound."""
    tokens: Tokens = _NO_TOKENS


@dataclass(frozen=True)
class SkippedWait:
    """Marks an error that was raised only because a wait would have passed `request.max_wait`.

    A layer with no other provider left can send the call again with the error as `request.resumes`.
    """

    attempt: int = 0
    """The attempt that would have followed the wait."""
    until: float | None = None
    """When `Retry`'s wait ends, on its monotonic clock. None for a hold or a queue."""
    provider_key: str | None = None
    """The `key` of the provider that the wait was for. `Fallback` and `Balance` fill it in."""


def keep_progress(
    error: BaseException, messages: Sequence[Message] = (), tokens: Tokens = _NO_TOKENS
) -> None:
    """Put earlier turns ahead of `error.new_messages`, and add to `error.total_tokens`.

    A layer that calls more than once does this before it re-raises. Any exception takes the two
    attributes: a cancellation passes them to `Timeout`, and a user's own error to the caller.
    """
    later_messages = getattr(error, "new_messages", ())
    later_tokens = getattr(error, "total_tokens", _NO_TOKENS)
    if not (isinstance(later_messages, tuple) and isinstance(later_tokens, Tokens)):
        return  # another library's exception, which uses one of the names for something else
    if messages or tokens != _NO_TOKENS or tokens.cost or isinstance(error, StackLLMError):
        vars(error).update(
            new_messages=(*messages, *later_messages), total_tokens=tokens + later_tokens
        )
    if isinstance(error, InvalidToolCallError):  # a tool loop continues from its response
        earlier = tokens + error.response.earlier_tokens
        error.response = error.response.replace(earlier_tokens=earlier)
