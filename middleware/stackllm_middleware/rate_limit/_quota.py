"""`RateLimit`'s limits, and what one call puts on their meters."""

import math
from collections.abc import Mapping
from typing import Literal

from stackllm import LimitExceededError, Tokens

from .._accounting.metering import USUAL_OUTPUT
from ..stores import Entry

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
    """The limits that are set."""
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


class Quota:
    """The limits of one provider and tenant."""

    def __init__(self, scope: str, limits: Mapping[str, int]) -> None:
        self.scope = scope
        self.limits = limits
        self.meters = {f"{name}:{scope}": limit for name, limit in limits.items()}

    @property
    def counts_tokens(self) -> bool:
        return any("tokens" in name for name in self.limits)

    def fit(self, input: int, output: int | None) -> Tokens:
        """What to reserve for a call. Our guess at an unbounded reply never gets one refused."""
        amounts = {"input": input, "output": output or 0}
        guess = USUAL_OUTPUT
        for name, limit in self.limits.items():
            needed = sum(amounts.get(part, 0) for part in PARTS[name])
            if needed > limit:
                raise LimitExceededError(
                    f"the call needs about {needed:,} tokens ({input:,} of input, "
                    f"max_tokens={output}), so it can never fit {name}={limit:,}; "
                    "shorten it, lower max_tokens or raise the limit"
                )
            if "output" in PARTS[name]:
                guess = min(guess, (limit - needed) // 4)
        return Tokens(input, guess if output is None else output)

    def opening(self, id: str, reserved: Tokens, now: float) -> list[Entry]:
        return self._entries(
            id,
            request=(1, now + MINUTE, "settled"),
            input=(reserved.input or 0, now + MINUTE, "open"),
            output=(reserved.output or 0, math.inf, "open"),
            slot=(1, math.inf, "open"),
        )

    def closing(self, id: str, used: Tokens, sent: float | None, now: float) -> list[Entry]:
        """Input counts from when it was sent, and output from when the last of it was generated."""
        return self._entries(
            id,
            request=(int(sent is not None), (sent or 0) + MINUTE, "settled"),
            input=(used.input or 0, (sent or 0) + MINUTE, "settled"),
            output=(used.output or 0, now + MINUTE, "settled"),
            slot=(0, now, "settled"),
        )

    def _entries(
        self, id: str, **parts: tuple[int, float, Literal["open", "settled"]]
    ) -> list[Entry]:
        return [
            Entry(meter, f"{id}.{part}", *parts[part])
            for name, meter in zip(self.limits, self.meters, strict=True)
            for part in PARTS[name]
        ]
