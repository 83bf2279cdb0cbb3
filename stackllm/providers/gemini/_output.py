"""Structured output on Gemini: which strategies work, and which schemas."""

import re

from ..._records.request import Request
from ..._records.response import Strategy
from .._mapping.dialect import Dialect

_NO_JSON_BESIDE_TOOLS = re.compile(r"gemini-[12]\b")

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


def strategies(request: Request) -> tuple[Strategy, ...]:
    provider = request.provider
    conflicts = request.tools and _NO_JSON_BESIDE_TOOLS.search(provider.model)
    native = provider.capabilities.native_structured_output and not conflicts
    return ("native", "prompt") if native else ("prompt",)
