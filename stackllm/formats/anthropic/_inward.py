"""Serving the Messages API: a caller's body as records, and a response as its reply."""
# ruff: noqa: RUF012  (`Inward` declares the tables as read-only class variables)

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pydantic_core import to_json

from ..._records.media import GeneratedBlock
from ..._records.messages import Message, SystemMessage
from ..._records.request import Request
from ..._records.response import Response
from ..._records.tokens import Tokens
from ..._records.tools import NamedTool, ServerTool, Tool, ToolChoice
from ..._util.json import Json
from .._fields import OURS, cache_hint, function_tool, read_leniently, read_with
from .._inward import (
    EFFORTS,
    Asked,
    Inward,
    Reference,
    Route,
    Source,
    objects,
    objects_in,
    output_schema,
    reading,
)
from .._mapping.claude import must_strip_thinking, needs_drop_block
from .._mapping.history import is_hosted
from .._portable import is_loop_without_thinking
from .._remembered import read_each
from .._splice import Edit
from .._writer import Part, StreamWriter, named_frame, new_id
from ._content import encode_source, encode_turns, with_cache
from ._read import read

_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_FINER_REASONS = {
    "stop": ("stop_sequence", "pause_turn", "compaction"),
    "length": ("model_context_window_exceeded",),
}
_ERRORS = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_DELTA = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,'
    b'"delta":{"type":"%b","%b":%b}}\n\n'
)


class MessagesInward(Inward):
    wire_format = "anthropic"
    passed_headers = ("anthropic-version", "anthropic-beta")
    routes = {
        "/v1/messages": Route("generate"),
        "/v1/messages/count_tokens": Route("count"),
        "/v1/models": Route("models"),
    }
    system_key = "system"
    least_output = 0  # which only fills the prompt cache
    settings = {name: (name,) for name in ("max_tokens", "temperature", "top_p", "stop_sequences")}
    other_settings = {
        "reasoning": ("thinking", "output_config.effort"),
        "prompt_cache": ("cache_control",),
        "tool_choice": ("tool_choice",),
        "output": ("output_config.format", "output_format"),
    }
    hints = frozenset(
        {"thinking", "output_config", "output_format", "cache_control", "context_management"}
        | {"metadata", "top_k", "service_tier", "speed", "diagnostics", "anthropic_version"}
    )
    defaults = {"inference_geo": "global"}
    state_fields = {"file_id": "file", "container": "container", "skill_id": "skill"}
    overflow = "prompt is too long"

    def read_tools(self, asked: Asked, given: Any) -> Iterator[Tool | ServerTool]:
        for where, tool in objects_in(given, "tools"):
            asked.definitions.append(tool)
            if tool.get("type") in (None, "custom"):
                hint = reading(where, cache_hint, tool)
                yield Tool.parse(function_tool(tool, "input_schema") | {"cache": hint}, where)
            else:
                yield ServerTool(definition=tool, wire_format="anthropic")

    def read_messages(self, asked: Asked, fields: Json) -> None:
        system = fields.get("system") or []
        blocks = [{"type": "text", "text": system}] if isinstance(system, str) else system
        for where, block in objects_in(blocks, "system"):
            turn = {"role": "system", "content": [block]}
            asked.system.append(Source([block], read_with(read, turn, where)))
        turns = objects(fields.get("messages"), "messages")
        for given, messages in zip(turns, read_each(turns, _read_turn), strict=True):
            turn = _without(given, _is_ours)
            asked.verbatim = asked.verbatim and turn is given
            if turn is given or turn["content"]:
                asked.turns.append(Source([turn], messages))

    def read_tool_choice(self, asked: Asked, given: Any) -> ToolChoice | None:
        asked.one_call = bool(given.get("disable_parallel_tool_use"))
        kind = given["type"]
        return NamedTool(name=given["name"]) if kind == "tool" else _CHOICES.get(kind)

    def read_setting(self, asked: Asked, name: str, value: Any) -> Json:
        if name == "cache_control":
            return {"prompt_cache": cache_hint(asked.body)}
        if name == "output_format":
            output_schema(asked, value["schema"])
        elif name == "output_config":
            if form := value.get("format"):
                output_schema(asked, form["schema"])
            if value.get("effort") in EFFORTS and not asked.body.get("thinking"):
                return {"reasoning": value["effort"]}
        elif name == "thinking":
            if value["type"] == "enabled":
                return {"reasoning": value.get("budget_tokens")}
            effort = (asked.body.get("output_config") or {}).get("effort")
            effort = effort if effort in EFFORTS else "high"  # Claude's own default
            return {"reasoning": "none" if value["type"] == "disabled" else effort}
        return {}

    def write_turns(self, edit: Edit, run: list[Message]) -> list[Json]:
        if all(message.role == "system" for message in run):
            return [{"role": "system", "content": [_system_block(m) for m in run]}]
        turns: list[Json] = []
        for turn in encode_turns(run, hosted=is_hosted(edit.request)):
            if turns and turns[-1]["role"] == turn["role"] == "user":  # results, then text
                turns[-1]["content"] = [*_blocks(turns[-1]), *_blocks(turn)]
            else:
                turns.append(turn)
        notes = [m for m in run if m.role == "system"]
        return turns + (self.write_turns(edit, list(notes)) if notes else [])

    def write_system(self, asked: Asked, pieces: list[Any]) -> object:
        return [_system_block(p) if isinstance(p, SystemMessage) else p for p in pieces]

    def mend_reasoning(self, body: Json, request: Request) -> None:
        thinking = body.get("thinking") or {"type": "adaptive"}
        if needs_drop_block(request):
            binding = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
            body["thinking"] = binding | thinking
        elif must_strip_thinking(request):
            turns = [_without(turn, _is_thinking) for turn in body["messages"]]
            body["messages"] = [turn for turn in turns if turn["content"]]
        elif thinking["type"] == "enabled" and is_loop_without_thinking(request.messages):
            del body["thinking"]

    def references(self, body: Json) -> Iterator[Reference]:
        # Anthropic's own skills have plain names, such as "pptx".
        found = super().references(body)
        return (each for each in found if each.kind != "skill" or each.id.startswith("skill_"))

    def writer(self, asked: Asked) -> StreamWriter:
        return _Writer(asked)

    def error_body(self, status: int, message: str) -> Json:
        kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def write_models(self, names: Sequence[str]) -> Json:
        fields = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
        return {
            "data": [{"id": name, "display_name": name, **fields} for name in names],
            "has_more": False,
            "first_id": names[0] if names else None,
            "last_id": names[-1] if names else None,
        }


