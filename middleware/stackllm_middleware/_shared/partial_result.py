"""What a failed attempt leaves on its exception: progress to pass on, and memory to release."""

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


def drop_traceback(error: BaseException) -> None:
    """Call this on an error that was handled and won't be raised again.

    Its traceback holds the attempt's frames, and so the request's body. Frames often refer back to
    the error, and such a cycle would keep megabytes alive until the next full garbage collection.
    """
    link: BaseException | None = error
    while link is not None and link.__traceback__ is not None:
        link.__traceback__ = None
        link = link.__cause__
