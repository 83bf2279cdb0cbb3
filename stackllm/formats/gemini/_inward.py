"""Serving generateContent: a caller's body as records, and a response as its reply."""
# ruff: noqa: RUF012  (`Inward` declares the tables as read-only class variables)

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import to_json

from ..._records.blocks import ToolCall
from ..._records.media import GeneratedBlock
from ..._records.messages import Message, SystemMessage, UserMessage
from ..._records.response import Response
from ..._records.tokens import Tokens
from ..._records.tools import ServerTool, Tool, ToolChoice
from ..._util.json import Json
from .._fields import function_tool, others, read_with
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
from .._mapping.reading import MINTED
from .._splice import Edit
from .._writer import Part, StreamWriter, frame, new_id
from ._content import PLACEHOLDER_SIGNATURE, encode_result, input_parts, model_parts
from ._read import TurnReader, as_list, camel, is_stored, json_schema
from ._request import GENERATION, ROOT_FIELDS
from ._response import parts_of

_PATH = re.compile(
    r"/v1(?:beta|alpha)?/models/(.+):(generateContent|streamGenerateContent|countTokens)"
)
_FINISH_REASONS = {
    "stop": "STOP",
    "tool_calls": "STOP",
    "length": "MAX_TOKENS",
    "content_filter": "SAFETY",
    "error": "OTHER",
}
_STATUSES = {
    401: "UNAUTHENTICATED",
    402: "RESOURCE_EXHAUSTED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    502: "UNAVAILABLE",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
_OUTPUT = ("responseMimeType", "responseSchema", "responseJsonSchema")


class GeminiInward(Inward):
    wire_format = "gemini"
    routes = {f"/{version}/models": Route("models") for version in ("v1", "v1beta", "v1alpha")}
    model_in_path = True
    turns_key = "contents"
    system_key = "systemInstruction"
    settings = {name: (f"generationConfig.{key}",) for name, key in GENERATION.items()}
    other_settings = {
        "reasoning": tuple(
            f"generationConfig.thinkingConfig.thinking{n}" for n in ("Budget", "Level")
        ),
        "tool_choice": ("toolConfig.functionCallingConfig",),
        "output": tuple(f"generationConfig.{name}" for name in _OUTPUT),
    }
    hints = frozenset(
        {"thinkingConfig", "toolConfig", "topK", "mediaResolution", "safetySettings", *_OUTPUT}
        | {"serviceTier", "labels", "store", "enableEnhancedCivicAnswers"}
    )
    defaults = {"candidateCount": 1, "responseModalities": ["TEXT"]}
    state_fields = {
        **dict.fromkeys(("cachedContent", "cached_content"), "cache"),
        **dict.fromkeys(("fileUri", "file_uri"), "file"),
        **dict.fromkeys(("fileSearchStoreNames", "file_search_store_names"), "file search store"),
        **dict.fromkeys(("ragCorpus", "rag_corpus", "datastore"), "data store"),
    }
    overflow = "The input token count exceeds the maximum number of tokens allowed."

    def route(self, path: str) -> Route | None:
        if found := _PATH.fullmatch(path):
            is_count, streams = found[2] == "countTokens", found[2].startswith("stream")
            return Route("count" if is_count else "generate", found[1], streams)
        return super().route(path)

    def read(self, body: object, route: Route | None = None) -> Asked:
        if route and route.action == "count" and isinstance(body, dict):  # it may wrap a request
            body = reading("the body", camel, body).get("generateContentRequest", body)
        return super().read(body, route)

    def normalised(self, body: Json) -> Json:
        fields = reading("the body", camel, body)
        for outer, inner in (
            ("generationConfig", "thinkingConfig"),
            ("toolConfig", "functionCallingConfig"),
        ):
            if outer in fields:
                nested = fields[outer] = reading(outer, camel, fields[outer])
                if inner in nested:
                    nested[inner] = reading(inner, camel, nested[inner])
        return fields

    def extras_in(self, fields: Json) -> Json:
        read = ("model", "contents", "systemInstruction", "tools", "generationConfig")
        at_root = others(fields, read)
        return others(fields.get("generationConfig", {}), set(GENERATION.values())) | at_root

    def extra_path(self, name: str) -> tuple[str, ...]:
        (name,) = camel({name: True})
        return (name,) if name in ROOT_FIELDS else ("generationConfig", name)

    def read_tools(self, asked: Asked, given: Any) -> Iterator[Tool | ServerTool]:
        for where, tool in objects_in(as_list(given), "tools"):
            built_in = reading(where, camel, tool)
            functions = as_list(built_in.pop("functionDeclarations", []))
            for path, function in objects_in(functions, f"{where}.functionDeclarations"):
                asked.definitions.append(function)
                yield Tool.parse(reading(path, _tool, function), path)
            if built_in:
                asked.definitions.append(built_in)
                yield ServerTool(definition=built_in, wire_format="gemini")

    def read_messages(self, asked: Asked, fields: Json) -> None:
        system = fields.get("systemInstruction") or {}
        parts = reading("systemInstruction", lambda: as_list(system.get("parts") or []))
        for where, part in objects_in(parts, "systemInstruction.parts"):
            message = SystemMessage.parse({"content": part.get("text")}, where)
            asked.system.append(Source([part], [message]))
        reader = TurnReader()
        turns = objects_in(as_list(fields.get("contents")), "contents")
        # The SDK's chats keep each chunk of a streamed turn as a turn of its own.
        for is_model, run in itertools.groupby(turns, lambda each: each[1].get("role") == "model"):
            sources = [Source([turn], read_with(reader, turn, where)) for where, turn in run]
            if is_model and len(sources) > 1:
                blocks = [block for source in sources for block in source.messages[0].blocks]
                whole = sources[0].messages[0].replace(content=blocks)
                sources = [Source([source.turns[0] for source in sources], [whole])]
            asked.turns += sources

    def read_setting(self, asked: Asked, name: str, value: Any) -> Json:
        if name == "toolConfig" and (choice := value.get("functionCallingConfig")):
            mode, names = choice.get("mode", "").upper(), choice.get("allowedFunctionNames")
            if names and mode != "NONE":
                asked.tool_choice = limited_choice(asked, names, required=mode == "ANY")
            else:
                modes: dict[str, ToolChoice] = {"ANY": "required", "NONE": "none"}
                asked.tool_choice = modes.get(mode, "auto")
        elif name == "responseSchema":
            output_schema(asked, json_schema(value))
        elif name == "responseJsonSchema":
            output_schema(asked, value)
        elif name == "responseMimeType" and value == "application/json":
            output_schema(asked, asked.response_schema)
        elif name == "responseMimeType" and value != "text/plain":
            asked.no_counterpart.add(name)
        elif name == "safetySettings":  # one that only loosens Gemini's filters is a hint
            if any(each.get("threshold") not in ("OFF", "BLOCK_NONE") for each in value):
                asked.no_counterpart.add(name)
        elif name == "thinkingConfig":
            level, budget = value.get("thinkingLevel", "").lower(), value.get("thinkingBudget", -1)
            if level in EFFORTS or budget >= 0:  # -1 leaves it to the model
                return {"reasoning": level if level in EFFORTS else int(budget) or "none"}
        return {}

    def write_turns(self, edit: Edit, run: list[Message]) -> list[Json]:
        turns: list[Json] = []
        for message in run:
            if message.role == "assistant":
                role, parts = "model", list(model_parts(message))
            elif message.role == "tool":
                call = edit.calls.get(message.tool_call_id) or ToolCall(id=MINTED, name="")
                role, parts = "user", [encode_result(call, message)]
            else:
                role = "user"
                parts = input_parts(message) if message.role == "user" else [{"text": message.text}]
            if turns and turns[-1]["role"] == role:
                turns[-1]["parts"] += parts
            elif parts:
                turns.append({"role": role, "parts": parts})
        return turns

    def write_system(self, asked: Asked, pieces: list[Any]) -> object:
        return {"parts": [p if isinstance(p, dict) else {"text": p.content} for p in pieces]}

    def write_tools(self, asked: Asked, tools: list[tuple[Tool | ServerTool, Json]]) -> list[Json]:
        functions = [definition for tool, definition in tools if isinstance(tool, Tool)]
        built_in = [definition for tool, definition in tools if not isinstance(tool, Tool)]
        return [{"functionDeclarations": functions}, *built_in] if functions else built_in

    def encoded_tool(self, body: Json) -> Json:
        definition: Json = body["tools"][0]["functionDeclarations"][0]
        return definition

    def references(self, body: Json) -> Iterator[Reference]:
        return (r for r in super().references(body) if r.kind != "file" or is_stored(r.id))

    def writer(self, asked: Asked) -> StreamWriter:
        return _Writer(asked)

    def error_body(self, status: int, message: str) -> Json:
        name = _STATUSES.get(status, "INTERNAL" if status >= 500 else "INVALID_ARGUMENT")
        return {"error": {"code": status, "message": message, "status": name}}

    def write_count(self, tokens: int) -> Json:
        return {"totalTokens": tokens}

    def write_model(self, name: str) -> Json:
        methods = {"supportedGenerationMethods": ["generateContent", "countTokens"]}
        return {"name": f"models/{name}", "displayName": name, **methods}

    def write_models(self, names: Sequence[str]) -> Json:
        return {"models": list(map(self.write_model, names))}


def _tool(function: Json) -> Json:
    fields = camel(function)
    if "parameters" in fields:
        fields["parametersJsonSchema"] = json_schema(fields.pop("parameters"))
    return function_tool(fields, "parametersJsonSchema")


class _Writer(StreamWriter):
    streams_calls = False
    usage_key = "usageMetadata"

    def __init__(self, asked: Asked) -> None:
        super().__init__(asked)
        self._head: Json = {"modelVersion": asked.model, "responseId": new_id("")}
        self._shows_thoughts = asked.config.extras.get("thinkingConfig", {}).get("includeThoughts")
        self._sent = 0
        """How many of `parts` need nothing more. Calls and signatures wait for the last chunk."""

    def is_own(self, raw: Json) -> bool:
        return "candidates" in raw or "promptFeedback" in raw

    def body(self, response: Response) -> Json:
        shown = [p for p in self.parts if p.kind != "thinking" or self._shows_thoughts or p.block]
        return self._last(response, shown) | {"modelVersion": response.model or self.asked.model}

    def _last(self, response: Response, parts: list[Part]) -> Json:
        # Google's SDK runs any call that it gets, with defaults for the arguments that it lacks.
        broken = [part for part in parts if part.kind == "call" and part.arguments is None]
        own, written = self.own_body(response), [_part(p) for p in parts if p not in broken]
        if not self.is_native(response):  # Gemini 3 refuses a turn whose first call is unsigned
            for call in [part for part in written if "functionCall" in part][:1]:
                call["thoughtSignature"] = PLACEHOLDER_SIGNATURE
        candidate = {"index": 0, "finishReason": _FINISH_REASONS[response.finish_reason]}
        for given in (own.get("candidates") or ())[:1]:
            is_finer = response.finish_reason in ("content_filter", "error")
            candidate = candidate | given if is_finer else given | candidate
        if broken and candidate["finishReason"] == "STOP":
            candidate["finishReason"] = "MALFORMED_FUNCTION_CALL"
            candidate["finishMessage"] = f"Malformed call to {broken[0].name}: {broken[0].text}"
        candidate["content"] = {"role": "model", "parts": written or [{"text": ""}]}
        head = own | self._head if self.started else self._head | own
        return head | {"candidates": [candidate], "usageMetadata": self.usage(response)}

    def media(self, block: GeneratedBlock) -> Json:
        return input_parts(UserMessage(content=[block]))[0]

    def counts(self, tokens: Tokens) -> Json:
        thoughts = min(tokens.reasoning, tokens.output or 0)
        optional = {"thoughtsTokenCount": thoughts, "cachedContentTokenCount": tokens.cache_read}
        return {
            "promptTokenCount": tokens.input or 0,
            "candidatesTokenCount": (tokens.output or 0) - thoughts,
            "totalTokenCount": tokens.total,
            **{name: count for name, count in optional.items() if count},
        }

    def _chunk(self, part: Json) -> bytes:
        content = {"role": "model", "parts": [part]}
        return frame({"candidates": [{"content": content, "index": 0}], **self._head})

    def opening(self, part: Part) -> bytes:
        return self._chunk(part.block.data) if part.kind == "other" else b""

    def delta(self, part: Part, text: str) -> bytes:
        if part.kind == "text":
            return self._chunk({"text": text})
        if part.kind == "thinking" and (self._shows_thoughts or part.block):
            return self._chunk({"text": text, "thought": True})
        return b""

    def closing(self, part: Part) -> bytes:
        if part.kind in ("text", "thinking") and part.block and part.block.signature:
            return self._chunk(_part(part) | {"text": ""})
        return b""

    def ending(self, response: Response) -> bytes:
        calls = [part for part in self.parts[self._sent :] if part.kind == "call"]
        return frame(self._last(response, calls))

    def recall(self, payload: Json) -> None:
        self._head = {name: payload.get(name) or value for name, value in self._head.items()}
        for candidate in (payload.get("candidates") or ())[:1]:
            for part in parts_of(candidate):
                if call := part.get("functionCall"):
                    arguments = to_json(call.get("args") or {}).decode()
                    self.push(Part("call", [arguments], call.get("id") or "", call["name"]))
                elif "text" in part:
                    self.push(Part("thinking" if part.get("thought") else "text", [part["text"]]))
                else:
                    self.push(Part("other"))
        self._sent = len(self.parts)


def _part(part: Part) -> Json:
    own = part.block
    if part.kind == "other":
        return dict(own.data)
    wire: Json = {"text": part.text} | ({"thought": True} if part.kind == "thinking" else {})
    if part.kind == "call":
        call = {"id": part.id, "name": part.name, "args": part.arguments}
        wire = {"functionCall": call}
    if own and own.signature:
        wire["thoughtSignature"] = own.signature
    return (own.extras if own else {}) | wire


INWARD = GeminiInward()
