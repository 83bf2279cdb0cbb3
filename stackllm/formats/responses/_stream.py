"""A Responses stream, assembled into the buffered body.

The closing event carries the whole response. The pieces are kept only for a stream that breaks off.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..._records.events import Event, TextDelta, ThinkingDelta, ToolCallDelta, ToolCallStart
from ..._records.request import Request
from ..._util.json import Json
from .._codec import Assembler
from .._mapping.reading import CallIds, label, string
from ._response import PARAGRAPH, reasoning_of, text_of


@dataclass
class _Item:
    wire: Json
    block: int
    """The position, in the turn's content, of the block that is being written."""
    pieces: list[str] = field(default_factory=list)
    """What the sink has been given of the item's text or arguments."""
    part: object = None
    """Identifies the part that the latest piece belongs to."""
    call_id: str | None = None
    done: bool = False


class ItemAssembler(Assembler):
    def __init__(self, request: Request) -> None:
        self._ids = CallIds(request)
        self._response: Json = {}
        self._items: dict[int, _Item] = {}
        self._positions: dict[str, int] = {}  # by id, since llama.cpp sends no output_index
        self._blocks = 0

    def feed(self, payload: Json) -> Sequence[Event]:
        match payload.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                return self._text(payload)
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                return self._thought(payload)
            case "response.function_call_arguments.delta":
                return self._arguments(payload)
            case "response.output_item.added":
                wire = payload["item"]
                return list(self._announce(self._item(self._position(payload, wire), wire)))
            case "response.output_item.done":
                wire = payload["item"]
                return list(self._finish(self._position(payload, wire), wire))
            case "response.created":
                self._response = dict(payload["response"])
            case "response.completed" | "response.incomplete":
                status = payload["type"].removeprefix("response.")
                return list(self._close({"status": status, **payload["response"]}))
        return ()

    def body(self) -> Json:
        output = [self._wire(self._items[position]) for position in sorted(self._items)]
        unfinished = {} if self.complete else {"status": "in_progress"}
        return {**self._response, "output": output, **unfinished}

    def _position(self, payload: Json, wire: Json) -> int:
        name = label(payload.get("item_id") or wire.get("id") or wire.get("call_id"))
        position = payload.get("output_index")
        if type(position) is not int:
            position = self._positions.get(name or "", len(self._items))
            if name is None and self._items and not payload["type"].endswith(".added"):
                position = max(self._items)
        for known_as in filter(None, (name, label(wire.get("call_id")))):
            self._positions[known_as] = position
        return position

    def _item(self, position: int, wire: Json) -> _Item:
        if position not in self._items:
            self._items[position] = _Item(wire, self._next_block())
        return self._items[position]

    def _item_of(self, delta: Json, kind: str) -> _Item:
        """A resumed stream may begin with the deltas of an item that it never announced."""
        item = self._items.get(delta.get("output_index", -1))
        return item or self._item(self._position(delta, {}), {"type": kind})

    def _next_block(self) -> int:
        self._blocks += 1
        return self._blocks - 1

    def _text(self, delta: Json) -> Sequence[Event]:
        item, part = self._item_of(delta, "message"), delta.get("content_index")
        if not (piece := string(delta["delta"])):
            return ()
        if item.pieces and part != item.part:
            item.block = self._next_block()
        item.part = part
        item.pieces.append(piece)
        return (TextDelta(piece, item.block),)

    def _thought(self, delta: Json) -> Sequence[Event]:
        item = self._item_of(delta, "reasoning")
        part = (delta["type"], delta.get("summary_index"), delta.get("content_index"))
        if not (piece := string(delta["delta"])):
            return ()
        if item.pieces and part != item.part:
            piece = PARAGRAPH + piece
        item.part = part
        item.pieces.append(piece)
        return (ThinkingDelta(piece, item.block),)

    def _arguments(self, delta: Json) -> Sequence[Event]:
        item, piece = self._item_of(delta, "function_call"), string(delta["delta"])
        if not piece or item.call_id is None:  # an unannounced call is shown whole when it is done
            return ()
        item.pieces.append(piece)
        return (ToolCallDelta(item.call_id, piece),)

    def _announce(self, item: _Item) -> Iterator[Event]:
        if item.wire["type"] == "function_call" and item.call_id is None:
            item.call_id = self._ids.take(item.wire.get("call_id"), self._response.get("id"))
            yield ToolCallStart(item.call_id, string(item.wire["name"]))

    def _finish(self, position: int, wire: Json) -> Iterator[Event]:
        """Take an item's final form, and show whatever of it no delta has shown."""
        item = self._item(position, wire)
        item.wire, item.done = wire, True
        yield from self._announce(item)
        whole, shown = _visible(wire), "".join(item.pieces)
        if whole.startswith(shown) and (rest := whole[len(shown) :]):
            item.pieces.append(rest)
            if item.call_id is not None:
                yield ToolCallDelta(item.call_id, rest)
            else:
                yield (TextDelta if wire["type"] == "message" else ThinkingDelta)(rest, item.block)

    def _close(self, response: Json) -> Iterator[Event]:
        self._response = response
        final = response.get("output") or []
        streamed = [self._items[position] for position in sorted(self._items)]
        if final:  # some gateways leave it empty, and then the streamed items stand
            self._items = dict(_matched(final, streamed))
        for position, wire in enumerate(final):
            # A done item wins: the SDK says to replay its ciphertext, and not the closing event's.
            if not (position in self._items and self._items[position].done):
                yield from self._finish(position, wire)
        self.closed = self.complete = True

    def _wire(self, item: _Item) -> Json:
        wire = item.wire if item.call_id is None else item.wire | {"call_id": item.call_id}
        if item.done:
            return wire
        text = "".join(item.pieces)
        match wire["type"]:
            case "message":
                return wire | {"content": [{"type": "output_text", "text": text}]}
            case "reasoning":  # its ciphertext may be partial, so it must not go back
                summary = [{"type": "summary_text", "text": text}]
                return wire | {"summary": summary, "content": None, "encrypted_content": None}
            case "function_call":
                return wire | {"arguments": text, "status": "incomplete"}
        return wire


def _matched(final: list[Json], streamed: list[_Item]) -> Iterator[tuple[int, _Item]]:
    """The streamed items, each at its position in the closing event's list.

    They are paired by kind and order, because OpenRouter changes their ids.
    """
    by_kind: dict[str, list[_Item]] = {}
    for item in reversed(streamed):
        by_kind.setdefault(item.wire["type"], []).append(item)
    for position, wire in enumerate(final):
        if candidates := by_kind.get(wire["type"]):
            yield position, candidates.pop()


def _visible(wire: Json) -> str:
    match wire["type"]:
        case "message":
            content = wire["content"] or ""
            return content if isinstance(content, str) else "".join(map(text_of, content))
        case "reasoning":
            return reasoning_of(wire)
        case "function_call":
            return label(wire.get("arguments")) or ""
    return ""
