"""A Python function, read as a tool: its parameters' schema, and a way to call it from JSON."""

import copy
import functools
import inspect
import re
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from .._util.json import PARSER_DEPTH, Json
from .blocks import ToolCall
from .errors import InvalidRequestError
from .limits import Limits
from .record import describe
from .schema import Schema
from .wire import dumps

_ANY_DEPTH = Limits(max_schema_depth=PARSER_DEPTH)  # the provider has applied its own limit
_SECTION = re.compile(
    r"^(?:(?:Args|Arguments|Parameters|Returns|Raises|Yields)(?::|\n-+)$|:(?:param|return|raise))",
    re.MULTILINE,
)
_PARAMETER_STYLES = (  # Sphinx, NumPy, Google; each captures the text and its continuation lines
    r"^:param (?:[^:\n]+ )?{name}:(.*(?:\n +\S.*)*)",
    r"^{name}(?: ?:.*)?((?:\n +\S.*)+)",
    r"^(?P<indent> +){name}(?: \(.*?\))?:(.*(?:\n(?P=indent) +\S.*)*)",
)


class _WithoutFieldTitles(GenerateJsonSchema):
    """Titles repeat the names, and every token of a tool is paid for on every call."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        target = _documented(function)
        named = function if hasattr(function, "__name__") else target
        self.name: str = getattr(named, "__name__", type(named).__name__)
        doc = inspect.getdoc(named) or ""
        self.description = _SECTION.split(doc, maxsplit=1)[0].strip()
        # What a partial has bound is its author's choice, not the model's.
        bound: Json = {}
        if isinstance(function, functools.partial):
            bound = function.keywords
            # Made anew, since update_wrapper would point inspect past the bound arguments.
            function = functools.partial(function.func, *function.args, **bound)
        self._parameters = [
            p for p in inspect.signature(function).parameters.values() if p.name not in bound
        ]
        try:
            hints = typing.get_type_hints(_annotated(function), include_extras=True)
            self._injected = _injected(hints)
            fields: dict[str, Any] = {
                _field_name(p): self._field(p, hints.get(p.name, Any), doc)
                for p in self._parameters
                if p.name not in self._injected
            }
            self._model = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            self.schema = self._model.model_json_schema(schema_generator=_WithoutFieldTitles)
        except (NameError, PydanticUserError) as error:
            reason = str(error).splitlines()[0]
            raise InvalidRequestError(f"can't make a tool of {self.name}: {reason}") from None
        del self.schema["title"]

    def bind(self, arguments: Json, supplied: Json) -> Callable[[], Any]:
        try:
            values = self._model.model_validate_json(dumps(arguments, "arguments"))
        except ValidationError as error:
            raise ValueError(describe(error, arguments, "$")) from None
        positional, named = [], {}
        for p in self._parameters:
            kind = self._injected.get(p.name)
            value = supplied[kind] if kind else _argument(p, values)
            if p.kind is p.POSITIONAL_ONLY:
                positional.append(value)
            else:
                named[p.name] = value
        return functools.partial(self.function, *positional, **named)

    def _field(self, parameter: inspect.Parameter, hint: Any, doc: str) -> tuple[Any, Any]:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise InvalidRequestError(
                f"can't make a tool of {self.name}: a model can't fill {parameter}; name each one"
            )
        described: Json = {"description": text} if (text := _describe(parameter.name, doc)) else {}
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
        scope = getattr(_annotated(function), "__globals__", {})
        self._injected = _injected(
            {name: _resolve(p.annotation, scope) for name, p in self._parameters.items()}
        )

    def bind(self, arguments: Json, supplied: Json) -> Callable[[], Any]:
        Schema(self.schema, "parameters", _ANY_DEPTH).check(arguments)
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


def _resolve(annotation: Any, scope: Json) -> Any:
    """Evaluate a string annotation. None if it names a type imported only for type checkers."""
    holder = types.SimpleNamespace(__annotations__={"hint": annotation})
    try:
        return typing.get_type_hints(holder, scope, include_extras=True)["hint"]
    except NameError:
        return None


def _injected(hints: Json) -> dict[str, str]:
    """The parameters that the library fills, each with what it gets: "request" or "call"."""
    from .request import Request  # which imports tools, which import this module

    kinds = {"request": Request, "call": ToolCall}
    return {
        name: kind
        for name, hint in hints.items()
        for kind, cls in kinds.items()
        if name != "return" and _holds(hint, cls)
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


def _describe(name: str, doc: str) -> str | None:
    section = _SECTION.search(doc)
    for style in _PARAMETER_STYLES if section else ():
        assert section is not None
        if match := re.search(style.format(name=name), doc[section.start() :], re.MULTILINE):
            return " ".join(match.groups()[-1].split())
    return None
