"""Letting go of a failed attempt's memory."""


def drop_traceback(error: BaseException) -> None:
    """Call this on an error that was handled and won't be raised again.

    Its traceback holds the attempt's frames, and so the request's body. Frames often refer back to
    the error, and such a cycle would keep megabytes alive until the next full garbage collection.
    """
    link: BaseException | None = error
    while link is not None and link.__traceback__ is not None:
        link.__traceback__ = None
        link = link.__cause__
