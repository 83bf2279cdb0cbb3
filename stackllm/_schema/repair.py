"""Repairing tool schemas, as MCP servers, zod and pydantic write them, for a stricter service.

A rule that the service can't take moves to the description, and calls are still validated against
the original.
"""

import copy
import itertools
import json
from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from .._util.json import Json, serialise
from .corrections import corrected
from .well_formed import DEFINITIONS, nodes, upgrade_bounds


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
        return _repaired(serialise(schema, "parameters"), self) or schema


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


COMBINATORS = ("allOf", "anyOf", "oneOf")
_HOW_MANY = {"anyOf": "at least one", "oneOf": "exactly one"}


def flatten_root(schema: Json, also_refused: Collection[str] = ()) -> Json:
    """A schema of type object, with every property that any branch of the root has.

    The rules that it can no longer express are in its description.
    """
    root = _Flattener(schema).flatten(schema)
    for keyword in also_refused:
        if keyword in root:
            _describe(root, f"The arguments must also match: {_text({keyword: root.pop(keyword)})}")
    root["type"] = "object"
    return root


def resolve(schema: Json, reference: str) -> Any:
    """What a local JSON pointer such as `#/$defs/Item` leads to, or None."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    node: Any = schema
    try:
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return node


class _Flattener:
    def __init__(self, document: Json) -> None:
        self._document = document
        self._flattened: dict[str, Json] = {"#": {}}
        """By reference. An entry is empty while it is being worked out, which ends a cycle."""

    def flatten(self, schema: Any) -> Json:
        if not isinstance(schema, dict):
            return {}
        flat = {k: v for k, v in schema.items() if k != "$ref" and k not in COMBINATORS}
        if "$ref" in schema:
            _intersect(flat, self._target(schema["$ref"]))
        for part in schema.get("allOf", ()):
            _intersect(flat, self.flatten(part))
        for keyword in _HOW_MANY:
            # Arguments are always an object, so a branch such as {"type": "null"} can't apply.
            branches = [b for b in map(self.flatten, schema.get(keyword, ())) if _may_be_object(b)]
            if branches:
                _intersect(flat, _unite(branches, _HOW_MANY[keyword]))
        return flat

    def _target(self, reference: str) -> Json:
        if reference not in self._flattened:
            self._flattened[reference] = {}
            self._flattened[reference] = self.flatten(resolve(self._document, reference))
        return self._flattened[reference]


def _intersect(schema: Json, part: Json) -> None:
    """Add to `schema` a part that the arguments must match as well."""
    for keyword, value in part.items():
        known: Any = schema.setdefault(keyword, value)
        if known == value:
            continue
        if keyword == "properties":
            shared = [name for name in value if known.get(name, value[name]) != value[name]]
            schema[keyword] = known | value | {n: _both(known[n], value[n]) for n in shared}
        elif keyword == "required":
            schema[keyword] = list(dict.fromkeys([*known, *value]))
        elif keyword == "description":
            _describe(schema, value)


def _both(first: Any, second: Any) -> Any:
    plain = isinstance(first, dict) and isinstance(second, dict)
    if plain and all(second.get(keyword, value) == value for keyword, value in first.items()):
        return first | second
    return {"allOf": [first, second]}


def _unite(branches: list[Json], how_many: str) -> Json:
    """One object with all the branches' properties. It requires only what they all require."""
    if len(branches) == 1:
        return branches[0]
    variants: dict[str, list[Any]] = {}
    for branch in branches:
        for name, variant in branch.get("properties", {}).items():
            if variant not in variants.setdefault(name, []):
                variants[name].append(variant)
    united: Json = {}
    if variants:
        united["properties"] = {
            n: v[0] if len(v) == 1 else {"anyOf": v} for n, v in variants.items()
        }
    first, *others = (branch.get("required", []) for branch in branches)
    if required := [name for name in first if all(name in other for other in others)]:
        united["required"] = required
    outlines = [_outline(branch, variants) for branch in branches]
    _describe(united, f"The arguments must match {how_many} of these: {_text(outlines)}")
    return united


def _outline(branch: Json, variants: dict[str, list[Any]]) -> Json:
    """A branch, without the property definitions that the united object repeats exactly."""
    if "properties" not in branch:
        return branch
    own: Json = {n: v if len(variants[n]) > 1 else {} for n, v in branch["properties"].items()}
    return branch | {"properties": own}


def _may_be_object(schema: Json) -> bool:
    return "object" in _listed(schema.get("type", "object"))


def _describe(schema: Json, sentence: str) -> None:
    schema["description"] = f"{schema.get('description', '')}\n\n{sentence}".strip()


def _text(value: object) -> str:
    return serialise(value, "parameters").decode()
