"""A Chat Completions stream, assembled into the buffered body."""

from collections.abc import Iterator, Sequence

from ..._records.events import Event, TextDelta, ThinkingDelta
from ..._records.request import Request
from ..._util.json import Json
from .._codec import Assembler
from .._mapping.reading import label, string
from ._merging import accumulate, join_details
from ._response import finish_reason, reasoning_in, text_in
from ._stream_calls import StreamedCalls
from ._think_tags import ThinkTagSplitter


class ChunkAssembler(Assembler):
    """With `n` above 1, the events and the response are the first choice's. The body has all."""

    def __init__(self, request: Request, think_tags: bool) -> None:
        self._request = request
        self._top: Json = {}
        self._first = _Choice(request, 0, think_tags)
        self._others: dict[int, _Choice] = {}

    def feed(self, payload: Json) -> Sequence[Event]:
        choices = payload.pop("choices", None) or ()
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
        fragments, legacy = delta.pop("tool_calls", None), delta.pop("function_call", None)
        for fragment in fragments or ([{"function": legacy}] if legacy else ()):
            yield from self._calls.add(fragment, reply_id)
        accumulate(self._message, delta)
