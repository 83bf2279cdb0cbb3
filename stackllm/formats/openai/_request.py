"""Our request as a Chat Completions body."""

import re
from dataclasses import replace

from ..._records.errors import InvalidRequestError
from ..._records.media_types import MIB
from ..._records.request import Request
from ..._records.tools import NamedTool, ServerTool, Tool
from ..._schema.corrections import corrected
from ..._schema.repair import OPENAI_TOOL_SCHEMAS
from ..._util.json import Json
from .._mapping.dialect import DIALECT, named_schema
from .._mapping.extras import merge_config_extras, merge_extras
from .._mapping.history import history, is_hosted
from .._mapping.media import ANY_SOURCE, MediaRules, check_media, with_media_after_results
from .._mapping.rules import refuse_citations
from .._quirks import Quirks
from ._content import encode_turns, in_accepted_order

_SAMPLING = ("temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")
_ANY_SERVER = MediaRules(
    dict.fromkeys(("image", "audio", "video"), ("inline", "url"))
    | {"document": ("inline", "file")},
    files="openai",
)
_WITH_DOCUMENT_URLS = replace(_ANY_SERVER, sources={**_ANY_SERVER.sources, "document": ANY_SOURCE})
_HOSTED = MediaRules(
    {"image": ("inline", "url"), "audio": ("inline",), "document": ("inline", "file")},
    {
        "audio": (r"audio/(wav|mpeg)", "WAV or MP3"),
        "document": (r"application/pdf", "PDF, or use OpenAIResponses"),
    },
    max_bytes=50 * MIB,
    files="openai",
)


def check(request: Request, quirks: Quirks) -> None:
    reasoning = request.config.reasoning
    if reasoning and reasoning.budget_tokens:
        raise InvalidRequestError(
            "OpenAI has no reasoning budget_tokens; give an effort, such as reasoning='high'"
        )
    refuse_citations(request)
    compatible = _WITH_DOCUMENT_URLS if quirks.document_url else _ANY_SERVER
    check_media(request, _HOSTED if is_hosted(request) else compatible)


def encode(request: Request, quirks: Quirks, send_reasoning: str | None) -> Json:
    config, extras = request.config, request.config.extras
    body: Json = {
        "model": request.provider.model,
        "messages": _messages(request, quirks, send_reasoning),
    }
    if request.tools:
        body["tools"] = [_tool(tool, quirks) for tool in request.tools]
    if not (request.tools or "tools" in extras or quirks.tool_settings_without_tools):
        extras = {key: value for key, value in extras.items() if key != "parallel_tool_calls"}
    elif isinstance(choice := request.tool_choice, NamedTool):
        body["tool_choice"] = {"type": "function", "function": {"name": choice.name}}
    elif choice:
        body["tool_choice"] = choice
    if config.max_tokens is not None:
        body[quirks.max_tokens_field] = config.max_tokens
    for name in _SAMPLING:
        if (value := getattr(config, name)) is not None:
            body[quirks.seed_field if name == "seed" else name] = value
    if config.stop_sequences is not None:
        body["stop"] = list(config.stop_sequences)
        if isinstance(extras.get("stop"), str):
            extras = extras | {"stop": [extras["stop"]]}
    if config.reasoning:
        body["reasoning_effort"] = config.reasoning.effort
    if request.output and request.output.strategy == "native":
        described = named_schema(request.output.schema)
        body["response_format"] = {"type": "json_schema", "json_schema": described}
    if request.on_event is not None:
        body["stream"] = True
        if quirks.stream_options:
            body["stream_options"] = {"include_usage": True}
    return merge_config_extras(body, extras, stop_key="stop")


def _messages(request: Request, quirks: Quirks, reasoning_field: str | None) -> list[Json]:
    messages = with_media_after_results(history(request, re.compile(quirks.call_id)))
    if quirks.reasoning_field and (request.tools or any(m.role == "tool" for m in messages)):
        reasoning_field = reasoning_field or quirks.reasoning_field
    turns = encode_turns(messages, quirks, reasoning_field, request.provider.capabilities.audio)
    return in_accepted_order(turns, quirks)


def _tool(tool: Tool | ServerTool, quirks: Quirks) -> Json:
    if isinstance(tool, ServerTool):
        return tool.definition
    function: Json = {"name": tool.name}
    if tool.description:
        function["description"] = tool.description
    if quirks.any_tool_schema and tool.parameters.get("type") == "object":
        schema = corrected(tool.parameters)
    else:
        schema = OPENAI_TOOL_SCHEMAS.repair(tool.parameters)
        if tool.extras.get("strict"):
            schema = DIALECT.for_strict_tool(tool.name, schema)
    function["parameters"] = schema
    merge_extras(function, tool.extras, f"tool {tool.name!r}: extras")
    return {"type": "function", "function": function}
