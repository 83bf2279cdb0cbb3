"""Holds: the pause that a 429's `retry-after` puts on every call with the same credential."""

import math
import os

from stackllm import RateLimitError, Request

from ..stores import Entry, Shortfall

_LONGEST = 3600.0
"""The longest hold, in seconds, in case the server names a wait that is far too long."""
_PER_SECOND = 1_000_000
"""A hold's amount is its length in microseconds, from which a clock step can be recognised."""


def hold_meter(credential: str) -> str:
    """A meter whose limit is 0, so that any entry on it stops every call."""
    return f"hold:{credential}"


def hold_after(error: BaseException | None, credential: str, now: float) -> list[Entry]:
    """The entry to write if `error` is a server's 429 that names a wait."""
    if not isinstance(error, RateLimitError) or not error.retry_after:
        return []
    if error.status is None and not error.retryable:  # a RateLimit's own refusal
        return []
    seconds = min(error.retry_after, _LONGEST)
    amount = math.ceil(seconds) * _PER_SECOND
    return [Entry(hold_meter(credential), os.urandom(9).hex(), amount, now + seconds)]


def longest_hold(shortfall: Shortfall) -> float:
    """An upper bound, in seconds, on the time left of the holds on a meter."""
    # The first release wrote an amount of 1, which says nothing about the length.
    known = shortfall.used % _PER_SECOND == 0
    return min(shortfall.used / _PER_SECOND, _LONGEST) if known else _LONGEST


def held_too_long(request: Request, wait: float, bound: str) -> RateLimitError:
    error = RateLimitError(
        f"{request.provider!r} answered an earlier call with a 429 whose wait has {wait:.1f} s to "
        f"run, which is past {bound}, so this call wasn't sent",
        retry_after=wait,
    )
    error.retryable = False  # a retry would meet the same hold, but another provider wouldn't
    return error
