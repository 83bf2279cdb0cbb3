"""Whether a JSON Schema is itself valid, and in which draft."""

from collections.abc import Callable, Iterator
from typing import Any

from .._util.json import Json
from .patterns import check_pattern

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
DEFINITIONS = ("$defs", "definitions")
SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas", *DEFINITIONS}
_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_SINGLES = {"items", "additionalProperties", "propertyNames", "not", "contains"}
_SINGLES |= {"if", "then", "else", "additionalItems", "unevaluatedItems", "unevaluatedProperties"}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_COMMON_DRAFTS = (
    "https://json-schema.org/draft/2020-12/schema",
    "http://json-schema.org/draft-07/schema#",
)


def _is_names(value: Any) -> bool:
    strings = type(value) is list and all(type(name) is str for name in value)
    return strings and len(set(value)) == len(value)


def _is_types(value: Any) -> bool:
    return value in TYPES or (_is_names(value) and bool(value) and set(value) <= set(TYPES))


def _is_schema(value: Any) -> bool:
    return type(value) in (dict, bool)


_PLAIN: dict[str, Callable[[Any], object]] = {
    "type": _is_types,
    "required": _is_names,
    "multipleOf": lambda value: type(value) in (int, float) and value > 0,
    "$schema": lambda value: value in _COMMON_DRAFTS,
    **dict.fromkeys(("default", "const", "nullable", "discriminator"), lambda value: True),
    **dict.fromkeys(
        ("title", "description", "format", "pattern", "$ref"), lambda v: type(v) is str
    ),
    **dict.fromkeys(("enum", "examples"), lambda value: type(value) is list),
    **dict.fromkeys(("uniqueItems", "deprecated", "readOnly"), lambda value: type(value) is bool),
    **dict.fromkeys((*_BOUNDS, *_BOUNDS.values()), lambda value: type(value) in (int, float)),
    **dict.fromkeys(_COUNTS, lambda value: type(value) is int and value >= 0),
    **dict.fromkeys(_SINGLES, _is_schema),
    **dict.fromkeys(_LISTS, lambda v: type(v) is list and v and all(map(_is_schema, v))),
    **dict.fromkeys(SCHEMA_MAPS, lambda v: type(v) is dict and all(map(_is_schema, v.values()))),
}


def nodes(schema: Any) -> Iterator[Json]:
    """The schema and every schema within it. Values of the wrong shape are passed over.

    A node may be changed before its children are read.
    """
    pending = [schema]
    while pending:
        node = pending.pop()
        if type(node) is dict:
            yield node
            pending += children(node)


def children(node: Json) -> list[Any]:
    """The values that stand where a node's own subschemas belong."""
    found: list[Any] = []
    for keyword, value in node.items():
        if keyword in SCHEMA_MAPS:
            found += value.values() if type(value) is dict else ()
        elif keyword in _LISTS or keyword in _SINGLES:
            found += value if type(value) is list else [value]
    return found


def modernise(schema: Json) -> None:
    """Rewrite, in place, the OpenAPI 3.0 and draft 4 forms that schema generators still emit."""
    if "/draft-04/" in str(schema.get("$schema")):  # which refuses the rewritten bounds
        schema["$schema"] = _COMMON_DRAFTS[1]
    for node in nodes(schema):
        upgrade_bounds(node)
        if node.get("nullable") is True:
            _allow_null(node)


def upgrade_bounds(node: Json) -> bool:
    """Rewrite, in place, draft 4's boolean exclusive bounds as numbers. True if it had any."""
    flags = [flag for flag in _BOUNDS if type(node.get(flag)) is bool]
    for flag in flags:
        if node.pop(flag) and _BOUNDS[flag] in node:
            node[flag] = node.pop(_BOUNDS[flag])
    return bool(flags)


