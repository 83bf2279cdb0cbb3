"""Our messages as Chat Completions messages."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ..._records.blocks import ToolCall
from ..._records.media import AudioBlock, DocumentBlock, MediaBlock
from ..._records.media_types import is_pcm
from ..._records.messages import AssistantMessage, Message, ToolMessage, UserBlock
from ..._records.wire import dumps
from ..._util.json import Json
from .._mapping.extras import merge_extras
from .._mapping.history import is_audio_kept, titled_text
from .._mapping.media import as_url, named_file, suffix_of
from .._mapping.reading import objects_in
from .._quirks import Quirks

_NOT_IN_A_NAME = re.compile(r"[\s<|\\/>]")

# Servers that need a turn in these places refuse an empty one, so it says as little as it can.
_ACKNOWLEDGEMENT = {"role": "assistant", "content": "OK."}
_OPENING = {"role": "user", "content": "Begin."}


def encode_turns(
    messages: Sequence[Message], quirks: Quirks, reasoning_field: str | None, hears: bool
) -> list[Json]:
    """`reasoning_field` is where assistant turns return their reasoning, if they do.

    A model that `hears` gets generated audio back by its id, and any other its transcript.
    """
    turns: list[Json] = []
    for message in messages:
        turn: Json | None
        if message.role == "tool":
            turns.append(_result(message, quirks))
            continue
        if message.role == "assistant":
            turn = _assistant(message, quirks, reasoning_field, hears)
        elif isinstance(message.content, str):
            turn = {"role": message.role, "content": message.content}
        else:
            turn = {"role": message.role, "content": [_part(b, quirks) for b in message.content]}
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
    message: AssistantMessage, quirks: Quirks, reasoning_field: str | None, hears: bool
) -> Json | None:
    """None for a turn with nothing in it, which servers refuse."""
    text, calls = message.text, message.tool_calls
    made: Json = {}
    for block in message.media:
        if block.type == "image":
            made.setdefault("images", []).append(_media(block, quirks))
        elif block.type == "audio" and hears and is_audio_kept(block.extras):
            made["audio"] = {"id": block.extras["id"]}
        elif block.type == "audio":
            text = text or block.transcript or ""
    audio = message.extras.get("audio")  # a reference, with no data
    if hears and isinstance(audio, dict) and is_audio_kept(audio):
        made["audio"] = {"id": audio["id"]}
    if not (text.strip() or calls or made):
        return None
    wire: Json = {"role": "assistant", "content": text if text.strip() else None, **made}
    if not (wire["content"] or calls or "audio" in made):  # only those may have null beside them
        wire["content"] = ""
    if calls:
        wire["tool_calls"] = [_call(call) for call in calls]
        for name, value in quirks.unsigned_call_fields.items():
            wire["tool_calls"][0].setdefault(name, value)
    # Servers refuse most of the fields that they add to a turn, such as annotations. Only those
    # that hold signatures go back.
    for name, value in message.extras.items():
        if name == "extra_content" or (
            name == "reasoning_details"
            and (reasoning_field or (calls and quirks.signed_reasoning and _is_signed(message)))
        ):
            wire[name] = value
    if reasoning_field:
        required = quirks.empty_reasoning and (calls or quirks.reasoning_field)
        if message.reasoning or required:
            wire[reasoning_field] = message.reasoning or ""
    return wire


def _is_signed(turn: AssistantMessage) -> bool:
    details = objects_in(turn.extras, "reasoning_details")
    return any(detail.get("signature") or detail.get("data") for detail in details)


def _call(call: ToolCall) -> Json:
    arguments = dumps(call.arguments or {}, "arguments").decode()
    wire = {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }
    return merge_extras(wire, call.extras, "a tool call's extras")


def _result(message: ToolMessage, quirks: Quirks) -> Json:
    content = message.content
    if not isinstance(content, str):
        content = "\n\n".join(_part(block, quirks)["text"] for block in content)
    if message.is_error:  # the format has no flag for it
        content = f"Error: {content}"
    wire = {"role": "tool", "content": content, "tool_call_id": message.tool_call_id}
    return merge_extras(wire, message.extras, "a tool message's extras")


def _part(block: UserBlock, quirks: Quirks) -> Json:
    if block.type == "opaque":
        return block.data
    wire = {"type": "text", "text": block.text} if block.type == "text" else _media(block, quirks)
    return merge_extras(wire, block.extras, f"a {block.type} block's extras")


def _media(block: MediaBlock, quirks: Quirks) -> Json:
    if block.type == "document":
        return _document(block, quirks)
    if block.type == "audio" and block.source.type == "inline":
        audio = {"data": block.source.base64_data, "format": _audio_format(block)}
        return {"type": "input_audio", "input_audio": audio}
    # video_url and audio_url are the compatible servers' additions.
    detail = {"detail": block.detail} if block.type == "image" and block.detail else {}
    return {"type": f"{block.type}_url", f"{block.type}_url": {"url": as_url(block), **detail}}


def _audio_format(block: AudioBlock) -> str:
    return "pcm16" if is_pcm(block.media_type) else suffix_of(block)


def _document(block: DocumentBlock, quirks: Quirks) -> Json:
    source = block.source
    if source.type == "text":
        return {"type": "text", "text": titled_text(block)}
    if source.type == "file":
        return {"type": "file", "file": {"file_id": source.id}}
    if source.type == "url" and quirks.document_url == "document_url":
        return {"type": "document_url", "document_url": source.url}
    return {"type": "file", "file": named_file(block)}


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
