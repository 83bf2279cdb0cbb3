"""State that a forked or unpickled copy must not inherit."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class PerProcess(Generic[_T]):
    """A child gets a new value: the parent's locks may be held, and its calls never end there."""

    def __init__(self, create: Callable[[], _T]) -> None:
        self._create = create
        self._values: dict[int, _T] = {}

    def get(self) -> _T:
        pid, values = os.getpid(), self._values
        if pid not in values:
            values.setdefault(pid, self._create())  # of two threads, the first wins
        return values[pid]

    def clear(self) -> None:
        """Start again with a new value. Running calls keep the one that they got."""
        self._values = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._create,)
