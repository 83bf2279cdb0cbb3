"""Our request as a generateContent body."""

import re
from collections.abc import Sequence

from ..._records.config import Reasoning
from ..._records.errors import InvalidRequestError
from ..._records.request import Request
from ..._records.tools import NamedTool, ServerTool, Tool, ToolChoice
from ..._util.json import Json
from .._mapping.extras import merge_extras
from .._mapping.history import history
from .._mapping.rules import inputs_of, refuse_block, refuse_citations
from ._content import encode_contents

_GENERATION = {
    "temperature": "temperature",
    "max_tokens": "maxOutputTokens",
    "top_p": "topP",
    "seed": "seed",
    "frequency_penalty": "frequencyPenalty",
    "presence_penalty": "presencePenalty",
    "stop_sequences": "stopSequences",
}
_MODES = {"auto": "AUTO", "required": "ANY", "none": "NONE"}
# Extras go in generationConfig, but for these, which the service refuses there.
_ROOT_FIELDS = {
    *("contents", "systemInstruction", "tools", "toolConfig", "generationConfig"),
    *("safetySettings", "cachedContent", "cacheControl", "continuationToken"),
    *("serviceTier", "labels", "store"),
}
_NESTED = ("generationConfig", "thinkingConfig", "toolConfig")


def check(request: Request) -> None:
    reasoning = request.config.reasoning
    if reasoning and reasoning.effort == "max":
        raise InvalidRequestError("Gemini has no reasoning effort 'max'; use 'high' or 'xhigh'")
    refuse_citations(request)
    for position, message in inputs_of(request.messages):
        for block in message.blocks if message.role == "tool" else ():
            if (block.type == "image" or block.type == "document") and block.source.type == "url":
                what = f"a tool result with a block of type {block.type} by URL"
                refuse_block(request, position, what, "send the file's bytes")


def encode(request: Request) -> Json:
    config, messages = request.config, history(request)
    body: Json = {}
    if system := "\n\n".join([m.content for m in messages if m.role == "system"]):
        body["systemInstruction"] = {"parts": [{"text": system}]}
    body["contents"] = encode_contents(messages)
    if request.tools:
        body["tools"] = _tools(request.tools)
    if request.tool_choice:
        body["toolConfig"] = {"functionCallingConfig": _calling_config(request.tool_choice)}

    generation: Json = {}
    for name, key in _GENERATION.items():
        if (value := getattr(config, name)) is not None:
            generation[key] = list(value) if name == "stop_sequences" else value
    if config.reasoning:
        generation["thinkingConfig"] = _thinking(config.reasoning)
    if request.output and request.output.strategy == "native":
        generation["responseMimeType"] = "application/json"
        generation["responseJsonSchema"] = request.output.schema

    extras = {_camel_case(key): value for key, value in config.extras.items()}
    # These two are in the path, but an extra may no more contradict them than a field.
    in_path = {"model": request.provider.model, "stream": request.on_event is not None}
    merge_extras(in_path, {key: extras.pop(key) for key in in_path.keys() & extras.keys()})
    at_root = {key: extras.pop(key) for key in _ROOT_FIELDS & extras.keys()}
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
    wire["parametersJsonSchema"] = tool.parameters  # `parameters` takes only a subset of OpenAPI
    return merge_extras(wire, tool.extras, f"tool {tool.name!r}: extras")


def _calling_config(choice: ToolChoice) -> Json:
    if isinstance(choice, NamedTool):
        return {"mode": "ANY", "allowedFunctionNames": [choice.name]}
    return {"mode": _MODES[choice]}


def _thinking(reasoning: Reasoning) -> Json:
    if reasoning.effort in (None, "none"):
        return {"thinkingBudget": reasoning.budget_tokens or 0}
    return {"thinkingLevel": str(reasoning.effort).upper()}


def _camel_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])_([a-z])", lambda match: match[1].upper(), name)
