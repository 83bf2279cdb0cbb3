"""Reading what `keep_progress` left on an exception."""

from collections.abc import Sequence

from stackllm import Message, Tokens


def progress_of(error: BaseException) -> tuple[Sequence[Message], Tokens]:
    """The turns that the call had finished, and the tokens that it had used."""
    tokens = getattr(error, "total_tokens", None)
    return getattr(error, "new_messages", ()), tokens if isinstance(tokens, Tokens) else Tokens()
