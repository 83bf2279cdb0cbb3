"""Correcting the mistakes that MCP servers make in tool schemas, where the meaning is clear.

A service that checks schemas refuses the whole request for one of them, and the caller can't edit
a schema that another program wrote.
"""

import copy
from typing import Any

from .._util.json import Json, loads, serialise
from .cache import CACHE
from .well_formed import DEFINITIONS, SCHEMA_MAPS, TYPES, nodes

_NEVER_NULL = (
    *("type", "required", "enum", "items", "additionalProperties", "anyOf", "oneOf", "allOf"),
    *("title", "description", "examples", "format", "pattern", "minimum", "maximum"),
    *("minLength", "maxLength", "minItems", "maxItems", *SCHEMA_MAPS),
)


def corrected(schema: Json, where: str = "parameters") -> Json:
    """`schema` itself if it has no such mistake, or else a corrected copy, which is shared."""
    data = serialise(schema, where)

    def correct() -> list[Json]:
        try:
            result = loads(data)
        except ValueError:  # nested too deeply, which the check of the schema reports
            return []
        _correct(result)
        return [] if result == loads(data) else [result]

    found = CACHE.get(("corrected", data), correct, lambda _: len(data))
    return found[0] if found else schema


def _correct(schema: Json) -> None:
    for node in nodes(schema):
        _correct_empty_values(node)
        _correct_type(node)
        _correct_required(node)
        if not isinstance(examples := node.get("examples", []), list):
            node["examples"] = [examples]
    if schema.get("type") in (["object"], ["object", "null"], ["null", "object"]):
        schema["type"] = "object"  # as arguments always are
    _hoist_definitions(schema)


def _correct_empty_values(node: Json) -> None:
    """Go writes an unset field as null, and PHP writes an empty map as a list."""
    for keyword in _NEVER_NULL:
        if keyword in node and node[keyword] is None:
            del node[keyword]
    for keyword in SCHEMA_MAPS:
        if node.get(keyword) == []:
            node[keyword] = {}


def _correct_type(node: Json) -> None:
    """Draft 3 has the type `any`, and Gemini's own schemas write types in capitals."""
    kind = node.get("type")
    if kind == "any":
        del node["type"]
    elif isinstance(kind, str) and kind.lower() in TYPES:
        node["type"] = kind.lower()


def _correct_required(node: Json) -> None:
    """Draft 3 marks each property with `required: true`. The parent is visited before it."""
    listed = node.get("required", [])
    if isinstance(listed, bool):
        del node["required"]
        listed = []
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
        return
    properties = _mapping(node.get("properties"))
    marked = [name for name, each in properties.items() if _mapping(each).get("required") is True]
    if listed or marked:
        node["required"] = list(dict.fromkeys([*listed, *marked]))


def _hoist_definitions(schema: Json) -> None:
    """A model's schema that is pasted in as a property still refers to the root's definitions."""
    everywhere = list(nodes(schema))
    if any("$id" in node for node in everywhere[1:]):  # which gives a reference another root
        return
    references = {node["$ref"] for node in everywhere if isinstance(node.get("$ref"), str)}
    for section in DEFINITIONS:
        found: dict[str, list[Any]] = {}
        for node in everywhere:
            for name, definition in _mapping(node.get(section)).items():
                found.setdefault(name, []).append(definition)
        for name, (first, *others) in found.items():
            if f"#/{section}/{name}" in references and all(each == first for each in others):
                _mapping(schema.setdefault(section, {})).setdefault(name, copy.deepcopy(first))


def _mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
