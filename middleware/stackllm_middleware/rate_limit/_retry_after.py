"""The pause that a 429 puts on everyone who uses a provider's key."""

import os

from stackllm import RateLimitError, Request

from ..stores import Entry

_LONGEST = 3600.0
"""However long a wait the server names, it is asked again after this: it may have been wrong."""


def hold_meter(request: Request) -> str:
    """A meter whose limit is 0, so that any entry on it stops every call."""
    return f"hold:{request.provider.key}"


def hold_after(error: BaseException, request: Request, now: float) -> list[Entry]:
    if not isinstance(error, RateLimitError) or not error.retry_after:
        return []
    until = now + min(error.retry_after, _LONGEST)
    return [Entry(hold_meter(request), os.urandom(9).hex(), 1, until)]


def held_too_long(request: Request, wait: float, bound: str) -> RateLimitError:
    error = RateLimitError(
        f"{request.provider!r} answered an earlier call with a 429 whose wait has {wait:.1f} s to "
        f"run, which is past {bound}, so this call wasn't sent",
        retry_after=wait,
    )
    error.retryable = False  # a retry would meet the same hold, but another provider wouldn't
    return error
