"""Bedrock's Converse API, as its server.

Like Bedrock, it translates each request into the Messages format. So Claude's rules apply here too,
and a signature made through either API holds in the other.
"""

import base64
import json
import re
from dataclasses import replace

import httpx

from ..._util.json import Json
from .clouds import BedrockRuntime, event
from .converse_rules import check, is_claude, without_padding
from .received import ReceivedCall
from .steps import Part
from .vendor import Events, RefusedError, Route, Turn, pieces, reject, require_unpaused, to_bytes

_METHOD = re.compile(r"/model/(.+)/(converse|converse-stream|count-tokens)\Z")
_SETTINGS = {
    "maxTokens": "max_tokens",
    "temperature": "temperature",
    "topP": "top_p",
    "stopSequences": "stop_sequences",
}


class ConverseService(BedrockRuntime):
    def route(self, request: httpx.Request) -> Route | None:
        if request.method != "POST" or not (found := _METHOD.search(request.url.path)):
            return None
        action = found[2]
        stream = action == "converse-stream"
        return Route("count" if action == "count-tokens" else "generate", found[1], stream)

    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        body, model = without_padding(_conversation(route, body)), str(route.model)
        check(model, body)
        if is_claude(model):
            betas = body.get("additionalModelRequestFields", {}).get("anthropic_beta")
            own = {"anthropic-version": "2023-06-01"}
            own |= {"anthropic-beta": ",".join(betas)} if betas else {}
            try:  # a count is the one kind of request that needs no max_tokens
                super().check(Route("count"), httpx.Headers(own), as_messages(model, body))
            except RefusedError as refusal:
                reject(f"The model returned the following errors: {refusal}")

    def read(self, route: Route, body: Json) -> ReceivedCall:
        body = _conversation(route, body)
        call = super().read(route, as_messages(str(route.model), body))
        return replace(call, vendor="converse", stream=route.stream, body=body)

    def body(self, turn: Turn) -> Json:
        require_unpaused(turn)
        call = replace(turn.call, body=as_messages(turn.call.model, turn.call.body))
        return _body(super().body(replace(turn, call=call)), is_claude(call.model))

    def events(self, turn: Turn) -> Events:
        return _events(turn, self.body(turn))

    def frame(self, payload: Json | str) -> bytes:
        assert isinstance(payload, dict)
        [(name, fields)] = payload.items()
        return event(name, fields)


def _conversation(route: Route, body: Json) -> Json:
    inner: Json = body["input"]["converse"] if route.action == "count" else body
    return inner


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


def _body(message: Json, is_signed: bool) -> Json:
    usage = message["usage"]
    counts = {
        "inputTokens": usage["input_tokens"],
        "outputTokens": usage["output_tokens"],
        "cacheReadInputTokens": usage["cache_read_input_tokens"],
        "cacheWriteInputTokens": usage["cache_creation_input_tokens"],
    }
    content = [_reply_block(block, is_signed) for block in message["content"]]
    stop = message["stop_reason"]
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": "content_filtered" if stop == "refusal" else stop,
        "usage": counts | {"totalTokens": sum(counts.values())},
        "metrics": {"latencyMs": 1},
    }


def _events(turn: Turn, whole: Json) -> Events:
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
