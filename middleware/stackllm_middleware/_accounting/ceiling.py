"""The token limit that a budget gives a request that has none, so that its reservation holds."""

import re
from typing import Any, NamedTuple

from stackllm import (
    BudgetExceededError,
    ContextOverflowError,
    InvalidRequestError,
    Request,
    Response,
)

_NAMES_THE_LIMIT = re.compile(r"max(imum)?[_ ]?(completion|output|new)?[_ ]?tokens", re.IGNORECASE)
_SAYS_TOO_LARGE = re.compile(
    r"too (large|high)|exceed|less than|at most|range|between|above|maximum (value|allowed)|<=",
    re.IGNORECASE,
)
_REACHED = 0.9
"""A reply that was cut short of this share of the limit was cut by something else."""
_MOST_REFUSALS = 1024


class Refusal(NamedTuple):
    """A service found `limit` too large, for prompts of `input` tokens or more."""

    limit: int
    input: int


class Ceiling:
    """One attempt's limit: the least that any of its budgets has reserved."""

    def __init__(self, limit: int, lowered: bool, input: int, refusals: dict[str, Refusal]) -> None:
        """`refusals` outlives the attempt, and has the latest of each provider."""
        self.limit = limit
        self.lowered = lowered
        """`limit` is all that a budget has left."""
        self._input, self._refusals = input, refusals
        self._sent_to: str | None = None

    def apply(self, request: Request, refusal: Refusal | None) -> Request:
        """`request` with the limit, unless a refusal shows that the model's own is smaller."""
        for known in filter(None, (refusal, self._refusals.get(request.provider.key))):
            if self.limit >= known.limit and self._input >= known.input:
                return request
        try:
            limited = _with_limit(request, self.limit)
        except InvalidRequestError as error:
            if not self.lowered:
                raise
            raise BudgetExceededError(
                f"the budget has room for a reply of only {self.limit:,} tokens, which is too few "
                "for this request; raise the budget"
            ) from error
        self._sent_to = request.provider.key
        return limited

    def check(self, response: Response) -> None:
        """Raise if the limit cut `response` short."""
        if self._sent_to is None or response.finish_reason != "length":
            return
        if response.tokens.output is None or response.tokens.output >= self.limit * _REACHED:
            cause = (
                "all that the budget had left; raise the budget"
                if self.lowered
                else "the budget's ceiling; set max_tokens, or raise Budget(ceiling=)"
            )
            raise BudgetExceededError(
                f"the reply was cut at {self.limit:,} tokens, which is {cause}", response=response
            )

    def refusal_in(self, error: InvalidRequestError) -> Refusal | None:
        """If `error` is the service's refusal of the limit as too large, remember and return it."""
        if self._sent_to is None or error.status is None:
            return None
        if isinstance(error, ContextOverflowError):  # some count the limit against the window
            refusal = Refusal(self.limit, self._input)
        elif _NAMES_THE_LIMIT.search(str(error)) and _SAYS_TOO_LARGE.search(str(error)):
            refusal = Refusal(self.limit, 0)
        else:
            return None
        if len(self._refusals) >= _MOST_REFUSALS:
            self._refusals.clear()
        self._refusals[self._sent_to] = refusal
        return refusal


def _with_limit(request: Request, limit: int) -> Request:
    limited = request.replace(config=request.config.replace(max_tokens=limit))
    if request.wire is None:
        return limited
    wire = request.provider.encode(limited)
    if (plain := request.provider.encode(request)) != request.wire:
        # An outer layer has edited the wire, and encoding afresh would undo that.
        wire = request.wire.replace(body=_patched(request.wire.json(), plain.json(), wire.json()))
    return limited.replace(wire=wire)


def _patched(edited: Any, before: Any, after: Any) -> Any:
    """`edited`, with the members that differ from `before` to `after` as `after` has them."""
    if not (isinstance(edited, dict) and isinstance(after, dict)):
        return after
    before = before or {}
    changed = (key for key, value in after.items() if value != before.get(key))
    return edited | {key: _patched(edited.get(key), before.get(key), after[key]) for key in changed}
