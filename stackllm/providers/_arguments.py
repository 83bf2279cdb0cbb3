"""Copying an object by calling its class again."""

from collections.abc import Mapping
from typing import Any, Self


class RemembersArguments:
    """Notes a constructor's arguments, so that a subclass with its own needs no code for copies."""

    _positional: tuple[Any, ...]
    _keywords: dict[str, Any]

    def __new__(cls, /, *positional: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        self._positional = positional
        self._keywords = {k: dict(v) if isinstance(v, Mapping) else v for k, v in keywords.items()}
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # The arguments alone: a key that came from the environment is read anew on arrival.
        return _rebuild, (type(self), self._positional, self._keywords)


def _rebuild(cls: type[Any], positional: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return cls(*positional, **keywords)
