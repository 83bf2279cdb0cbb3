"""Writing a reply in a caller's format, whole or as a live stream.

A reply is a list of parts, of which one is open at a time. This module decides when each opens and
closes. A format's subclass says what frames that takes, and what the finished body looks like.
"""

from __future__ import annotations

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic_core import to_json

from .._records.blocks import OpaqueBlock, ToolCall
from .._records.errors import InvalidResponseError
from .._records.events import Event
from .._records.media import GeneratedBlock
from .._records.response import Response
from .._records.tokens import Tokens
from .._records.tools import Tool
from .._util.json import Json, loads

if TYPE_CHECKING:
    from ._inward import Asked

Kind = Literal["text", "thinking", "call", "other"]
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")


@dataclass(slots=True, eq=False)
class Part:
    kind: Kind
    pieces: list[str] = field(default_factory=list)
    """Its text so far. For a call, the JSON text of its arguments."""
    id: str = ""
    name: str = ""
    block: Any = None
    """The block that it stands for, if that came from a service of the caller's own format."""
    index: int = 0
    wire: Json = field(default_factory=dict)
    """The format's own state for it, such as the id and index that were written."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json | None:
        """None unless the text is a whole JSON object."""
        try:
            value = loads(self.text.strip() or "{}")
        except ValueError:
            return None
        return value if isinstance(value, dict) else {} if value is None else None


class StreamWriter(ABC):
    """Writes one reply as server-sent events. Each method returns whole frames, or no bytes."""

    streams_calls: ClassVar[bool] = True
    """Whether a call's arguments can be written in pieces."""
    interleaves_calls: ClassVar[bool] = False
    """Whether a piece can follow the start of a later call."""
    usage_key: ClassVar[str] = "usage"

    def __init__(self, asked: Asked) -> None:
        self.asked = asked
        self.parts: list[Part] = []
        self.open: Part | None = None
        self.started = False
        self._live_calls: dict[str, Part] = {}
        self._holds_calls = not self.streams_calls
        self._held_text: list[str] | None = None
        """Set once an unfinished call is in the way. All that follows then waits for `finish`."""

    def feed(self, event: Event) -> bytes:
        """The frames for an event. The first that are returned open the stream."""
        if event.type == "text_delta":
            part = self.open
            if part is not None and part.kind == "text":
                part.pieces.append(event.text)
                return self.delta(part, event.text)
            return self._begin("text", event.text)
        if event.type == "thinking_delta":
            return self._begin("thinking", event.text)
        if event.type == "tool_call_start":
            self._holds_calls = self._holds_calls or not self._can_stream(event.name)
            if self._holds_calls or self._is_blocked():
                return self._start()
            part = self._live_calls[event.id] = Part("call", id=event.id, name=event.name)
            return self._open(part)
        if event.type == "tool_call_delta":
            part = self._live_calls.get(event.id)
            if part is not None and (part is self.open or self.interleaves_calls):
                return self._add(part, event.partial_json)
        return b""

    def finish(self, response: Response) -> bytes:
        """The frames for what `response` has beyond the events so far, and the stream's end.

        Raises InvalidResponseError if it contradicts what was streamed. Call `fail` with that.
        """
        rest, completions = self._unwritten(response)
        frames = [self._start(), *(self._add(part, text) for part, text in completions)]
        for part in rest:
            text, part.pieces = part.text, []
            frames += [self._open(part), self._add(part, text)]
        return b"".join([*frames, self._close(), self.ending(response)])

    def fail(self, error: Exception) -> bytes:
        """The format's error event. A writer that was fed nothing can end a relayed stream."""
        return self.error(self.asked.inward.write_error(error)[1])

    def keep_alive(self) -> bytes:
        """Bytes that tell the caller only that the stream is still alive."""
        return self._start() or self.ping()

    def resume(self, payloads: Sequence[Json]) -> None:
        """Go on from the frames of the service's own stream that the caller has been sent."""
        for payload in payloads:
            self.started = True
            self.recall(payload)
        self._live_calls = {part.id: part for part in self.parts if part.kind == "call"}

    def whole(self, response: Response) -> Json:
        """The buffered reply."""
        self.parts = list(self._parts_of(response))
        return self.body(response)

    def is_native(self, response: Response) -> bool:
        """Whether a service of the caller's format wrote the turn, and can read its signatures."""
        turn, wire_format = response.message, self.asked.inward.wire_format
        if turn.wire_format or turn.origin == wire_format:
            return turn.wire_format in (None, wire_format)
        return bool(self.own_body(response))

    def own_body(self, response: Response) -> Json:
        """`response.raw` if it is in the caller's format, for the fields that we don't model."""
        raw = response.raw
        return raw if isinstance(raw, dict) and self.is_own(raw) else {}

    def usage(self, response: Response) -> Json:
        """The service's own usage, unless it is in another format or the call had more turns."""
        tokens, own = response.total_tokens, self.own_body(response).get(self.usage_key)
        return dict(own) if own and tokens is response.tokens else self.counts(tokens)

    def _begin(self, kind: Kind, text: str) -> bytes:
        if not text:
            return b""
        if self._is_blocked():
            if kind == "text" and self._held_text is not None:
                self._held_text.append(text)
            return b""
        if self.open is not None and self.open.kind == kind:
            return self._add(self.open, text)
        return self._open(part := Part(kind)) + self._add(part, text)

    def _is_blocked(self) -> bool:
        """Whether the open part is a call that has more to come, so that it can't be closed."""
        part = self.open
        if self._held_text is None and part and part.kind == "call" and not self.interleaves_calls:
            is_whole = part.text.strip() and part.arguments is not None
            self._held_text = None if is_whole else []
        return self._held_text is not None

    def _can_stream(self, name: str) -> bool:
        """Whether a call's pieces are what the caller must get. Odd parameter names get aliases."""
        tool = next((tool for tool in self.asked.tools if tool.name == name), None)
        if not isinstance(tool, Tool) or name in self.asked.declared:
            return False
        names = tool.parameters.get("properties", {})
        return isinstance(names, dict) and all(map(_PLAIN_NAME.fullmatch, names))

    def _start(self) -> bytes:
        if self.started:
            return b""
        self.started = True
        return self.beginning()

    def _open(self, part: Part) -> bytes:
        frames = self._start() + self._close()
        self.push(part)
        return frames + self.opening(part)

    def push(self, part: Part) -> Part:
        """Make `part` the open one, without writing anything."""
        part.index, self.open = len(self.parts), part
        self.parts.append(part)
        return part

    def _add(self, part: Part, text: str) -> bytes:
        if not text:
            return b""
        part.pieces.append(text)
        return self.delta(part, text)

    def _close(self) -> bytes:
        part, self.open = self.open, None
        return b"" if part is None else self.closing(part)

    def _unwritten(self, response: Response) -> tuple[list[Part], list[tuple[Part, str]]]:
        """The parts still to write, and the arguments for calls that were opened without any."""
        final = list(self._parts_of(response))
        if not self.parts:
            return final, []
        shown = "".join([part.text for part in self.parts if part.kind == "text"])
        held = "".join(self._held_text or ())
        if shown and shown + held != response.text:
            raise InvalidResponseError("a layer changed the reply's text after it was streamed")
        if self.open and self.open.kind == "thinking":  # its signature is known only now
            same = (p for p in final if p.kind == "thinking" and p.text == self.open.text)
            self.open.block = next((part.block for part in same), None)
        written = {kind: [p for p in self.parts if p.kind == kind] for kind in ("call", "other")}
        rest, completions = [Part("text", [held])] if shown and held else [], []
        for part in final:
            if earlier := written.get(part.kind):
                sent = earlier.pop(0)
                if part.kind == "other":
                    sent.block = part.block
                elif _needs_arguments(sent, part):
                    completions.append((sent, part.text))
            elif part.kind in written or (part.kind == "text" and not shown):
                rest.append(part)
        if not self.interleaves_calls:  # a closed call that has no arguments needs none
            completions = [(p, text) for p, text in completions if p is self.open or text != "{}"]
        can_add = self.interleaves_calls or all(part is self.open for part, _ in completions)
        if written["call"] or not can_add:
            raise InvalidResponseError("a layer changed a tool call after it was streamed")
        return rest, completions

    def _parts_of(self, response: Response) -> Iterator[Part]:
        is_native, turn = self.is_native(response), response.message
        if response.finish_reason == "error" and not is_native:
            problem = f": {response.problem}" if response.problem else ""
            raise InvalidResponseError(f"the model's turn ended in an error{problem}")
        if turn.reasoning:
            yield Part("thinking", [turn.reasoning])
        answered = {result.tool_call_id for result in response.tool_results}
        for block in turn.blocks:
            own = block if is_native else None
            if block.type == "tool_use":
                if block.id not in answered:
                    yield Part("call", [_arguments(block, response)], block.id, block.name, own)
            elif block.type == "text" or block.type == "thinking":
                if block.text or (is_native and block.signature):
                    yield Part(block.type, [block.text], block=own)
            elif is_native and block.type in ("opaque", "redacted_thinking"):
                yield Part("other", block=block)
            elif isinstance(block, GeneratedBlock):
                bare = block if is_native else block.replace(extras={})
                if (wire := self.media(bare)) is not None:
                    yield Part("other", block=OpaqueBlock(data=wire))

    def media(self, block: GeneratedBlock) -> Json | None:
        """Generated media as a part of the reply. None if the format puts it somewhere else."""
        raise InvalidResponseError(
            f"the model's reply has a block of type {block.type}, "
            f"for which the {self.asked.inward.wire_format} format has no place"
        )

    @abstractmethod
    def is_own(self, raw: Json) -> bool:
        """Whether a reply's body is in this format."""

    @abstractmethod
    def body(self, response: Response) -> Json:
        """The buffered reply that holds `self.parts`."""

    @abstractmethod
    def counts(self, tokens: Tokens) -> Json:
        """`tokens` as this format's usage."""

    def beginning(self) -> bytes:
        return b""

    def opening(self, part: Part) -> bytes:
        return b""

    @abstractmethod
    def delta(self, part: Part, text: str) -> bytes: ...

    def ping(self) -> bytes:
        return b"\n"  # Google's SDK takes a comment for the start of an error

    def closing(self, part: Part) -> bytes:
        return b""

    @abstractmethod
    def ending(self, response: Response) -> bytes: ...

    def error(self, body: Json) -> bytes:
        return frame(body)

    @abstractmethod
    def recall(self, payload: Json) -> None:
        """Update `parts` and `open` for a frame that the service wrote."""


def frame(payload: Json) -> bytes:
    return b"data: %b\n\n" % to_json(payload)


def named_frame(name: str, /, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), to_json({"type": name, **fields}))


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def _needs_arguments(sent: Part, final: Part) -> bool:
    """Whether a call was opened and got no arguments. Raises if it got others than `final` has."""
    if sent.name == final.name:
        if not sent.text:
            return True
        if final.arguments is None or sent.arguments == final.arguments:
            return False
    raise InvalidResponseError("a layer changed a tool call after it was streamed")


def _arguments(call: ToolCall, response: Response) -> str:
    """A call's arguments as JSON text. Those that didn't parse are passed on as they came."""
    if call.arguments is not None:
        return to_json(call.arguments).decode()
    pending = [response.raw]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            if call.id in (node.get("id"), node.get("call_id"), node.get("toolUseId")):
                inner = node.get("function") or node
                if isinstance(text := inner.get("arguments") or inner.get("input"), str):
                    # A server may close the braces of a call that it cut. That must not run.
                    return text if call.problem else text.rstrip("} \n") or "{"
            pending += node.values()
    return "{"