def _read_turn(turn: Json, position: int) -> list[Message]:
    return read_leniently(read, _without(turn, _is_ours), f"messages[{position}]", "anthropic")


def _is_ours(block: Json) -> bool:
    return block.get("signature") == OURS


def _is_thinking(block: Json) -> bool:
    return block.get("type") in ("thinking", "redacted_thinking")


def _without(turn: Json, goes: Callable[[Json], bool]) -> Json:
    """`turn` itself, unless it has a block that `goes`."""
    if type(content := turn.get("content")) is list:
        for block in content:
            if type(block) is dict and goes(block):
                kept = [b for b in content if type(b) is not dict or not goes(b)]
                return turn | {"content": kept}
    return turn


def _blocks(turn: Json) -> list[Json]:
    content = turn["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _system_block(message: Message) -> Json:
    return with_cache({"type": "text", "text": message.text}, message.cache)


class _Writer(StreamWriter):
    def is_own(self, raw: Json) -> bool:
        return raw.get("type") == "message"

    def body(self, response: Response) -> Json:
        content = [_block(part, response) for part in self.parts]
        named = {"id": response.id} if self.is_native(response) and response.id else {}
        head = self._head(response.model) | self.own_body(response) | named | _media(response)
        return head | {"content": content, **self._stop(response), "usage": self.usage(response)}

    def media(self, block: GeneratedBlock) -> None:
        return None

    def _head(self, model: str | None = None) -> Json:
        model = model or self.asked.model
        return {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def _stop(self, response: Response) -> Json:
        finish, own = response.finish_reason, self.own_body(response)
        if finish == "error" or own.get("stop_reason") in _FINER_REASONS.get(finish, ()):
            return {name: own.get(name) for name in ("stop_reason", "stop_sequence")}
        reason = "pause_turn" if response.paused else _STOP_REASONS[finish]
        return {"stop_reason": reason, "stop_sequence": None}

    def counts(self, tokens: Tokens) -> Json:
        return {
            "input_tokens": max(0, (tokens.input or 0) - tokens.cache_read - tokens.cache_write),
            "cache_creation_input_tokens": tokens.cache_write,
            "cache_read_input_tokens": tokens.cache_read,
            "output_tokens": tokens.output or 0,
        }

    def beginning(self) -> bytes:
        unknown = {"stop_reason": None, "stop_sequence": None}
        usage = {"input_tokens": 0, "output_tokens": 0}
        message: Json = self._head() | {"content": [], **unknown, "usage": usage}
        return named_frame("message_start", message=message)

    def opening(self, part: Part) -> bytes:
        block = _block(part) | ({"signature": ""} if part.kind == "thinking" else {})
        return named_frame("content_block_start", index=part.index, content_block=block)

    def delta(self, part: Part, text: str) -> bytes:
        kind, key = _DELTAS[part.kind]
        return _DELTA % (part.index, kind.encode(), key.encode(), to_json(text))

    def ping(self) -> bytes:
        return named_frame("ping")

    def closing(self, part: Part) -> bytes:
        stop = named_frame("content_block_stop", index=part.index)
        if part.kind != "thinking" or part.wire.get("signature"):
            return stop
        signature = to_json(_block(part)["signature"])
        return _DELTA % (part.index, b"signature_delta", b"signature", signature) + stop

    def ending(self, response: Response) -> bytes:
        delta = self._stop(response) | _media(response)
        if container := self.own_body(response).get("container"):
            delta["container"] = container
        last = named_frame("message_delta", delta=delta, usage=self.usage(response))
        return last + named_frame("message_stop")

    def error(self, body: Json) -> bytes:
        return named_frame("error", error=body["error"])

    def recall(self, payload: Json) -> None:
        if block := payload.get("content_block"):
            if block["type"] == "tool_use":
                given = [to_json(block["input"]).decode()] if block.get("input") else []
                self.push(Part("call", given, block["id"], block["name"]))
            elif (kind := block["type"]) in ("text", "thinking"):
                self.push(Part(kind, [block.get(kind) or ""], wire=dict(block)))
            else:
                self.push(Part("other"))
        elif payload.get("type") == "content_block_delta" and self.open:
            delta = payload["delta"]
            self.open.pieces += [delta[key] for _, key in _DELTAS.values() if delta.get(key)]
            self.open.wire |= delta
        elif payload.get("type") == "content_block_stop":
            self.open = None


def _media(response: Response) -> Json:
    """Generated media goes beside the content, where the SDKs would refuse its blocks."""
    blocks = [{"type": block.type, "source": encode_source(block)} for block in response.media]
    return {"media": blocks} if blocks else {}


def _block(part: Part, response: Response | None = None) -> Json:
    own = part.block
    extras: Json = getattr(own, "extras", {})
    if part.kind == "text":
        return {"type": "text", "text": part.text, **extras}
    if part.kind == "thinking":
        signature = (own.signature or "") if own else OURS
        return {"type": "thinking", "thinking": part.text, "signature": signature, **extras}
    if part.kind == "call":
        arguments = _input(part, response)
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments, **extras}
    return own.data if own.type == "opaque" else {"type": own.type, "data": own.data, **extras}


def _input(part: Part, response: Response | None) -> Json:
    """A call's arguments, which this format can't hold as text."""
    if (arguments := part.arguments) is not None:
        return arguments
    # A truncated call is marked by the finish reason. Any other must fail the caller's schema.
    return {} if response and response.finish_reason == "length" else {"INVALID_JSON": part.text}


INWARD = MessagesInward()
