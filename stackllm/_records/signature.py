"""A Python function, read as a tool: its parameters' schema, and a way to call it from JSON."""

import contextlib
import copy
import functools
import inspect
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

from pydantic import BaseModel, PydanticUserError, ValidationError

from .._schema.functions import (
    argument,
    docstring_of,
    further_keywords,
    hint_of,
    model_of,
    open_parameters,
    parameter_names,
    split_docstring,
    unwrapped,
    why_unusable,
)
from .._schema.problems import raise_problems
from .._util.json import PARSER_DEPTH, Json
from .blocks import ToolCall
from .errors import InvalidRequestError
from .limits import Limits
from .schema import tool_schema
from .wire import dumps

# The provider has applied its own limit by the time that a tool is run.
_ANY_DEPTH = Limits.model_construct(max_schema_depth=PARSER_DEPTH)
_FORWARDING = [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]


class Bound(functools.partial[Any]):
    """A tool's function with the arguments of one call."""

    arguments: Json
    """The values that the function will get, defaults included, less those that we fill in."""


class Signature:
    """A function whose annotations describe its arguments, and convert them.

    `*args` is an array of that name, and `**kwargs` takes any further properties.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        named = function if hasattr(function, "__name__") else unwrapped(function)
        self.name: str = getattr(named, "__name__", type(named).__name__)
        self._parameters = open_parameters(function)
        self._reserved = parameter_names(function)
        if [p.kind for p in self._parameters] == _FORWARDING:
            self._refuse(
                "it takes only *args and **kwargs; if it is a decorator's wrapper, use "
                "functools.wraps, or else give the schema with Tool.from_schema"
            )
        every_name = inspect.signature(unwrapped(function)).parameters
        self.description, described = split_docstring(docstring_of(named), every_name)
        try:
            hints = {p.name: hint_of(p, function) for p in self._parameters}
        except NameError as error:
            self._refuse(str(error))
        self._injected = _injected(hints)
        filled = [(p, hints[p.name]) for p in self._parameters if p.name not in self._injected]
        try:
            self._model, self.schema = model_of(self.name, filled, described)
        except (NameError, PydanticUserError) as error:
            self._refuse(why_unusable(filled, error))

    def bind(self, arguments: Json, supplied: Json) -> Bound:
        values = self._convert(arguments)
        has_varargs = any(p.kind is p.VAR_POSITIONAL for p in self._parameters)
        positional: list[Any] = []
        named: Json = {}
        converted: Json = {}
        for p in self._parameters:
            if p.kind is p.VAR_KEYWORD:
                named |= further_keywords(values)
                converted |= further_keywords(values)
                continue
            kind = self._injected.get(p.name)
            value = supplied[kind] if kind else argument(p, values)
            if not kind:
                converted[p.name] = value
            if p.kind is p.VAR_POSITIONAL:
                positional += value
            elif p.kind is p.POSITIONAL_ONLY or (has_varargs and p.kind is not p.KEYWORD_ONLY):
                positional.append(value)
            else:
                named[p.name] = value
        bound = Bound(self.function, *positional, **named)
        bound.arguments = converted
        return bound

    def converts(self, arguments: Json) -> bool:
        """Whether `bind` would take these arguments."""
        try:
            self._convert(arguments)
        except Exception:  # a validator of the function's own may raise anything
            return False
        return True

    def _convert(self, arguments: Json) -> BaseModel:
        # `limit: int = None` takes None, whatever its annotation says.
        unset = {p.name for p in self._parameters if p.default is None and p.name in arguments}
        try:
            return self._validate(arguments)
        except ValidationError as error:
            given = {k: v for k, v in arguments.items() if v is not None or k not in unset}
            if len(given) == len(arguments):
                raise_problems(error, arguments)
        return self._convert(given)

    def _validate(self, arguments: Json) -> BaseModel:
        values: BaseModel = self._model.model_validate_json(dumps(arguments, "arguments"))
        # Through **kwargs, a model could otherwise replace a value that the program has bound.
        if taken := sorted(self._reserved & further_keywords(values).keys()):
            raise ValueError(f"$.{taken[0]}: this argument can't be given")
        return values

    def _refuse(self, reason: str) -> NoReturn:
        raise InvalidRequestError(f"can't make a tool of {self.name}: {reason}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Signature) and other.function == self.function

    def __reduce__(self) -> tuple[Any, ...]:
        return Signature, (self.function,)


class SchemaSignature:
    """A function whose arguments are described by a JSON Schema, and passed on as they came."""

    def __init__(self, function: Callable[..., Any], schema: Json) -> None:
        self.function, self.schema = function, schema
        try:
            self._parameters = inspect.signature(function).parameters
        except ValueError:  # a built-in may have no signature
            self._parameters = types.MappingProxyType({})
        hints = {}
        for name, parameter in self._parameters.items():
            with contextlib.suppress(NameError):  # a type imported only for type checkers
                hints[name] = hint_of(parameter, function)
        self._injected = _injected(hints)

    def converts(self, arguments: Json) -> bool:
        return False

    def bind(self, arguments: Json, supplied: Json) -> Bound:
        tool_schema(self.schema, "parameters", _ANY_DEPTH).check(arguments)
        positional, named = [], copy.deepcopy(arguments)  # the history holds the original
        for name, kind in self._injected.items():
            if self._parameters[name].kind is inspect.Parameter.POSITIONAL_ONLY:
                positional.append(supplied[kind])
            else:
                named[name] = supplied[kind]
        bound = Bound(self.function, *positional, **named)
        bound.arguments = arguments
        return bound

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SchemaSignature) and other.function == self.function

    def __reduce__(self) -> tuple[Any, ...]:
        return SchemaSignature, (self.function, self.schema)


def _injected(hints: Json) -> dict[str, str]:
    """The parameters that the library fills, each with what it gets: "request" or "call"."""
    from .request import Request  # which imports tools, which import this module

    kinds = {"request": Request, "call": ToolCall}
    return {
        name: kind
        for name, hint in hints.items()
        for kind, cls in kinds.items()
        if _holds(hint, cls)
    }


def _holds(hint: Any, cls: type) -> bool:
    """Whether a hint is `cls`, optional or annotated or not."""
    wraps = typing.get_origin(hint) in (Annotated, typing.Union, types.UnionType)
    return hint is cls or (wraps and any(_holds(inner, cls) for inner in typing.get_args(hint)))
