"""Structured output on Claude: which strategies work, and which schemas."""

from ...._records.request import Request
from ...._records.response import Strategy
from ...._records.tools import Tool
from ...._util.json import Json
from ..._capabilities import Capabilities
from ..dialect import Dialect, is_plain_pattern
from ..rules import inputs_of
from .models import claude_model
from .thinking import thinking_mode

OUTPUT_TOOL = "structured_output"
"""The synthetic tool whose input is the answer, under the `tool` strategy."""

_FORMATS = {
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "uri", "ipv4", "ipv6", "uuid"),
}

DIALECT = Dialect(
    keywords=frozenset(
        {"type", "properties", "required", "additionalProperties", "items", "const"}
        | {"anyOf", "allOf", "$ref", "$defs", "definitions", "title", "description", "default"}
    ),
    conditions={
        "minItems": lambda count: count in (0, 1),
        "format": lambda name: name in _FORMATS,
        "pattern": is_plain_pattern,
        "enum": lambda values: not any(isinstance(value, dict | list) for value in values),
    },
    recursion=False,
    max_unions=16,
    max_optional=24,
)


def capabilities(model: str) -> Capabilities:
    claude = claude_model(model)
    if claude is None:
        return Capabilities()
    return Capabilities(
        native_structured_output=claude.has_native_output,
        forced_tool_choice=claude.takes_forced_tools,
    )


def strategies(request: Request) -> list[Strategy]:
    can = request.provider.capabilities
    has_tools = request.tools or request.tool_choice == "none" or "tools" in request.config.extras
    usable: dict[Strategy, bool] = {
        "native": can.native_structured_output and not _asks_for_citations(request),
        "tool": can.forced_tool_choice and not has_tools and thinking_mode(request) != "enabled",
        "prompt": True,
    }
    return [strategy for strategy, works in usable.items() if works]


def is_coerced(request: Request) -> bool:
    """Whether the answer comes as the input of a forced call to `OUTPUT_TOOL`."""
    return request.output is not None and request.output.strategy == "tool"


def output_tool(schema: Json) -> Tool:
    description = "Give your final answer by calling this tool."
    return Tool(name=OUTPUT_TOOL, description=description, parameters=schema)


def _asks_for_citations(request: Request) -> bool:
    """Citations split the text into blocks, so the service refuses them beside native output."""
    for _, message in inputs_of(request.messages):
        for block in message.blocks:
            if block.type == "document" and block.citations:
                return True
            setting = block.data.get("citations") if block.type == "opaque" else None
            if isinstance(setting, dict) and setting.get("enabled"):  # such as a search result's
                return True
    return False
