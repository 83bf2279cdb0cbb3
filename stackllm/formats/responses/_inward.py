"""Serving the Responses API: a caller's body as records, and a response as its reply."""
# ruff: noqa: RUF012  (`Inward` declares the tables as read-only class variables)

import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from ..._records.blocks import OpaqueBlock
from ..._records.media import GeneratedBlock
from ..._records.messages import Message, SystemMessage, UserMessage
from ..._records.response import Response
from ..._records.tokens import Tokens
from ..._records.tools import NamedTool, ServerTool, Tool, ToolChoice
from ..._util.json import Json
from .._fields import (
    OPENAI_HINTS,
    OURS,
    Declared,
    custom_input,
    custom_tool,
    function_tool,
    openai_error,
    openai_models,
    read_leniently,
)
from .._inward import (
    EFFORTS,
    Asked,
    Inward,
    Reference,
    Route,
    Source,
    limited_choice,
    objects_in,
    output_schema,
    reading,
)
from .._remembered import read_each
from .._splice import Edit
from .._writer import Kind, Part, StreamWriter, named_frame, new_id
from ._input import encode_input
from ._read import is_known, is_output_item, joined, read

_OUR_REASONING = f"rs_{OURS}_"
_ID_PREFIXES = {"text": "msg_", "thinking": _OUR_REASONING, "call": "fc_", "other": "item_"}
_KINDS: dict[str, Kind] = {"message": "text", "reasoning": "thinking", "function_call": "call"}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "none": "none", "required": "required"}
_CALLABLE = ("function", "custom")
# An item with one of these stands on its own. Without any, the service looks its id up.
_CONTENT = ("content", "encrypted_content", "arguments", "input", "output", "tools")
_read = partial(read, origin="responses")


