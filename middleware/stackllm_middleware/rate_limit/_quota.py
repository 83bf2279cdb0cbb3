"""`RateLimit`'s limits, and how many tokens a call reserves under them."""

import math
from collections.abc import Mapping

from stackllm import LimitExceededError, Observer, Tokens

from .._accounting.metering import USUAL_OUTPUT

MINUTE = 60.0
PARTS = {
    "requests_per_minute": ("request",),
    "tokens_per_minute": ("input", "output"),
    "input_tokens_per_minute": ("input",),
    "output_tokens_per_minute": ("output",),
    "max_concurrency": ("slot",),
}
"""What each limit counts."""


def check_limits(limits: Mapping[str, object], where: str) -> dict[str, int]:
    """Validate the limits, and return those that are set."""
    checked = {}
    for name, limit in limits.items():
        if name not in PARTS:
            raise ValueError(f"{where} has no limit {name!r}; the limits are {', '.join(PARTS)}")
        if limit is None:
            continue
        if not isinstance(limit, int | float) or not 1 <= limit < math.inf:
            raise ValueError(f"{name} of {where} must be 1 or more, or None, not {limit!r}")
        checked[name] = int(limit)
    return checked


def fit(limits: Mapping[str, int], input: int, output: int | None, observer: Observer) -> Tokens:
    """The tokens to reserve. With no `max_tokens`, the guess at the reply shrinks to fit."""
    guess = USUAL_OUTPUT
    for name, limit in limits.items():
        parts = PARTS[name]
        needed = input * ("input" in parts) + (output or 0) * ("output" in parts)
        if needed > limit:
            observer.note("refused", limit=name)
            raise LimitExceededError(
                f"the call needs about {needed:,} tokens ({input:,} of input, "
                f"max_tokens={output}), so it can never fit {name}={limit:,}; "
                f"shorten it{', lower max_tokens' if output else ''} or raise the limit"
            )
        if "output" in parts:
            guess = min(guess, (limit - needed) // 4)
    return Tokens(input, guess if output is None else output)
