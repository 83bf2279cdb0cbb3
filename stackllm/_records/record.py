"""The base of all records: frozen, validated, and wrong only by way of `InvalidRequestError`."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from .._schema.problems import describe
from .errors import InvalidRequestError
from .tokens import Tokens

_T = TypeVar("_T")
if TYPE_CHECKING:
    Items = Sequence[_T]
else:
    # Callers may pass any sequence; a record keeps a tuple.
    Items = tuple[_T, ...]

CacheHint = bool | Literal["5m", "1h"]
"""Asks the vendor to cache the prompt up to here: True, or for how long. A vendor may ignore it."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    if not TYPE_CHECKING:  # type checkers derive a better signature from the fields

        def __init__(self, /, **fields: Any) -> None:
            try:
                super().__init__(**fields)
            except ValidationError as error:
                raise InvalidRequestError(describe(error, fields, type(self).__name__)) from None

        # Without this mark pydantic calls __init__ for nested dicts too, and their paths are lost.
        __init__.__pydantic_base_init__ = True

    @classmethod
    def parse(cls, value: object, where: str) -> Self:
        """The record itself, or one made from its plain dict. `where` names it in an error."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise InvalidRequestError(describe(error, value, where)) from None

    if TYPE_CHECKING:  # this form lets each record narrow the keywords to its own

        def replace(self, *_: Any, **changes: Any) -> Self: ...

    else:

        def replace(self, **changes: Any) -> Self:
            """A validated copy with some fields changed."""
            return type(self)(**{**self.__dict__, **changes})

    def to_dict(self) -> dict[str, Any]:
        """The plain dict that this record is accepted as, less the fields left at their default."""
        return {name: _plain(value) for name, value in self._given(always=("type", "role"))}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        # An earlier release's pickle lacks the fields that were added since.
        stored = state["__dict__"]
        fields = {
            name: stored[name] if name in stored else field.get_default(call_default_factory=True)
            for name, field in type(self).model_fields.items()
        }
        super().__setstate__(state | {"__dict__": fields | stored})

    def __str__(self) -> str:
        return repr(self)  # pydantic's own leaves the class's name out

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        fields = type(self).model_fields
        return ((name, value) for name, value in self._given() if fields[name].repr)

    def _given(self, always: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
        for name, default in _defaults(self.__class__).items():
            value = getattr(self, name)
            if name in always or value != default:
                yield name, value


@functools.cache
def _defaults(cls: type[Record]) -> dict[str, Any]:
    fields = cls.model_fields.items()
    return {name: f.get_default(call_default_factory=True) for name, f in fields if not f.exclude}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Tokens):
        return value.to_dict()
    return value.to_dict() if isinstance(value, Record) else value


def plain(value: Any) -> Any:
    """An SDK's model as a dict, so that no SDK need be imported. Anything else stays as it is."""
    if type(value) is not dict and isinstance(value, BaseModel) and not isinstance(value, Record):
        return value.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False)
    return value
