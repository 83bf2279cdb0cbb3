"""Preparing a conversation for one provider, without what only another vendor can take."""

import hashlib
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from ..._records.blocks import TextBlock, ToolCall
from ..._records.errors import UnsupportedContentBlockError
from ..._records.media import DocumentBlock
from ..._records.messages import AssistantBlock, AssistantMessage, Message, SystemMessage
from ..._records.request import Request
from ..._records.wire import dumps
from ..._util.json import Json
from .._families import family_of
from .reading import is_unfinished, label
from .runs import runs_of

CONTINUATION_TOKEN = "continuationToken"
"""The extra of a turn that Gemini has paused. The turn that continues it holds its content too."""
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_DIRECTIVE = (
    "Answer with one JSON object that matches the JSON Schema below, and with nothing else: "
    "no explanation and no code fence.\n"
)

# An origin that is a format's name implies that format, so such turns need no `wire_format`.
_FORMAT_ORIGINS = ("anthropic", "openai", "gemini")
# Turns in any other format may have been stored before `wire_format` existed.
_ALWAYS_MARKED = ("converse", "responses")

_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
_MAX_NAME_LENGTH = 64
_CLOCK_SKEW = 60  # seconds


def history(request: Request, valid_id: re.Pattern[str] | None = None) -> list[Message]:
    """The messages to encode.

    Turns of another origin keep only their text and calls. Turns of the same origin in another wire
    format keep their signed reasoning too. A call id that doesn't match `valid_id`, or that
    repeats, is replaced in the call and its result alike, always by the same value, so that the
    prompt cache holds. Under the prompt strategy, the schema joins the system prompt.
    """
    messages, outline = list(request.messages), outline_of(request.messages, valid_id)
    if outline.has_audio_reference:
        messages = [_audible(m, position, request) for position, m in enumerate(messages)]
    if outline.has_system_to_rearrange:
        messages = _with_system_rearranged(messages)
    if outline.may_have_loose_ends:
        messages = _without_loose_ends(messages, request)
    marks = (Mark(*mark) for mark in outline.marks)
    own = {mark: is_own(mark, request) for mark in marks}
    if not all(own[mark] and is_same_format(mark, request) for mark in own):
        messages = [
            _for_provider(m, own, request) if m.role == "assistant" else m for m in messages
        ]
    if outline.has_invalid_id or len(set(outline.ids)) < len(outline.ids):
        messages = list(_with_new_ids(messages, request, valid_id))
    messages = with_valid_call_names(messages, outline.names, request.provider.codec.tool_name)
    if request.output and request.output.strategy == "prompt":
        _add_to_system(messages, _DIRECTIVE + dumps(request.output.schema, "schema").decode())
    return messages


def is_hosted(request: Request) -> bool:
    """Whether the request goes to the vendor's own service, and not to a compatible server."""
    return request.provider.is_official


def is_audio_kept(audio: Json) -> bool:
    """Whether the service still has audio that it generated. It refuses an id that has expired."""
    expiry = audio.get("expires_at")
    expired = isinstance(expiry, int | float) and expiry < time.time() + _CLOCK_SKEW
    return bool(audio.get("id")) and not expired


def _audible(turn: Message, position: int, request: Request) -> Message:
    """The turn, with a transcript in place of a reference to audio that the model can't get."""
    if turn.role != "assistant" or not isinstance(audio := turn.extras.get("audio"), dict):
        return turn
    provider = request.provider
    hears = provider.wire_format == "openai" and provider.capabilities.audio
    is_home = is_own(turn, request) and is_same_format(turn, request)
    if turn.text.strip() or (hears and is_home and is_audio_kept(audio)):
        return turn
    if transcript := label(audio.get("transcript")):
        return turn.replace(content=[transcript, *(b for b in turn.blocks if b.type != "text")])
    if turn.tool_calls:
        return turn
    raise UnsupportedContentBlockError(
        f"messages[{position}] has only the id of generated audio, which has expired or which "
        f"{provider.name}'s {provider.model} can't look up; give its transcript as the content"
    )


def _with_system_rearranged(given: list[Message]) -> list[Message]:
    messages: list[Message] = []
    for message in given:
        if message.role == "system":
            messages += message.split()  # so that a cache hint between its blocks is kept
        elif message.role == "tool" and messages[-1].role == "system":
            # Nothing may come between a call and its result.
            messages.insert(_end_of_turns(messages), message)
        else:
            messages.append(message)
    return messages


