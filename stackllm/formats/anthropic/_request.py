"""Our request as a Messages body."""

import re
from dataclasses import replace

from ..._records.errors import InvalidRequestError
from ..._records.media_types import MIB
from ..._records.request import Request
from ..._records.tools import NamedTool, ServerTool, Tool
from ..._schema.repair import ToolSchemaRules
from ..._util.json import Json
from .._families import family_of
from .._mapping.claude import (
    DIALECT,
    OUTPUT_TOOL,
    check_cache_hints,
    check_settings,
    is_claude,
    must_strip_thinking,
    output_tool,
    thinking_fields,
    without_thinking,
)
from .._mapping.extras import merge_config_extras, merge_extras
from .._mapping.history import history, is_hosted
from .._mapping.media import (
    ANY_SOURCE,
    WEB_IMAGES,
    MediaRules,
    check_media,
    with_media_after_results,
)
from .._mapping.parameter_names import ParameterAliases
from .._mapping.rules import refuse_blank_messages
from ._content import (
    cache_control,
    cache_hints,
    container_field,
    encode_system,
    encode_turns,
    encode_turns_reusing,
    with_cache,
)

IDENTIFIER = re.compile(r"[A-Za-z0-9_-]+")

_SAME_NAME = ("max_tokens", "temperature", "top_p", "seed", "stop_sequences")
_TOOL_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_ANY_SERVER = MediaRules(
    {"image": ANY_SOURCE, "document": ANY_SOURCE},
    {"document": ("application/pdf|text/", "PDF or text")},
    files="anthropic",
)
_HOSTED = replace(
    _ANY_SERVER,
    types={**_ANY_SERVER.types, "image": (WEB_IMAGES, "PNG, JPEG, GIF or WebP")},
    max_bytes=24 * MIB,  # in base64, the 32 MiB that a request may have
)


def check(request: Request) -> None:
    config = request.config
    if config.max_tokens is None:
        raise InvalidRequestError(
            "max_tokens is required by the Anthropic mapping; pass max_tokens= to the call, "
            "or set it in the client's or the provider's config"
        )
    for name in ("frequency_penalty", "presence_penalty"):
        if getattr(config, name) is not None:
            raise InvalidRequestError(f"Anthropic doesn't support {name}; leave it unset")
    check_settings(request)
    check_media(request, _HOSTED if is_hosted(request) else _ANY_SERVER)
    refuse_blank_messages(request, "Anthropic")


def encode(request: Request, *, reusing: bool = False) -> Json:
    config, messages = request.config, history(request, IDENTIFIER)
    aliases = ParameterAliases(request)
    messages = aliases.applied_to(messages)
    if is_claude(request):  # it takes only text in a result that is marked as an error
        messages = with_media_after_results(messages, lambda b: b.type != "text", only_failed=True)
    if must_strip_thinking(request):
        messages = without_thinking(messages)
    body: Json = {"model": request.provider.model}
    if system := encode_system(messages):
        body["system"] = system
    turns_of = encode_turns_reusing if reusing else encode_turns
    body["messages"] = turns_of(messages, hosted=is_hosted(request))
    if request.tools:
        body["tools"] = [
            tool.definition if isinstance(tool, ServerTool) else _tool(tool, aliases.schema(tool))
            for tool in request.tools
        ]
    if isinstance(choice := request.tool_choice, NamedTool):
        body["tool_choice"] = {"type": "tool", "name": choice.name}
    elif choice and (choice == "none" or request.tools or "tools" in config.extras):
        # "auto" is refused when there are no tools to choose from.
        body["tool_choice"] = {"type": _TOOL_CHOICES[choice]}
    for name in _SAME_NAME:
        if (value := getattr(config, name)) is not None:
            body[name] = list(value) if name == "stop_sequences" else value
    if config.reasoning or request.edited:
        body |= thinking_fields(request)
    if config.prompt_cache:
        _cache_to_the_end(request, body, cache_control(config.prompt_cache))
    _ask_for_output(request, body)
    _check_cache_hints(body)
    body["stream"] = request.on_event is not None
    extras = config.extras | container_field(messages, config.extras.get("container"))
    return merge_config_extras(
        body, extras, stop_key="stop_sequences", nested=("output_config", "thinking")
    )


def _tool(tool: Tool, schema: Json) -> Json:
    wire: Json = {"name": tool.name}
    if tool.description:
        wire["description"] = tool.description
    strict = tool.extras.get("strict")
    wire["input_schema"] = DIALECT.for_strict_tool(tool.name, schema) if strict else schema
    if tool.extras:
        merge_extras(wire, tool.extras, f"tool {tool.name!r}: extras")
    return with_cache(wire, tool.cache)


def _ask_for_output(request: Request, body: Json) -> None:
    output = request.output
    if output and output.strategy == "native":
        format = {"type": "json_schema", "schema": output.schema}
        body.setdefault("output_config", {})["format"] = format
    elif output and output.strategy == "tool":
        body["tools"] = [_tool(output_tool(output.schema), ToolSchemaRules().repair(output.schema))]
        body["tool_choice"] = {"type": "tool", "name": OUTPUT_TOOL}


def _cache_to_the_end(request: Request, body: Json, hint: Json) -> None:
    turn: Json = body["messages"][-1] if body["messages"] else {"content": ""}
    content = turn["content"]
    blocks: list[Json] = (
        [{"type": "text", "text": content}] if isinstance(content, str) else content
    )
    if (blocks[-1].get("cache_control") or {}).get("ttl") == "1h" != hint.get("ttl"):
        return  # the last block's own hint outlasts this one, and one place can't have two
    if family_of(request).automatic_cache:
        body["cache_control"] = hint
    elif "cache_control" not in blocks[-1]:
        turn["content"] = [*blocks[:-1], blocks[-1] | {"cache_control": hint}]


def _check_cache_hints(body: Json) -> None:
    # In the order in which the service reads a prompt. The body's own hint applies to its end.
    contents = [turn["content"] for turn in body["messages"] if type(turn) is dict]
    hints = cache_hints([body.get("tools"), body.get("system"), *contents, [body]])
    check_cache_hints(body["model"], hints, "Anthropic")
