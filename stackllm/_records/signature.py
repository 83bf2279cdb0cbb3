"""A Python function, read as a tool: its parameters' schema, and a way to call it from JSON."""

import contextlib
import copy
import functools
import inspect
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo

from .._util.json import PARSER_DEPTH, Json
from .blocks import ToolCall
from .docstring import split_docstring
from .errors import InvalidRequestError
from .limits import Limits
from .schema import tool_schema
from .validation.problems import raise_problems
from .validation.python_types import (
    DescribedSchema,
    add_descriptions,
    support_typed_dicts,
)
from .wire import dumps

# The provider has applied its own limit by the time that a tool is run.
_ANY_DEPTH = Limits.model_construct(max_schema_depth=PARSER_DEPTH)


class _WithoutFieldTitles(DescribedSchema):
    """Titles repeat the names, and every token of a tool is paid for on every call."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    """A function whose annotations describe its arguments, and convert them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        named = function if hasattr(function, "__name__") else _documented(function)
        self.name: str = getattr(named, "__name__", type(named).__name__)
        self._parameters = _open_parameters(function)
        every_name = inspect.signature(_documented(function)).parameters
        self.description, described = split_docstring(_docstring(named), every_name)
        try:
            hints = {p.name: _hint(p, function) for p in self._parameters}
            self._injected = _injected(hints)
            fields: dict[str, Any] = {
                _field_name(p): self._field(p, hints[p.name], described.get(p.name))
                for p in self._parameters
                if p.name not in self._injected
            }
            self._model = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            self.schema = self._model.model_json_schema(schema_generator=_WithoutFieldTitles)
        except (NameError, PydanticUserError) as error:
            reason = str(error).splitlines()[0]
            raise InvalidRequestError(f"can't make a tool of {self.name}: {reason}") from None
        del self.schema["title"]
        for p in self._parameters:
            if p.name not in self._injected:
                texts = [*_field_texts(p, hints[p.name]), described.get(p.name, "")]
                add_descriptions(self.schema["properties"][p.name], texts)

    def bind(self, arguments: Json, supplied: Json) -> Callable[[], Any]:
        values = self._convert(arguments)
        positional, named = [], {}
        for p in self._parameters:
            kind = self._injected.get(p.name)
            value = supplied[kind] if kind else _argument(p, values)
            if p.kind is p.POSITIONAL_ONLY:
                positional.append(value)
            else:
                named[p.name] = value
        return functools.partial(self.function, *positional, **named)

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
        return values

    def _field(self, parameter: inspect.Parameter, hint: Any, text: str | None) -> tuple[Any, Any]:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise InvalidRequestError(
                f"can't make a tool of {self.name}: a model can't fill {parameter}; name each "
                "parameter, or give the schema yourself with Tool.from_schema"
            )
        support_typed_dicts(hint)
        described: Json = {"description": text} if text else {}
        default = ... if parameter.default is parameter.empty else parameter.default
        return Annotated[hint, Field(alias=parameter.name, **described)], default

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
                hints[name] = _hint(parameter, function)
        self._injected = _injected(hints)

    def converts(self, arguments: Json) -> bool:
        return False

    def bind(self, arguments: Json, supplied: Json) -> Callable[[], Any]:
        tool_schema(self.schema, "parameters", _ANY_DEPTH).check(arguments)
        positional, named = [], copy.deepcopy(arguments)  # the history holds the original
        for name, kind in self._injected.items():
            if self._parameters[name].kind is inspect.Parameter.POSITIONAL_ONLY:
                positional.append(supplied[kind])
            else:
                named[name] = supplied[kind]
        return functools.partial(self.function, *positional, **named)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SchemaSignature) and other.function == self.function

    def __reduce__(self) -> tuple[Any, ...]:
        return SchemaSignature, (self.function, self.schema)


def _open_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters less those that a partial has bound, which aren't the model's to choose."""
    bound: Json = {}
    if isinstance(function, functools.partial):
        bound = function.keywords
        # Made anew, since update_wrapper would point inspect past the bound arguments.
        function = functools.partial(function.func, *function.args, **bound)
    return [p for p in inspect.signature(function).parameters.values() if p.name not in bound]


def _hint(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """One evaluated annotation. The others, and the return type, needn't exist at run time."""
    if parameter.annotation is parameter.empty:
        return Any
    holder = types.SimpleNamespace(__annotations__={"hint": parameter.annotation})
    scope = getattr(_annotated(function), "__globals__", {})
    return typing.get_type_hints(holder, scope, include_extras=True)["hint"]


def _docstring(function: Any) -> str:
    """A callable object is described by its class and by its `__call__` together."""
    method = type(function).__call__
    docs = [inspect.getdoc(function), inspect.isfunction(method) and method.__doc__]
    return "\n\n".join(dict.fromkeys(inspect.cleandoc(doc) for doc in docs if doc))


def _field_texts(parameter: inspect.Parameter, hint: Any) -> list[str]:
    """The descriptions in a parameter's `Field`s. pydantic keeps only the last that it meets."""
    notes = (*getattr(hint, "__metadata__", ()), parameter.default)
    return [note.description for note in notes if isinstance(note, FieldInfo) and note.description]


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


def _annotated(function: Callable[..., Any]) -> Any:
    """The routine that holds a callable's annotations."""
    target = _documented(function)
    return target if inspect.isroutine(target) else type(target).__call__


def _field_name(parameter: inspect.Parameter) -> str:
    """pydantic reserves some names (`schema`, `_private`), so the real one is the field's alias."""
    return f"p_{parameter.name}"


def _argument(parameter: inspect.Parameter, values: BaseModel) -> Any:
    """The function's own default where the model gave nothing: pydantic's would be a copy."""
    name = _field_name(parameter)
    plain = parameter.default is not parameter.empty and not isinstance(
        parameter.default, FieldInfo
    )
    return (
        parameter.default
        if plain and name not in values.model_fields_set
        else getattr(values, name)
    )


def _holds(hint: Any, cls: type) -> bool:
    """Whether a hint is `cls`, optional or annotated or not."""
    wraps = typing.get_origin(hint) in (Annotated, typing.Union, types.UnionType)
    return hint is cls or (wraps and any(_holds(inner, cls) for inner in typing.get_args(hint)))


def _documented(function: Callable[..., Any]) -> Any:
    """The function inside any partials and decorators."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return function
