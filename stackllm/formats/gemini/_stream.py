"""A Gemini stream, assembled into the buffered body."""

from collections.abc import Iterator, Sequence

from ..._records.events import Event, TextDelta, ThinkingDelta, ToolCallDelta, ToolCallStart
from ..._records.media_types import is_pcm
from ..._records.request import Request
from ..._records.wire import dumps
from ..._util.json import Json
from .._codec import Assembler
from .._mapping.media import joined_base64
from .._mapping.reading import CallIds, string
from ._response import is_blocked, is_plain_text, is_reason, parts_of

_SOURCES = ("groundingChunks", "groundingSupports", "citationSources")
"""Lists of which a chunk may hold only the entries that are new."""


class CandidateAssembler(Assembler):
    """The stream has no closing event: it is whole once a finish or block reason has come."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._top: Json = {}
        self._first = _Candidate(request, self._top)
        self._others: dict[int, _Candidate] = {}

    def feed(self, payload: Json) -> Sequence[Event]:
        candidates = payload.pop("candidates", None) or ()
        if self._top.get("responseId"):  # call ids are minted from it, so it must not change
            payload.pop("responseId", None)
        _overwrite(self._top, payload)
        events: list[Event] = []
        for candidate in candidates:
            if index := candidate.get("index"):  # it goes in the body, but has no events
                if index not in self._others:
                    self._others[index] = _Candidate(self._request, self._top)
                self._others[index].feed(candidate)
            else:
                events += self._first.feed(candidate)
                self.complete = self._first.complete
        if "promptFeedback" in self._top and is_blocked(self._top):
            self.complete = True
        return events

    def body(self) -> Json:
        first = self._first.wire()
        if is_blocked(self._top) and not first:
            return self._top
        others = [self._others[index].wire() for index in sorted(self._others)]
        return {"candidates": [first, *others], **self._top}


class _Candidate:
    def __init__(self, request: Request, top: Json) -> None:
        self.complete = False
        self._top = top
        """The reply's fields outside its candidates, which the assembler keeps up to date."""
        self._fields: Json = {}
        self._parts: list[Json] = []
        self._texts: dict[int, list[str]] = {}
        self._samples: dict[int, list[str]] = {}
        self._ids = CallIds(request)

    def feed(self, candidate: Json) -> list[Event]:
        events = [event for part in parts_of(candidate) for event in self._add(part)]
        candidate.pop("content", None)
        if self.complete and candidate.get("finishReason") == "STOP":
            del candidate["finishReason"]  # a gateway's closing STOP mustn't hide the real reason
        _overwrite(self._fields, candidate)
        self.complete = is_reason(self._fields.get("finishReason"))
        return events

    def wire(self) -> Json:
        parts: list[Json] = [
            part | {"text": "".join(self._texts[index])} if index in self._texts else part
            for index, part in enumerate(self._parts)
        ]
        for index, pieces in self._samples.items():
            parts[index] = {
                "inlineData": parts[index]["inlineData"] | {"data": joined_base64(pieces)}
            }
        return self._fields | ({"content": {"role": "model", "parts": parts}} if parts else {})

    def _add(self, part: Json) -> Sequence[Event]:
        if not (self._parts and _continues(self._parts[-1], part)):
            self._parts.append(part)
        if "functionCall" in part:
            return list(self._call(part["functionCall"]))
        if _sample_format(part):
            self._samples.setdefault(len(self._parts) - 1, []).append(
                string(part["inlineData"].get("data"))
            )
        if not (text := string(part.get("text"))):
            return ()
        index = len(self._parts) - 1
        self._texts.setdefault(index, []).append(text)
        return (ThinkingDelta(text, index) if part.get("thought") else TextDelta(text, index),)

    def _call(self, call: Json) -> Iterator[Event]:
        reply_id = self._top.get("responseId")
        call_id = self._ids.take(call.get("id"), reply_id)
        if not reply_id:  # a minted id is random then, and the decoder must arrive at the same one
            call["id"] = call_id
        yield ToolCallStart(call_id, string(call["name"]))
        if call.get("args"):
            yield ToolCallDelta(call_id, dumps(call["args"], "args").decode())


def _continues(previous: Json, part: Json) -> bool:
    """A signature belongs to the part that it came on, so a signed part joins no other."""
    if samples := _sample_format(part):
        return samples == _sample_format(previous)
    same_kind = bool(previous.get("thought")) == bool(part.get("thought"))
    return same_kind and is_plain_text(previous) and is_plain_text(part)


def _sample_format(part: Json) -> str | None:
    """The media type of a piece of speech, which a stream sends as bare samples."""
    media_type = part["inlineData"].get("mimeType") if part.keys() == {"inlineData"} else None
    return media_type if is_pcm(media_type) else None


def _overwrite(target: Json, update: Json) -> None:
    """Each field, and each counter within one, keeps the last value that was sent."""
    for name, value in update.items():
        known = target.get(name)
        if value is None or value == known:
            continue
        if isinstance(value, dict) and isinstance(known, dict):
            _overwrite(known, value)
        elif name in _SOURCES and known and value[: len(known)] != known:
            known += value
        else:
            target[name] = value
