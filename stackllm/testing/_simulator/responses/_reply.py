"""A turn as a Responses body, or as its stream."""

import itertools

from ...._util.json import Json
from ..steps import Part, Thought, ToolUse
from ..vendor import Events, Turn, pieces, require_unpaused, seal

_CREATED = 1_767_225_600
AFTER_REASONING = "r"
"""Ends the id of an item that follows reasoning, so that the reasoning's absence shows later."""


def ciphertext(item_id: str) -> str:
    return "gAAAAA" + seal("reasoning", item_id)


def body(turn: Turn) -> Json:
    require_unpaused(turn)
    cut, counts, asked = turn.stop == "length", turn.counts, turn.call.body
    cached = {"cached_tokens": counts.cache_read, "cache_write_tokens": counts.cache_write}
    return {
        "id": f"resp_{turn.number:06}",
        "object": "response",
        "created_at": _CREATED,
        "model": turn.call.model,
        "status": "incomplete" if cut else "completed",
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
        "output": [_item(turn, position, part) for position, part in enumerate(turn.parts)],
        "parallel_tool_calls": asked.get("parallel_tool_calls", True),
        "tool_choice": asked.get("tool_choice", "auto"),
        "tools": asked.get("tools", []),
        "usage": {
            "input_tokens": counts.input,
            "input_tokens_details": cached,
            "output_tokens": counts.output,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.input + counts.output,
        },
    }


def events(turn: Turn) -> Events:
    numbers = itertools.count()
    for event in _events(turn):
        if isinstance(event, dict):
            event |= {"type": f"response.{event['type']}", "sequence_number": next(numbers)}
        yield event


def _events(turn: Turn) -> Events:
    whole = body(turn)
    begun: Json = {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield {"type": "created", "response": whole | begun}
    yield None
    for index, (item, part) in enumerate(zip(whole["output"], turn.parts, strict=True)):
        empty: Json = {"content": [], "summary": [], "arguments": "", "status": "in_progress"}
        added = {name: empty.get(name, value) for name, value in item.items()}
        yield {"type": "output_item.added", "output_index": index, "item": added}
        yield from _item_events(item, part, {"item_id": item["id"], "output_index": index})
        yield {"type": "output_item.done", "output_index": index, "item": item}
    yield {"type": whole["status"], "response": whole}


def _item_events(item: Json, part: Part, where: Json) -> Events:
    if isinstance(part, ToolUse):
        yield from _deltas("function_call_arguments", part, where)
        done = {"name": part.name, "arguments": part.text}
        yield {"type": "function_call_arguments.done", **where, **done}
        return
    is_thought = isinstance(part, Thought)
    for wire in item["summary" if is_thought else "content"]:
        at = where | {"summary_index" if is_thought else "content_index": 0}
        holder = "reasoning_summary_part" if is_thought else "content_part"
        kind = "reasoning_summary_text" if is_thought else wire["type"]
        field = "refusal" if kind == "refusal" else "text"
        yield {"type": f"{holder}.added", **at, "part": wire | {field: ""}}
        at_text: Json = at | ({"logprobs": []} if kind == "output_text" else {})
        yield from _deltas(kind, part, at_text)
        yield {"type": f"{kind}.done", **at_text, field: part.text}
        yield {"type": f"{holder}.done", **at, "part": wire}


def _deltas(kind: str, part: Part, where: Json) -> Events:
    for piece in pieces(part):
        yield {"type": f"{kind}.delta", **where, "delta": piece}
        yield None


def _item(turn: Turn, position: int, part: Part) -> Json:
    name = f"{turn.number:06}_{position}"
    if isinstance(part, Thought):
        shown = part.text and not part.redacted
        summary = [{"type": "summary_text", "text": part.text}] if shown else []
        sealed = {"id": f"rs_{name}", "encrypted_content": ciphertext(f"rs_{name}")}
        return {"type": "reasoning", "summary": summary, **sealed}
    mark = AFTER_REASONING if position and isinstance(turn.parts[position - 1], Thought) else ""
    status = "incomplete" if turn.is_cut_off(position) else "completed"
    if isinstance(part, ToolUse):
        call = {"call_id": f"call_{name}", "name": part.name, "arguments": part.text}
        return {"type": "function_call", "id": f"fc_{name}{mark}", "status": status, **call}
    content: Json = {"type": "output_text", "text": part.text, "annotations": []}
    if turn.stop == "refusal":
        content = {"type": "refusal", "refusal": part.text}
    message = {"role": "assistant", "content": [content]}
    return {"type": "message", "id": f"msg_{name}{mark}", "status": status, **message}
