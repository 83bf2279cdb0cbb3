"""A Chat Completions stream, assembled into the buffered body."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..._events import Event, TextDelta, ThinkingDelta, ToolCallDelta, ToolCallStart
from ..._json import Json, dumps
from ..._request import Request
from .._codec import Assembler
from .._reading import mint_id, string
from ._response import UNFINISHED, reasoning_in, text_in

_TEXT_FIELDS = ("content", "refusal", "reasoning", "reasoning_content")


@dataclass
class _Call:
    wire: Json
    id: str
    """As announced, which for a call without a usable id is one that we minted."""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class ChunkAssembler(Assembler):
    def __init__(self, request: Request) -> None:
        self._request = request
        self._top: Json = {}
        self._choice: Json = {"index": 0, "finish_reason": None}
        self._message: Json = {"role": "assistant", "content": None}
        self._texts: dict[str, list[str]] = {}
        self._parts: list[Json] = []
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}

    def feed(self, payload: Json) -> Sequence[Event]:
        choices = payload.pop("choices", None) or ()
        for name, value in payload.items():
            if value or name not in self._top:
                self._top[name] = value
        events: list[Event] = []
        for choice in choices:
            if not choice.get("index"):  # with n > 1, the response is the first choice
                events += self._delta(choice.pop("delta", None) or {})
                _accumulate(self._choice, choice)
                self.complete = self.complete or bool(choice.get("finish_reason"))
        return events

    def done(self) -> None:
        self.complete = self.closed = True

    def body(self) -> Json:
        if (
            not self._top
            and not self._texts
            and not self._calls
            and not self._choice["finish_reason"]
        ):
            raise ValueError("the stream held no chunk")
        message: Json = self._message | {
            name: "".join(pieces) for name, pieces in self._texts.items()
        }
        if self._parts:
            text = [{"type": "text", "text": message["content"]}] if message["content"] else []
            message["content"] = [*self._parts, *text]
        if details := message.get("reasoning_details"):
            message["reasoning_details"] = _join_details(details)
        if self._calls:
            message["tool_calls"] = [self._finish(call) for call in self._calls]
        choices = [{**self._choice, "message": message}]
        return {**self._top, "object": "chat.completion", "choices": choices}

    def _delta(self, delta: Json) -> Iterator[Event]:
        if thought := reasoning_in(delta):
            yield ThinkingDelta(thought)
        if isinstance(parts := delta.get("content"), list):
            self._parts += [part for part in parts if part["type"] != "text"]
            delta["content"] = text_in(parts)
        for name in _TEXT_FIELDS:
            if piece := string(delta.pop(name, None)):
                self._texts.setdefault(name, []).append(piece)
                if name in ("content", "refusal"):
                    yield TextDelta(piece)
        fragments = delta.pop("tool_calls", None) or []
        if (legacy := delta.pop("function_call", None)) and any(legacy.values()):
            fragments = fragments or [{"function": legacy}]
        for fragment in fragments:
            yield from self._call_fragment(fragment)
        _accumulate(self._message, delta)

    def _call_fragment(self, fragment: Json) -> Iterator[Event]:
        function = fragment.pop("function", None) or {}
        index, name = fragment.pop("index", None), string(function.get("name"))
        call = self._by_index.get(index)
        if call is None or _opens_another(call, fragment.get("id"), name, index):
            call = self._by_index[index] = _Call({}, self._id_for(string(fragment.get("id"))))
            self._calls.append(call)
        _accumulate(call.wire, fragment)
        if name and not call.name:
            call.name = name
            yield ToolCallStart(call.id, name)
        piece = function.get("arguments")
        if (
            piece := dumps(piece, "arguments").decode()
            if isinstance(piece, dict)
            else string(piece)
        ):
            call.arguments.append(piece)
            yield ToolCallDelta(call.id, piece)

    def _id_for(self, given: str) -> str:
        if given and all(call.id != given for call in self._calls):
            return given
        return mint_id(self._request, self._top.get("id"), len(self._calls))

    def _finish(self, call: _Call) -> Json:
        function = {"name": call.name, "arguments": "".join(call.arguments)}
        mark = {} if self.complete else {UNFINISHED: True}
        return {**call.wire, "id": call.id, "function": function, **mark}


def _opens_another(call: _Call, given_id: object, name: str, index: object) -> bool:
    """Some servers give parallel calls the same index, or none."""
    if given_id and call.wire.get("id"):
        return bool(given_id != call.wire["id"])
    return bool(name and call.name and (index is None or name != call.name))


def _accumulate(target: Json, update: Json) -> None:
    """Lists grow, objects merge, and anything else keeps its last value that isn't empty."""
    for name, value in update.items():
        known = target.get(name)
        if isinstance(value, list) and isinstance(known, list):
            known += value
        elif isinstance(value, dict) and isinstance(known, dict):
            _accumulate(known, value)
        elif value or name not in target:
            target[name] = value


def _join_details(fragments: list[Json]) -> list[Json]:
    """Text arrives in pieces and its signature last, but must go back as one entry."""
    groups: list[list[Json]] = []
    for fragment in fragments:
        last = groups[-1][-1] if groups else {}
        continues = all(last.get(key) == fragment.get(key) for key in ("type", "index"))
        if groups and continues and "data" not in fragment:
            groups[-1].append(fragment)
        else:
            groups.append([fragment])
    details = []
    for group in groups:
        detail: Json = {}
        for fragment in group:
            _accumulate(detail, fragment)
        for key in detail.keys() & {"text", "summary"}:
            detail[key] = "".join(string(fragment.get(key)) for fragment in group)
        details.append(detail)
    return details