class ResponsesInward(Inward):
    wire_format = "responses"
    passed_headers = ("openai-beta",)
    routes = {"/v1/responses": Route("generate"), "/v1/responses/input_tokens": Route("count")}
    turns_key = "input"
    system_key = "instructions"
    system_among_turns = True
    settings = {
        "max_tokens": ("max_output_tokens",),
        "temperature": ("temperature",),
        "top_p": ("top_p",),
    }
    other_settings = {
        "reasoning": ("reasoning.effort",),
        "tool_choice": ("tool_choice",),
        "output": ("text.format",),
    }
    hints = OPENAI_HINTS.union(
        ("text", "include", "truncation", "context_management", "client_metadata"),
        ("max_tool_calls", "frequency_penalty", "presence_penalty"),
    )
    state_fields = {
        **dict.fromkeys(("file_id", "file_ids"), "file"),
        **dict.fromkeys(("container", "container_id"), "container"),
        "previous_response_id": "response",
        "conversation": "conversation",
        "vector_store_ids": "vector store",
        "prompt": "prompt",
    }
    overflow = "Your input exceeds the context window of this model."

    def read_tools(self, asked: Asked, given: Any) -> Iterator[Tool | ServerTool]:
        for where, tool in objects_in(given, "tools"):
            is_namespace = tool.get("type") == "namespace"
            members = objects_in(tool.get("tools"), f"{where}.tools") if is_namespace else None
            for path, member in members or [(where, tool)]:
                asked.definitions.append(member)
                if member.get("type") in _CALLABLE:
                    namespace = tool if is_namespace else None
                    yield Tool.parse(reading(path, _tool, asked, member, namespace), path)
                else:
                    yield ServerTool(definition=member, wire_format="responses")

    def read_messages(self, asked: Asked, fields: Json) -> None:
        if instructions := fields.get("instructions"):
            system = SystemMessage.parse({"content": instructions}, "instructions")
            asked.system.append(Source([system.content], [system]))
        given = fields.get("input") or []
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        readables = [
            reading(w, _as_function, asked, item) for w, item in objects_in(items, "input")
        ]
        groups: list[tuple[list[Json], list[Message]]] = []
        after_piece = False
        read_items = read_each(readables, _read_item)
        for item, readable, messages in zip(items, readables, read_items, strict=True):
            if str(item.get("id")).startswith(_OUR_REASONING):
                asked.verbatim = False
                continue
            is_piece = is_output_item(readable)
            follows_turn = groups and groups[-1][1][0].role == messages[0].role == "assistant"
            if not (follows_turn and (is_piece or after_piece)):
                groups.append(([], []))
            groups[-1][0].append(item)
            groups[-1][1].extend(messages)
            after_piece = is_piece
        asked.turns += [Source(i, [joined(m)] if len(i) > 1 else m) for i, m in groups]

    def read_tool_choice(self, asked: Asked, given: Any) -> ToolChoice | None:
        if isinstance(given, str):
            return _CHOICES.get(given)
        if given["type"] in _CALLABLE:
            return NamedTool(name=_declared(given).function_name)
        if given["type"] == "allowed_tools" and all(t["type"] in _CALLABLE for t in given["tools"]):
            names = [_declared(tool).function_name for tool in given["tools"]]
            return limited_choice(asked, names, required=given.get("mode") == "required")
        return None

    def read_setting(self, asked: Asked, name: str, value: Any) -> Json:
        if name == "text" and (form := value.get("format")):
            if form["type"] in ("json_schema", "json_object"):
                output_schema(asked, form.get("schema"))
            elif form["type"] != "text":
                asked.no_counterpart.add(name)
        elif name == "reasoning" and value.get("effort") in EFFORTS:
            return {"reasoning": value["effort"]}
        return {}

    def write_turns(self, edit: Edit, run: list[Message]) -> list[Json]:
        items = [_as_declared(edit.asked, item) for item in encode_input(run, edit.stored)]
        for item in items:
            is_result = item.get("type") == "function_call_output"
            call = edit.calls.get(item["call_id"]) if is_result else None
            if call and (declared := edit.asked.declared.get(call.name)) and declared.is_custom:
                item["type"] = "custom_tool_call_output"
        return items

    def write_system(self, asked: Asked, pieces: list[Any]) -> object:
        return "\n\n".join(piece if isinstance(piece, str) else piece.content for piece in pieces)

    def write_tools(self, asked: Asked, tools: list[tuple[Tool | ServerTool, Json]]) -> list[Json]:
        given = asked.body.get("tools") or ()
        namespaces = {str(t.get("name")): t for t in given if t.get("type") == "namespace"}
        written: dict[object, Json] = {}
        for position, (tool, definition) in enumerate(tools):
            declared = asked.declared.get(tool.name)
            if declared and declared.namespace and declared.namespace in namespaces:
                empty = namespaces[declared.namespace] | {"tools": []}
                members = written.setdefault(declared.namespace, empty)["tools"]
                members.append(definition | {"name": declared.name})
            else:
                written[position] = definition
        return list(written.values())

    def references(self, body: Json) -> Iterator[Reference]:
        yield from super().references(body)
        for item in body["input"] if isinstance(body.get("input"), list) else ():
            stands_alone = any(item.get(name) for name in _CONTENT) or "call_id" in item
            is_lookup = item.get("type") == "item_reference" or not stands_alone
            name = item.get("id")
            if is_lookup and isinstance(name, str) and not name.startswith(_OUR_REASONING):
                yield Reference("item", name)

    def introduced(self, reply: Mapping[str, Any]) -> list[Reference]:
        items = [Reference("item", i["id"]) for i in reply.get("output") or () if i.get("id")]
        own = [Reference("response", reply["id"])] if reply.get("id") else []
        return [*own, *items, *super().introduced({"output": reply.get("output")})]

    def writer(self, asked: Asked) -> StreamWriter:
        return _Writer(asked)

    def error_body(self, status: int, message: str) -> Json:
        return openai_error(status, message, self.overflow)

    def write_count(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}

    def write_models(self, names: Sequence[str]) -> Json:
        return openai_models(names)


def _declared(wire: Json, namespace: str | None = None) -> Declared:
    name, namespace = wire["name"], namespace or wire.get("namespace")
    if not isinstance(name, str):
        raise TypeError("its name must be text")
    return Declared(name, namespace, wire["type"].startswith("custom"))


def _function_name(asked: Asked, declared: Declared) -> str:
    if not (declared.namespace or declared.is_custom):
        return declared.name
    asked.declared.setdefault(name := declared.function_name, declared)
    return name


def _tool(asked: Asked, tool: Json, namespace: Json | None) -> Json:
    declared = _declared(tool, namespace["name"] if namespace else None)
    fields = custom_tool(tool) if declared.is_custom else function_tool(tool, "parameters")
    if namespace and namespace.get("description"):
        fields["description"] = f"{namespace['description']}\n\n{fields.get('description', '')}"
    return fields | {"name": _function_name(asked, declared)}


def _as_function(asked: Asked, item: Json) -> Json:
    """A call or result of a custom or namespaced tool, as that of the function it became."""
    kind = item.get("type")
    if kind == "custom_tool_call_output":
        return item | {"type": "function_call_output"}
    if kind == "custom_tool_call":
        item = item | {"arguments": {"input": item["input"]}}
    elif kind is None and "role" not in item and "id" in item:
        return item | {"type": "item_reference"}
    elif kind != "function_call" or not item.get("namespace"):
        return item
    return item | {"type": "function_call", "name": _function_name(asked, _declared(item))}


