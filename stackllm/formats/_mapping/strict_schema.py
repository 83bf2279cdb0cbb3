"""Structured output in OpenAI's formats: strict, wherever the schema allows it."""

import re

from ..._util.json import Json
from .dialect import Dialect, is_object, is_plain_pattern, subschemas

_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_MAX_PROPERTIES = 5000
_MAX_LEVELS = 10

DIALECT = Dialect(
    keywords=frozenset(
        {"type", "properties", "required", "additionalProperties", "items", "enum", "const"}
        | {"anyOf", "$ref", "$defs", "definitions", "title", "description"}
        | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
        | {"minItems", "maxItems"}
    ),
    conditions={"format": lambda name: name in _FORMATS, "pattern": is_plain_pattern},
    all_required=True,
)
_ALSO_STRICT = {"$schema", "minLength", "maxLength"}


def named_schema(schema: Json) -> Json:
    """The `name`, `schema` and `strict` fields that ask for an answer in this schema."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", schema.get("title") or "response")[:64]
    return {"name": name, "schema": schema, "strict": _allows_strict(schema)}


def _allows_strict(schema: Json) -> bool:
    nodes = list(subschemas(schema))
    properties = sum(len(node.get("properties", ())) for node, _ in nodes)
    return (
        "anyOf" not in schema
        and properties <= _MAX_PROPERTIES
        and all(depth <= _MAX_LEVELS and _is_strict(node) for node, depth in nodes)
    )


def _is_strict(node: Json) -> bool:
    if not all(key in _ALSO_STRICT or DIALECT.takes(key, value) for key, value in node.items()):
        return False
    if "$ref" in node:
        return len(node) == 1
    if is_object(node):
        everything_required = set(node.get("required", ())) == set(node.get("properties", ()))
        return everything_required and node.get("additionalProperties") is False
    return "anyOf" in node or ("type" in node and (node["type"] != "array" or "items" in node))
