"""Reading what `keep_progress` left on an exception, and passing it on."""

from collections.abc import Sequence

from stackllm import Message, Response, Tokens, keep_progress


def progress_of(error: BaseException) -> tuple[Sequence[Message], Tokens]:
    """The turns that the call had finished, and the tokens that it had used."""
    tokens = getattr(error, "total_tokens", None)
    return getattr(error, "new_messages", ()), tokens if isinstance(tokens, Tokens) else Tokens()


def carry_tokens(outcome: Response | BaseException, interruption: BaseException) -> None:
    """Put what a finished attempt used on the exception that is about to take its place.

    A layer that awaits a store or a sink after the attempt can be cancelled there, or fail.
    """
    if interruption is not outcome:
        used = outcome.total_tokens if isinstance(outcome, Response) else progress_of(outcome)[1]
        keep_progress(interruption, tokens=used)
