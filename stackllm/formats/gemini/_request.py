"""Our request as a generateContent body."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ..._records.config import Reasoning
from ..._records.errors import InvalidRequestError
from ..._records.media import MediaBlock
from ..._records.media_types import MIB
from ..._records.messages import UserBlock, UserMessage
from ..._records.request import Request
from ..._records.response import Strategy
from ..._records.tools import NamedTool, ServerTool, Tool
from ..._schema.repair import ToolSchemaRules
from ..._util.json import Json
from .._families import Family, family_of
from .._mapping.dialect import Dialect
from .._mapping.extras import merge_extras
from .._mapping.history import CONTINUATION_TOKEN, history, is_hosted
from .._mapping.media import ANY_SOURCE, MediaRules, check_media, is_media, with_media_after_results
from .._mapping.rules import refuse_citations
from ._content import encode_contents
from ._response import unfinished_turn

GENERATION = {
    "temperature": "temperature",
    "max_tokens": "maxOutputTokens",
    "top_p": "topP",
    "seed": "seed",
    "frequency_penalty": "frequencyPenalty",
    "presence_penalty": "presencePenalty",
    "stop_sequences": "stopSequences",
}
_MODES = {"auto": "AUTO", "required": "ANY", "none": "NONE"}
# For models that take only a budget. Each is within the range of every Gemini 2.5 model.
_BUDGETS = {"minimal": 512, "low": 1024, "medium": 8192, "high": 24576, "xhigh": 24576}
_TOOL_SCHEMAS = ToolSchemaRules(named_references=True)
# Extras go in generationConfig, except these, which the service takes only at the root.
ROOT_FIELDS = {
    *("contents", "systemInstruction", "tools", "toolConfig", "generationConfig"),
    *("safetySettings", "cachedContent", "cacheControl", "continuationToken"),
    *("serviceTier", "labels", "store", "modelArmorConfig"),
}
_NESTED = ("generationConfig", "thinkingConfig", "toolConfig")
_ANY_SERVER = MediaRules(
    dict.fromkeys(("image", "audio", "video", "document"), ANY_SOURCE), files="gemini"
)
_HOSTED = replace(
    _ANY_SERVER,
    types={"document": (r"(?!application/(vnd\.|msword|zip))", "PDF or text")},  # no office files
    max_bytes=100 * MIB,
)

DIALECT = Dialect(
    keywords=frozenset(
        {"type", "properties", "required", "additionalProperties", "items", "prefixItems"}
        | {"anyOf", "oneOf", "$ref", "$defs", "$id", "$anchor", "title", "description", "format"}
        | {"minimum", "maximum", "minItems", "maxItems", "propertyOrdering"}
    ),
    conditions={"enum": lambda values: all(type(value) in (str, int, float) for value in values)},
    closed=False,
    recursion=False,  # a cycle is refused in a required property, and cut short in any other
)


def check(request: Request) -> None:
    reasoning = request.config.reasoning
    if reasoning and reasoning.effort == "max":
        raise InvalidRequestError("Gemini has no reasoning effort 'max'; use 'high' or 'xhigh'")
    refuse_citations(request)
    check_media(request, _HOSTED if is_hosted(request) else _ANY_SERVER)
    if _mixes_tools(request) and not family_of(request).functions_with_others:
        raise InvalidRequestError(
            f"{request.provider.model} can't have built-in tools and functions in one request; "
            "use Gemini 3 or later, or make two calls"
        )


def encode(request: Request) -> Json:
    config, model, family = request.config, request.provider.model, family_of(request)
    must_move = _stays_out_of_results if family.media_in_responses else is_media
    messages = with_media_after_results(history(request), must_move)
    body: Json = {}
    if turn := unfinished_turn(request):  # the token stands for all that the model has written
        body[CONTINUATION_TOKEN], messages = turn.extras[CONTINUATION_TOKEN], messages[:-1]
    system = "\n\n".join([m.content for m in messages if m.role == "system"])
    if system and not family.system_prompt:
        messages = [UserMessage(content=system), *messages]
    elif system:
        body["systemInstruction"] = {"parts": [{"text": system}]}
    body["contents"] = encode_contents(messages)
    if request.tools:
        body["tools"] = _tools(request.tools)
    if tool_config := _tool_config(request):
        body["toolConfig"] = tool_config

    generation: Json = {}
    for name, key in GENERATION.items():
        if (value := getattr(config, name)) is not None:
            generation[key] = list(value) if name == "stop_sequences" else value
    if config.reasoning:
        generation["thinkingConfig"] = _thinking(config.reasoning, family)
    if request.output and request.output.strategy == "native":
        generation["responseMimeType"] = "application/json"
        generation["responseJsonSchema"] = request.output.schema

    extras = {camel_case(key): value for key, value in config.extras.items()}
    # These two go in the path and not in the body, but an extra still may not contradict them.
    in_path = {"model": model, "stream": request.on_event is not None}
    merge_extras(in_path, {key: extras.pop(key) for key in in_path.keys() & extras.keys()})
    at_root = {key: extras.pop(key) for key in ROOT_FIELDS & extras.keys()}
    if merge_extras(generation, extras, stop_key="stopSequences", nested=_NESTED):
        body["generationConfig"] = generation
    return merge_extras(body, at_root, nested=_NESTED)


def _tools(tools: Sequence[Tool | ServerTool]) -> list[Json]:
    functions = [_declaration(tool) for tool in tools if isinstance(tool, Tool)]
    declared = [{"functionDeclarations": functions}] if functions else []
    return declared + [tool.definition for tool in tools if isinstance(tool, ServerTool)]


def _declaration(tool: Tool) -> Json:
    if "strict" in tool.extras:
        raise InvalidRequestError(f"Gemini has no 'strict' tools; remove it from {tool.name!r}")
    wire: Json = {"name": tool.name}
    if tool.description:
        wire["description"] = tool.description
    # The `parameters` field takes only a subset of OpenAPI.
    wire["parametersJsonSchema"] = _TOOL_SCHEMAS.repair(tool.parameters)
    return merge_extras(wire, tool.extras, f"tool {tool.name!r}: extras")


def _stays_out_of_results(block: UserBlock) -> bool:
    """A function's response takes only images and documents, and those only as bytes."""
    return isinstance(block, MediaBlock) and (
        block.type in ("audio", "video") or block.source.type in ("url", "file")
    )


