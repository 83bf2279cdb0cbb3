"""Serving Chat Completions: a caller's body as records, and a response as its reply."""
# ruff: noqa: RUF012  (`Inward` declares the tables as read-only class variables)

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from pydantic_core import to_json

from ..._records.media import GeneratedBlock
from ..._records.messages import Message
from ..._records.response import Response
from ..._records.tokens import Tokens
from ..._records.tools import NamedTool, ServerTool, Tool, ToolChoice
from ..._util.json import Json
from .._fields import (
    OPENAI_HINTS,
    Declared,
    cache_hint,
    custom_input,
    custom_tool,
    function_tool,
    openai_error,
    openai_models,
    others,
    read_leniently,
)
from .._inward import (
    EFFORTS,
    Asked,
    Inward,
    Route,
    Source,
    limited_choice,
    objects,
    objects_in,
    output_schema,
    reading,
)
from .._mapping.media import as_url, with_media_after_results
from .._quirks import Quirks
from .._remembered import read_each
from .._splice import Edit
from .._writer import Part, StreamWriter, frame, new_id
from ._content import encode_turns
from ._read import read
from ._response import reasoning_in, text_in

_CHOICES: dict[str, ToolChoice] = {
    "auto": "auto",
    "none": "none",
    "required": "required",
    "any": "required",  # Mistral's word
}
_read = partial(read, origin="openai")


class ChatInward(Inward):
    wire_format = "openai"
    passed_headers = ("openai-beta",)
    routes = {
        "/v1/chat/completions": Route("generate"),
        "/v1/embeddings": Route("embed"),
        "/v1/models": Route("models"),
    }
    settings = {
        "max_tokens": ("max_tokens", "max_completion_tokens"),
        "seed": ("seed", "random_seed"),
        "stop_sequences": ("stop",),
        **{n: (n,) for n in ("temperature", "top_p", "frequency_penalty", "presence_penalty")},
    }
    other_settings = {
        "reasoning": ("reasoning_effort", "reasoning"),
        "tool_choice": ("tool_choice",),
        "output": ("response_format",),
    }
    hints = OPENAI_HINTS.union(
        ("reasoning_effort", "response_format", "verbosity", "prediction", "cache_control"),
        ("thinking", "reasoning_format", "include_reasoning", "usage", "min_p", "top_logprobs"),
    )
    defaults = {"n": 1, "best_of": 1, "modalities": ["text"], "logit_bias": {}}
    state_fields = {"file_id": "file", "audio": "audio"}
    overflow = "This model's maximum context length is exceeded. Reduce the length of the messages."

    def read_tools(self, asked: Asked, given: Any) -> Iterator[Tool | ServerTool]:
        for where, tool in objects_in(given, "tools"):
            asked.definitions.append(tool)
            if tool.get("type") in (None, "function", "custom"):
                yield Tool.parse(reading(where, _tool, asked, tool), where)
            else:
                yield ServerTool(definition=tool, wire_format="openai")

    def read_messages(self, asked: Asked, fields: Json) -> None:
        turns = objects(fields.get("messages"), "messages")
        for turn, messages in zip(turns, read_each(turns, _read_turn), strict=True):
            asked.turns.append(Source([turn], messages))
            for call in turn.get("tool_calls") or () if turn["role"] == "assistant" else ():
                if call.get("custom"):
                    name = call["custom"]["name"]
                    asked.declared[name] = Declared(name, is_custom=True)

    def read_tool_choice(self, asked: Asked, given: Any) -> ToolChoice | None:
        if isinstance(given, str):
            return _CHOICES.get(given)
        if (kind := given["type"]) == "allowed_tools":
            names = [tool[tool["type"]]["name"] for tool in given[kind]["tools"]]
            return limited_choice(asked, names, required=given[kind]["mode"] == "required")
        return NamedTool(name=given[kind]["name"]) if kind in ("function", "custom") else None

    def read_setting(self, asked: Asked, name: str, value: Any) -> Json:
        if name == "response_format":
            if value["type"] in ("json_schema", "json_object"):
                output_schema(asked, (value.get("json_schema") or {}).get("schema"))
            elif value["type"] != "text":
                asked.no_counterpart.add(name)
        elif name == "reasoning" and isinstance(value, dict):  # OpenRouter's
            effort = value.get("effort")
            return {"reasoning": effort if effort in EFFORTS else value.get("max_tokens") or None}
        return {"reasoning": value} if name == "reasoning_effort" and value in EFFORTS else {}

    def write_turns(self, edit: Edit, run: list[Message]) -> list[Json]:
        turns = encode_turns(with_media_after_results(run), Quirks(), "reasoning_content", True)
        for turn in turns:
            if "tool_calls" in turn:
                turn["tool_calls"] = [_as_declared(edit.asked, call) for call in turn["tool_calls"]]
        return turns

    def writer(self, asked: Asked) -> StreamWriter:
        return _Writer(asked)

    def error_body(self, status: int, message: str) -> Json:
        return openai_error(status, message, self.overflow)

    def write_models(self, names: Sequence[str]) -> Json:
        return openai_models(names)


