"""Structured output on the Messages API: which strategies work, and which schemas."""

import re
from collections.abc import Mapping

from ..._records.request import Request
from ..._records.response import Strategy
from .._capabilities import Capabilities
from .._mapping.dialect import Dialect, is_plain_pattern

OUTPUT_TOOL = "structured_output"
"""The synthetic tool whose input is the answer, under the `tool` strategy."""

_BEFORE_NATIVE_OUTPUT = re.compile(r"claude-(instant|v?2|3|(opus|sonnet)-4(-[01]\b|-2025|@|$))")
_REFUSES_FORCED_TOOLS = re.compile(
    r"claude-(fable|mythos|(opus|sonnet|haiku)-(5[-.][5-9]\b|[6-9]\b))"
)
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
)


def capabilities(model: str) -> Capabilities:
    return Capabilities(
        native_structured_output=not _BEFORE_NATIVE_OUTPUT.search(model),
        forced_tool_choice=not _REFUSES_FORCED_TOOLS.search(model),
    )


def strategies(request: Request) -> list[Strategy]:
    can = request.provider.capabilities
    has_tools = request.tools or request.tool_choice == "none" or "tools" in request.config.extras
    usable: dict[Strategy, bool] = {
        "native": can.native_structured_output,
        "tool": can.forced_tool_choice and not has_tools and not _has_thinking_budget(request),
        "prompt": True,
    }
    return [strategy for strategy, works in usable.items() if works]


def is_coerced(request: Request) -> bool:
    return request.output is not None and request.output.strategy == "tool"


def _has_thinking_budget(request: Request) -> bool:
    reasoning, extra = request.config.reasoning, request.config.extras.get("thinking")
    if reasoning and reasoning.budget_tokens:
        return True
    return isinstance(extra, Mapping) and extra.get("type") == "enabled"
