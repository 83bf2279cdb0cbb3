"""What `approve` and tools may return to direct `ToolLoop`, and a call's `approvals=`."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from .errors import InvalidRequestError


@dataclass(frozen=True)
class Deny:
    """Don't run the call, and tell the model why."""

    reason: str

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str):
            raise TypeError(f"Deny takes its reason as text, not {type(self.reason).__name__}")

    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True)
class Defer:
    """Don't run the call yet. It is returned in `response.deferred`, for a person to decide."""

    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True)
class Finish:
    """Return this from a tool to end the call after this turn's tools, with no further model turn.

    `value` becomes the tool's result in the history, and `response.result`.
    """

    value: Any = None


Approvals = Mapping[str, bool | Deny]
"""Decisions on deferred calls, by `call.digest`."""

_NONE: Approvals = MappingProxyType({})


def parse_approvals(approvals: Approvals | None) -> Approvals:
    """A read-only copy. Only real booleans count: the text "false" from a form would be truthy."""
    if approvals is None:
        return _NONE
    if not isinstance(approvals, Mapping):
        raise InvalidRequestError(
            "approvals must be a dict such as {call.digest: True}, "
            f"not {type(approvals).__name__}"
        )
    for digest, decision in approvals.items():
        if not isinstance(decision, bool | Deny):
            raise InvalidRequestError(
                f"approvals[{digest!r}] must be True, False or Deny('why'), "
                f"not {type(decision).__name__}"
            )
    return MappingProxyType(dict(approvals))
