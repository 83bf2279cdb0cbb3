"""A history in the Messages format, as our messages."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from pydantic import BaseModel

from ..._records.messages import Message, read_message, read_messages
from ..._records.vendor_formats import anthropic


def messages_from_anthropic(
    messages: Iterable[Mapping[str, Any] | BaseModel],
    system: str | Sequence[Mapping[str, Any]] | None = None,
    *,
    origin: str | None = "anthropic",
) -> list[Message]:
    """Translate the `messages` and `system` of a Messages request.

    Each `tool_result` becomes a tool message, and the rest of its turn a user message after them.
    `origin` marks the assistant turns, so that their thinking goes to no other provider.
    """
    reader = partial(anthropic.read, origin=origin)
    first = read_message({"role": "system", "content": system}, "system", reader) if system else []
    return [*first, *read_messages(messages, reader)]
