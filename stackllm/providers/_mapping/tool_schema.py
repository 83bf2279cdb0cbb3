"""Repairing tool schemas, as MCP servers, zod and pydantic write them, for a stricter service.

A rule that the service can't take moves to the description, and calls are still validated against
the original.
"""

import copy
import itertools
import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from ..._records.wire import dumps
from ..._util.json import Json
from .schema_root import COMBINATORS, flatten_root, resolve

_DEFINITIONS = ("$defs", "definitions")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
_SCHEMA_HOLDERS = (
    *(*COMBINATORS, "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "contains", "additionalProperties"),
    "propertyNames",
)
_EXCLUSIVE_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}


class ToolSchemaRules(NamedTuple):
    """What a service demands beyond what they all do: draft 2020-12, and a plain object as root."""

    refused_at_root: tuple[str, ...] = ()
    """Keywords other than `anyOf`, `oneOf`, `allOf` and `$ref`, which no root may have."""
    explicit_members: bool = False
    """The root must have `properties`, and every array must have `items`."""
    named_references: bool = False
    """A `$ref` must name a definition. zod also points at properties."""

    def repair(self, schema: Json) -> Json:
        """The schema as the service takes it: `schema` itself if it needs no change."""
        return _repaired(dumps(schema, "parameters"), self) or schema


OPENAI_TOOL_SCHEMAS = ToolSchemaRules(("not", "enum", "const"), explicit_members=True)


# Every turn of a conversation has the same tools. The key is their bytes, since a dict can change.
@lru_cache(maxsize=1024)
def _repaired(data: bytes, rules: ToolSchemaRules) -> Json | None:
    """None if the schema needs no repair."""
    original, schema = json.loads(data), json.loads(data)
    if not rules.named_references and _repair(schema, rules) == original:
        return None
    # A repair moves subschemas, which would break the references that point at them by position.
    schema = _repair(_with_named_references(json.loads(data)), rules)
    return None if schema == original else schema


def _repair(schema: Json, rules: ToolSchemaRules) -> Json:
    upgraded = [_upgrade(node) for node in _nodes(schema)]
    if any(upgraded):
        schema.pop("$schema", None)  # it names the older draft
    schema = flatten_root(schema, rules.refused_at_root)
    if rules.explicit_members:
        schema.setdefault("properties", {})
        for node in _nodes(schema):
            if "array" in _listed(node.get("type")):
                node.setdefault("items", {})
    return schema


def _upgrade(node: Json) -> bool:
    """Rewrite, in place, the forms of drafts 4 and 7 that 2020-12 forbids. True if it had any."""
    changed = isinstance(node.get("items"), list)
    if changed:
        node["prefixItems"] = node.pop("items")
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    for exclusive, inclusive in _EXCLUSIVE_BOUNDS.items():
        if isinstance(node.get(exclusive), bool):
            changed = True
            if node.pop(exclusive) and inclusive in node:
                node[exclusive] = node.pop(inclusive)
    return changed


def _with_named_references(schema: Json) -> Json:
    """Point each positional `$ref`, in place, at a copy of its target under `$defs`."""
    users = [node for node in _nodes(schema) if _is_positional(node.get("$ref"))]
    targets = {node["$ref"]: resolve(schema, node["$ref"]) for node in users}
    taken = schema.get("$defs", {})
    free = (name for n in itertools.count(1) if (name := f"Shared{n}") not in taken)
    names = {pointer: next(free) for pointer, target in targets.items() if target is not None}
    for node in users:
        if node["$ref"] in names:
            node["$ref"] = f"#/$defs/{names[node['$ref']]}"
    if names:
        schema["$defs"] = taken | {name: copy.deepcopy(targets[p]) for p, name in names.items()}
    return schema


def _is_positional(reference: object) -> bool:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return False
    steps = reference.split("/")[1:]
    return len(steps) != 2 or steps[0] not in _DEFINITIONS


def _nodes(schema: Any) -> Iterator[Json]:
    """The schema and every schema within it. A node may be changed before its children are read."""
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword in _SCHEMA_MAPS:
        if isinstance(children := schema.get(keyword), dict):
            for child in children.values():
                yield from _nodes(child)
    for keyword in _SCHEMA_HOLDERS:
        for child in _listed(schema.get(keyword)):
            yield from _nodes(child)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
