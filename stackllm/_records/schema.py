"""Checking schemas, and values against them."""

from __future__ import annotations

import hashlib
import json
import typing
from collections.abc import AsyncIterator, Hashable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError

from .._schema.cache import CACHE
from .._schema.corrections import corrected
from .._schema.json_checker import JsonChecker
from .._schema.problems import printable, raise_problems
from .._schema.python_types import (
    DescribedSchema,
    add_descriptions,
    annotated_texts,
    support_typed_dicts,
)
from .._schema.well_formed import check_type_names
from .._util.json import Json, loads
from .answer import WRAPPER_KEY, UnwrappingSink, answer_in, is_json, unwrap, wrap
from .errors import InvalidRequestError, StructuredOutputError
from .limits import Limits
from .wire import dumps

if TYPE_CHECKING:
    from .events import Sink
    from .request import Request
    from .response import Response

SchemaLike = Any
"""A JSON Schema dict, or any type that pydantic can validate."""

_DEFAULT_LIMITS = Limits.model_construct()
_WHY = {
    "length": "it was cut off, so raise max_tokens",
    "content_filter": "the model refused",
    "error": "the provider reported an error",
}


class Schema:
    """A checked JSON Schema, from a dict that describes an object or from any type.

    Raises `InvalidRequestError`, naming `where`, if it is neither. No `$ref` is ever fetched.
    """

    def __init__(
        self, source: SchemaLike, where: str = "schema", limits: Limits | None = None
    ) -> None:
        self._limits = limits or _DEFAULT_LIMITS
        self._checker: TypeAdapter[Any] | JsonChecker
        depth = self._limits.max_schema_depth
        try:
            if isinstance(source, Mapping):
                data = dumps(source if type(source) is dict else dict(source), where)
                self._checker, self._data, self._is_object = _from_json(data, depth)
            else:
                self._checker, self._data, self._is_object = _from_type(source, depth)
        except (ValueError, PydanticUserError, PydanticUndefinedAnnotation) as error:
            raise InvalidRequestError(f"{where}: {error}") from None

    def json(self) -> Json:
        """The schema as a new dict."""
        schema: Json = loads(self._data)
        return schema

    def as_object(self) -> Json:
        """The schema to send to a model: itself, or `{"value": ...}` if it isn't an object's."""
        return self.json() if self._is_object else wrap(self.json())

    def parse(self, text: str | bytes) -> Any:
        """The dict or instance that `text` holds, or a ValueError that says what is wrong."""
        value = self._load(text)
        if isinstance(self._checker, JsonChecker):
            self._checker.check(value)
            return value
        try:
            return self._checker.validate_json(text)
        except ValidationError as error:
            raise_problems(error, value)

    def check(self, value: Any) -> None:
        """Raise a ValueError that says what is wrong with a JSON value, if anything is."""
        if isinstance(self._checker, JsonChecker):
            _check_numbers(value)
            self._checker.check(value)
        else:
            self.parse(dumps(value, "value"))

    def read(self, response: Response) -> Response:
        """`response` with its answer validated into `parsed`, and unwrapped in its text.

        A turn that calls tools or is paused is returned as it is. Raises `StructuredOutputError`.
        """
        if response.message.tool_calls or response.paused:
            return response  # the answer is still to come
        try:
            if response.finish_reason in ("content_filter", "error"):
                raise ValueError("whatever it wrote isn't an answer")
            return self._read(response, answer_in(response))
        except ValueError as error:
            why = _WHY.get(response.finish_reason)
            raise StructuredOutputError(
                f"{why}; {error}" if why else str(error),
                response=response,
                response_schema=self.json(),
            ) from error

    @asynccontextmanager
    async def unwrapping(self, sink: Sink | None) -> AsyncIterator[Sink | None]:
        """A sink for one reply that passes its events to `sink`, with the text unwrapped."""
        if sink is None or self._is_object:
            yield sink
        else:
            yield (unwrapper := UnwrappingSink(sink))
            await unwrapper.flush()

    def _read(self, response: Response, text: str) -> Response:
        if self._is_object:
            return response.replace(parsed=self.parse(text))
        value = self._load(text)
        if not isinstance(value, dict) or value.keys() != {WRAPPER_KEY}:
            # A layer's own answer has no wrapper, and a server may have ignored the schema.
            if response.finish_reason == "length" and type(value) in (int, float):
                raise ValueError("the number may be incomplete")
            return response.replace(parsed=self.parse(text))
        try:
            parsed = self.parse(text[text.index(":") + 1 : text.rindex("}")])
        except ValueError:
            with suppress(ValueError):  # the answer's own only field may have the wrapper's name
                return response.replace(parsed=self.parse(text))
            raise
        return response.replace(parsed=parsed, message=unwrap(response.message))

    def _load(self, text: str | bytes) -> Any:
        try:
            value = loads(text, self._limits.max_json_depth)
        except ValueError as error:
            raise ValueError(f"it isn't valid JSON: {error}") from None
        _check_numbers(value)
        return value


