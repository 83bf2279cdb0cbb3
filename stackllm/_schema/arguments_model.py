"""A function's parameters as a pydantic model, which gives their schema and converts values."""

import inspect
import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Required, Unpack

import typing_extensions
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model
from pydantic.fields import FieldInfo

from .._util.json import Json
from .python_types import DescribedSchema, add_descriptions, support_typed_dicts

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
