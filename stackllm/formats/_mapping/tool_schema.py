"""Repairing tool schemas, as MCP servers, zod and pydantic write them, for a stricter service.

A rule that the service can't take moves to the description, and calls are still validated against
the original.
"""

import copy
import itertools
import json
from functools import lru_cache
from typing import Any, NamedTuple

from ..._records.wire import dumps
from ..._schema.corrections import corrected
from ..._schema.well_formed import DEFINITIONS, nodes, upgrade_bounds
from ..._util.json import Json
from .schema_root import flatten_root, resolve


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
    original = json.loads(data)
    valid = corrected(original)
    if not rules.named_references and _repair(copy.deepcopy(valid), rules) == original:
        return None
    # A repair moves subschemas, which would break the references that point at them by position.
    schema = _repair(_with_named_references(copy.deepcopy(valid)), rules)
    return None if schema == original else schema


def _repair(schema: Json, rules: ToolSchemaRules) -> Json:
    upgraded = [_upgrade(node) for node in nodes(schema)]
    if any(upgraded):
        schema.pop("$schema", None)  # it names the older draft
    schema = flatten_root(schema, rules.refused_at_root)
    if rules.explicit_members:
        schema.setdefault("properties", {})
        for node in nodes(schema):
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
    return upgrade_bounds(node) or changed


def _with_named_references(schema: Json) -> Json:
    """Point each positional `$ref`, in place, at a copy of its target under `$defs`."""
    users = [node for node in nodes(schema) if _is_positional(node.get("$ref"))]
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
    return len(steps) != 2 or steps[0] not in DEFINITIONS


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