def _allow_null(node: Json) -> None:
    kind = node.get("type")
    if type(kind) in (str, list):
        kinds = kind if type(kind) is list else [kind]
        node["type"] = kinds if "null" in kinds else [*kinds, "null"]
    if type(node.get("enum")) is list and None not in node["enum"]:
        node["enum"].append(None)
    combined = ("$ref", "allOf", "anyOf", "oneOf", "const")
    if rules := {key: node.pop(key) for key in combined if key in node}:
        node["anyOf"] = [rules, {"type": "null"}]


def check_well_formed(schema: Json) -> None:
    """Raise a ValueError that says what is wrong with a modernised schema, if anything is."""
    if not is_plain(schema):
        draft_of(schema)
    for node in nodes(schema):
        for pattern in (node.get("pattern"), *node.get("patternProperties", ())):
            if pattern is not None:
                check_pattern(pattern)


def is_plain(schema: Json) -> bool:
    """Whether a schema has only common keywords, rightly used, so that it is valid in any draft.

    The metaschema takes a millisecond for each schema, which stalls a call with hundreds of tools.
    """
    for node in nodes(schema):
        if not all(_PLAIN[k](v) if k in _PLAIN else k.startswith("x-") for k, v in node.items()):
            return False
        if "$ref" in node:
            section, _, name = node["$ref"].removeprefix("#/").partition("/")
            local = node["$ref"].startswith(("#/$defs/", "#/definitions/"))
            defined = schema.get(section) if local and not set(name) & set("/~%") else None
            if node["$ref"] != "#" and name not in (defined or ()):
                return False
    return True


def draft_of(schema: Json) -> Any:
    """jsonschema's validator class for a schema. Raises a ValueError if the schema isn't valid."""
    # Imported late: it takes longer than all the rest, and many programs never need it.
    from jsonschema import Draft201909Validator, Draft202012Validator, SchemaError, validators

    if not isinstance(schema.get("$schema", ""), str):
        raise ValueError("$schema must be a string")
    declared: Any = validators.validator_for(schema, default=Draft202012Validator)
    if is_plain(schema):
        return declared
    errors = []
    # Many generators write a tuple as a list under `items`, which 2019-09 was the last to allow.
    drafts: list[Any] = [declared, Draft201909Validator]
    for draft in drafts:
        try:
            draft.check_schema(schema, format_checker=None)  # its regex check knows only `re`
        except SchemaError as error:
            errors.append(error)
        except RecursionError:
            raise ValueError("it is nested too deeply to be checked") from None
        else:
            _check_references(schema)
            return draft
    check_type_names(schema)
    raise ValueError(f"it isn't valid JSON Schema at {errors[0].json_path}: {errors[0].message}")


def check_type_names(schema: Json) -> None:
    """Name the cause where a schema was written for Gemini, whose own types are in capitals."""
    for node in nodes(schema):
        kind = node.get("type")
        if isinstance(kind, str) and kind not in TYPES and kind.lower() in TYPES:
            raise ValueError(
                f'it has "type": "{kind}", but JSON Schema\'s type names are in lower case; '
                f'write "{kind.lower()}", and likewise for the other types'
            )


def _check_references(schema: Json) -> None:
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT201909, DRAFT202012

    def check(resource: Any, resolver: Any) -> None:
        for keyword in ("$ref", "$dynamicRef"):
            if isinstance(resource.contents, dict) and (target := resource.contents.get(keyword)):
                try:
                    resolver.lookup(target)
                except Unresolvable:
                    raise ValueError(
                        f"{keyword} {target!r} isn't in the schema itself, and references are "
                        "never fetched; put the definition under $defs"
                    ) from None
        for child in resource.subresources():
            check(child, resolver.in_subresource(child))

    if any(type(node.get("items")) is list for node in nodes(schema)):
        root = DRAFT201909.create_resource(schema)
    else:
        root = Resource.from_contents(schema, default_specification=DRAFT202012)
    check(root, Registry().resolver_with_root(root))