def parse_schema(schema: object) -> SchemaLike | None:
    """A call's `response_schema`. An instance or a list, given in place of a type, is refused."""
    if schema is None:
        return None
    is_form = typing.get_origin(schema) or type(schema).__module__.startswith("typing")
    if isinstance(schema, Mapping | type) or is_form:
        return schema
    raise InvalidRequestError(
        "response_schema must be a JSON Schema dict, or a type such as a pydantic class or "
        f"list[Item], not {type(schema).__name__}"
    )


def with_parsed(request: Request, response: Response) -> Response:
    """Fill in `parsed` where a layer outside `StructuredOutput` has answered by itself.

    A reply that isn't JSON, such as a guardrail's apology, is left as it is.
    """
    if response.output_strategy or response.parsed is not None or response.finish_reason != "stop":
        return response
    with suppress(ValueError):
        if is_json(answer_in(response)):
            limits = request.provider.limits
            return Schema(request.response_schema, "response_schema", limits).read(response)
    return response


def tool_schema(parameters: Json, where: str, limits: Limits | None) -> Schema:
    """A tool's arguments are always an object, so its schema need not say so. Many don't."""
    try:
        schema = corrected(parameters, where)
    except ValueError as error:
        raise InvalidRequestError(str(error)) from None
    return Schema({"type": "object"} | schema, where, limits)


def check_tool_schemas(tools: bytes, max_depth: int) -> None:
    """Refuse any bad schema in a JSON list of `{"parameters": ...}`. A server tool is `{}`."""

    def check() -> bool:
        limits = Limits(max_schema_depth=max_depth)
        for index, tool in enumerate(json.loads(tools)):
            if tool:
                tool_schema(tool["parameters"], f"tools[{index}].parameters", limits)
        return True

    # Every turn of a conversation has the same tools. A digest keeps a large set out of the cache.
    CACHE.get((hashlib.sha256(tools).digest(), max_depth), check, lambda _: 0)


def _from_json(data: bytes, max_depth: int) -> tuple[JsonChecker, bytes, bool]:
    def build() -> tuple[JsonChecker, bytes, bool]:
        schema = loads(data, max_depth, "max_schema_depth")
        rooted = _with_object_root(schema)
        if rooted.get("type") != "object":
            check_type_names(schema)
            raise ValueError('its root must have "type": "object"; wrap other values in a property')
        sent = data if rooted is schema else dumps(rooted, "schema")
        return JsonChecker(schema), sent, True

    # The key is the schema's bytes, because a dict can change.
    return CACHE.get(("json", data, max_depth), build, lambda _: len(data))


def _from_type(source: Any, max_depth: int) -> tuple[TypeAdapter[Any], bytes, bool]:
    def build() -> tuple[TypeAdapter[Any], bytes, bool]:
        support_typed_dicts(source)
        adapter: TypeAdapter[Any] = TypeAdapter(source)
        schema = _with_object_root(adapter.json_schema(schema_generator=DescribedSchema))
        add_descriptions(schema, list(annotated_texts(source)))
        data = dumps(schema, getattr(source, "__name__", "schema"))
        loads(data, max_depth, "max_schema_depth")
        return adapter, data, schema.get("type") == "object"

    # `A | B` equals `B | A`, but their schemas differ in order, which steers generation.
    key: Hashable = (source, None if isinstance(source, type) else repr(source), max_depth)
    try:
        hash(key)
    except TypeError:  # Annotated may hold anything
        return build()
    # A class and its validator take far more memory than its JSON suggests.
    return CACHE.get(key, build, lambda built: 4096 + len(built[1]))


def _with_object_root(schema: Json) -> Json:
    """Say at the root that it is an object, where a schema only implies that or refers to one."""
    if "type" in schema:
        return schema
    *section, name = str(schema.get("$ref")).split("/")
    if section in (["#", "$defs"], ["#", "definitions"]):  # a recursive class, or a named zod type
        defined = schema.get(section[1])
        target = defined.get(name) if isinstance(defined, dict) else None
        if isinstance(target, dict) and target.get("type") == "object":
            return target | {key: value for key, value in schema.items() if key != "$ref"}
    return {"type": "object"} | schema if "properties" in schema else schema


def _check_numbers(value: Any) -> None:
    """A number such as 1e999 is valid JSON, and parses as infinity."""
    try:
        dumps(value, "$")
    except InvalidRequestError as error:
        raise ValueError(printable(str(error))) from None
