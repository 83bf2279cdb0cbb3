"""Small readers that the decoders share."""

import hashlib
import secrets
from collections.abc import Collection
from typing import Any

from ..._records.blocks import ToolCall
from ..._records.messages import AssistantMessage
from ..._records.request import Request
from ..._records.response import FinishReason, Response
from ..._util.json import Json, excerpt, loads

MINTED = "minted_"
"""The prefix of the id that we give a call that arrived without one."""

GEMINI_BLOCKS = (
    *("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR"),
    *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION", "ESCALATION"),
)
"""Gemini's finish reasons for a blocked reply. Routers pass them on in other formats."""

GUARDRAIL_ACTION = "amazon-bedrock-guardrailAction"
MALFORMED_CALL = (
    "Your last tool call was malformed, so nothing was run. Make the call again, with the name of "
    "a declared tool and with arguments that are valid JSON and match its schema."
)
"""`Response.problem` for a service that withholds a botched call, and only names the reason."""
UNFINISHED_TURN = "the reply that made it was cut off or blocked, so make the call again"
"""`ToolCall.problem` for a whole call in a reply that didn't finish.

Stored conversations hold these words, and `is_unfinished` compares them, so they must not change.
"""


def counter(source: object, *path: str) -> int | None:
    """The token count at `path`, or None if it is absent or malformed."""
    for key in path:
        source = source.get(key) if isinstance(source, dict) else None
    return source if type(source) is int and source >= 0 else None


def token_count(body: Json, key: str) -> int:
    """The count in a reply to `count_tokens`. Raises ValueError if it is missing."""
    if (count := counter(body, key)) is None:
        raise ValueError(f"it has no count under {key!r}")
    return count


def string(value: object) -> str:
    """`value` if it is text, and "" if it is null. Anything else raises TypeError."""
    if type(value) is str:
        return value
    if value is None:
        return ""
    raise TypeError(f"{type(value).__name__} where text should be")


def listed(source: Json, key: str) -> list[Any]:
    """The list under `key`. Anything else raises TypeError."""
    if not isinstance(value := source[key], list):
        raise TypeError(f"its {key} isn't a list")
    return value


def label(value: object) -> str | None:
    """An optional name or id, or None. One of the wrong type is ignored, to keep the reply."""
    return value if isinstance(value, str) and value else None


def unknown_fields(source: Json, known: Collection[str]) -> Json:
    return {key: value for key, value in source.items() if key not in known and value is not None}


def mint_id(request: Request, reply_id: object, position: int) -> str:
    """An id for a call that has none. It derives from the reply's id, so a replay repeats it."""
    seed = f"{reply_id or secrets.token_hex()} {len(request.messages)} {position}"
    return MINTED + hashlib.sha256(seed.encode()).hexdigest()[:24]


class CallIds:
    """The ids of one turn's calls: a missing or repeated id is replaced by a minted one."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._taken: set[str] = set()

    def take(self, given: object, reply_id: object) -> str:
        call_id = label(given)
        if call_id is None or call_id in self._taken:
            call_id = mint_id(self._request, reply_id, len(self._taken))
        self._taken.add(call_id)
        return call_id


def whole_object(request: Request, text: str) -> Json | None:
    """The JSON object in `text`, or None if `text` isn't one complete object."""
    try:
        value = loads(text, request.provider.limits.max_json_depth)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def read_arguments(request: Request, value: object, *, cut_off: bool) -> dict[str, Any]:
    """The `arguments` and `problem` of a `ToolCall`, from an object or from its JSON text."""
    if cut_off:
        return {"arguments": None}  # what arrived may parse, and still be incomplete
    arguments = value
    if isinstance(value, str):
        try:
            arguments = loads(value.strip() or "{}", request.provider.limits.max_json_depth)
        except ValueError as error:
            problem = f"its arguments, {excerpt(value)}, aren't valid JSON: {error}"
            return {"arguments": None, "problem": problem}
    if isinstance(arguments, dict | None):
        return {"arguments": arguments or {}}
    return {"arguments": None, "problem": f"its arguments, {excerpt(str(value))}, aren't an object"}


def finish_by_content(response: Response, body: Json) -> FinishReason:
    """`tool_calls` if a reply that ended normally has calls, and `stop` if it has none.

    Servers give the wrong one of the two in both directions. Any other reason stands, unless
    a host's guardrail has blocked the reply.
    """
    if is_blocked_by_host(body):
        return "content_filter"
    if response.finish_reason not in ("stop", "tool_calls"):
        return response.finish_reason
    calls = response.message.tool_calls
    if any(map(is_unfinished, calls)):
        return "error"  # it was cut off, whatever the server says
    return "tool_calls" if calls else "stop"


def is_unfinished(call: ToolCall) -> bool:
    """Whether a call was cut off, or is part of a reply that was cut off, blocked or failed."""
    return call.problem == UNFINISHED_TURN or (call.arguments is None and call.problem is None)


def with_calls_withheld(turn: AssistantMessage, finish: FinishReason) -> AssistantMessage:
    """The turn, with a `problem` on each whole call if it was cut off, blocked or failed.

    The model hadn't ended its turn, a guardrail may have blocked it, and `Validate` doesn't check
    its calls, so none may run. The mark also lets the turn be sent again without results.
    """
    if finish in ("stop", "tool_calls") or not turn.tool_calls:
        return turn
    blocks = [
        b.replace(problem=UNFINISHED_TURN)
        if b.type == "tool_use" and b.arguments is not None
        else b
        for b in turn.blocks
    ]
    return turn.replace(content=blocks)


def objects_in(holder: object, name: str) -> list[Json]:
    """The objects in an optional list. Empty if there is no such list, which spoils no reply."""
    entries = holder.get(name) if isinstance(holder, dict) else None
    return [each for each in entries if isinstance(each, dict)] if isinstance(entries, list) else []


def is_blocked_by_host(body: Json) -> bool:
    """Bedrock and Azure report a block beside the vendor's own fields, which may say "stop"."""
    if body.get(GUARDRAIL_ACTION) == "INTERVENED":
        return True
    return any(each.get("blocked") for each in objects_in(body, "content_filters"))
