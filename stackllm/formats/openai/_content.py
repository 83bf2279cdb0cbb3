"""Our messages as Chat Completions messages."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ..._records.blocks import ToolCall
from ..._records.media import DocumentBlock, ImageBlock
from ..._records.messages import AssistantMessage, Message, ToolMessage, UserBlock
from ..._records.wire import dumps
from ..._util.json import Json
from .._mapping.extras import merge_extras
from .._mapping.history import titled_text
from .._mapping.media import image_url, pdf_file
from .._quirks import Quirks

_NOT_IN_A_NAME = re.compile(r"[\s<|\\/>]")

# Servers that need a turn in these places refuse an empty one, so it says as little as it can.
_ACKNOWLEDGEMENT = {"role": "assistant", "content": "OK."}
_OPENING = {"role": "user", "content": "Begin."}


def encode_turns(
    messages: Sequence[Message], quirks: Quirks, reasoning_field: str | None
) -> list[Json]:
    """`reasoning_field` is where assistant turns return their reasoning, if they do."""
    turns: list[Json] = []
    for message in messages:
        turn: Json | None
        if message.role == "tool":
            turns.append(_result(message))
            continue
        if message.role == "assistant":
            turn = _assistant(message, quirks, reasoning_field)
        elif isinstance(message.content, str):
            turn = {"role": message.role, "content": message.content}
        else:
            turn = {"role": message.role, "content": list(map(_part, message.content))}
        if turn and message.name and quirks.speaker_names:
            turn["name"] = _NOT_IN_A_NAME.sub("_", message.name)[:64]
        elif turn and message.name:
            turn = with_name_in_text(turn | {"name": message.name})
        if turn:
            turns.append(turn)
    return turns


def with_name_in_text(turn: Json) -> Json:
    """The turn without a `name` field, and with the speaker's name at the start of its text."""
    rest = {key: value for key, value in turn.items() if key != "name"}
    if "name" not in turn or not (content := turn["content"]):
        return rest
    if isinstance(content, str):
        return rest | {"content": f"{turn['name']}: {content}"}
    return rest | {"content": [{"type": "text", "text": f"{turn['name']}:"}, *content]}


def _assistant(
    message: AssistantMessage, quirks: Quirks, reasoning_field: str | None
) -> Json | None:
    """None for a turn with nothing in it, which servers refuse."""
    text, calls = message.text, message.tool_calls
    if not text.strip() and not calls:
        return None
    wire: Json = {"role": "assistant", "content": text if text.strip() else None}
    if calls:
        wire["tool_calls"] = [_call(call) for call in calls]
        for name, value in quirks.unsigned_call_fields.items():
            wire["tool_calls"][0].setdefault(name, value)
    # Servers refuse most of the fields that they add to a turn, such as annotations. Only those
    # that hold signatures go back.
    for name, value in message.extras.items():
        if name == "extra_content" or (
            name == "reasoning_details"
            and (reasoning_field or (calls and quirks.signed_reasoning and _is_signed(value)))
        ):
            wire[name] = value
    if reasoning_field:
        required = quirks.empty_reasoning and (calls or quirks.reasoning_field)
        if message.reasoning or required:
            wire[reasoning_field] = message.reasoning or ""
    return wire


def _is_signed(details: object) -> bool:
    entries = details if isinstance(details, list) else ()
    return any(isinstance(e, dict) and (e.get("signature") or e.get("data")) for e in entries)


def _call(call: ToolCall) -> Json:
    arguments = dumps(call.arguments or {}, "arguments").decode()
    wire = {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }
    return merge_extras(wire, call.extras, "a tool call's extras")


def _result(message: ToolMessage) -> Json:
    content = message.content
    if not isinstance(content, str):
        content = "\n\n".join(_part(block)["text"] for block in content)
    if message.is_error:  # the format has no flag for it
        content = f"Error: {content}"
    wire = {"role": "tool", "content": content, "tool_call_id": message.tool_call_id}
    return merge_extras(wire, message.extras, "a tool message's extras")


def _part(block: UserBlock) -> Json:
    if block.type == "opaque":
        return block.data
    if block.type == "text":
        wire = {"type": "text", "text": block.text}
    else:
        wire = _image(block) if block.type == "image" else _document(block)
    return merge_extras(wire, block.extras, f"a {block.type} block's extras")


def _image(block: ImageBlock) -> Json:
    detail = {"detail": block.detail} if block.detail else {}
    return {"type": "image_url", "image_url": {"url": image_url(block), **detail}}


def _document(block: DocumentBlock) -> Json:
    if block.source.type != "inline":
        return {"type": "text", "text": titled_text(block)}
    return {"type": "file", "file": pdf_file(block.title, block.source.base64_data)}


def in_accepted_order(turns: list[Json], quirks: Quirks) -> list[Json]:
    adjacent = set(pairwise([turn["role"] for turn in turns]))
    if any(role == "system" and before not in quirks.system_after for before, role in adjacent):
        return in_accepted_order(_with_one_system_message(turns), quirks)
    if not quirks.repeated_roles and adjacent & {("user", "user"), ("assistant", "assistant")}:
        turns = _with_repeats_joined(turns)
    if not quirks.user_after_tool and ("tool", "user") in adjacent:
        turns = _with_results_acknowledged(turns)
    if not quirks.assistant_first:
        first = next((i for i, turn in enumerate(turns) if turn["role"] != "system"), 0)
        if turns[first]["role"] == "assistant":
            turns = [*turns[:first], _OPENING, *turns[first:]]
    return turns


def _with_one_system_message(turns: list[Json]) -> list[Json]:
    text = "\n\n".join(with_name_in_text(t)["content"] for t in turns if t["role"] == "system")
    return [{"role": "system", "content": text}, *(t for t in turns if t["role"] != "system")]


def _with_repeats_joined(turns: list[Json]) -> list[Json]:
    joined = turns[:1]
    for turn in turns[1:]:
        last = joined[-1]
        if turn["role"] == last["role"] and turn["role"] in ("user", "assistant"):
            if last.get("name") != turn.get("name"):
                last, turn = with_name_in_text(last), with_name_in_text(turn)
            joined[-1] = last | turn | {"content": _join(last["content"], turn["content"])}
        else:
            joined.append(turn)
    return joined


def _join(first: Any, second: Any) -> Any:
    if isinstance(first, list) or isinstance(second, list):
        return [*_parts(first), *_parts(second)]
    return "\n\n".join(filter(None, (first, second)))  # a turn of calls may have no text


def _parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _with_results_acknowledged(turns: list[Json]) -> list[Json]:
    spaced = turns[:1]
    for before, turn in pairwise(turns):
        if (before["role"], turn["role"]) == ("tool", "user"):
            spaced.append(_ACKNOWLEDGEMENT)
        spaced.append(turn)
    return spaced
