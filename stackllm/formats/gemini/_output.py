"""Structured output on Gemini: which strategies work, and which schemas."""

from ..._records.request import Request
from ..._records.response import Strategy
from .._capabilities import Capabilities
from .._mapping.dialect import Dialect
from ._models import is_before_gemini_3, is_early_gemma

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


def capabilities(model: str) -> Capabilities:
    return Capabilities(native_structured_output=not is_early_gemma(model))


def strategies(request: Request) -> tuple[Strategy, ...]:
    provider = request.provider
    forces_a_call = request.tool_choice not in (None, "auto", "none")
    conflicts = forces_a_call or (request.tools and is_before_gemini_3(provider.model))
    native = provider.capabilities.native_structured_output and not conflicts
    return ("native", "prompt") if native else ("prompt",)
