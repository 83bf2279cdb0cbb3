"""Checking JSON values against a JSON Schema, with jsonschema's slow keywords replaced."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any

from .._util.json import Json
from .patterns import matcher
from .problems import MAX_PROBLEMS, printable
from .well_formed import check_well_formed, draft_of, modernise, nodes

_Verdicts = dict[Hashable, list[tuple[str, tuple[Any, ...]]]]
_VERDICTS: ContextVar[_Verdicts] = ContextVar("verdicts")
"""During one check: the problems found so far, as messages and paths, by reference and value."""


class JsonChecker:
    """Takes ownership of `schema`. Raises a ValueError if that isn't valid."""

    def __init__(self, schema: Json) -> None:
        modernise(schema)
        check_well_formed(schema)
        self._schema = schema

    def check(self, value: Any) -> None:
        """Raise a ValueError that says what is wrong with `value`, if anything is."""
        token = _VERDICTS.set({})
        try:
            errors = list(islice(self._validator.iter_errors(value), MAX_PROBLEMS))
        except RecursionError:
            raise ValueError("it is nested too deeply, or the schema refers to itself") from None
        except re.error as error:  # unevaluatedProperties runs patternProperties through `re`
            raise ValueError(f"the schema has a pattern that can't be checked: {error}") from None
        finally:
            _VERDICTS.reset(token)
        if errors:
            problems = (f"{error.json_path}: {_shortened(error.message)}" for error in errors)
            raise ValueError(printable("; ".join(problems))) from errors[0]

    @cached_property
    def _validator(self) -> Any:
        """Built at first use, because most of a request's tools are never called."""
        from referencing import Registry

        # At a reference to a schema that names its draft, jsonschema reverts to its own keywords.
        schema = {key: value for key, value in self._schema.items() if key != "$schema"}
        # A nested $id changes what a reference means, so then its text can't be a key.
        remember = not any("$id" in node for node in nodes(schema) if node is not schema)
        cls = _extended(draft_of(self._schema), remember)
        return cls(schema, registry=Registry())  # unlike jsonschema's default, it fetches nothing


def _shortened(message: str) -> str:
    """jsonschema quotes the value first and gives the reason last, so the middle is cut."""
    return message if len(message) <= 300 else f"{message[:150]} ... {message[-150:]}"


@cache
def _extended(draft: Any, remember: bool) -> Any:
    from jsonschema import validators

    own = draft.VALIDATORS
    keywords: Json = {
        "multipleOf": _multiple_of,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": partial(_additional_properties, own["additionalProperties"]),
        "uniqueItems": _unique_items,
    }
    for name in own.keys() & {"$ref", "$dynamicRef", "$recursiveRef"} if remember else ():
        keywords[name] = partial(_remembered, own[name])
    return validators.extend(draft, keywords)  # type: ignore[no-untyped-call]


def _error(message: str, path: tuple[Any, ...] = ()) -> Any:
    from jsonschema import ValidationError

    return ValidationError(message, path=path)


def _remembered(follow: Any, validator: Any, target: str, value: Any, schema: Json) -> list[Any]:
    """Follow a reference once for each object or array.

    Each branch of a recursive union descends into the same children, which takes exponential time.
    """
    if type(value) not in (dict, list):
        return list(follow(validator, target, value, schema))
    verdicts, key = _VERDICTS.get(), (target, id(value))
    if key in verdicts:
        return [_error(*problem) for problem in verdicts[key]]  # new ones: callers extend the path
    errors = list(islice(follow(validator, target, value, schema), MAX_PROBLEMS))
    verdicts[key] = [(error.message, tuple(error.path)) for error in errors]
    return errors


def _multiple_of(validator: Any, step: float, value: Any, schema: Json) -> Iterator[Any]:
    """In decimal, as the numbers were written: in floats, 19.99 is no multiple of 0.01."""
    from fractions import Fraction

    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield _error(f"{value} is not a multiple of {step}")


def _pattern(validator: Any, pattern: str, value: Any, schema: Json) -> Iterator[Any]:
    if isinstance(value, str) and not matcher(pattern)(value):
        yield _error(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Json, value: Any, schema: Json) -> Iterator[Any]:
    for pattern, child in patterns.items() if isinstance(value, dict) else ():
        for key in filter(matcher(pattern), value):
            yield from validator.descend(value[key], child, path=key, schema_path=pattern)


def _additional_properties(check: Any, validator: Any, rule: Any, value: Any, schema: Json) -> Any:
    if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
        matched = [key for pattern in patterns for key in filter(matcher(pattern), value)]
        schema = {"properties": dict.fromkeys([*schema.get("properties", ()), *matched])}
    return check(validator, rule, value, schema)


def _unique_items(validator: Any, unique: bool, value: Any, schema: Json) -> Iterator[Any]:
    """By hashing, since jsonschema compares every pair of objects."""
    if unique and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield _error(f"{value!r} has non-unique elements")


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value  # in JSON, true isn't 1
