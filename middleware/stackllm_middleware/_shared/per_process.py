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
        pid = os.getpid()
        if pid not in self._values:
            self._values.setdefault(pid, self._create())  # of two threads, the first wins
        return self._values[pid]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._create,)
