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