def _as_declared(asked: Asked, item: Json) -> Json:
    """The reverse of `_as_function`, for a call."""
    if item.get("type") != "function_call" or not (declared := asked.declared.get(item["name"])):
        return item
    item = item | {"name": declared.name}
    if declared.namespace:
        item["namespace"] = declared.namespace
    if declared.is_custom:
        item |= {"type": "custom_tool_call", "input": custom_input(item.pop("arguments"))}
    return item


def _read_item(item: Json, position: int) -> list[Message]:
    if isinstance(item.get("type"), str) and not is_known(item["type"]):  # the service judges it
        return [UserMessage(content=[OpaqueBlock(data=item, wire_format="responses")])]
    key = "output" if item.get("type") == "function_call_output" else "content"
    return read_leniently(_read, item, f"input[{position}]", "responses", key)


class _Writer(StreamWriter):
    def __init__(self, asked: Asked) -> None:
        super().__init__(asked)
        self._sequence = -1
        self._head: Json = {"id": new_id("resp_"), "created_at": int(time.time())}

    def is_own(self, raw: Json) -> bool:
        return isinstance(raw.get("output"), list)

    def body(self, response: Response) -> Json:
        finish, own = response.finish_reason, self.own_body(response)
        reason = _INCOMPLETE.get(finish)
        output = [part.wire.get("done") or self._item(part) for part in self.parts]
        if reason and output and "status" in output[-1]:
            output[-1] = output[-1] | {"status": "incomplete"}
        model = {"model": response.model or self.asked.model}
        named = self._head if self.started else {}  # a stream has told its id already
        return (self._empty() | model | own | named) | {
            "status": "failed" if finish == "error" else "incomplete" if reason else "completed",
            "incomplete_details": {"reason": reason} if reason else None,
            "output": output,
            "usage": self.usage(response),
        }

    def media(self, block: GeneratedBlock) -> Json | None:
        if block.type != "image" or block.source.type != "inline":
            return super().media(block)
        call = {"type": "image_generation_call", "id": new_id("ig_"), "status": "completed"}
        call["output_format"] = str(block.media_type).removeprefix("image/")
        return call | block.extras | {"result": block.source.base64_data}

    def _empty(self) -> Json:
        given = self.asked.body
        unset = {"strict": None, "parameters": None}
        tools = [unset | t if t.get("type") == "function" else t for t in given.get("tools") or ()]
        return self._head | {
            "object": "response",
            "model": self.asked.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "parallel_tool_calls": not self.asked.one_call,
            "tool_choice": given.get("tool_choice") or "auto",
            "tools": tools,
            "usage": None,
        }

    def counts(self, tokens: Tokens) -> Json:
        cached = {"cached_tokens": tokens.cache_read, "cache_write_tokens": tokens.cache_write}
        return {
            "input_tokens": tokens.input or 0,
            "input_tokens_details": cached,
            "output_tokens": tokens.output or 0,
            "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
            "total_tokens": tokens.total,
        }

    def _item(self, part: Part) -> Json:
        """The output item for the text that `part` has so far."""
        own = part.block
        if part.kind == "other":
            return dict(own.data) if own else part.wire["added"]
        extras = dict(own.extras) if own else {}
        item_id = part.wire.setdefault("id", extras.get("id") or new_id(_ID_PREFIXES[part.kind]))
        if part.kind == "thinking":
            if own and own.signature:
                extras["encrypted_content"] = own.signature
            summary = [{"type": "summary_text", "text": part.text}] if part.text else []
            return {"type": "reasoning", "summary": summary, **extras, "id": item_id}
        if part.kind == "text":
            content = [_text_part(part.text, extras)]
            item = {"type": "message", "role": "assistant", "content": content}
        else:
            call = {"call_id": part.id, "name": part.name, "arguments": part.text}
            item = _as_declared(self.asked, {"type": "function_call", **call})
        return {**item, **extras, "id": item_id, "status": "completed"}

    def _event(self, name: str, /, **fields: object) -> bytes:
        self._sequence += 1
        return named_frame(f"response.{name}", sequence_number=self._sequence, **fields)

    def _about(self, part: Part, name: str, /, **fields: object) -> bytes:
        return self._event(name, item_id=part.wire["id"], output_index=part.index, **fields)

    def beginning(self) -> bytes:
        empty = self._empty()
        return self._event("created", response=empty) + self._event("in_progress", response=empty)

    def opening(self, part: Part) -> bytes:
        item = self._item(part)
        if part.kind == "text":
            item |= {"status": "in_progress", "content": []}
        elif part.kind == "call":
            item["status"] = "in_progress"
        elif part.kind == "thinking":
            item["summary"] = []
        return self._event("output_item.added", output_index=part.index, item=item)

    def delta(self, part: Part, text: str) -> bytes:
        if part.kind == "call":
            if self._is_custom(part):
                return self._about(part, "custom_tool_call_input.delta", delta=custom_input(text))
            return self._about(part, "function_call_arguments.delta", delta=text)
        frames, wire = b"", part.wire
        if not wire.get("has_part"):
            wire["has_part"] = True
            frames = self._inner(part, "added", "")
        if part.kind == "text":
            fields = {"content_index": 0, "delta": text, "logprobs": []}
            return frames + self._about(part, "output_text.delta", **fields)
        return frames + self._about(
            part, "reasoning_summary_text.delta", summary_index=0, delta=text
        )

    def _inner(self, part: Part, step: str, text: str) -> bytes:
        """The event that adds or ends the one content part of a message or a reasoning item."""
        if part.kind == "text":
            content = _text_part(text, dict(part.block.extras) if part.block and text else {})
            return self._about(part, f"content_part.{step}", content_index=0, part=content)
        summary = {"type": "summary_text", "text": text}
        return self._about(part, f"reasoning_summary_part.{step}", summary_index=0, part=summary)

    def _is_custom(self, part: Part) -> bool:
        return part.name in self.asked.declared and self.asked.declared[part.name].is_custom

    def ping(self) -> bytes:
        return self._event("in_progress", response=self._empty())  # Codex's timer counts events

    def closing(self, part: Part) -> bytes:
        item, text, frames = self._item(part), part.text, b""
        if self._is_custom(part):
            frames = self._about(part, "custom_tool_call_input.done", input=item["input"])
        elif part.kind == "call":
            fields = {"name": item["name"], "arguments": text}
            frames = self._about(part, "function_call_arguments.done", **fields)
            item["status"] = "incomplete" if part.arguments is None else "completed"
        elif part.wire.get("has_part"):
            if part.kind == "text":
                frames = self._about(
                    part, "output_text.done", content_index=0, text=text, logprobs=[]
                )
            else:
                frames = self._about(
                    part, "reasoning_summary_text.done", summary_index=0, text=text
                )
            frames += self._inner(part, "done", text)
        part.wire["done"] = item
        return frames + self._event("output_item.done", output_index=part.index, item=item)

    def ending(self, response: Response) -> bytes:
        body = self.body(response)
        return self._event(body["status"], response=body)

    def error(self, body: Json) -> bytes:
        # The SDKs raise on an event that has `error`, and Codex reads `response.failed`.
        error = body["error"]
        brief = {"code": error["code"] or "server_error", "message": error["message"]}
        self._sequence += 1
        first = named_frame(
            "error", sequence_number=self._sequence, **brief, param=None, error=error
        )
        failed = self._empty() | {"status": "failed", "error": brief}
        return first + self._event("failed", response=failed)

    def recall(self, payload: Json) -> None:
        self._sequence = payload.get("sequence_number", self._sequence + 1)
        name = str(payload.get("type")).removeprefix("response.")
        index = payload.get("output_index")
        part = self.parts[index] if type(index) is int and index < len(self.parts) else self.open
        if head := payload.get("response"):
            self._head = {key: head.get(key) or value for key, value in self._head.items()}
        elif name == "output_item.added":
            item = payload["item"]
            kind = _KINDS.get(item["type"], "other")
            part = Part(kind, wire={"id": item.get("id"), "added": item})
            if part.kind == "call":
                part.id, part.name = item["call_id"], item["name"]
            self.push(part)
        elif part is None:
            return
        elif name == "output_item.done":
            part.wire["done"] = payload["item"]
            self.open = None if part is self.open else self.open
            if part.kind == "call":
                part.pieces = [payload["item"].get("arguments") or ""]
        elif name.endswith("_part.added"):
            part.wire["has_part"] = True
        elif name.endswith(".delta") and isinstance(payload.get("delta"), str):
            part.pieces.append(payload["delta"])


def _text_part(text: str, extras: Json) -> Json:
    """A message's content. The extras that describe it, and not its item, leave `extras`."""
    annotations, logprobs = extras.pop("citations", []), extras.pop("logprobs", [])
    if extras.pop("refusal", False):
        return {"type": "refusal", "refusal": text}
    return {"type": "output_text", "text": text, "annotations": annotations, "logprobs": logprobs}


INWARD = ResponsesInward()
