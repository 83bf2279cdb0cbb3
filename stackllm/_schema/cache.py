"""A cache of what is derived from schemas, bounded by the schemas' size."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_T = TypeVar("_T")
_ENTRY_BYTES = 1024  # so that very many tiny schemas are bounded too


class SizedCache:
    """Keeps recently used values whose sizes add up to at most twice `generation_bytes`.

    When the newer of two generations is full, the older is dropped. Unlike a true LRU this needs
    no lock, which a fork could leave held.
    """

    def __init__(self, generation_bytes: int) -> None:
        self._capacity = generation_bytes
        self._newer: dict[Hashable, Any] = {}
        self._older: dict[Hashable, Any] = {}
        self._used = 0

    def get(self, key: Hashable, make: Callable[[], _T], size: Callable[[_T], int]) -> _T:
        """The value under `key`, which `make` gives if it is missing. It may not be None."""
        value: _T | None = self._newer.get(key)
        if value is not None:
            return value
        value = self._older.get(key)
        if value is None:
            value = make()
        cost = size(value) + _ENTRY_BYTES
        if cost <= self._capacity:
            if self._used + cost > self._capacity:
                self._older, self._newer, self._used = self._newer, {}, 0
            self._newer[key] = value
            self._used += cost
        return value


CACHE = SizedCache(1024 * 1024)
"""Shared by all schemas. A parsed schema takes roughly ten times the memory of its JSON."""
