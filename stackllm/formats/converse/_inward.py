"""Serving Converse as Bedrock does: by translating to and from the Messages format.

The gateway doesn't serve Converse, so this is no `Inward`. The simulator is its user.
"""

import base64
import json
from typing import Any

from pydantic_core import to_json

from ..._records.media import AudioBlock, VideoBlock
from ..._records.media_types import type_by_name
from ..._util.json import Json

_SETTINGS = {
    "maxTokens": "max_tokens",
    "temperature": "temperature",
    "topP": "top_p",
    "stopSequences": "stop_sequences",
}


def as_messages(model: str, body: Json, *, is_claude: bool) -> Json:
    """The Messages request that says the same. A malformed body raises a lookup or type error."""
    turns = [{"role": t["role"], "content": _blocks(t["content"])} for t in body["messages"]]
    result: Json = {"model": model, "messages": turns, "system": _blocks(body.get("system", []))}
    result |= {_SETTINGS[name]: value for name, value in body.get("inferenceConfig", {}).items()}
    if config := body.get("toolConfig"):
        result["tools"] = [_tool(tool) for tool in config["tools"] if "cachePoint" not in tool]
        for kind, fields in config.get("toolChoice", {}).items():
            result["tool_choice"] = {"type": kind, **fields}
    if is_claude:
        result |= body.get("additionalModelRequestFields", {})
        result.pop("anthropic_beta", None)
    if text_format := body.get("outputConfig", {}).get("textFormat"):
        schema = json.loads(text_format["structure"]["jsonSchema"]["schema"])
        described = {"format": {"type": "json_schema", "schema": schema}}
        result["output_config"] = result.get("output_config", {}) | described
    return result


def _tool(tool: Json) -> Json:
    if "systemTool" in tool:
        return {"type": "system_tool", **tool["systemTool"]}
    spec = dict(tool["toolSpec"])
    return {"input_schema": spec.pop("inputSchema")["json"], **spec}


def _blocks(blocks: list[Json]) -> list[Json]:
    return [_block(block) for block in blocks if "cachePoint" not in block]


def _block(block: Json) -> Any:
    [(kind, value)] = block.items()
    match kind, value:
        case "text" | "json", _:
            return {"type": "text", "text": value if kind == "text" else to_json(value).decode()}
        case "toolUse", _ if value.get("type") != "server_tool_use":
            call = {"id": value["toolUseId"], "name": value["name"], "input": value["input"]}
            return {"type": "tool_use", **call}
        case "toolResult", _ if "type" not in value:
            return _result(value)
        case "reasoningContent", {"reasoningText": thought}:
            signed = {"signature": thought["signature"]} if "signature" in thought else {}
            return {"type": "thinking", "thinking": thought["text"], **signed}
        case "reasoningContent", {"redactedContent": data}:
            return {"type": "redacted_thinking", "data": base64.b64decode(data).decode("latin-1")}
        case "image", {"format": str(extension), "source": {"bytes": data}}:
            source = {"type": "base64", "media_type": f"image/{extension}", "data": data}
            return {"type": "image", "source": source}
        case "audio" | "video", {"format": str(extension), "source": {"bytes": data}}:
            # The Messages format has no such block, and its reader takes ours as they are.
            block_type = AudioBlock if kind == "audio" else VideoBlock
            return block_type.from_bytes(data, f"{kind}/{extension}")
        case "document", {"format": str(extension), "source": {"bytes": data}}:
            source = {"type": "base64", "media_type": type_by_name(f"a.{extension}"), "data": data}
            return {"type": "document", "source": source, "title": value["name"]}
        case "document", {"source": {"text": text}}:
            source = {"type": "text", "media_type": "text/plain", "data": text}
            return {"type": "document", "source": source, "title": value["name"]}
    return {"type": f"converse_{kind}", kind: value}


def _result(result: Json) -> Json:
    blocks = _blocks(result["content"])
    # For models that take no status, stackllm opens a failed result with this block.
    is_marked = blocks[:1] == [{"type": "text", "text": "Error:"}]
    blocks = blocks[1:] if is_marked else blocks
    is_text = len(blocks) == 1 and blocks[0]["type"] == "text"
    wire = {"type": "tool_result", "tool_use_id": result["toolUseId"]}
    wire["content"] = blocks[0]["text"] if is_text else blocks
    return wire | ({"is_error": True} if is_marked or result.get("status") == "error" else {})


def reply_from(message: Json, *, is_signed: bool) -> Json:
    """The Converse body for a Messages reply. Only Claude's reasoning has signatures."""
    content = [_reply_block(block, is_signed) for block in message["content"]]
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        **_stop(message),
        **_metadata(message["usage"]),
    }


def events_from(event: Json, *, is_signed: bool) -> list[Json]:
    """The Converse events for one of a Messages stream. Each is `{name: fields}`."""
    at = {"contentBlockIndex": event.get("index")}
    match event:
        case {"type": "message_start"}:
            return [{"messageStart": {"role": "assistant"}}]
        case {"content_block": {"type": "tool_use", "id": call_id, "name": name}}:
            start = {"toolUse": {"toolUseId": call_id, "name": name}}
            return [{"contentBlockStart": at | {"start": start}}]
        case {"type": "content_block_stop"}:
            return [{"contentBlockStop": at}]
        case {"type": "message_delta"}:
            return [{"messageStop": _stop(event["delta"])}, {"metadata": _metadata(event["usage"])}]
        case {"content_block": {"type": "redacted_thinking"} as block}:
            delta = _reply_block(block, is_signed)
        case {"delta": {"text": text}}:
            delta = {"text": text}
        case {"delta": {"partial_json": text}}:
            delta = {"toolUse": {"input": text}}
        case {"delta": {"thinking": text}}:
            delta = {"reasoningContent": {"text": text}}
        case {"delta": {"signature": signature}} if is_signed:
            delta = {"reasoningContent": {"signature": signature}}
        case _:
            return []
    return [{"contentBlockDelta": at | {"delta": delta}}]


def _stop(message: Json) -> Json:
    reason = message["stop_reason"]
    return {"stopReason": "content_filtered" if reason == "refusal" else reason}


def _metadata(usage: Json) -> Json:
    counts = {
        "inputTokens": usage["input_tokens"],
        "outputTokens": usage["output_tokens"],
        "cacheReadInputTokens": usage["cache_read_input_tokens"],
        "cacheWriteInputTokens": usage["cache_creation_input_tokens"],
    }
    return {"usage": counts | {"totalTokens": sum(counts.values())}, "metrics": {"latencyMs": 1}}


def _reply_block(block: Json, is_signed: bool) -> Json:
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
