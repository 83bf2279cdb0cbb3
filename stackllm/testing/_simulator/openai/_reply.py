"""A turn as a chat completion, or as its chunks."""

from collections.abc import Iterator

from ...._util.json import Json
from ..steps import Part, Thought, ToolUse
from ..vendor import Events, Turn, pieces, require_unpaused

CREATED = 1_767_225_600


def body(turn: Turn) -> Json:
    message: Json = {"role": "assistant", "content": None, "refusal": None}
    for position, part in _visible(turn):
        if isinstance(part, ToolUse):
            message.setdefault("tool_calls", []).append(_call(turn, position, part, part.text))
        else:
            field = _field(turn, part)
            message[field] = (message.get(field) or "") + part.text
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish(turn)}
    return _envelope(turn, "chat.completion") | {"choices": [choice], "usage": _usage(turn)}


def events(turn: Turn) -> Events:
    envelope = _envelope(turn, "chat.completion.chunk")

    def chunk(delta: Json, finish: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        return envelope | {"choices": [choice]}

    yield chunk({"role": "assistant", "content": "", "refusal": None})
    yield None
    index = -1
    for position, part in _visible(turn):
        if isinstance(part, ToolUse):
            index += 1
            yield chunk({"tool_calls": [{"index": index, **_call(turn, position, part, "")}]})
        for piece in pieces(part):
            if isinstance(part, ToolUse):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
            else:
                yield chunk({_field(turn, part): piece})
            yield None
    yield chunk({}, _finish(turn))
    if (turn.call.body.get("stream_options") or {}).get("include_usage"):
        yield envelope | {"choices": [], "usage": _usage(turn)}
    yield "[DONE]"


def _visible(turn: Turn) -> Iterator[tuple[int, Part]]:
    for position, part in enumerate(turn.parts):
        if not (isinstance(part, Thought) and part.redacted):
            yield position, part


def _field(turn: Turn, part: Part) -> str:
    if isinstance(part, Thought):
        return "reasoning_content"  # as compatible servers send it; OpenAI shows none
    return "refusal" if turn.stop == "refusal" else "content"


def _call(turn: Turn, position: int, part: ToolUse, arguments: str) -> Json:
    function = {"name": part.name, "arguments": arguments}
    return {"id": f"call_{turn.number:06}_{position}", "type": "function", "function": function}


def _finish(turn: Turn) -> str:
    require_unpaused(turn)
    return "length" if turn.stop == "length" else "tool_calls" if turn.has_calls else "stop"


def _envelope(turn: Turn, kind: str) -> Json:
    identity = f"chatcmpl-{turn.number:06}"
    return {"id": identity, "object": kind, "created": CREATED, "model": turn.call.model}


def _usage(turn: Turn) -> Json:
    counts = turn.counts
    return {
        "prompt_tokens": counts.input,
        "completion_tokens": counts.output,
        "total_tokens": counts.input + counts.output,
        "prompt_tokens_details": {
            "cached_tokens": counts.cache_read,
            "cache_write_tokens": counts.cache_write,
        },
        "completion_tokens_details": {"reasoning_tokens": counts.reasoning},
    }
