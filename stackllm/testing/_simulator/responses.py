"""The Responses API, as its server. Its errors and its list of models are Chat Completions'."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import httpx

from ..._records.blocks import OpaqueBlock, TextBlock, ThinkingBlock, ToolCall
from ..._records.media import DocumentBlock, ImageBlock, InlineSource, UrlSource
from ..._records.messages import AssistantMessage, Message, SystemMessage, ToolMessage, UserMessage
from ..._records.tools import ServerTool
from ..._util.json import Json
from .openai import OpenAIService
from .received import ReceivedCall, plain
from .responses_rules import AFTER_REASONING, check, ciphertext, items_of, parts_of
from .steps import Part, Rejection, Thought, ToolUse
from .vendor import Events, Route, Turn, pieces, require_unpaused

_DATA_URI = re.compile(r"data:([^;,]+);base64,(.+)", re.DOTALL)
_FAILED = "Error: "
_CREATED = 1_767_225_600


class ResponsesService(OpenAIService):
    def route(self, request: httpx.Request) -> Route | None:
        path = request.url.path if request.method == "POST" else ""
        if path.endswith("/responses/input_tokens"):
            return Route("count")
        return Route("generate") if path.endswith("/responses") else None

    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        check(headers.get("host", ""), body)
        # Tools and schemas have the same rules in both of OpenAI's formats.
        chat = as_chat(body) | {"messages": [{"role": "user", "content": "Hi"}]}
        super().check(route, headers, chat)

    def read(self, route: Route, body: Json) -> ReceivedCall:
        call = with_items(super().read(route, as_chat(body)), body)
        return replace(call, vendor="responses", body=body)

    def body(self, turn: Turn) -> Json:
        return _body(turn)

    def events(self, turn: Turn) -> Events:
        return _events(turn)

    def count(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}

    def frame(self, payload: Json | str) -> bytes:
        assert isinstance(payload, dict)
        return b"event: %s\n%s" % (payload["type"].encode(), super().frame(payload))

    def error_frame(self, error: Json) -> bytes:
        fields = error["error"] | {"code": error["error"]["code"] or error["error"]["type"]}
        return self.frame({"type": "error", "error": fields, "sequence_number": 0})

    def unknown_model(self, model: str) -> Rejection:
        return Rejection(400, f"The requested model '{model}' does not exist.", "model_not_found")


def as_chat(body: Json) -> Json:
    """The request's settings, without its messages, as Chat Completions spells them."""
    chat: Json = {name: body[name] for name in ("model", "stream", "temperature") if name in body}
    chat |= {"messages": [], "max_completion_tokens": body.get("max_output_tokens")}
    added = (item["tools"] for item in items_of(body) if item["type"] == "additional_tools")
    if tools := [*(body.get("tools") or ()), *itertools.chain(*added)]:
        chat["tools"] = [_nested(tool) for tool in tools]
    if choice := body.get("tool_choice"):
        chat["tool_choice"] = _nested(choice) if isinstance(choice, dict) else choice
    text_format = (body.get("text") or {}).get("format") or {}
    if text_format.get("type") == "json_schema":
        chat["response_format"] = {"type": "json_schema", "json_schema": text_format}
    return chat


def with_items(call: ReceivedCall, body: Json) -> ReceivedCall:
    """`call`, which was read from `as_chat(body)`, with the messages that it lacks."""
    system = [SystemMessage(content=body["instructions"])] if body.get("instructions") else []
    tools = [
        tool.replace(wire_format="responses") if isinstance(tool, ServerTool) else tool
        for tool in call.tools
    ]
    return replace(call, messages=(*system, *_messages(items_of(body))), tools=tuple(tools))


def _nested(wire: Json) -> Json:
    if wire["type"] != "function":
        return wire
    return {"type": "function", "function": {k: v for k, v in wire.items() if k != "type"}}


def _messages(items: list[Json]) -> Iterator[Message]:
    for is_models, run in itertools.groupby(items, _is_from_the_model):
        if is_models:
            yield AssistantMessage(content=[_output(item) for item in run])
        else:
            yield from map(_input, run)


def _is_from_the_model(item: Json) -> bool:
    if item["type"] == "message":
        return bool(item["role"] == "assistant")
    return not item["type"].endswith(("_call_output", "_response"))


def _input(item: Json) -> Message:
    if item["type"] == "function_call_output":
        blocks = [_part(part) for part in parts_of(item["output"])]
        # The format has no flag for a failure, so stackllm writes this prefix.
        failed = any(b.type == "text" and b.text.startswith(_FAILED) for b in blocks[:1])
        if failed:
            blocks[0] = TextBlock(text=blocks[0].text.removeprefix(_FAILED))
        return ToolMessage(tool_call_id=item["call_id"], content=plain(blocks), is_error=failed)
    if item["type"] != "message":
        return UserMessage(content=[OpaqueBlock(data=item, wire_format="responses")])
    if item["role"] == "user":
        return UserMessage(content=plain([_part(part) for part in parts_of(item["content"])]))
    if item["role"] not in ("system", "developer"):
        raise ValueError(f"{item['role']!r} is not a role")
    return SystemMessage(content=_text(item))


def _output(item: Json) -> Any:
    match item["type"]:
        case "message":
            return TextBlock(text=_text(item))
        case "reasoning":
            summary = "\n\n".join(part["text"] for part in item.get("summary", ()))
            return ThinkingBlock(text=summary, signature=item.get("encrypted_content"))
        case "function_call":
            return ToolCall(id=item["call_id"], name=item["name"], arguments=_arguments(item))
    return OpaqueBlock(data=item, wire_format="responses")


def _text(message: Json) -> str:
    return "".join(p.get("text") or p.get("refusal") or "" for p in parts_of(message["content"]))


def _arguments(call: Json) -> Json | None:
    try:
        arguments = json.loads(call["arguments"])
    except ValueError:  # the service takes back whatever its model wrote
        return None
    return arguments if isinstance(arguments, dict) else None


def _part(wire: Json) -> Any:
    if wire["type"] == "input_text":
        return TextBlock(text=wire["text"])
    url = wire.get("image_url") or wire.get("file_data") or wire.get("file_url")
    if url is None:
        return OpaqueBlock(data=wire, wire_format="responses")
    inline = _DATA_URI.fullmatch(url)
    source = InlineSource(base64_data=inline[2]) if inline else UrlSource(url=url)
    if wire["type"] == "input_file":
        return DocumentBlock(source=source, title=wire.get("filename"))
    detail = wire["detail"] if wire.get("detail") in ("low", "high") else None
    return ImageBlock(source=source, media_type=inline[1] if inline else None, detail=detail)


def _body(turn: Turn) -> Json:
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


def _events(turn: Turn) -> Events:
    numbers = itertools.count()
    for event in _unnumbered(turn):
        if isinstance(event, dict):
            event |= {"type": f"response.{event['type']}", "sequence_number": next(numbers)}
        yield event


def _unnumbered(turn: Turn) -> Events:
    whole = _body(turn)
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
