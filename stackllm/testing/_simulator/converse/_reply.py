"""A Messages reply as a Converse body, or as its stream."""

import base64

from ...._util.json import Json
from ..steps import Part
from ..vendor import Events, Turn, pieces


def body(message: Json, is_signed: bool) -> Json:
    usage = message["usage"]
    counts = {
        "inputTokens": usage["input_tokens"],
        "outputTokens": usage["output_tokens"],
        "cacheReadInputTokens": usage["cache_read_input_tokens"],
        "cacheWriteInputTokens": usage["cache_creation_input_tokens"],
    }
    content = [_block(block, is_signed) for block in message["content"]]
    stop = message["stop_reason"]
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": "content_filtered" if stop == "refusal" else stop,
        "usage": counts | {"totalTokens": sum(counts.values())},
        "metrics": {"latencyMs": 1},
    }


def events(turn: Turn, whole: Json) -> Events:
    yield {"messageStart": {"role": "assistant"}}
    yield None
    for index, block in enumerate(whole["output"]["message"]["content"]):
        if call := block.get("toolUse"):
            start = {"toolUse": {"toolUseId": call["toolUseId"], "name": call["name"]}}
            yield {"contentBlockStart": {"contentBlockIndex": index, "start": start}}
        yield from _deltas(index, block, turn.parts[index])
        yield {"contentBlockStop": {"contentBlockIndex": index}}
    yield {"messageStop": {"stopReason": whole["stopReason"]}}
    yield {"metadata": {"usage": whole["usage"], "metrics": whole["metrics"]}}


def _deltas(index: int, block: Json, part: Part) -> Events:
    def delta(**fields: object) -> Json:
        return {"contentBlockDelta": {"contentBlockIndex": index, "delta": fields}}

    reasoning = block.get("reasoningContent", {})
    if "redactedContent" in reasoning:
        yield delta(reasoningContent=reasoning)
        return
    for piece in pieces(part):
        if "toolUse" in block:
            yield delta(toolUse={"input": "" if part.text == "{}" else piece})
        else:
            yield delta(reasoningContent={"text": piece}) if reasoning else delta(text=piece)
        yield None
    if signature := reasoning.get("reasoningText", {}).get("signature"):
        yield delta(reasoningContent={"signature": signature})


def _block(block: Json, is_signed: bool) -> Json:
    match block["type"]:
        case "tool_use":
            call = {"toolUseId": block["id"], "name": block["name"], "input": block["input"]}
            return {"toolUse": call}
        case "thinking":
            signed = {"signature": block["signature"]} if is_signed else {}
            return {"reasoningContent": {"reasoningText": {"text": block["thinking"], **signed}}}
        case "redacted_thinking":
            data = base64.b64encode(block["data"].encode()).decode()
            return {"reasoningContent": {"redactedContent": data}}
    return {"text": block["text"]}
