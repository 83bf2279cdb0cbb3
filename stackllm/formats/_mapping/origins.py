"""Where a turn came from, and so how much of it another provider may be sent."""

from typing import NamedTuple

from ..._records.messages import AssistantMessage
from ..._records.request import Request

# An origin that is a format's name implies that format, so such turns need no `wire_format`.
_FORMAT_ORIGINS = ("anthropic", "openai", "gemini")
# Turns in any other format may have been stored before `wire_format` existed.
_ALWAYS_MARKED = ("converse", "responses")


class Mark(NamedTuple):
    """What a turn says about where it came from."""

    origin: str | None
    wire_format: str | None


def marked(turn: AssistantMessage, request: Request) -> AssistantMessage:
    """A decoded turn with its provider's origin, and its format where that isn't implied."""
    provider = request.provider
    origin = provider.origin_for(request)
    if origin == provider.name and provider.wire_format not in _ALWAYS_MARKED:
        return turn  # as the codec marked it
    wire_format = None if origin == provider.wire_format else provider.wire_format
    if (turn.origin, turn.wire_format) == (origin, wire_format):
        return turn
    return turn.model_copy(update={"origin": origin, "wire_format": wire_format})


def is_same_format(turn: AssistantMessage | Mark, request: Request) -> bool:
    """Whether a turn of the provider's own origin also arrived in the provider's wire format."""
    provider = request.provider
    if turn.wire_format is not None:
        return turn.wire_format == provider.wire_format
    if turn.origin == provider.wire_format or turn.origin is None:
        return True
    if turn.origin == provider.name:
        return provider.wire_format not in _ALWAYS_MARKED
    return turn.origin not in _FORMAT_ORIGINS
