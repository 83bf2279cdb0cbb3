"""Fitting a JSON Schema to the subset that a vendor's constrained decoding takes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..._records.errors import InvalidRequestError
from ..._records.wire import dumps
from ..._schema.well_formed import DEFINITIONS, children, nodes
from ..._util.json import Json

_MAPS = ("properties", *DEFINITIONS)
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = ("items", "additionalProperties")
_TYPED_BY = ("type", "$ref", "anyOf", "allOf", "enum", "const")
_STRUCTURE = {
    *(*_MAPS, *_LISTS, *_SINGLES),
    *("patternProperties", "propertyNames", "$dynamicRef", "$id", "$anchor"),
}
_NOT_WORTH_DESCRIBING = ("$schema", "$comment", "discriminator", "readOnly", "writeOnly")
_PHRASES = {
    "minimum": "At least {}.",
    "maximum": "At most {}.",
    "exclusiveMinimum": "More than {}.",
    "exclusiveMaximum": "Less than {}.",
    "multipleOf": "A multiple of {}.",
    "minLength": "At least {} characters.",
    "maxLength": "At most {} characters.",
    "minItems": "At least {} items.",
    "maxItems": "At most {} items.",
    "default": "Defaults to {}.",
    "pattern": "Matches the regular expression {}.",
}


class _MeaningLostError(Exception):
    pass


@dataclass(frozen=True)
class Dialect:
    keywords: frozenset[str]
    """The keywords that the vendor takes. Others move to the description, and are checked here."""
    conditions: Mapping[str, Callable[[Any], bool]] = field(default_factory=dict)
    """Keywords that are taken for some values only."""
    closed: bool = True
    """Objects must list their properties, and every value must have a type."""
    all_required: bool = False
    recursion: bool = True
    max_unions: int | None = None
    """The most properties that may have several types, counting each use of a definition."""
    max_optional: int | None = None
    """The most properties that may be optional, counted in the same way."""

    def adapt(self, schema: Json) -> Json | None:
        """A copy in this dialect, or None if the dialect can't say what the schema means."""
        if not self.recursion and _is_recursive(schema):
            return None
        try:
            adapted = self._adapt(schema)
        except _MeaningLostError:
            return None
        limits = ((self.max_unions, _union_properties), (self.max_optional, _optional_properties))
        fits = all(most is None or _total(adapted, count) <= most for most, count in limits)
        return adapted if fits else None

    def for_strict_tool(self, name: str, schema: Json) -> Json:
        """The schema of a tool marked `strict`: adapted, if any of its objects is left open."""
        if not any(self._is_open(node) for node in nodes(schema)):
            return schema
        if (adapted := self.adapt(schema)) is None:
            raise InvalidRequestError(
                f"tool {name!r} is marked strict, but the service can't enforce its schema, which "
                "may have a map, a value of any type, or too many optional parameters; "
                "remove 'strict' from its extras"
            )
        return adapted

    def takes(self, keyword: str, value: Any) -> bool:
        if keyword in self.conditions:
            return self.conditions[keyword](value)
        return keyword in self.keywords

    def _is_open(self, schema: Json) -> bool:
        has_optional = self.all_required and _optional_properties(schema) > 0
        return is_object(schema) and (
            schema.get("additionalProperties") is not False or has_optional
        )

    def _adapt(self, schema: Any) -> Json:
        if not isinstance(schema, dict):
            raise _MeaningLostError
        result: Json = {}
        notes = []
        for key, value in self._with_equivalent_keywords(schema).items():
            if not self.takes(key, value):
                if key in _STRUCTURE:
                    raise _MeaningLostError
                if key not in _NOT_WORTH_DESCRIBING:
                    notes.append(_note(key, value))
            elif key in _MAPS:
                result[key] = {name: self._adapt(child) for name, child in value.items()}
            elif key in _LISTS:
                result[key] = [self._adapt(child) for child in value]
            elif key in _SINGLES and not isinstance(value, bool):
                result[key] = self._adapt(value)
            else:
                result[key] = value
        if notes:
            result["description"] = " ".join([result.get("description", ""), *notes]).strip()
        if self.closed:
            self._close(result)
        if "$ref" in result and len(result) > 1:  # a reference may have no siblings
            if "anyOf" in result or "type" in result:
                raise _MeaningLostError
            result["anyOf"] = [{"$ref": result.pop("$ref")}]
        return result

    def _with_equivalent_keywords(self, schema: Json) -> Json:
        schema = dict(schema)
        if "oneOf" in schema and "oneOf" not in self.keywords and "anyOf" not in schema:
            schema["anyOf"] = schema.pop("oneOf")
        if "const" in schema and "const" not in self.keywords:
            schema["enum"] = [schema.pop("const")]
        return schema

    def _close(self, schema: Json) -> None:
        if not any(key in schema for key in _TYPED_BY) or {"anyOf", "type"} <= schema.keys():
            raise _MeaningLostError
        if is_object(schema):
            # With additionalProperties false, an object that lists no properties could only be {}.
            if schema.setdefault("additionalProperties", "properties" not in schema) is not False:
                raise _MeaningLostError
            if self.all_required:
                schema["required"] = list(schema.setdefault("properties", {}))


