"""Making the tool names in a history acceptable to a service that checks them."""

import re
from collections.abc import Iterable

from ..._records.messages import AssistantBlock, Message

_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
_MAX_LENGTH = 64


def with_valid_call_names(
    messages: list[Message], names: Iterable[str], valid_name: re.Pattern[str]
) -> list[Message]:
    """`messages`, with each of its calls' `names` that doesn't match `valid_name` respelled.

    Models invent names such as `warehouse.stock`, and another vendor may have allowed one.
    A service that checks its history would then refuse every later turn of the conversation.
    """
    respelled = {name: _portable(name) for name in names if not valid_name.fullmatch(name)}
    if not respelled:
        return messages
    return [
        message.replace(content=[_renamed(block, respelled) for block in message.blocks])
        if message.role == "assistant" and any(c.name in respelled for c in message.tool_calls)
        else message
        for message in messages
    ]


def _portable(name: str) -> str:
    """A spelling that every service takes: a letter, then letters, digits, `_` and `-`."""
    safe = _UNSAFE.sub("_", name)
    return (safe if safe[:1].isalpha() else f"tool_{safe}")[:_MAX_LENGTH]


def _renamed(block: AssistantBlock, names: dict[str, str]) -> AssistantBlock:
    if block.type == "tool_use" and block.name in names:
        return block.replace(name=names[block.name])
    return block
