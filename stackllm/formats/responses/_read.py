"""An item of a Responses `input`, as our message's plain dict."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..._records.messages import AssistantMessage, Message
from ..._util.json import Json
from .._fields import (
    cache_hint,
    function_call,
    opaque,
    openai_content,
    openai_part,
    others,
    parts_of,
)

# The model's own work: another vendor gets the turn's text and function calls without it. Any
# other item is the caller's input, which another vendor must refuse.
_MODELS_WORK = re.compile(
    r"message|reasoning|program(_output)?|tool_search_output|mcp_(list_tools|approval_request)"
    r"|\w+_call"
)


def matches(message: Mapping[str, Any]) -> bool:
    """Whether it is an item, other than a message that Chat Completions could also have."""
    kind = message.get("type") or "message"
    is_output = message.get("role") == "assistant" and (message.get("id") or message.get("phase"))
    return kind != "message" or bool(is_output and "type" in message and "usage" not in message)


def is_known(kind: str) -> bool:
    """Whether an item of this type is read as a message, a result or a part of the model's turn."""
    return kind == "function_call_output" or bool(_MODELS_WORK.fullmatch(kind))


def is_output_item(item: Mapping[str, Any]) -> bool:
    """Whether it is only a piece of the model's turn, which the pieces beside it belong to."""
    kind = item.get("type")
    return "role" not in item and isinstance(kind, str) and bool(_MODELS_WORK.fullmatch(kind))


def joined(pieces: Sequence[Message]) -> AssistantMessage:
    """One turn, from the assistant messages that its items were read as."""
    blocks = [block for piece in pieces for block in piece.blocks]
    first = pieces[0]
    assert first.role == "assistant"
    return first.replace(content=blocks, wire_format="responses")


def read(item: Mapping[str, Any], origin: str | None = None) -> Iterator[Json]:
    """Items keep their ids, since the service refuses reasoning without the item that it led to."""
    kind, hint = item.get("type") or "message", cache_hint(item)
    if kind == "function_call_output":
        content = openai_content({"content": item["output"]})
        yield {"role": "tool", "tool_call_id": item["call_id"], "content": content, "cache": hint}
    elif kind == "message" and (role := item["role"]) != "assistant":
        role = "system" if role == "developer" else role
        yield {"role": role, "content": openai_content({"content": item["content"]}), "cache": hint}
    elif _MODELS_WORK.fullmatch(kind):
        turn = {"role": "assistant", "content": _output(kind, item), "cache": hint}
        yield turn | {"origin": origin, "wire_format": "responses"}
    elif "content" in item or "data" in item or "kwargs" in item:  # LangChain's forms of a message
        raise ValueError(f"its type, {kind!r}, is unknown; give a dict with a role and content")
    else:
        yield {"role": "user", "content": [opaque(others(item, ("created_by",)), "responses")]}


def _output(kind: str, item: Mapping[str, Any]) -> list[Json]:
    extras = {name: item[name] for name in ("id", "phase", "namespace", "caller") if item.get(name)}
    if kind == "function_call":
        return [function_call(item["call_id"], item, extras)]
    if kind == "message":
        parts = parts_of(item) or [{"type": "text", "text": item["content"] or ""}]
        return [_output_part(openai_part(part), extras) for part in parts]
    return [opaque(others(item, ()), "responses")]


def _output_part(part: Json, extras: Json) -> Json:
    if part["type"] != "text":
        raise ValueError("an assistant's message holds only text")
    return part | {"extras": extras}