def _mixes_tools(request: Request) -> bool:
    """Whether the request has both functions and built-in tools."""
    return len({isinstance(tool, Tool) for tool in request.tools}) == 2


def _tool_config(request: Request) -> Json:
    config: Json = {}
    choice, mixed = request.tool_choice, _mixes_tools(request)
    if isinstance(choice, NamedTool):
        config["functionCallingConfig"] = {"mode": "ANY", "allowedFunctionNames": [choice.name]}
    elif choice and _needs_mode(request):
        # Beside built-in tools the service has no AUTO, and VALIDATED leaves the same choice.
        mode = "VALIDATED" if mixed and choice == "auto" else _MODES[choice]
        config["functionCallingConfig"] = {"mode": mode}
    if mixed:
        config["includeServerSideToolInvocations"] = True
    return config


def _needs_mode(request: Request) -> bool:
    """The service refuses a mode when there are no functions, and then "auto" says nothing."""
    if "tools" in request.config.extras:
        return True
    has_functions = any(isinstance(tool, Tool) for tool in request.tools)
    return has_functions if request.tool_choice == "auto" else bool(request.tools)


def _thinking(reasoning: Reasoning, family: Family) -> Json:
    if reasoning.effort is None or reasoning.effort == "none":
        return {"thinkingBudget": reasoning.budget_tokens or 0}
    if not family.takes_effort:
        return {"thinkingBudget": _BUDGETS[reasoning.effort]}
    return {"thinkingLevel": reasoning.effort.upper()}


def camel_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])_([a-z])", lambda match: match[1].upper(), name)


def strategies(request: Request) -> tuple[Strategy, ...]:
    provider = request.provider
    forces_a_call = request.tool_choice not in (None, "auto", "none")
    conflicts = forces_a_call or (request.tools and not family_of(request).functions_with_others)
    native = provider.capabilities.native_structured_output and not conflicts
    return ("native", "prompt") if native else ("prompt",)
