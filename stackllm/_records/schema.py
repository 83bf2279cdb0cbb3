"""Checking schemas, and values against them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from .._util.json import Json, loads
from .errors import InvalidRequestError
from .limits import Limits
from .record import describe
from .wire import dumps

if TYPE_CHECKING:
    from jsonschema.protocols import Validator


class Schema:
    """A checked JSON Schema for an object, from a dict or from a class that pydantic can validate.

    Raises `InvalidRequestError`, naming `where`, if it is neither. No `$ref` is ever fetched.
    """

    def __init__(
        self,
        source: Mapping[str, Any] | type[Any],
        where: str = "schema",
        limits: Limits | None = None,
    ) -> None:
        self._limits = limits or Limits()
        self._checker: TypeAdapter[Any] | Validator
        try:
            if isinstance(source, type):
                cls: Any = source  # mypy doubts that a class is hashable
                self._checker, self._data = _from_class(cls, self._limits.max_schema_depth)
            else:
                self._data = dumps(source if type(source) is dict else dict(source), where)
                self._checker = _from_json(self._data, self._limits.max_schema_depth)
        except (ValueError, PydanticUserError) as error:
            raise InvalidRequestError(f"{where}: {error}") from None

    def json(self) -> Json:
        """The schema as a new dict."""
        schema: Json = loads(self._data)
        return schema

    def parse(self, text: str | bytes) -> Any:
        """The dict or instance that `text` holds, or a ValueError that says what is wrong."""
        try:
            value = loads(text, self._limits.max_json_depth)
        except ValueError as error:
            raise ValueError(f"it isn't valid JSON: {error}") from None
        _check_numbers(value)
        if not isinstance(self._checker, TypeAdapter):
            self.check(value)
            return value
        try:
            return self._checker.validate_json(text)
        except ValidationError as error:
            raise ValueError(describe(error, value, "$")) from error

    def check(self, value: Any) -> None:
        """Raise a ValueError that says what is wrong with a JSON value, if anything is."""
        if isinstance(self._checker, TypeAdapter):
            self.parse(dumps(value, "value"))
            return
        _check_numbers(value)
        try:
            errors = list(self._checker.iter_errors(value))
        except RecursionError:
            raise ValueError("it is nested too deeply, or the schema refers to itself") from None
        if errors:
            problems = (f"{error.json_path}: {error.message[:300]}" for error in errors[:5])
            raise ValueError("; ".join(problems)) from errors[0]


@lru_cache(maxsize=256)
def _from_class(cls: Any, max_depth: int) -> tuple[TypeAdapter[Any], bytes]:
    adapter = TypeAdapter(cls)
    schema = adapter.json_schema()
    if "$ref" in schema:  # a recursive class; vendors want an object at the root
        schema = schema["$defs"][schema.pop("$ref").rpartition("/")[2]] | schema
    data = dumps(schema, cls.__name__)
    _read(data, max_depth)
    return adapter, data


# Checking a schema takes a millisecond. The key is its bytes, because a dict can change.
@lru_cache(maxsize=1024)
def _from_json(data: bytes, max_depth: int) -> Validator:
    # Imported late: it takes longer than all the rest, and many programs never need it.
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry, Resource
    from referencing.jsonschema import DRAFT202012

    schema = _read(data, max_depth)
    if not isinstance(schema.get("$schema", ""), str):
        raise ValueError("$schema must be a string")
    cls = validators.validator_for(schema, default=Draft202012Validator)
    try:
        cls.check_schema(schema)
    except SchemaError as error:
        raise ValueError(
            f"it isn't valid JSON Schema at {error.json_path}: {error.message}"
        ) from None
    except RecursionError:
        raise ValueError("it is nested too deeply to be checked") from None
    registry: Registry[Any] = Registry()  # unlike jsonschema's default, it fetches nothing
    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    _check_references(root, registry.resolver_with_root(root))
    exact = validators.extend(cls, {"multipleOf": _multiple_of})  # type: ignore[no-untyped-call]
    validator: Validator = exact(schema, registry=registry)
    return validator


def _check_numbers(value: Any) -> None:
    """A number such as 1e999 is valid JSON, and parses as infinity."""
    try:
        dumps(value, "$")
    except InvalidRequestError as error:
        raise ValueError(str(error)) from None


def _multiple_of(validator: Validator, step: float, value: Any, schema: Json) -> Iterator[Any]:
    """In decimal, as the numbers were written: in floats, 19.99 is no multiple of 0.01."""
    from fractions import Fraction

    from jsonschema import ValidationError

    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _read(data: bytes, max_depth: int) -> Json:
    schema: Json = loads(data, max_depth, "max_schema_depth")
    if schema.get("type") != "object":
        raise ValueError('its root must have "type": "object"; wrap other values in a property')
    return schema


def _check_references(resource: Any, resolver: Any) -> None:
    from referencing.exceptions import Unresolvable

    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(resource.contents, dict) and (target := resource.contents.get(keyword)):
            try:
                resolver.lookup(target)
            except Unresolvable:
                raise ValueError(
                    f"{keyword} {target!r} isn't in the schema itself, and references are never "
                    "fetched; put the definition under $defs"
                ) from None
    for child in resource.subresources():
        _check_references(child, resolver.in_subresource(child))
