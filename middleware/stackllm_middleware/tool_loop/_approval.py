"""Reading `approve`'s verdict, and matching `approvals=` to the calls that were deferred."""

import re
from collections.abc import Collection, Sequence, Set
from enum import Enum

from stackllm import Defer, Deny, InvalidRequestError, Message, Request, ToolCall

from .._shared.declared_tools import declares

Verdict = bool | Deny | Defer


def as_verdict(answer: object) -> Verdict:
    """What `approve` returned, as a verdict. Raises TypeError unless its truth is its meaning.

    Most objects are truthy even when they say no: "Too risky", `(False, "why")`, `Decision.DENY`,
    `Review(approved=False)`, or `Deny` without its brackets.
    """
    if isinstance(answer, Deny | Defer):
        return answer
    is_condition = hasattr(answer, "__bool__") or isinstance(answer, re.Match | Set)
    if not is_condition or isinstance(answer, Enum | type):
        raise TypeError(
            "ToolLoop's approve must return True, False, Deny('why') or Defer(), "
            f"not {type(answer).__name__}; nothing was run"
        )
    return bool(answer)


def calls_to_resume(request: Request, own_tools: Collection[str]) -> list[ToolCall]:
    """This loop's unanswered calls in the history's last turn.

    Raises unless `request.approvals` decides every unanswered call, and names no other turn's.
    """
    calls, answered = _last_turn(request.messages)
    unanswered = [call for call in calls if call.id not in answered]
    if not unanswered and not request.approvals:
        return []
    digests = {call.digest for call in calls}
    for key in request.approvals:
        if key not in digests:
            raise InvalidRequestError(
                f"approvals has the key {key!r}, which is the digest of no call in the history's "
                "last turn; the call has changed, or the conversation has moved on since"
            )
    for call in unanswered:
        described = f"the history's last turn makes tool call {call.id!r} to {call.name!r}"
        if call.name not in own_tools and declares(request, call):
            raise InvalidRequestError(
                f"{described}, which has no result; that tool is the caller's, so follow the turn "
                "with a ToolMessage for it"
            )
        if call.digest not in request.approvals:
            raise InvalidRequestError(
                f"{described}, which has no result; decide it with approvals={{call.digest: True}} "
                "or False, or follow the turn with a ToolMessage for it"
            )
    # Any other call may be an inner ToolLoop's. If it isn't, Validate refuses the request.
    return [call for call in unanswered if call.name in own_tools]


def _last_turn(messages: Sequence[Message]) -> tuple[Sequence[ToolCall], set[str]]:
    """The last turn's calls, and the ids that have a result. A user's reply ends that turn."""
    answered: set[str] = set()
    for message in reversed(messages):
        if message.role == "assistant":
            return message.tool_calls, answered
        if message.role == "user":
            break
        if message.role == "tool":
            answered.add(message.tool_call_id)
    return (), answered