def _tool(asked: Asked, tool: Json) -> Json:
    if tool.get("type") != "custom":
        return function_tool(tool["function"], "parameters") | {"cache": cache_hint(tool)}
    name = tool["custom"]["name"]
    asked.declared[name] = Declared(name, is_custom=True)
    return custom_tool(tool["custom"])


def _read_turn(turn: Json, position: int) -> list[Message]:
    where = f"messages[{position}]"
    readable = reading(where, _as_functions, turn) if turn.get("tool_calls") else turn
    return read_leniently(_read, readable, where, "openai")


def _as_functions(turn: Json) -> Json:
    """The turn with each call to a custom tool as a call to the function that stands for it."""
    calls = []
    for call in turn["tool_calls"]:
        if custom := call.get("custom"):
            function = {"name": custom["name"], "arguments": {"input": custom["input"]}}
            call = {"id": call["id"], "function": function}
        calls.append(call)
    return turn | {"tool_calls": calls}


def _as_declared(asked: Asked, call: Json) -> Json:
    function = call["function"]
    if function["name"] not in asked.declared:
        return call
    custom = {"name": function["name"], "input": custom_input(function["arguments"])}
    return {"id": call["id"], "type": "custom", "custom": custom}


class _Writer(StreamWriter):
    interleaves_calls = True

    def __init__(self, asked: Asked) -> None:
        super().__init__(asked)
        self._name({"id": new_id("chatcmpl-"), "created": int(time.time()), "model": asked.model})
        self._calls: dict[object, Part] = {}
        self._relayed: set[str] = set()
        """The fields that the service's own frames have given the caller already."""

    def _name(self, head: Json) -> None:
        self._head = head | {"object": "chat.completion.chunk"}
        self._prefix = b'data: %b,"choices":[{"index":0,"delta":' % to_json(self._head)[:-1]

    def is_own(self, raw: Json) -> bool:
        return bool(raw.get("choices"))

    def body(self, response: Response) -> Json:
        texts = {
            kind: "".join([part.text for part in self.parts if part.kind == kind])
            for kind in ("text", "thinking")
        }
        calls = [self._call(part) for part in self.parts if part.kind == "call"]
        message: Json = {"role": "assistant", "content": texts["text"] or (None if calls else "")}
        more = {"reasoning_content": texts["thinking"], "tool_calls": calls}
        message |= {"refusal": None, **self._extras(response)} | {
            k: v for k, v in more.items() if v
        }
        own = self.own_body(response)
        choice = {"index": 0, "message": message, "logprobs": None}
        head = self._head | {"model": response.model or self.asked.model} | own
        return head | {
            "object": "chat.completion",
            "choices": [choice | {"finish_reason": response.finish_reason}],
            "usage": self.usage(response),
        }

    def media(self, block: GeneratedBlock) -> Json | None:
        is_kept = block.type == "image" or (block.type == "audio" and block.source.type == "inline")
        return None if is_kept else super().media(block)

    def _extras(self, response: Response) -> Json:
        """The message's further fields, which include its media."""
        is_native = self.is_native(response)
        fields = others(response.message.extras, ("citations",)) if is_native else {}
        for block in response.media:
            if block.type == "image":
                image = {"type": "image_url", "image_url": {"url": as_url(block)}}
                fields["images"] = [*fields.get("images", ()), image]
            elif block.type == "audio" and block.source.type == "inline":
                named = {"id": new_id("audio_"), "expires_at": 0} | (
                    block.extras if is_native else {}
                )
                said = {"data": block.source.base64_data, "transcript": block.transcript or ""}
                fields["audio"] = named | said
        return others(fields, self._relayed)

    def _call(self, part: Part) -> Json:
        function = {"name": part.name, "arguments": part.text}
        call = {"id": part.id, "type": "function", "function": function}
        return _as_declared(self.asked, call) | (part.block.extras if part.block else {})

    def counts(self, tokens: Tokens) -> Json:
        cached = {"cached_tokens": tokens.cache_read}
        if tokens.cache_write:
            cached["cache_write_tokens"] = tokens.cache_write
        return {
            "prompt_tokens": tokens.input or 0,
            "completion_tokens": tokens.output or 0,
            "total_tokens": tokens.total,
            "prompt_tokens_details": cached,
            "completion_tokens_details": {"reasoning_tokens": tokens.reasoning},
        }

    def _chunk(self, delta: Json, finish: bytes = b"null") -> bytes:
        return b'%b%b,"finish_reason":%b}]}\n\n' % (self._prefix, to_json(delta), finish)

    def beginning(self) -> bytes:
        return self._chunk({"role": "assistant", "content": ""})

    def opening(self, part: Part) -> bytes:
        if part.kind != "call":
            return b""
        part.wire["index"] = len(self._calls)
        self._calls[part] = part
        if part.name in self.asked.declared:  # written whole, as its input has to be unwrapped
            return b""
        return self._chunk({"tool_calls": [part.wire | self._call(part)]})

    def delta(self, part: Part, text: str) -> bytes:
        if part.kind != "call":
            return self._chunk({"content" if part.kind == "text" else "reasoning_content": text})
        is_custom = part.name in self.asked.declared
        piece = self._call(part) if is_custom else {"function": {"arguments": text}}
        return self._chunk({"tool_calls": [part.wire | piece]})

    def ping(self) -> bytes:
        return self._chunk({})

    def ending(self, response: Response) -> bytes:
        frames = self._chunk(self._extras(response), to_json(response.finish_reason))
        if self.asked.wants_usage:
            frames += frame(self._head | {"choices": [], "usage": self.usage(response)})
        return frames + b"data: [DONE]\n\n"

    def recall(self, payload: Json) -> None:
        head = {name: payload.get(name) or self._head[name] for name in ("id", "created", "model")}
        self._name(head)
        for choice in (payload.get("choices") or ())[:1]:
            delta = choice.get("delta") or {}
            self._relayed.update(name for name in ("audio", "images") if delta.get(name))
            if thought := reasoning_in(delta):
                self.push(Part("thinking", [thought]))
            if text := text_in(delta.get("content")) + (delta.get("refusal") or ""):
                self.push(Part("text", [text]))
            for call in delta.get("tool_calls") or ():
                function, index = call.get("function") or {}, call.get("index", 0)
                known = self._calls.get(index)
                if known is None or call.get("id") not in (None, "", known.id):
                    known = Part("call", [], call.get("id") or "", wire={"index": index})
                    self._calls[index] = self.push(known)
                known.name = known.name or function.get("name") or ""
                known.pieces.append(function.get("arguments") or "")


INWARD = ChatInward()
