"""Keeping what a call had done and spent when it fails."""

import asyncio
from collections.abc import Sequence

from stackllm import InvalidToolCallError, Message, StackLLMError, Tokens


def carry(error: BaseException, messages: Sequence[Message], tokens: Tokens) -> None:
    """Put earlier turns and their tokens ahead of those that `error` already holds.

    A cancellation takes them too, so that `Timeout` can hand them on to its own error.
    """
    if isinstance(error, StackLLMError | asyncio.CancelledError):
        later_messages, later_tokens = carried(error)
        vars(error).update(
            new_messages=(*messages, *later_messages), total_tokens=tokens + later_tokens
        )
    if isinstance(error, InvalidToolCallError):  # a tool loop goes on from its response
        earlier = tokens + error.response.earlier_tokens
        error.response = error.response.replace(earlier_tokens=earlier)


def carried(error: BaseException) -> tuple[Sequence[Message], Tokens]:
    return getattr(error, "new_messages", ()), getattr(error, "total_tokens", Tokens())
