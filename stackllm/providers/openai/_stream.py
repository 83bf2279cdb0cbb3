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


class ChunkAssembler(Assembler):
    def __init__(self, request: Request) -> None:
        self._top: Json = {}
        self._choice: Json = {}
        self._message: Json = {"role": "assistant", "content": None}
        self._texts: dict[str, list[str]] = {}
        self._parts: list[Json] = []
        self._calls = StreamedCalls(request)

    def feed(self, payload: Json) -> Sequence[Event]:
        choices = payload.pop("choices", None) or ()
        for name, value in payload.items():
            if value or name not in self._top:
                self._top[name] = value
        for choice in choices:
            if not choice.get("index"):  # with n > 1, the response is the first choice
                return self._add(choice)
        return ()

    def done(self) -> None:
        self.closed = True
        # A gateway sends this even when its upstream has died, so it vouches for no open call.
        self.complete = self.complete or (bool(self._choice) and self._calls.are_whole())

    def body(self) -> Json:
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
        choices = [{**self._choice, "message": message}]
        return {**self._top, "object": "chat.completion", "choices": choices}

    def _add(self, choice: Json) -> Sequence[Event]:
        delta, whole = choice.pop("delta", None), choice.pop("message", None)
        if not self._choice:
            self._choice = {"index": 0, "finish_reason": None}
            delta = delta or whole  # some gateways stream the buffered reply as one event
        events: Sequence[Event] = ()
        if delta and len(delta) == 1 and type(text := delta.get("content")) is str and text:
            self._texts.setdefault("content", []).append(text)  # nearly every chunk is of this kind
            events = (TextDelta(text),)
        elif delta:
            events = list(self._delta(delta))
        if choice.get("finish_reason"):
            self.complete = True
            if finish_reason(self._choice) not in ("stop", "tool_calls"):
                del choice["finish_reason"]  # a gateway's closing "stop" mustn't hide a "length"
        elif events:
            self.complete = False  # a reason that came before this didn't end the reply
        accumulate(self._choice, choice)
        return events

    def _delta(self, delta: Json) -> Iterator[Event]:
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
                yield TextDelta(piece)
        fragments, legacy = delta.pop("tool_calls", None), delta.pop("function_call", None)
        for fragment in fragments or ([{"function": legacy}] if legacy else ()):
            yield from self._calls.add(fragment, self._top.get("id"))
        accumulate(self._message, delta)
