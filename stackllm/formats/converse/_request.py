"""Our request as a Converse body."""

import re
from dataclasses import replace

from ..._records.errors import InvalidRequestError
from ..._records.media_types import MIB
from ..._records.messages import Message
from ..._records.request import Request
from ..._records.tools import NamedTool, ServerTool, Tool
from ..._records.wire import dumps
from ..._schema.repair import ToolSchemaRules
from ..._util.json import Json
from .._families import Family, family_of
from .._mapping.claude import (
    DIALECT,
    betas,
    check_cache_hints,
    check_settings,
    must_strip_thinking,
    thinking_fields,
    without_thinking,
)
from .._mapping.dialect import named_schema
from .._mapping.extras import merge_extras
from .._mapping.history import history
from .._mapping.media import WEB_IMAGES, MediaRules, check_media, is_media, with_media_after_results
from .._mapping.parameter_names import ParameterAliases
from .._mapping.rules import refuse_blank_messages, refuse_citations
from ._content import BlockEncoder, encode_system, encode_turns, mark_end, with_calls_as_text

_CALL_ID = re.compile(r"[A-Za-z0-9_.:-]{1,64}")
_CLAUDE_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_MEDIA = MediaRules(
    dict.fromkeys(("image", "audio", "video", "document"), ("inline", "url")),
    {
        "image": (WEB_IMAGES, "PNG, JPEG, GIF or WebP"),
        "audio": (r"audio/(?!aiff|amr|midi)", "WAV, MP3 or FLAC"),
        "video": (r"video/(?!x-msvideo|ogg)", "MP4"),
        "document": (
            r"text/|application/(pdf|msword|.*(ms-excel|wordprocessingml|spreadsheetml))",
            "PDF, text, Word or Excel",
        ),
    },
    max_bytes=25 * MIB,
    url_start="s3://",
)
_CLAUDES_MEDIA = replace(_MEDIA, sources={"image": ("inline",), "document": ("inline",)})
_MODEL_FIELDS = "additionalModelRequestFields"
_MERGED = (
    *(_MODEL_FIELDS, "inferenceConfig", "toolConfig", "outputConfig"),
    *("thinking", "output_config"),
)
_TOOL_SCHEMAS = ToolSchemaRules()


def check(request: Request) -> None:
    config, family = request.config, family_of(request)
    for name in ("seed", "frequency_penalty", "presence_penalty"):
        if getattr(config, name) is not None:
            raise InvalidRequestError(
                f"Converse has no {name}; leave it unset, or if the model has such a field, "
                f"put it in the extra {_MODEL_FIELDS}"
            )
    if config.temperature is not None and config.temperature > 1:
        raise InvalidRequestError(f"temperature is {config.temperature}; Converse takes 0 to 1")
    if config.reasoning and config.reasoning.budget_tokens and not family.is_claude:
        raise InvalidRequestError(
            "on Converse only Claude takes budget_tokens; give an effort, such as "
            "reasoning='high', or origin='anthropic' if the model is an ARN that stands for Claude"
        )
    check_settings(request)
    if not family.citations:
        refuse_citations(request)
    refuse_blank_messages(request, "Converse")
    check_media(request, _CLAUDES_MEDIA if family.is_claude else _MEDIA)


def encode(request: Request) -> Json:
    config, family = request.config, family_of(request)
    encoder = BlockEncoder(family)
    # Converse has no tool choice "none". Claude has its own; other models are shown no tools.
    has_tools = bool(request.tools) and (request.tool_choice != "none" or family.is_claude)
    messages = _history(request, family, has_tools or "toolConfig" in config.extras)
    aliases = ParameterAliases(request) if family.is_claude else None
    if aliases:
        messages = aliases.applied_to(messages)
    body: Json = {"messages": encode_turns(messages, encoder, family)}
    mark_end(body["messages"], encoder.cache_point(config.prompt_cache))
    settings = {
        "maxTokens": config.max_tokens,
        "temperature": config.temperature,
        "topP": config.top_p,
        "stopSequences": list(config.stop_sequences or ()) or None,
    }
    optional = {
        "system": encode_system(messages, encoder),
        "inferenceConfig": {name: value for name, value in settings.items() if value is not None},
        "toolConfig": _tool_config(request, encoder, aliases) if has_tools else None,
        "outputConfig": _output_config(request),
        _MODEL_FIELDS: _model_fields(request, family),
    }
    body |= {name: value for name, value in optional.items() if value}
    _check_cache_points(request.provider.model, body)
    return _with_extras(body, config.extras)