def _without_loose_ends(messages: list[Message], request: Request) -> list[Message]:
    """The history without the parts of unfinished turns that a service would refuse."""
    last_user = max((i for i, m in enumerate(messages) if m.role == "user"), default=0)
    answered = _answered_server_calls(messages)
    in_blocks = request.provider.wire_format == "converse" or (
        request.provider.wire_format == "anthropic"
        and (is_hosted(request) or family_of(request).is_claude)
    )
    tidied: list[Message] = []
    for index, turn in enumerate(messages):
        if turn.role != "assistant" or (isinstance(turn.content, str) and not turn.extras):
            tidied.append(turn)
            continue
        after = messages[index + 1 : index + 2]
        if CONTINUATION_TOKEN in turn.extras and after and after[0].role == "assistant":
            continue
        blocks = list(turn.blocks)
        if any(map(is_unfinished, turn.tool_calls)):  # none was run, unless the caller answered it
            following = (messages[i] for i in range(index + 1, len(messages)))
            results = takewhile(lambda message: message.role == "tool", following)
            ids = {result.tool_call_id for result in results if result.role == "tool"}
            blocks = [b for b in blocks if b.type != "tool_use" or b.id in ids]
        if index < last_user:  # until then, the service may still run its own calls
            blocks = [b for b in blocks if _server_call_id(b) in answered]
        while in_blocks and blocks and _is_no_answer(blocks[-1]):
            blocks.pop()  # a turn may not end in thinking
        tidied.append(turn if len(blocks) == len(turn.blocks) else turn.replace(content=blocks))
    return tidied


def _is_no_answer(block: AssistantBlock) -> bool:
    if block.type == "opaque":
        return "reasoningContent" in block.data
    is_blank = block.type == "text" and not block.text.strip()
    return is_blank or block.type in ("thinking", "redacted_thinking")


def _server_call_id(block: AssistantBlock) -> object:
    """The id of a call that Claude or Nova runs itself, or None for any other block."""
    data = block.data if block.type == "opaque" else {}
    if isinstance(call := data.get("toolUse"), dict):
        return label(call.get("toolUseId"))
    return label(data.get("id")) if data.get("type") in _SERVER_CALLS else None


def _answered_server_calls(messages: list[Message]) -> set[object]:
    """The ids that a result, or a call made by their code, refers to. None is one of them."""
    ids: set[object] = {None}
    for block in (b for m in messages if m.role == "assistant" for b in m.blocks):
        if block.type == "opaque" or block.type == "tool_use":
            data = block.data if block.type == "opaque" else block.extras
            for holder in (data, data.get("toolResult"), data.get("caller")):
                if isinstance(holder, dict):
                    ids |= {label(holder.get(k)) for k in ("tool_use_id", "toolUseId", "tool_id")}
    return ids


def _for_provider(
    turn: AssistantMessage, own: "dict[Mark, bool]", request: Request
) -> AssistantMessage:
    signed = own[Mark(turn.origin, turn.wire_format, turn.signer)]
    if (signed and is_same_format(turn, request)) or _is_portable(turn):
        return turn
    return _portable(turn, signed=signed)


def _is_portable(turn: AssistantMessage) -> bool:
    """Most turns have nothing to take out, and rebuilding them all would double the cost."""
    if turn.extras or turn.reasoning:
        return False
    for index, block in enumerate(() if isinstance(turn.content, str) else turn.content):
        if block.type != "tool_use" and (block.type != "text" or index):
            return False
        if block.signature is not None or block.extras:
            return False
    return True


