"""A turn as a Messages body, or as its stream."""

from ...._util.json import Json
from ..steps import Part, Text, Thought, ToolUse, arguments_of
from ..vendor import Events, Turn, pieces
from ._signing import call_id, redacted_data, signature

_STOP_REASONS = {"length": "max_tokens", "refusal": "refusal", "pause": "pause_turn"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_EMPTY: Json = {"text": "", "thinking": "", "signature": "", "input": {}}


def body(turn: Turn) -> Json:
    content = [_block(turn, position, part) for position, part in enumerate(turn.parts)]
    if turn.stop == "pause":
        search = {"id": f"srvtoolu_{turn.number:06}", "name": "web_search", "input": {}}
        content.append({"type": "server_tool_use", **search})
    counts = turn.counts
    thinking = {"output_tokens_details": {"thinking_tokens": counts.reasoning}}
    return {
        "id": f"msg_{turn.number:06}",
        "type": "message",
        "role": "assistant",
        "model": turn.call.model,
        "content": content,
        "stop_reason": _STOP_REASONS.get(turn.stop, "tool_use" if turn.has_calls else "end_turn"),
        "stop_sequence": None,
        "usage": {
            "input_tokens": counts.input - counts.cache_read - counts.cache_write,
            "cache_creation_input_tokens": counts.cache_write,
            "cache_read_input_tokens": counts.cache_read,
            "output_tokens": counts.output,
            **(thinking if counts.reasoning else {}),
        },
    }


def events(turn: Turn) -> Events:
    whole = body(turn)
    so_far = {name: count for name, count in whole["usage"].items() if "input" in name}
    so_far["output_tokens"] = min(1, turn.counts.output)
    start: Json = whole | {"content": [], "stop_reason": None, "usage": so_far}
    yield {"type": "message_start", "message": start}
    yield {"type": "ping"}
    yield None
    for index, block in enumerate(whole["content"]):
        empty = {name: _EMPTY.get(name, value) for name, value in block.items()}
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        if block["type"] in _DELTAS:
            kind, field = _DELTAS[block["type"]]
            for piece in pieces(turn.parts[index]):
                # A call without arguments has one empty delta, and not "{}".
                empty_call = block["type"] == "tool_use" and turn.parts[index].text == "{}"
                yield _delta(index, {"type": kind, field: "" if empty_call else piece})
                yield None
        if "signature" in block:
            yield _delta(index, {"type": "signature_delta", "signature": block["signature"]})
        yield {"type": "content_block_stop", "index": index}
    stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": stop, "usage": whole["usage"]}
    yield {"type": "message_stop"}


def _delta(index: int, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": index, "delta": delta}


def _block(turn: Turn, position: int, part: Part) -> Json:
    match part:
        case Text():
            return {"type": "text", "text": part.text}
        case Thought(redacted=True):
            return {"type": "redacted_thinking", "data": redacted_data(turn.number)}
        case Thought():
            signed = signature(part.text, turn.call.body, len(turn.call.body["messages"]))
            return {"type": "thinking", "thinking": part.text, "signature": signed}
        case ToolUse():
            arguments = {} if turn.is_cut_off(position) else arguments_of(part)
            identity = {"id": call_id(turn, position), "name": part.name}
            return {"type": "tool_use", **identity, "input": arguments}
