"""A turn as a generateContent body, or as its stream."""

from collections.abc import Iterator

from ...._util.json import Json
from ..steps import Part, Thought, ToolUse, arguments_of
from ..vendor import Events, Turn, pieces, require_unpaused, seal

_FINISH_REASONS = {"length": "MAX_TOKENS", "refusal": "SAFETY"}


def body(turn: Turn) -> Json:
    return _chunk(turn, [wire for _, wire in _parts(turn)], last=True)


def events(turn: Turn) -> Events:
    yield None
    for part, wire in _parts(turn):
        if isinstance(part, ToolUse) or "thoughtSignature" in wire:  # these arrive whole
            split = [wire]
        else:
            split = [wire | {"text": piece} for piece in pieces(part)]
        for piece in split:
            yield _chunk(turn, [piece])
            yield None
    yield _chunk(turn, [{"text": ""}], last=True)


def signature(subject: str) -> str:
    """A part's signature. `subject` is the name of the function that it calls, or else empty."""
    return seal("thought", subject)


def _parts(turn: Turn) -> Iterator[tuple[Part, Json]]:
    """Of parallel calls, only the first is signed. Without calls, an empty last part is."""
    signed = False
    for position, part in enumerate(turn.parts):
        if isinstance(part, Thought):
            if part.text and not part.redacted:
                yield part, {"text": part.text, "thought": True}
        elif not isinstance(part, ToolUse):
            yield part, {"text": part.text}
        elif not turn.is_cut_off(position):  # Gemini sends a call whole or not at all
            wire: Json = {"functionCall": {"name": part.name, "args": arguments_of(part)}}
            yield part, wire if signed else wire | {"thoughtSignature": signature(part.name)}
            signed = True
    if not signed and any(isinstance(part, Thought) for part in turn.parts):
        yield Thought(""), {"text": "", "thoughtSignature": signature("")}


def _chunk(turn: Turn, parts: list[Json], last: bool = False) -> Json:
    require_unpaused(turn)
    counts = turn.counts
    content = {"role": "model", "parts": parts} if parts else {"role": "model"}
    candidate: Json = {"content": content, "index": 0}
    usage = {"promptTokenCount": counts.input, "totalTokenCount": counts.input}
    if last:
        candidate["finishReason"] = _FINISH_REASONS.get(turn.stop, "STOP")
        counters = {
            "candidatesTokenCount": counts.output - counts.reasoning,
            "thoughtsTokenCount": counts.reasoning,
            "cachedContentTokenCount": counts.cache_read,
            "totalTokenCount": counts.input + counts.output,
        }
        usage |= {name: count for name, count in counters.items() if count}
    return {
        "candidates": [candidate],
        "usageMetadata": usage,
        "modelVersion": turn.call.model,
        "responseId": f"response_{turn.number:06}",
    }
