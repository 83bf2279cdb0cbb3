"""A Converse request as the Messages request that says the same."""

import base64
import json

from ...._util.json import Json
from ..vendor import to_bytes

_SETTINGS = {
    "maxTokens": "max_tokens",
    "temperature": "temperature",
    "topP": "top_p",
    "stopSequences": "stop_sequences",
}


def is_claude(model: str) -> bool:
    return "anthropic." in model or "claude" in model


def as_messages(model: str, body: Json) -> Json:
    turns = [{"role": t["role"], "content": _blocks(t["content"])} for t in body["messages"]]
    result: Json = {"model": model, "messages": turns, "system": _blocks(body.get("system", []))}
    result |= {_SETTINGS[name]: value for name, value in body.get("inferenceConfig", {}).items()}
    if config := body.get("toolConfig"):
        result["tools"] = [_tool(tool) for tool in config["tools"] if "cachePoint" not in tool]
        for kind, fields in config.get("toolChoice", {}).items():
            result["tool_choice"] = {"type": kind, **fields}
    if is_claude(model):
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


def _block(block: Json) -> Json:
    [(kind, value)] = block.items()
    match kind, value:
        case "text" | "json", _:
            return {"type": "text", "text": value if kind == "text" else to_bytes(value).decode()}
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
        case "document", {"format": "pdf", "source": {"bytes": data}}:
            source = {"type": "base64", "media_type": "application/pdf", "data": data}
            return {"type": "document", "source": source, "title": value["name"]}
        case "document", {"source": {"text": text}}:
            source = {"type": "text", "media_type": "text/plain", "data": text}
            return {"type": "document", "source": source, "title": value["name"]}
    return {"type": kind, kind: value}


def _result(result: Json) -> Json:
    blocks = _blocks(result["content"])
    # For models that take no status, stackllm opens a failed result with this block.
    is_marked = blocks[:1] == [{"type": "text", "text": "Error:"}]
    blocks = blocks[1:] if is_marked else blocks
    is_text = len(blocks) == 1 and blocks[0]["type"] == "text"
    wire = {"type": "tool_result", "tool_use_id": result["toolUseId"]}
    wire["content"] = blocks[0]["text"] if is_text else blocks
    return wire | ({"is_error": True} if is_marked or result.get("status") == "error" else {})
