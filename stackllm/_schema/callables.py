"""Reading a callable's parameters, annotations and docstring, through partials and decorators."""

import functools
import inspect
import types
import typing
from collections.abc import Callable
from typing import Any

from .._util.json import Json


def open_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters less those that a partial has bound, which aren't the model's to choose."""
    bound: Json = {}
    if isinstance(function, functools.partial):
        bound = function.keywords
        # Made anew, since update_wrapper would point inspect past the bound arguments.
        function = functools.partial(function.func, *function.args, **bound)
    return [p for p in inspect.signature(function).parameters.values() if p.name not in bound]


def hint_of(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """One evaluated annotation. The others, and the return type, needn't exist at run time."""
    if parameter.annotation is parameter.empty:
        return Any
    holder = types.SimpleNamespace(__annotations__={"hint": parameter.annotation})
    scope = getattr(_annotated(function), "__globals__", {})
    return typing.get_type_hints(holder, scope, include_extras=True)["hint"]


def docstring_of(function: Any) -> str:
    """A callable object is described by its class and by its `__call__` together."""
    method = type(function).__call__
    docs = [inspect.getdoc(function), inspect.isfunction(method) and method.__doc__]
    return "\n\n".join(dict.fromkeys(inspect.cleandoc(doc) for doc in docs if doc))


def unwrapped(function: Callable[..., Any]) -> Any:
    """The function inside any partials and decorators."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return function


def _annotated(function: Callable[..., Any]) -> Any:
    """The routine that holds a callable's annotations."""
    target = unwrapped(function)
    return target if inspect.isroutine(target) else type(target).__call__


def parameter_names(function: Callable[..., Any]) -> set[str]:
    """The names that a keyword can't give to `**kwargs`: its own, and those a partial has bound."""
    bound = function.keywords if isinstance(function, functools.partial) else {}
    parameters = inspect.signature(unwrapped(function)).parameters.values()
    return {*bound, *(p.name for p in parameters if p.kind is not p.VAR_KEYWORD)}
