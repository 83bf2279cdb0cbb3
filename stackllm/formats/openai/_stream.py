"""A Chat Completions stream, assembled into the buffered body."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..._records.events import Event, TextDelta, ThinkingDelta, ToolCallDelta, ToolCallStart
from ..._records.request import Request
from ..._records.wire import dumps
from ..._util.json import Json
from .._codec import Assembler
from .._mapping.media import joined_base64
from .._mapping.reading import GUARDRAIL_ACTION, CallIds, label, string, whole_object
from ._response import UNFINISHED, ThinkTagSplitter, finish_reason, reasoning_in, text_in


class ChunkAssembler(Assembler):
    """With `n` above 1, the events and the response are the first choice's. The body has all."""

    def __init__(self, request: Request, think_tags: bool) -> None:
        self._request = request
        self._top: Json = {}
        self._first = _Choice(request, 0, think_tags)
        self._others: dict[int, _Choice] = {}

    def feed(self, payload: Json) -> Sequence[Event]:
        choices = payload.pop("choices", None) or ()
        if self._top.get(GUARDRAIL_ACTION) == "INTERVENED":  # a later chunk's verdict can't undo it
            payload.pop(GUARDRAIL_ACTION, None)
        for name, value in payload.items():
            if value or name not in self._top:
                self._top[name] = value
        events: list[Event] = []
        for choice in choices:
            if index := choice.get("index"):
                if index not in self._others:
                    self._others[index] = _Choice(self._request, index, think_tags=False)
                self._others[index].add(choice, self._top.get("id"))
            else:
                events += self._first.add(choice, self._top.get("id"))
                self.complete = self._first.complete
        return events

    def done(self) -> None:
        self.closed = True
        for choice in (self._first, *self._others.values()):
            choice.close()
        self.complete = self._first.complete

    def body(self) -> Json:
        choices = [self._first, *(self._others[index] for index in sorted(self._others))]
        return {**self._top, "object": "chat.completion", "choices": [c.wire() for c in choices]}


class _Choice:
    def __init__(self, request: Request, index: int, think_tags: bool) -> None:
        self.complete = False
        self._index = index
        self._choice: Json = {}
        self._message: Json = {"role": "assistant", "content": None}
        self._texts: dict[str, list[str]] = {}
        self._parts: list[Json] = []
        self._audio: dict[str, list[str]] = {"data": [], "transcript": []}
        self._calls = StreamedCalls(request)
        self._splitter = ThinkTagSplitter() if think_tags else None

    def close(self) -> None:
        # A gateway sends [DONE] even when its upstream has died, so an open call stays incomplete.
        self.complete = self.complete or (bool(self._choice) and self._calls.are_whole())

    def wire(self) -> Json:
        if not self._choice:
            raise ValueError("the stream held no choice")
        message: Json = self._message | {name: "".join(text) for name, text in self._texts.items()}
        if self._parts:
            text = [{"type": "text", "text": message["content"]}] if message["content"] else []
            message["content"] = [*self._parts, *text]
        if any(self._audio.values()):
            data, transcript = (
                joined_base64(self._audio["data"]),
                "".join(self._audio["transcript"]),
            )
            message["audio"] = message["audio"] | {"data": data, "transcript": transcript}
        if details := message.get("reasoning_details"):
            message["reasoning_details"] = join_details(details)
        if calls := self._calls.wire(self.complete):
            message["tool_calls"] = calls
        return {**self._choice, "message": message}

    def add(self, choice: Json, reply_id: object) -> Sequence[Event]:
        delta, whole = choice.pop("delta", None), choice.pop("message", None)
        if not self._choice:
            self._choice = {"index": self._index, "finish_reason": None}
            delta = delta or whole  # some gateways stream the buffered reply as one event
        events: Sequence[Event] = ()
        if delta and len(delta) == 1 and type(text := delta.get("content")) is str and text:
            self._texts.setdefault("content", []).append(text)  # nearly every chunk is of this kind
            events = [*self._splitter.feed(text)] if self._splitter else (TextDelta(text),)
        elif delta:
            events = list(self._delta(delta, reply_id))
        if choice.get("finish_reason"):
            self.complete = True
            if self._splitter:
                events = [*events, *self._splitter.flush()]
            if finish_reason(self._choice) not in ("stop", "tool_calls"):
                del choice["finish_reason"]  # a gateway's closing "stop" mustn't hide a "length"
        elif events:
            self.complete = False  # content after a finish reason means the reply goes on
        accumulate(self._choice, choice)
        return events

    def _delta(self, delta: Json, reply_id: object) -> Iterator[Event]:
        if thought := reasoning_in(delta):
            yield ThinkingDelta(thought)
        for name in ("reasoning", "reasoning_content"):
            if thought := label(delta.pop(name, None)) or "":
                self._texts.setdefault(name, []).append(thought)
        if isinstance(parts := delta.get("content"), list):
            self._parts += [part for part in parts if part["type"] != "text"]
            delta["content"] = text_in(parts)
        for name in ("content", "refusal"):
            if piece := string(delta.pop(name, None)):
                self._texts.setdefault(name, []).append(piece)
                if self._splitter and name == "content":
                    yield from self._splitter.feed(piece)
                else:
                    yield TextDelta(piece)
        if isinstance(audio := delta.get("audio"), dict):
            for name, pieces in self._audio.items():
                if piece := string(audio.get(name)):
                    pieces.append(piece)
        fragments, legacy = delta.pop("tool_calls", None), delta.pop("function_call", None)
        for fragment in fragments or ([{"function": legacy}] if legacy else ()):
            yield from self._calls.add(fragment, reply_id)
        accumulate(self._message, delta)