def _portable(turn: AssistantMessage, *, signed: bool = False) -> AssistantMessage:
    """The turn's text and calls, and with `signed` its signed reasoning too."""
    blocks: list[AssistantBlock] = []
    # Several services refuse text between a call and its result.
    for block in turn.blocks if signed else sorted(turn.blocks, key=lambda b: b.type == "tool_use"):
        if block.type == "audio" and block.transcript:
            block = TextBlock(text=block.transcript)
        if block.type == "text" and block.text:
            previous = blocks[-1] if blocks else None
            # Vendors split text at citations and signatures. Unjoined, a blank piece is dropped.
            if previous and previous.type == "text" and not previous.cache:
                blocks[-1] = TextBlock(text=previous.text + block.text, cache=block.cache)
            else:
                blocks.append(TextBlock(text=block.text, cache=block.cache))
        elif block.type == "tool_use":
            is_plain = block.signature is None and not block.extras
            blocks.append(block if is_plain else block.replace(signature=None, extras={}))
        elif signed and (
            block.type == "redacted_thinking" or (block.type == "thinking" and block.signature)
        ):
            blocks.append(block.replace(extras={}) if block.extras else block)
    while blocks and blocks[-1].type in ("thinking", "redacted_thinking"):
        blocks.pop()  # what it led to can't be sent, and a turn may not end in thinking
    return AssistantMessage(content=blocks, origin=turn.origin, name=turn.name, cache=turn.cache)


def _with_new_ids(
    messages: list[Message], request: Request, valid_id: re.Pattern[str] | None
) -> Iterator[Message]:
    origin, hosted = request.provider.origin_for(request), is_hosted(request)
    seen: set[str] = set()
    renamed: dict[str, str] = {}
    for message in messages:
        if message.role == "assistant":
            # A compatible server may need its nonstandard ids back. The vendor issues none.
            issued = message.origin == origin and is_same_format(message, request)
            pattern = None if issued and is_own(message, request) and not hosted else valid_id
            if renamed := _new_ids(message, pattern, seen):
                message = message.replace(content=[_renamed(b, renamed) for b in message.blocks])
        elif message.role == "tool" and message.tool_call_id in renamed:
            message = message.replace(tool_call_id=renamed[message.tool_call_id])
        yield message


def _new_ids(
    turn: AssistantMessage, valid_id: re.Pattern[str] | None, seen: set[str]
) -> dict[str, str]:
    """Replacements for those of the turn's ids that need one. Adds the turn's ids to `seen`."""
    renamed = {}
    for call in turn.tool_calls:
        sent = given = call.id
        if given in seen or (valid_id and not valid_id.fullmatch(given)):
            new = _digest(given)
            # Counting the ids before it keeps the result the same as the conversation grows.
            sent = renamed[given] = _digest(f"{new} {len(seen)}") if new in seen else new
        seen.add(sent)
    return renamed


def _digest(text: str) -> str:
    """Nine letters and digits, which every server takes as an id, Mistral's included."""
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:9]


def _end_of_turns(messages: list[Message]) -> int:
    return next(i for i in range(len(messages), 0, -1) if messages[i - 1].role != "system")


def _renamed(block: AssistantBlock, ids: dict[str, str]) -> AssistantBlock:
    if isinstance(block, ToolCall) and block.id in ids:
        return block.replace(id=ids[block.id])
    return block


def _add_to_system(messages: list[Message], text: str) -> None:
    # Many chat templates take one system message only, so join the opening one if there is one.
    opening = next(i for i, message in enumerate(messages) if message.role != "system")
    if opening:
        last = messages[opening - 1]
        messages[opening - 1] = last.replace(content=f"{last.text}\n\n{text}")
    else:
        messages.insert(0, SystemMessage(content=text))


def titled_text(document: DocumentBlock) -> str:
    """A text document, for vendors that take one only as ordinary text."""
    assert document.source.type == "text"
    return f"{document.title}\n\n{document.source.text}" if document.title else document.source.text


class Mark(NamedTuple):
    """What a turn says about where it came from."""

    origin: str | None
    wire_format: str | None
    signer: str | None


def marked(turn: AssistantMessage, request: Request) -> AssistantMessage:
    """A decoded turn with its origin, its format if that isn't implied, and any signer."""
    provider = request.provider
    is_plain = not (turn.reasoning or turn.extras) and all(
        (b.type == "text" or b.type == "tool_use") and not (b.signature or b.extras)
        for b in turn.blocks
    )
    mark = Mark(turn.origin, turn.wire_format, None if is_plain else provider.signer)
    origin = provider.origin_for(request)
    if origin != provider.name or provider.wire_format in _ALWAYS_MARKED:
        wire_format = None if origin == provider.wire_format else provider.wire_format
        mark = Mark(origin, wire_format, mark.signer)
    if mark == (turn.origin, turn.wire_format, turn.signer):
        return turn
    return turn.model_copy(update=mark._asdict())


