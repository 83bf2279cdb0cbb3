"""Our request as a Responses body."""

import itertools
import re
from dataclasses import replace

from ..._records.errors import InvalidRequestError
from ..._records.media_types import MIB
from ..._records.messages import Message
from ..._records.request import Request
from ..._records.tools import NamedTool, ServerTool, Tool
from ..._schema.repair import OPENAI_TOOL_SCHEMAS
from ..._util.json import Json
from .._families import family_of
from .._mapping.dialect import DIALECT, named_schema
from .._mapping.extras import merge_config_extras, merge_extras
from .._mapping.history import history, is_hosted
from .._mapping.media import ANY_SOURCE, MediaRules, check_media
from .._mapping.rules import refuse_citations
from ._input import encode_input

_CALL_ID = re.compile(r"[\x21-\x7e]{1,64}")
_ABSENT = ("stop_sequences", "seed", "frequency_penalty", "presence_penalty")
_CIPHERTEXT = "reasoning.encrypted_content"
_MIN_OUTPUT_TOKENS = 16
_ANY_SERVER = MediaRules(
    {"image": ANY_SOURCE, "document": ANY_SOURCE},
    {"document": (r"(?!audio/|video/)", "PDF, text or an office format")},
    files="openai",
)
_HOSTED = replace(_ANY_SERVER, max_bytes=50 * MIB)
_COUNTED = (
    *("model", "input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "text"),
    *("reasoning", "truncation", "conversation", "previous_response_id"),
)


def check(request: Request) -> None:
    config = request.config
    for name in _ABSENT:
        if getattr(config, name) not in (None, ()):
            raise InvalidRequestError(
                f"the Responses API has no {name}; leave it unset, or use OpenAI (Chat Completions)"
            )
    if config.reasoning and config.reasoning.budget_tokens:
        raise InvalidRequestError(
            "the Responses API has no budget_tokens; give an effort, such as reasoning='high'"
        )
    refuse_citations(request)
    check_media(request, _HOSTED if is_hosted(request) else _ANY_SERVER)


def encode(request: Request) -> Json:
    # Checked here because count_tokens also runs check(), with a stand-in for max_tokens.
    most = request.config.max_tokens
    if most is not None and most < _MIN_OUTPUT_TOKENS and is_hosted(request):
        raise InvalidRequestError(
            f"max_tokens is {most}, but the Responses API takes no fewer than {_MIN_OUTPUT_TOKENS}"
        )
    return _body(request)


def encode_count(request: Request) -> tuple[str, Json]:
    return "/responses/input_tokens", {k: v for k, v in _body(request).items() if k in _COUNTED}


def _body(request: Request) -> Json:
    config, model = request.config, request.provider.model
    body: Json = {"model": model}
    system, turns = _split_system(history(request, _CALL_ID), in_place=is_hosted(request))
    if system:
        body["instructions"] = "\n\n".join(message.text for message in system)
    body["input"] = encode_input(turns)
    if request.tools:
        body["tools"] = [_tool(tool) for tool in request.tools]
    if isinstance(choice := request.tool_choice, NamedTool):
        body["tool_choice"] = _forced(request, choice.name)
    elif choice and (request.tools or "tools" in config.extras or is_hosted(request)):
        # xAI and vLLM refuse a choice when there are no tools.
        body["tool_choice"] = choice
    settings = {
        "max_output_tokens": config.max_tokens,
        "temperature": config.temperature,
        "top_p": config.top_p,
    }
    body |= {name: value for name, value in settings.items() if value is not None}
    if config.reasoning:
        body["reasoning"] = {"effort": config.reasoning.effort}
    if request.output and request.output.strategy == "native":
        body["text"] = {"format": {"type": "json_schema", **named_schema(request.output.schema)}}
    if family_of(request).reasons:
        body["include"] = [_CIPHERTEXT]
    body["stream"] = request.on_event is not None
    # `include` is a list that extras add to, as they do to other formats' stop sequences.
    merge_config_extras(body, config.extras, stop_key="include", nested=("reasoning", "text"))
    if config.reasoning and config.reasoning.effort != "none":
        body["reasoning"].setdefault("summary", "auto")  # without it, thinking has no text
    body.setdefault("store", False)
    return body


def _split_system(
    messages: list[Message], *, in_place: bool
) -> tuple[list[Message], list[Message]]:
    """The messages for `instructions`, and those for `input`.

    OpenAI takes a later system message in its place, which keeps the prompt cache. The chat
    templates of compatible servers take one only, at the start.
    """
    if in_place:
        opening = list(itertools.takewhile(lambda message: message.role == "system", messages))
        return opening, messages[len(opening) :]
    return [m for m in messages if m.role == "system"], [m for m in messages if m.role != "system"]


def _tool(tool: Tool | ServerTool) -> Json:
    if isinstance(tool, ServerTool):
        return tool.definition
    wire: Json = {"type": "function", "name": tool.name}
    if tool.description:
        wire["description"] = tool.description
    schema, strict = OPENAI_TOOL_SCHEMAS.repair(tool.parameters), tool.extras.get("strict")
    wire["parameters"] = DIALECT.for_strict_tool(tool.name, schema) if strict else schema
    merge_extras(wire, tool.extras, f"tool {tool.name!r}: extras")
    wire.setdefault("strict", False)  # left out, the service makes every optional field required
    return wire


def _forced(request: Request, name: str) -> Json:
    tool = next(tool for tool in request.tools if tool.name == name)
    kind = tool.definition.get("type") if isinstance(tool, ServerTool) else "function"
    return {"type": kind, "name": name}