def is_object(schema: Json) -> bool:
    kind = schema.get("type")
    return "object" in (kind if isinstance(kind, list) else [kind])


def is_plain_pattern(pattern: str) -> bool:
    """Constrained decoders take no lookaround, backreference or word boundary."""
    return not re.search(r"\(\?<?[=!]|\\[1-9bB]", pattern)


def _note(keyword: str, value: Any) -> str:
    shown = value if isinstance(value, str) else dumps(value, keyword).decode()
    return _PHRASES[keyword].format(shown) if keyword in _PHRASES else f"{keyword}: {shown}."


def _union_properties(schema: Json) -> int:
    properties = schema.get("properties", {}).values()
    return sum("anyOf" in each or isinstance(each.get("type"), list) for each in properties)


def _optional_properties(schema: Json) -> int:
    return len(schema.get("properties", {}).keys() - set(schema.get("required", ())))


def _total(schema: Json, count: Callable[[Json], int]) -> int:
    """The sum of `count` over the schema's nodes, as if each reference were written out."""
    targets, totals = _targets(schema), dict[str, int]()

    def total_of(target: str) -> int:
        if target not in totals:
            totals[target] = 0  # ends a cycle
            used = {k: v for k, v in targets.get(target, {}).items() if k not in DEFINITIONS}
            totals[target] = sum(
                count(node) + (total_of(node["$ref"]) if "$ref" in node else 0)
                for node in nodes(used)
            )
        return totals[target]

    return total_of("#")


def _targets(schema: Json) -> dict[str, Any]:
    """The schema and its top-level definitions and properties, by the `$ref` that names each."""
    return {"#": schema} | {
        f"#/{key}/{name}": child for key in _MAPS for name, child in schema.get(key, {}).items()
    }


def _is_recursive(schema: Json) -> bool:
    """Whether the schema has a cycle. A `$ref` into the middle of a definition counts as one."""
    uses = {
        target: {node["$ref"] for node in nodes(child) if "$ref" in node}
        for target, child in _targets(schema).items()
    }
    # A topological sort: whatever is left unsorted is part of a cycle, or refers to one.
    acyclic: set[str] = set()
    while leaves := {target for target, used in uses.items() if used <= acyclic} - acyclic:
        acyclic |= leaves
    return len(acyclic) < len(uses)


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
    properties = sum(len(node.get("properties", ())) for node in nodes(schema))
    return (
        "anyOf" not in schema
        and properties <= _MAX_PROPERTIES
        and all(map(_is_strict, nodes(schema)))
        and _levels(schema) <= _MAX_LEVELS
    )


def _levels(schema: Json) -> int:
    """The most objects around any of the schema's subschemas."""
    inner = [_levels(child) for child in children(schema) if type(child) is dict]
    return max(inner) + is_object(schema) if inner else 0


def _is_strict(node: Json) -> bool:
    if not all(key in _ALSO_STRICT or DIALECT.takes(key, value) for key, value in node.items()):
        return False
    if "$ref" in node:
        return len(node) == 1
    if is_object(node):
        everything_required = set(node.get("required", ())) == set(node.get("properties", ()))
        return everything_required and node.get("additionalProperties") is False
    return "anyOf" in node or ("type" in node and (node["type"] != "array" or "items" in node))
