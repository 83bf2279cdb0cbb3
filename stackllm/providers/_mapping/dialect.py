"""Fitting a JSON Schema to the subset that a vendor's constrained decoding takes."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..._records.wire import dumps
from ..._util.json import Json

_MAPS = ("properties", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = ("items", "additionalProperties")
_TYPED_BY = ("type", "$ref", "anyOf", "allOf", "enum", "const")
_STRUCTURE = {
    *(*_MAPS, *_LISTS, *_SINGLES),
    *("patternProperties", "propertyNames", "$dynamicRef", "$id", "$anchor"),
}
_UNSPOKEN = ("$schema", "$comment", "discriminator", "readOnly", "writeOnly")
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
    """Taken as they are. Other limits move to the description, and are enforced locally."""
    conditions: Mapping[str, Callable[[Any], bool]] = field(default_factory=dict)
    """Keywords that are taken for some values only."""
    closed: bool = True
    """Objects must list their properties, and every value must have a type."""
    all_required: bool = False
    recursion: bool = True

    def adapt(self, schema: Json) -> Json | None:
        """A copy in this dialect, or None if the dialect can't say what the schema means."""
        if not self.recursion and _is_recursive(schema):
            return None
        try:
            return self._adapt(schema)
        except _MeaningLostError:
            return None

    def takes(self, keyword: str, value: Any) -> bool:
        if keyword in self.conditions:
            return self.conditions[keyword](value)
        return keyword in self.keywords

    def _adapt(self, schema: Any) -> Json:
        if not isinstance(schema, dict):
            raise _MeaningLostError
        result: Json = {}
        notes = []
        for key, value in self._respell(schema).items():
            if not self.takes(key, value):
                if key in _STRUCTURE:
                    raise _MeaningLostError
                if key not in _UNSPOKEN:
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

    def _respell(self, schema: Json) -> Json:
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
            # Closed, a map could only ever be {}.
            if schema.setdefault("additionalProperties", "properties" not in schema) is not False:
                raise _MeaningLostError
            if self.all_required:
                schema["required"] = list(schema.setdefault("properties", {}))


def is_object(schema: Json) -> bool:
    kind = schema.get("type")
    return "object" in (kind if isinstance(kind, list) else [kind])


def subschemas(schema: Any, depth: int = 0) -> Iterator[tuple[Json, int]]:
    """The schema and all those inside it, each with the number of objects around it."""
    if isinstance(schema, dict):
        yield schema, depth
        children = [child for key in _MAPS for child in schema.get(key, {}).values()]
        children += [child for key in _LISTS for child in schema.get(key, ())]
        for child in (*children, *map(schema.get, _SINGLES)):
            yield from subschemas(child, depth + is_object(schema))


def is_plain_pattern(pattern: str) -> bool:
    """Constrained decoders take no lookaround, backreference or word boundary."""
    return not re.search(r"\(\?<?[=!]|\\[1-9bB]", pattern)


def _note(keyword: str, value: Any) -> str:
    shown = value if isinstance(value, str) else dumps(value, keyword).decode()
    return _PHRASES[keyword].format(shown) if keyword in _PHRASES else f"{keyword}: {shown}."


def _is_recursive(schema: Json) -> bool:
    """Whether it refers to itself, or may: by a path that leads to no whole definition."""
    targets = {"#": schema} | {
        f"#/{key}/{name}": child for key in _MAPS for name, child in schema.get(key, {}).items()
    }
    uses = {
        target: {node["$ref"] for node, _ in subschemas(child) if "$ref" in node}
        for target, child in targets.items()
    }
    # Peel off whatever refers only to what is already peeled. A cycle is what remains.
    peeled: set[str] = set()
    while leaves := {target for target, used in uses.items() if used <= peeled} - peeled:
        peeled |= leaves
    return len(peeled) < len(uses)
