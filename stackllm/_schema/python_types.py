"""What pydantic needs in order to read any annotation, and to keep its author's descriptions."""

import dataclasses
import math
import sys
import types
import typing
from collections.abc import Iterator
from typing import Annotated, Any, Generic, NotRequired, Required

import typing_extensions
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from .._util.json import Json

_WRAPPERS = (Annotated, typing.Union, types.UnionType, Required, NotRequired)


def annotated_texts(hint: Any) -> Iterator[str]:
    """The descriptions in `Annotated[..., "text"]` or `Doc("text")`, which pydantic ignores."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        for note in arguments[1:]:
            text = getattr(note, "documentation", note)
            if type(text) is str:
                yield " ".join(text.split())
        arguments = arguments[:1]
    for argument in arguments:
        for text in annotated_texts(argument):
            yield text if origin in _WRAPPERS else f"Each: {text}"


def add_descriptions(schema: Json, texts: list[str]) -> None:
    """Append to a schema's description each of `texts` that it doesn't hold already."""
    for text in texts:
        known = schema.get("description", "")
        if text not in known:
            schema["description"] = f"{known}\n{text}" if known else text


class DescribedSchema(GenerateJsonSchema):
    """Adds the descriptions that a class's fields have in `Annotated`."""

    def default_schema(self, schema: Any) -> Json:
        described = super().default_schema(schema)
        default = described.get("default")
        if isinstance(default, float) and not math.isfinite(default):  # JSON can't write it
            del described["default"]
        return described

    def model_schema(self, schema: Any) -> Json:
        return _described(super().model_schema(schema), schema["cls"])

    def dataclass_schema(self, schema: Any) -> Json:
        return _described(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> Json:
        return _described(super().typed_dict_schema(schema), schema.get("cls"))


def _described(schema: Json, cls: Any) -> Json:
    properties = schema.get("properties", {})
    for name, hint in _fields(cls).items():
        if name in properties and (texts := list(annotated_texts(hint))):
            described = dict(properties[name])
            add_descriptions(described, texts)
            properties[name] = described
    return schema


def _fields(cls: Any) -> Json:
    """A class's annotations, by the fields' names in JSON. Empty if they can't be resolved."""
    if not isinstance(cls, type):
        return {}
    if issubclass(cls, BaseModel):
        return {f.alias or name: f.rebuild_annotation() for name, f in cls.model_fields.items()}
    try:
        return typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    except NameError:
        return {}  # pydantic reports it, unless it can resolve them itself


def support_typed_dicts(hint: Any, seen: set[Any] | None = None) -> None:
    """Let pydantic read each `typing.TypedDict` within `hint`, which it refuses before Python 3.12.

    Each gets pydantic's schema hook, pointing at a `typing_extensions` copy. Substituting the copy
    instead wouldn't reach a TypedDict inside a dataclass, whose own class must be kept.
    """
    if sys.version_info >= (3, 12):
        return
    seen = set() if seen is None else seen
    inner = [typing.get_origin(hint), *typing.get_args(hint)]
    if isinstance(hint, typing_extensions.TypeAliasType) and hint not in seen:
        seen.add(hint)
        inner.append(hint.__value__)
    elif isinstance(hint, type) and hint not in seen:
        seen.add(hint)
        if typing.is_typeddict(hint) and not hasattr(hint, "__get_pydantic_core_schema__"):
            _add_hook(hint)
        if dataclasses.is_dataclass(hint) or issubclass(hint, dict | tuple):
            inner += _fields(hint).values()
    for each in filter(None, inner):
        support_typed_dicts(each, seen)


def _add_hook(cls: Any) -> None:
    fields = {}
    for name, hint in (_fields(cls) or cls.__annotations__).items():
        # Under `from __future__ import annotations`, __required_keys__ overlooks the markers.
        origin: Any = typing.get_origin(hint)
        marked = origin in (Required, NotRequired)
        fields[name] = hint if marked or name in cls.__required_keys__ else NotRequired[hint]
    namespace = {"__annotations__": fields, "__module__": cls.__module__, "__doc__": cls.__doc__}
    parameters = getattr(cls, "__parameters__", ())
    generic: Any = Generic
    bases = (typing_extensions.TypedDict, *([generic[parameters]] if parameters else []))
    copy: Any = types.new_class(cls.__name__, bases, exec_body=lambda body: body.update(namespace))
    if config := getattr(cls, "__pydantic_config__", None):
        copy.__pydantic_config__ = config

    def schema_of_copy(source: Any, handler: Any) -> Any:
        arguments = typing.get_args(source)
        return handler.generate_schema(copy[arguments] if arguments else copy)

    cls.__get_pydantic_core_schema__ = staticmethod(schema_of_copy)
