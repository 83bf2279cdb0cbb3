"""A Gemini stream, assembled into the buffered body."""

from collections.abc import Iterator, Sequence

from ..._events import Event, TextDelta, ThinkingDelta, ToolCallDelta, ToolCallStart
from ..._json import Json, dumps
from ..._request import Request
from .._codec import Assembler
from .._reading import mint_id, string
from ._response import id_of, is_blocked, is_plain_text, parts_of


class CandidateAssembler(Assembler):
    """The stream has no closing event: it is whole once a finish or block reason has come."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._top: Json = {}
        self._candidate: Json = {}
        self._parts: list[Json] = []
        self._texts: dict[int, list[str]] = {}
        self._ids: set[str] = set()

    def feed(self, payload: Json) -> Sequence[Event]:
        candidates = payload.pop("candidates", None) or ()
        _overwrite(self._top, payload)
        events: list[Event] = []
        for candidate in candidates:
            if not candidate.get("index"):  # with several, the response is the first
                events += [event for part in parts_of(candidate) for event in self._add(part)]
                _overwrite(self._candidate, candidate)
        self.complete = bool(self._candidate.get("finishReason")) or is_blocked(self._top)
        return events

    def body(self) -> Json:
        if is_blocked(self._top) and not self._candidate:
            return self._top
        parts = [
            part | {"text": "".join(self._texts[index])} if index in self._texts else part
            for index, part in enumerate(self._parts)
        ]
        content = {"content": {"role": "model", "parts": parts}} if parts else {}
        return {"candidates": [self._candidate | content], **self._top}

    def _add(self, part: Json) -> Iterator[Event]:
        if not (self._parts and _continues(self._parts[-1], part)):
            self._parts.append(part)
        index = len(self._parts) - 1
        if "functionCall" in part:
            yield from self._call(part, index)
        elif text := string(part.get("text")):
            self._texts.setdefault(index, []).append(text)
            yield ThinkingDelta(text, index) if part.get("thought") else TextDelta(text, index)

    def _call(self, part: Json, index: int) -> Iterator[Event]:
        call, reply_id = part["functionCall"], self._top.get("responseId")
        call_id = id_of(part, self._ids) or mint_id(self._request, reply_id, index)
        self._ids.add(call_id)
        if not reply_id:  # the id is random then, and the decoder must arrive at the same one
            call["id"] = call_id
        yield ToolCallStart(call_id, string(call["name"]))
        if call.get("args"):
            yield ToolCallDelta(call_id, dumps(call["args"], "args").decode())


def _continues(previous: Json, part: Json) -> bool:
    """A signature belongs to the part that it came on, so a signed part joins no other."""
    same_kind = bool(previous.get("thought")) == bool(part.get("thought"))
    return same_kind and is_plain_text(previous) and is_plain_text(part)


def _overwrite(target: Json, update: Json) -> None:
    """Each field, and each counter within one, keeps the last value that was sent."""
    for name, value in update.items():
        known = target.get(name)
        if isinstance(value, dict) and isinstance(known, dict):
            target[name] = known | value
        elif value is not None:
            target[name] = value
