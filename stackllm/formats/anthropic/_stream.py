"""A Messages stream, assembled into the buffered body."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..._records.events import Event, TextDelta, ThinkingDelta, ToolCallDelta, ToolCallStart
from ..._records.request import Request
from ..._util.json import Json
from .._codec import Assembler
from .._mapping.claude import OUTPUT_TOOL, is_coerced
from .._mapping.reading import GUARDRAIL_ACTION, CallIds, string, whole_object
from ._response import NATURAL_ENDS


@dataclass
class _Block:
    start: Json
    pieces: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The fragments of each text field, joined once at the end."""
    closed: bool = False


class MessageAssembler(Assembler):
    def __init__(self, request: Request) -> None:
        self._request = request
        self._coerced = is_coerced(request)
        self._ids = CallIds(request)
        self._message: Json = {}
        self._blocked: Json = {}
        self._blocks: dict[int, _Block] = {}  # by index, since some servers overlap their blocks

    def feed(self, payload: Json) -> Sequence[Event]:
        if payload.get(GUARDRAIL_ACTION) == "INTERVENED":  # Bedrock adds it to any event
            self._blocked = {GUARDRAIL_ACTION: "INTERVENED"}
        match payload.get("type"):
            case "content_block_delta":
                return self._delta(payload["index"], payload["delta"])
            case "content_block_start":
                return self._start(payload["index"], payload["content_block"])
            case "content_block_stop" if payload.get("incomplete"):
                # The server withdrew the block. A buffered reply has it under this field, and
                # another block may reuse its index.
                withdrawn = self._finish(self._blocks.pop(payload["index"]))
                self._message["incomplete_content"] = [withdrawn]
            case "content_block_stop":
                self._blocks[payload["index"]].closed = True
            case "message_start":
                if self._message or self._blocks:
                    raise ValueError("a second message starts inside the first")
                self._message = dict(payload["message"])
                given = enumerate(self._message.get("content") or ())
                return [event for i, block in given for event in self._start(i, block, True)]
            case "message_delta":
                self._update(payload)
            case "message_stop":
                self.closed = True
                self.complete = bool(self._message) and not self._ends_inside_a_call()
        return ()

    def body(self) -> Json:
        content = [self._finish(self._blocks[index]) for index in sorted(self._blocks)]
        return {**self._message, **self._blocked, "content": content}

    def _ends_inside_a_call(self) -> bool:
        """Whether the stop reason says that the model finished, though a call is still open."""
        unclosed = (self._finish(block) for block in self._blocks.values() if not block.closed)
        return self._message.get("stop_reason") in NATURAL_ENDS and any(
            wire["type"] == "tool_use" and isinstance(wire["input"], str) for wire in unclosed
        )

    def _start(self, index: int, start: Json, closed: bool = False) -> Sequence[Event]:
        if type(index) is not int or index in self._blocks:
            raise ValueError(f"block {index!r} can't start here")
        self._blocks[index] = _Block(start, closed=closed)
        kind = start["type"]
        if kind == "tool_use" and not self._is_answer(start):
            start["id"] = self._ids.take(start.get("id"), self._message.get("id"))
            return (ToolCallStart(start["id"], string(start["name"])),)
        if kind in ("text", "thinking") and start.setdefault(kind, ""):
            return self._events_for(index, kind, string(start[kind]))
        return ()

    def _delta(self, index: int, delta: Json) -> Sequence[Event]:
        block = self._blocks[index]
        match delta["type"]:
            case "text_delta":  # by far the most frequent, so it is handled inline
                block.pieces["text"].append(piece := string(delta["text"]))
                return (TextDelta(piece, index),) if piece else ()
            case "thinking_delta":
                name, piece = "thinking", string(delta["thinking"])
            case "input_json_delta":
                name, piece = "input", string(delta["partial_json"])
            case "citations_delta":
                block.start["citations"] = block.start.get("citations") or []
                block.start["citations"].append(delta["citation"])
                return ()
            case _:  # signature_delta and unknown kinds: strings append, other values replace
                for name, value in delta.items():
                    if name != "type" and isinstance(value, str):
                        block.pieces[name].append(value)
                    elif name != "type" and value is not None:
                        block.start[name] = value
                return ()
        block.pieces[name].append(piece)
        return self._events_for(index, name, piece) if piece else ()

    def _events_for(self, index: int, name: str, piece: str) -> Sequence[Event]:
        if name == "text":
            return (TextDelta(piece, index),)
        if name == "thinking":
            return (ThinkingDelta(piece, index),)
        start = self._blocks[index].start
        if start["type"] != "tool_use":  # a server tool's input is not the user's to run
            return ()
        if self._is_answer(start):
            return (TextDelta(piece, index),)
        return (ToolCallDelta(start["id"], piece),)

    def _update(self, payload: Json) -> None:
        self._message |= payload.get("delta") or {}
        self._message |= {k: v for k, v in payload.items() if k not in ("type", "delta", "usage")}
        # The counters are running totals, and those left out or null keep their last value.
        usage = self._message.get("usage")
        if isinstance(latest := payload.get("usage"), dict):
            known = {name: value for name, value in latest.items() if value is not None}
            self._message["usage"] = usage | known if isinstance(usage, dict) else known

    def _finish(self, block: _Block) -> Json:
        wire = dict(block.start)
        for name, pieces in block.pieces.items():
            if name != "input":
                opening = string(wire.get(name)) if name in ("text", "thinking") else ""
                wire[name] = opening + "".join(pieces)
        text = "".join(block.pieces.get("input", ()))
        if text.strip():
            whole = whole_object(self._request, text)
            wire["input"] = text if whole is None else whole
        elif wire["type"] == "tool_use":
            # No fragments mean no arguments, but only once the block has ended.
            wire["input"] = wire.get("input") or ({} if block.closed else "")
        return wire

    def _is_answer(self, start: Json) -> bool:
        return self._coerced and start.get("name") == OUTPUT_TOOL