@dataclass
class _Call:
    id: str
    """The id that the events carry: `given_id`, or a minted one if that is missing or repeated."""
    given_id: str | None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    fields: Json = field(default_factory=dict)


class StreamedCalls:
    """The tool calls of one stream, put together from their fragments.

    Only a fragment with a name can start a new call at an index that is in use. If any other could,
    a mistake would leave the real call with no arguments, and it would still be run.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._ids = CallIds(request)
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}

    def add(self, fragment: Json, reply_id: object) -> Iterator[Event]:
        function = fragment.pop("function", None) or {}
        index, given_id = fragment.pop("index", None), label(fragment.pop("id", None))
        name, given = string(function.get("name")), function.get("arguments")
        piece = dumps(given, "arguments").decode() if isinstance(given, dict) else string(given)
        call = self._find(index, given_id, name)
        if call is None and not (given_id or name or piece):
            return  # padding
        if call is None or self._opens_another(call, index, given_id, name, piece):
            call = _Call(self._ids.take(given_id, reply_id), given_id)
            self._calls.append(call)
        self._by_index[index] = self._by_index[None] = call  # no index means the latest
        accumulate(call.fields, fragment)
        if name and name != call.name:
            if not call.name:
                yield ToolCallStart(call.id, name)
            call.name += name
        if piece:
            call.arguments.append(piece)
            yield ToolCallDelta(call.id, piece)

    def are_whole(self) -> bool:
        return all(map(self._is_whole, self._calls))

    def wire(self, complete: bool) -> list[Json]:
        if complete and not all(call.name for call in self._calls):
            raise ValueError("some arguments belong to no named tool call")
        return [
            {
                "id": call.id,
                **call.fields,
                "function": {"name": call.name, "arguments": "".join(call.arguments)},
                **({} if complete else {UNFINISHED: True}),
            }
            for call in self._calls
        ]

    def _find(self, index: object, given_id: str | None, name: str) -> _Call | None:
        call = self._by_index.get(index)
        if given_id and not name and not (call and call.given_id == given_id):
            return next((c for c in reversed(self._calls) if c.given_id == given_id), call)
        return call

    def _opens_another(
        self, call: _Call, index: object, given_id: str | None, name: str, piece: str
    ) -> bool:
        """Some servers give parallel calls the same index, or none, and some the same id."""
        if not (name and call.name):
            return False
        if given_id and call.given_id and given_id != call.given_id:
            renumbered = index is not None and name == call.name and piece  # a new id each time
            return not renumbered or self._is_whole(call)
        if name != call.name:  # unless it is the rest of a name
            return bool(given_id or index is None or call.arguments or not call.given_id)
        return not given_id and piece.startswith("{") and self._is_whole(call)

    def _is_whole(self, call: _Call) -> bool:
        text = "".join(call.arguments).rstrip()
        return text.endswith("}") and whole_object(self._request, text) is not None


def accumulate(target: Json, update: Json) -> None:
    """Lists grow, objects merge, and anything else keeps its last value that isn't empty."""
    for name, value in update.items():
        if not value:
            target.setdefault(name, value)
        elif isinstance(known := target.get(name), list) and isinstance(value, list):
            known += value
        elif isinstance(value, dict) and isinstance(known, dict):
            accumulate(known, value)
        else:
            target[name] = value


def join_details(fragments: list[Json]) -> list[Json]:
    """Whole `reasoning_details` entries, which a stream sends as pieces of text and a signature."""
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
            accumulate(detail, fragment)
        for key in detail.keys() & {"text", "summary"}:
            detail[key] = "".join(string(fragment.get(key)) for fragment in group)
        details.append(detail)
    return details
