"""Reading a callable's parameters and docstring into a pydantic model of its arguments."""

import functools
import inspect
import re
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, Required, Unpack

import typing_extensions
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model
from pydantic.fields import FieldInfo

from .._util.json import Json
from .python_types import DescribedSchema, add_descriptions, support_typed_dicts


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


_SECTIONS = "Args|Arguments|Parameters|Returns|Raises|Yields"
_FIRST_SECTION = re.compile(
    rf"^(?:(?:{_SECTIONS})(?::|\n-+)$|:(?:param|return|raise))", re.MULTILINE
)
_HEADING = r"(?:(?:Keyword|Other) )?(?:Args|Arguments|Parameters)"
_GOOGLE_SECTION = re.compile(rf"^({_HEADING}:\n)((?:(?: +.*)?\n)*)", re.MULTILINE)
_NUMPY_SECTION = re.compile(rf"^({_HEADING}\n-+\n)((?:(?!.+\n-+\n).*\n)*)", re.MULTILINE)
# Each entry captures its text with the more deeply indented lines that continue it.
_GOOGLE_ENTRY = re.compile(
    r"^(?P<indent> +)\*{0,2}(?P<names>\w+)(?: ?\(.*?\))?:(?P<text>.*(?:\n+(?P=indent) +\S.*)*)\n",
    re.MULTILINE,
)
_NUMPY_ENTRY = re.compile(
    r"^\*{0,2}(?P<names>\w+(?:, ?\w+)*)(?: ?:.*)?(?P<text>(?:\n+ +\S.*)*)\n", re.MULTILINE
)
_SPHINX_ENTRY = re.compile(
    r"^:param (?:[^:\n]+ )?(?P<names>\w+):(?P<text>.*(?:\n+ +\S.*)*)\n", re.MULTILINE
)
_SPHINX_TYPE = re.compile(r"^:(?:type \w+|rtype):.*\n", re.MULTILINE)


def split_docstring(doc: str, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """The docstring less its entries for `parameters`, and those entries by name.

    It reads the Google, NumPy and Sphinx styles. Whatever it can't place stays in the first part,
    so that the model still sees it.
    """
    first = _FIRST_SECTION.search(doc)
    if first is None:
        return doc.strip(), {}
    described: dict[str, str] = {}

    def take(entry: re.Match[str]) -> str:
        names = re.findall(r"\w+", entry["names"])
        if any(name not in parameters or name in described for name in names):
            return entry[0]
        described.update(dict.fromkeys(names, " ".join(entry["text"].split())))
        return ""

    def without_entries(section: re.Match[str], entry: re.Pattern[str]) -> str:
        left = entry.sub(take, section[2])
        return section[1] + left if left.strip() else ""

    rest = _SPHINX_TYPE.sub("", _SPHINX_ENTRY.sub(take, doc[first.start() :] + "\n"))
    rest = _GOOGLE_SECTION.sub(lambda section: without_entries(section, _GOOGLE_ENTRY), rest)
    rest = _NUMPY_SECTION.sub(lambda section: without_entries(section, _NUMPY_ENTRY), rest)
    return f"{doc[: first.start()].strip()}\n\n{rest.strip()}".strip(), described


Parameters = Sequence[tuple[inspect.Parameter, Any]]
"""Each parameter with its evaluated annotation."""

# pydantic reserves some names (`schema`, `_private`), so a field has a prefix and an alias.
_PARAMETER, _KEYWORD = "p_", "k_"
_UNPACK: tuple[object, ...] = (Unpack, typing_extensions.Unpack)


class _WithoutFieldTitles(DescribedSchema):
    """Titles repeat the names, and every token of a tool is paid for on every call."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def model_of(
    name: str, parameters: Parameters, described: Mapping[str, str]
) -> tuple[type[BaseModel], Json]:
    """The model and its JSON Schema. `described` has the docstring's text for each parameter."""
    fields: Json = {}
    further = None
    for p, hint in parameters:
        support_typed_dicts(hint)
        if p.kind is not p.VAR_KEYWORD:
            fields[_PARAMETER + p.name] = _field(p, hint, described.get(p.name))
        elif typing.get_origin(hint) in _UNPACK:
            fields |= _unpacked_fields(*typing.get_args(hint))
        else:
            further = hint
    model = create_model(name, __base__=_base(further), **fields)
    schema = model.model_json_schema(schema_generator=_WithoutFieldTitles)
    del schema["title"]
    for p, hint in parameters:
        texts = [*_field_texts(p, hint), described.get(p.name, "")]
        add_descriptions(schema if p.kind is p.VAR_KEYWORD else schema["properties"][p.name], texts)
    return model, schema


def why_unusable(parameters: Parameters, error: Exception) -> str:
    """The reason to give when `model_of` has raised `error`, naming the parameter if it can."""
    for p, hint in parameters:
        try:
            model_of("one", [(p, hint)], {})
        except (NameError, PydanticUserError) as own:
            if getattr(own, "code", None) in ("schema-for-unknown-type", "invalid-for-json-schema"):
                return (
                    f"JSON can't describe the type of its parameter {p}; bind that with "
                    "functools.partial, or give the schema with Tool.from_schema"
                )
    return str(error).splitlines()[0]


def argument(parameter: inspect.Parameter, values: BaseModel) -> Any:
    """A parameter's value. If none was given, the function's own default: pydantic's is a copy."""
    name, default = _PARAMETER + parameter.name, parameter.default
    is_plain = default is not parameter.empty and not isinstance(default, FieldInfo)
    return default if is_plain and name not in values.model_fields_set else getattr(values, name)


def further_keywords(values: BaseModel) -> Json:
    """What was given for `**kwargs`."""
    extra = values.model_extra or {}
    unpacked = (n for n in type(values).model_fields if n.startswith(_KEYWORD))
    given = (name for name in unpacked if name in values.model_fields_set)
    return {name.removeprefix(_KEYWORD): getattr(values, name) for name in given} | extra


def _base(further: Any) -> type[BaseModel]:
    """A base class that takes further properties of this type, or none for None."""
    namespace: Json = {"model_config": ConfigDict(extra="forbid" if further is None else "allow")}
    if further is not None:
        namespace["__annotations__"] = {"__pydantic_extra__": dict[str, further]}
    return type("Arguments", (BaseModel,), namespace)


def _field(parameter: inspect.Parameter, hint: Any, text: str | None) -> tuple[Any, Any]:
    default = ... if parameter.default is parameter.empty else parameter.default
    if parameter.kind is parameter.VAR_POSITIONAL:
        hint, default = list[hint], Field(default_factory=list)
    described: Json = {"description": text} if text else {}
    return Annotated[hint, Field(alias=parameter.name, **described)], default


def _unpacked_fields(keywords: Any) -> Json:
    """The fields for `**kwargs: Unpack[keywords]`. A factory keeps a default out of the schema."""
    fields = {}
    for name, hint in typing.get_type_hints(keywords, include_extras=True).items():
        marker: Any = typing.get_origin(hint)
        required = name in keywords.__required_keys__
        if marker in (Required, typing.NotRequired):
            required, hint = marker is Required, typing.get_args(hint)[0]
        default = ... if required else Field(default_factory=lambda: None)
        fields[_KEYWORD + name] = Annotated[hint, Field(alias=name)], default
    return fields


def _field_texts(parameter: inspect.Parameter, hint: Any) -> list[str]:
    """The descriptions in a parameter's `Field`s. pydantic keeps only the last that it meets."""
    notes = (*getattr(hint, "__metadata__", ()), parameter.default)
    return [note.description for note in notes if isinstance(note, FieldInfo) and note.description]
