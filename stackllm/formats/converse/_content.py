"""Our blocks as Converse's, each an object with one key."""

import base64
import itertools
import re
from collections.abc import Iterator, Sequence

from ..._records.blocks import TextBlock, ToolCall
from ..._records.media import DocumentBlock, MediaBlock
from ..._records.media_types import is_pcm
from ..._records.messages import AssistantBlock, Message, ToolMessage, UserBlock, UserMessage
from ..._records.record import CacheHint
from ..._records.wire import dumps
from ..._util.json import Json
from .._families import Family
from .._mapping.extras import merge_extras
from .._mapping.history import titled_text
from .._mapping.media import suffix_of

_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9()\[\]-]+")
_MAX_NAME = 180
_FORMATS = {"jpg": "jpeg", "3gp": "three_gp", "weba": "webm", "x-matroska": "mka"}
"""Converse's names for the formats that it doesn't call by their extensions."""
_UNLESS_KNOWN = {"image": "jpeg", "audio": "mp3", "video": "mp4"}
_NO_OUTPUT = "(no output)"

_OPENING = "(The conversation begins.)"
_ACKNOWLEDGEMENT = "I have the tool results."
_GO_ON = "Go on."
_BESIDE_DOCUMENT = "See the attached document."


class BlockEncoder:
    """Encodes one request's blocks. It remembers the documents' names, which may not repeat."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._names: set[str] = set()

    def cache_point(self, hint: CacheHint | None, place: str = "messages") -> list[Json]:
        """The block that marks a hint, if there is one and the model takes it in this place."""
        if not hint or place not in self._family.cache_points:
            return []
        ttl = {"ttl": hint} if hint == "1h" and self._family.long_cache else {}
        return [{"cachePoint": {"type": "default", **ttl}}]

    def user(self, blocks: Sequence[UserBlock]) -> list[Json]:
        encoded: list[Json] = []
        for block in blocks:
            encoded += self._input(block)
            if encoded and block.type != "opaque":
                encoded += self.cache_point(block.cache)
        return encoded

    def result(self, message: ToolMessage) -> list[Json]:
        content = [wire for block in message.blocks for wire in self._input(block)]
        wire: Json = {"toolUseId": message.tool_call_id, "content": content}
        if message.is_error and self._family.result_status:
            wire["status"] = "error"
        elif message.is_error:
            content.insert(0, {"text": "Error:"})
        if not content:  # both an empty list and blank text are refused
            content.append({"text": _NO_OUTPUT})
        merge_extras(wire, message.extras, "a tool message's extras")
        # A result can't hold a cache point, so one that is asked for inside it follows it.
        hint = next((b.cache for b in message.blocks if b.type != "opaque" and b.cache), False)
        return [{"toolResult": wire}, *self.cache_point(hint)]

    def assistant(self, blocks: Sequence[AssistantBlock]) -> list[Json]:
        encoded: list[Json] = []
        for block in blocks:
            if block.type == "text" and not block.text.strip():
                # Blank text is refused. Between cited passages, it is the space that parts them.
                if encoded and "text" in encoded[-1]:
                    encoded[-1] = {"text": encoded[-1]["text"] + block.text}
                continue
            encoded += self._output(block)
            if block.type == "text" or block.type == "tool_use":
                encoded += self.cache_point(block.cache)
        return encoded

    def _output(self, block: AssistantBlock) -> Iterator[Json]:
        if block.type == "text":
            yield {"text": block.text}
        elif block.type == "tool_use":
            yield _call(block)
        elif block.type == "opaque":
            if block.wire_format in (None, "converse"):
                yield block.data
        elif isinstance(block, MediaBlock):
            yield from self._input(block)
        elif not self._family.takes_signatures:
            return
        elif block.type == "redacted_thinking":
            yield {"reasoningContent": {"redactedContent": _base64(block.data)}}
        elif block.signature:  # some models refuse their own unsigned reasoning
            signed = {"text": block.text, "signature": block.signature}
            yield {"reasoningContent": {"reasoningText": signed}}

    def _input(self, block: UserBlock) -> Iterator[Json]:
        if block.type == "opaque":
            yield block.data
        elif block.type == "text":
            if block.text.strip():
                yield {"text": block.text}
        elif block.type != "document":
            yield {
                block.type: merge_extras(
                    _media(block), block.extras, f"a {block.type} block's extras"
                )
            }
        elif block.source.type == "text" and not (block.citations or block.extras):
            yield {"text": titled_text(block)}  # which every model takes, anywhere
        else:
            wire = merge_extras(self._document(block), block.extras, "a document's extras")
            yield {"document": wire}

    def _document(self, block: DocumentBlock) -> Json:
        source = block.source
        wire: Json = {"name": self._name(block.title)}
        if source.type != "text":
            wire |= _media(block)
        else:
            held = {"text": source.text} if block.citations else {"bytes": _base64(source.text)}
            wire |= {"format": "txt", "source": held}
        return wire | ({"citations": {"enabled": True}} if block.citations else {})

    def _name(self, title: str | None) -> str:
        stem = _NOT_IN_NAMES.sub(" ", title or "")[:_MAX_NAME].strip() or "document"
        candidates = itertools.chain([stem], (f"{stem} ({n})" for n in itertools.count(2)))
        name = next(name for name in candidates if name not in self._names)
        self._names.add(name)
        return name


def _call(call: ToolCall) -> Json:
    wire = {"toolUseId": call.id, "name": call.name, "input": call.arguments or {}}
    return {"toolUse": merge_extras(wire, call.extras, "a tool call's extras")}


def _media(block: MediaBlock) -> Json:
    source = block.source
    suffix = "pcm" if is_pcm(block.media_type) else suffix_of(block) or _UNLESS_KNOWN[block.type]
    held: Json
    if source.type == "url":
        held = {"s3Location": {"uri": source.url}}
    else:
        assert source.type == "inline"
        held = {"bytes": source.base64_data}
    return {"format": _FORMATS.get(suffix, suffix), "source": held}


def _base64(text: str) -> str:
    return base64.b64encode(text.encode(errors="replace")).decode()


def encode_system(messages: Sequence[Message], encoder: BlockEncoder) -> list[Json]:
    system = [message for message in messages if message.role == "system"]
    return [b for m in system for b in ({"text": m.text}, *encoder.cache_point(m.cache))]


def encode_turns(messages: Sequence[Message], encoder: BlockEncoder, family: Family) -> list[Json]:
    turns: list[Json] = []
    for message in messages:
        if message.role == "system":
            continue
        if message.role == "assistant":
            role, content = "assistant", encoder.assistant(message.blocks)
        elif message.role == "tool":
            role, content = "user", encoder.result(message)
        else:
            role, content = "user", encoder.user(message.blocks)
            if _ends_with_results(turns) and not _fits_beside_results(content, family):
                # Bedrock would merge two user turns in a row, so a turn must come between them.
                turns.append({"role": "assistant", "content": [{"text": _ACKNOWLEDGEMENT}]})
            if _has(content, "document") and not _has(content, "text"):
                content.insert(0, {"text": _BESIDE_DOCUMENT})  # a document alone is refused
        if not content:
            continue
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += content
        mark_end(turns, encoder.cache_point(message.cache))
    if not family.text_beside_calls:
        turns = [part for turn in turns for part in _text_apart_from_calls(turn)]
    if turns and turns[0]["role"] == "assistant":
        turns.insert(0, {"role": "user", "content": [{"text": _OPENING}]})
    if turns and turns[-1]["role"] == "assistant":
        _trim_end(turns[-1]["content"])
    return turns


def mark_end(turns: list[Json], cache_point: list[Json]) -> None:
    """Add a cache point to the last turn, unless it would follow one, or follow reasoning."""
    if cache_point and turns:
        content = turns[-1]["content"]
        if not content[-1].keys() & {"cachePoint", "reasoningContent"}:
            content += cache_point


def with_calls_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """The history with its calls and results told in words, for a request without tools.

    Converse refuses tool blocks unless tools are declared, and can't forbid a declared tool's use.
    The turns that made calls lose their reasoning, which is signed for the turn as it was.
    """
    for message in messages:
        if message.role == "tool":
            outcome = "failed" if message.is_error else "returned"
            heading = TextBlock(text=f"[Tool call {message.tool_call_id} {outcome}:]")
            yield UserMessage(content=[heading, *message.blocks], cache=message.cache)
        elif message.role == "assistant" and (calls := message.tool_calls):
            told = [
                f"[Tool call {c.id}: {c.name} {dumps(c.arguments or {}, 'arguments').decode()}]"
                for c in calls
            ]
            yield message.replace(content=[message.text, *told])
        else:
            yield message


def _trim_end(content: list[Json]) -> None:
    """Claude refuses to continue a turn that ends in white space."""
    last = -2 if "cachePoint" in content[-1] and len(content) > 1 else -1
    if "text" in content[last]:
        content[last] = {"text": content[last]["text"].rstrip()}


def _text_apart_from_calls(turn: Json) -> list[Json]:
    """The turn, or if it has both, its text and then its calls, with a user turn between them."""
    text = [block for block in turn["content"] if "text" in block]
    if not (text and _has(turn["content"], "toolUse")):
        return [turn]
    rest = [block for block in turn["content"] if "text" not in block]
    between = {"role": "user", "content": [{"text": _GO_ON}]}
    return [turn | {"content": text}, between, turn | {"content": rest}]


def _ends_with_results(turns: list[Json]) -> bool:
    return bool(turns) and turns[-1]["role"] == "user" and _has(turns[-1]["content"], "toolResult")


def _fits_beside_results(content: list[Json], family: Family) -> bool:
    kinds = {kind for block in content for kind in block} - {"cachePoint"}
    # Audio and video may stand wherever an image may.
    return {"image" if k in ("audio", "video") else k for k in kinds} <= family.beside_results


def _has(content: list[Json], kind: str) -> bool:
    return any(kind in block for block in content)