def _history(request: Request, family: Family, has_tools: bool) -> list[Message]:
    messages = history(request, _CLAUDE_CALL_ID if family.is_claude else _CALL_ID)
    if family.is_claude and must_strip_thinking(request):
        messages = without_thinking(messages)
    if not has_tools:
        return list(with_calls_as_text(messages))
    if family.is_claude:  # it takes only text in a result that is marked as an error
        return with_media_after_results(messages, is_media, only_failed=True)
    return with_media_after_results(
        messages, lambda b: is_media(b) and b.type != "opaque" and b.type not in family.in_results
    )


def _tool_config(request: Request, encoder: BlockEncoder, aliases: ParameterAliases | None) -> Json:
    config: Json = {"tools": []}
    for tool in request.tools:
        if isinstance(tool, ServerTool):
            config["tools"].append(tool.definition)
        else:
            schema = aliases.schema(tool) if aliases else _TOOL_SCHEMAS.repair(tool.parameters)
            config["tools"] += [_tool(tool, schema), *encoder.cache_point(tool.cache, "tools")]
    # "auto" is the default, and some models refuse any toolChoice.
    if isinstance(choice := request.tool_choice, NamedTool):
        config["toolChoice"] = {"tool": {"name": choice.name}}
    elif choice == "required":
        config["toolChoice"] = {"any": {}}
    return config


def _tool(tool: Tool, schema: Json) -> Json:
    spec: Json = {"name": tool.name}
    if tool.description:
        spec["description"] = tool.description
    strict = tool.extras.get("strict")
    spec["inputSchema"] = {"json": DIALECT.for_strict_tool(tool.name, schema) if strict else schema}
    return {"toolSpec": merge_extras(spec, tool.extras, f"tool {tool.name!r}: extras")}


def _output_config(request: Request) -> Json | None:
    if not (request.output and request.output.strategy == "native"):
        return None
    schema = request.output.schema
    described = {"name": named_schema(schema)["name"], "schema": dumps(schema, "schema").decode()}
    return {"textFormat": {"type": "json_schema", "structure": {"jsonSchema": described}}}


def _model_fields(request: Request, family: Family) -> Json:
    """What Converse has no field for, in the model's own terms."""
    reasoning = request.config.reasoning
    if not family.is_claude:
        return _effort_fields(family, str(reasoning.effort)) if reasoning else {}
    fields = thinking_fields(request) if reasoning or request.edited else {}
    if request.tools and request.tool_choice == "none":
        fields["tool_choice"] = {"type": "none"}
    in_header = map(str.strip, request.headers.get("anthropic-beta", "").split(","))
    if names := list(dict.fromkeys(filter(None, [*betas(request), *in_header]))):
        fields["anthropic_beta"] = names
    return fields


def _effort_fields(family: Family, effort: str) -> Json:
    *outer, name = family.effort_path
    fields: Json = {name: effort}
    if family.effort_has_switch:
        fields = {"type": "disabled"} if effort == "none" else {"type": "enabled", **fields}
    return {outer[0]: fields} if outer else fields


def _with_extras(body: Json, extras: Json) -> Json:
    """Converse's own fields are in camel case. Any other, such as `top_k`, is the model's."""
    own = {k: v for k, v in extras.items() if not k.islower() or k in ("messages", "system")}
    given = own.pop(_MODEL_FIELDS, None) or {}
    if not isinstance(given, dict):
        raise InvalidRequestError(f"config.extras.{_MODEL_FIELDS} must be a dict")
    merge_extras(body, own, nested=_MERGED)
    if models := given | {k: extras[k] for k in extras.keys() - own.keys() - {_MODEL_FIELDS}}:
        fields = body.setdefault(_MODEL_FIELDS, {})
        merge_extras(fields, models, stop_key="anthropic_beta", nested=_MERGED)
    return body


def _check_cache_points(model: str, body: Json) -> None:
    lists = [body.get("toolConfig", {}).get("tools", ()), body.get("system", ())]
    lists += [turn["content"] for turn in body["messages"]]
    points = [block["cachePoint"] for blocks in lists for block in blocks if "cachePoint" in block]
    check_cache_hints(model, points, "Converse")
