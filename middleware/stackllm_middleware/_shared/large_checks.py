"""Keeping the check of a large value against a JSON Schema off the event loop."""

from collections.abc import Callable

from stackllm import Response, run_in_thread

_INLINE_SIZE = 8192
"""Characters of JSON. Below this, a check takes only a few milliseconds."""


async def run_check(
    check: Callable[[Response], Response], response: Response, size: int
) -> Response:
    """`check(response)`, in a thread if the JSON to be checked is over `_INLINE_SIZE`."""
    return check(response) if size <= _INLINE_SIZE else await run_in_thread(check, response)