def is_own(turn: AssistantMessage | Mark, request: Request) -> bool:
    """Whether the provider's model can verify the turn's reasoning. Unmarked, it is anyone's."""
    provider = request.provider
    is_same_signer = turn.signer == provider.signer or None in (turn.signer, provider.signer)
    return is_same_signer and turn.origin in (None, provider.origin_for(request))


def is_same_format(turn: AssistantMessage | Mark, request: Request) -> bool:
    """Whether a turn of the provider's own origin also arrived in the provider's wire format."""
    provider = request.provider
    if turn.wire_format is not None:
        return turn.wire_format == provider.wire_format
    if turn.origin == provider.wire_format or turn.origin is None:
        return True
    if turn.origin == provider.name:
        return provider.wire_format not in _ALWAYS_MARKED
    return turn.origin not in _FORMAT_ORIGINS


@dataclass(slots=True)
class Outline:
    ids: list[str] = field(default_factory=list)
    """Of the tool results. Each call has one result, so these are the calls' ids too."""
    names: set[str] = field(default_factory=set)
    """Of the tools that were called."""
    marks: set[tuple[str | None, str | None, str | None]] = field(default_factory=set)
    """The `Mark` of each assistant turn."""
    has_invalid_id: bool = False
    has_audio_reference: bool = False
    may_have_loose_ends: bool = False
    has_system_to_rearrange: bool = False
    """A system message has several sections, or comes just before a tool result."""

    def add(self, other: "Outline") -> None:
        self.ids += other.ids
        self.names |= other.names
        self.marks |= other.marks
        self.has_invalid_id |= other.has_invalid_id
        self.has_audio_reference |= other.has_audio_reference
        self.may_have_loose_ends |= other.may_have_loose_ends
        self.has_system_to_rearrange |= other.has_system_to_rearrange


def outline_of(messages: Sequence[Message], valid_id: re.Pattern[str] | None) -> Outline:
    *earlier, last = runs_of(messages)
    outline = _scan(last.messages, valid_id)
    for run in earlier:
        outline.add(run.once((_scan, valid_id), partial(_scan, run.messages, valid_id)))
    return outline


def _scan(run: Sequence[Message], valid_id: re.Pattern[str] | None) -> Outline:
    outline, after_system = Outline(), False
    for message in run:
        if message.role == "tool":
            outline.ids.append(message.tool_call_id)
            outline.has_system_to_rearrange |= after_system
        elif message.role == "assistant":
            outline.marks.add((message.origin, message.wire_format, message.signer))
            blocks = () if isinstance(content := message.content, str) else content
            outline.has_audio_reference |= "audio" in message.extras
            is_loose = CONTINUATION_TOKEN in message.extras
            for block in blocks:
                if block.type == "tool_use":
                    outline.names.add(block.name)
                    is_loose |= is_unfinished(block)
                elif block.type == "opaque":
                    is_loose = True
            if is_loose or (blocks and _is_no_answer(blocks[-1])):
                outline.may_have_loose_ends = True
        elif message.role == "system" and message.sections:
            outline.has_system_to_rearrange = True
        after_system = message.role == "system"
    if valid_id:
        outline.has_invalid_id = not all(map(valid_id.fullmatch, outline.ids))
    return outline


def with_valid_call_names(
    messages: list[Message], names: Iterable[str], valid_name: re.Pattern[str]
) -> list[Message]:
    """`messages`, with each of its calls' `names` that doesn't match `valid_name` respelled.

    Models invent names such as `warehouse.stock`, and another vendor may have allowed one.
    A service that checks its history would then refuse every later turn of the conversation.
    """
    respelled = {name: _portable_name(name) for name in names if not valid_name.fullmatch(name)}
    if not respelled:
        return messages
    return [
        message.replace(content=[_with_name(block, respelled) for block in message.blocks])
        if message.role == "assistant" and any(c.name in respelled for c in message.tool_calls)
        else message
        for message in messages
    ]


def _portable_name(name: str) -> str:
    """A spelling that every service takes: a letter, then letters, digits, `_` and `-`."""
    safe = _UNSAFE.sub("_", name)
    return (safe if safe[:1].isalpha() else f"tool_{safe}")[:_MAX_NAME_LENGTH]


def _with_name(block: AssistantBlock, names: dict[str, str]) -> AssistantBlock:
    if block.type == "tool_use" and block.name in names:
        return block.replace(name=names[block.name])
    return block
