"""Our request as a Messages body."""

import re

from ..._records.config import Reasoning
from ..._records.errors import InvalidRequestError
from ..._records.request import Request
from ..._records.tools import NamedTool, ServerTool, Tool
from ..._util.json import Json
from .._mapping.extras import merge_config_extras, merge_extras
from .._mapping.history import history, is_hosted
from .._mapping.rules import refuse
from ._content import cache_control, encode_system, encode_turns, with_cache
from ._output import OUTPUT_TOOL

IDENTIFIER = re.compile(r"[A-Za-z0-9_-]+")

_SAME_NAME = ("max_tokens", "temperature", "top_p", "seed", "stop_sequences")
_TOOL_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_MAX_CACHE_HINTS = 4
_ANSWER = "Give your final answer by calling this tool."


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
    if config.reasoning and config.reasoning.effort == "minimal":
        raise InvalidRequestError("Anthropic has no reasoning effort 'minimal'; use 'low'")
    for position, message in enumerate(request.messages):
        blank = message.role == "user" and not message.text.strip()
        if blank and all(block.type == "text" for block in message.blocks):
            refuse(position, "is only white space, which Anthropic refuses; give it text")


def encode(request: Request) -> Json:
    config, messages = request.config, history(request, IDENTIFIER)
    body: Json = {"model": request.provider.model}
    if system := encode_system(messages):
        body["system"] = system
    body["messages"] = encode_turns(messages, hosted=is_hosted(request))
    if request.tools:
        body["tools"] = [_tool(tool) for tool in request.tools]
    if isinstance(choice := request.tool_choice, NamedTool):
        body["tool_choice"] = {"type": "tool", "name": choice.name}
    elif choice:
        body["tool_choice"] = {"type": _TOOL_CHOICES[choice]}
    for name in _SAME_NAME:
        if (value := getattr(config, name)) is not None:
            body[name] = list(value) if name == "stop_sequences" else value
    if config.reasoning:
        body |= _reasoning(config.reasoning)
    if config.prompt_cache:
        body["cache_control"] = cache_control(config.prompt_cache)
    _ask_for_output(request, body)
    _check_cache_hints(body)
    body["stream"] = request.on_event is not None
    return merge_config_extras(
        body, config.extras, stop_key="stop_sequences", nested=("output_config", "thinking")
    )


def _tool(tool: Tool | ServerTool) -> Json:
    if isinstance(tool, ServerTool):
        return tool.definition
    wire: Json = {"name": tool.name}
    if tool.description:
        wire["description"] = tool.description
    wire["input_schema"] = tool.parameters
    if tool.extras:
        merge_extras(wire, tool.extras, f"tool {tool.name!r}: extras")
    return with_cache(wire, tool.cache)


def _reasoning(reasoning: Reasoning) -> Json:
    if reasoning.budget_tokens:
        return {"thinking": {"type": "enabled", "budget_tokens": reasoning.budget_tokens}}
    if reasoning.effort == "none":
        return {"thinking": {"type": "disabled"}}
    return {"thinking": {"type": "adaptive"}, "output_config": {"effort": reasoning.effort}}


def _ask_for_output(request: Request, body: Json) -> None:
    output = request.output
    if output and output.strategy == "native":
        format = {"type": "json_schema", "schema": output.schema}
        body.setdefault("output_config", {})["format"] = format
    elif output and output.strategy == "tool":
        body["tools"] = [
            _tool(Tool(name=OUTPUT_TOOL, description=_ANSWER, parameters=output.schema))
        ]
        body["tool_choice"] = {"type": "tool", "name": OUTPUT_TOOL}


def _check_cache_hints(body: Json) -> None:
    lists = [turn["content"] for turn in body["messages"]]
    lists += [[body], body.get("system"), body.get("tools")]
    hints = len(
        [p for parts in lists if type(parts) is list for p in parts if "cache_control" in p]
    )
    if hints > _MAX_CACHE_HINTS:
        raise InvalidRequestError(
            f"there are {hints} cache hints, and Anthropic takes {_MAX_CACHE_HINTS}; "
            "for a growing conversation, use prompt_cache=True in place of a hint on each turn"
        )
