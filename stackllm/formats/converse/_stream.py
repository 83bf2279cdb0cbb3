"""A Converse stream, assembled into the buffered body. Each event comes as `{name: fields}`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._records.events import Event, TextDelta, ThinkingDelta, ToolCallDelta, ToolCallStart
from ..._records.request import Request
from ..._util.json import Json
from .._codec import Assembler
from .._mapping.media import joined_base64
from .._mapping.reading import CallIds, string, whole_object
from ._response import is_client_call

_PADDING = "p"


@dataclass
class _Block:
    start: Json = field(default_factory=dict)
    """Empty for text and reasoning, which have no start event."""
    pieces: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """The fragments of each field, joined once at the end."""
    closed: bool = False


class BlockAssembler(Assembler):
    def __init__(self, request: Request) -> None:
        self._request = request
        self._ids = CallIds(request)
        self._top: Json = {}
        self._blocks: dict[int, _Block] = defaultdict(_Block)

    def feed(self, payload: Json) -> Sequence[Event]:
        if event := payload.get("contentBlockDelta"):
            return self._delta(_index(event), event["delta"])
        if event := payload.get("contentBlockStart"):
            return self._start(_index(event), event["start"])
        if event := payload.get("contentBlockStop"):
            self._blocks[_index(event)].closed = True
        elif event := payload.get("messageStop") or payload.get("metadata"):
            self._top |= {name: value for name, value in event.items() if name != _PADDING}
            self.complete = "stopReason" in self._top
            self.closed = self.complete and "usage" in self._top  # usage follows the stop
        return ()

    def body(self) -> Json:
        blocks = (self._finish(self._blocks[index]) for index in sorted(self._blocks))
        message = {"role": "assistant", "content": [block for block in blocks if block]}
        return {"output": {"message": message}, **self._top}

    def _start(self, index: int, start: Json) -> Sequence[Event]:
        if index in self._blocks:
            raise ValueError(f"block {index} starts twice")
        self._blocks[index] = _Block(start)
        if not is_client_call(start):
            return ()
        call = start["toolUse"]
        call["toolUseId"] = self._ids.take(call.get("toolUseId"), None)
        return (ToolCallStart(call["toolUseId"], string(call["name"])),)

    def _delta(self, index: int, delta: Json) -> Sequence[Event]:
        block = self._blocks[index]
        if "text" in delta:
            block.pieces["text"].append(piece := string(delta["text"]))
            return (TextDelta(piece, index),) if piece else ()
        if "toolUse" in delta:
            call = block.start["toolUse"]
            block.pieces["input"].append(piece := string(delta["toolUse"]["input"]))
            shown = piece and is_client_call(block.start)
            return (ToolCallDelta(call["toolUseId"], piece),) if shown else ()
        if reasoning := delta.get("reasoningContent"):
            for name, value in reasoning.items():
                block.pieces["thought" if name == "text" else name].append(string(value))
            return (ThinkingDelta(reasoning["text"], index),) if reasoning.get("text") else ()
        for name, value in delta.items():
            block.pieces[name].append(value)
        return ()

    def _finish(self, block: _Block) -> Json:
        start, pieces = block.start, dict(block.pieces)
        if "toolUse" in start:
            return {"toolUse": start["toolUse"] | {"input": self._input(block)}}
        if "toolResult" in start:
            content = [part for parts in pieces.get("toolResult", ()) for part in parts]
            return {"toolResult": start["toolResult"] | {"content": content}}
        if "image" in start:
            return {"image": start["image"] | _image(pieces.get("image", []))}
        if "redactedContent" in pieces:
            return {
                "reasoningContent": {"redactedContent": joined_base64(pieces["redactedContent"])}
            }
        if "thought" in pieces or "signature" in pieces:
            thought = {"text": "".join(pieces.get("thought", ()))}
            if "signature" in pieces:
                thought["signature"] = "".join(pieces["signature"])
            return {"reasoningContent": {"reasoningText": thought}}
        text = {"text": "".join(pieces.get("text", ()))}
        if "citation" in pieces:
            return {"citationsContent": {"content": [text], "citations": pieces["citation"]}}
        return text if "text" in pieces else start

    def _input(self, block: _Block) -> Json | str:
        text = "".join(block.pieces.get("input", ()))
        if not text.strip():  # no fragments mean no arguments, but only once the block has ended
            return {} if block.closed else ""
        whole = whole_object(self._request, text)
        return text if whole is None else whole


def _index(event: Json) -> int:
    index = event["contentBlockIndex"]
    if type(index) is not int:
        raise TypeError(f"{index!r} isn't a block's index")
    return index


def _image(deltas: list[Json]) -> Json:
    fields = {name: value for delta in deltas for name, value in delta.items()}
    if chunks := [d["source"]["bytes"] for d in deltas if "bytes" in d.get("source", ())]:
        fields["source"] = {"bytes": joined_base64(chunks)}
    return fields
