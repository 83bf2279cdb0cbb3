"""A long history as runs of messages, each with a memo of what earlier calls worked out from it.

An agent sends the same message objects again on every turn. A run is known by their identities,
and its memo is dropped as soon as one of them is, so no memo keeps a conversation alive.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from ..._records.messages import Message

RUN_LENGTH = 32
MEMO_BYTES = 32 * 1024 * 1024
"""Once this much has been stored, all the memos are dropped."""

_T = TypeVar("_T")
_BYTES_PER_MESSAGE = 160  # an allowance for a weak reference and an id, or for a small result


class Run(NamedTuple):
    start: int
    messages: Sequence[Message]
    memo: dict[Hashable, Any]

    def once(self, key: Hashable, compute: Callable[[], _T]) -> _T:
        """What `compute()` returned for these messages and `key`, on this call or an earlier one.

        `compute` must not look inside `arguments`, `extras` or `data`, which can change.
        """
        if key not in self.memo:
            self.memo[key] = compute()
        result: _T = self.memo[key]
        return result


class _Memos:
    """It takes no lock, which a fork could leave held. A race costs at most a repeated scan."""

    def __init__(self) -> None:
        self._by_ids: dict[tuple[int, ...], tuple[dict[Hashable, Any], list[Any]]] = {}
        self._stored = 0

    def of(self, messages: Sequence[Message]) -> dict[Hashable, Any]:
        ids = tuple(map(id, messages))
        if known := self._by_ids.get(ids):
            return known[0]
        # pydantic's model_copy() validates nothing, so it can leave a mutable list as content.
        if not all(isinstance(message.content, (str, tuple)) for message in messages):
            return {}

        def forget(_: object) -> None:
            self._by_ids.pop(ids, None)  # before the message's id can pass to another object

        self.charge(2 * _BYTES_PER_MESSAGE * len(messages))
        memo: dict[Hashable, Any] = {}
        self._by_ids[ids] = memo, [weakref.ref(message, forget) for message in messages]
        return memo

    def charge(self, size: int) -> None:
        """Count `size` bytes that are about to be stored in a memo."""
        self._stored += size
        if self._stored > MEMO_BYTES:
            self._by_ids, self._stored = {}, size


MEMOS = _Memos()


def runs_of(messages: Sequence[Message]) -> list[Run]:
    """`messages` in order, cut only before assistant turns, so that results stay with their calls.

    The last run is still growing, so its memo is new each time.
    """
    runs, start, stop = [], 0, RUN_LENGTH
    while stop < len(messages):
        if messages[stop].role == "assistant":
            run = messages[start:stop]
            runs.append(Run(start, run, MEMOS.of(run)))
            start, stop = stop, stop + RUN_LENGTH
        else:
            stop += 1
    return [*runs, Run(start, messages[start:], {})]


def mutable_parts(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """The messages' `arguments`, `extras` and opaque `data`: all that can change in them."""
    blocks = [block for m in messages if not isinstance(m.content, str) for block in m.content]
    fields = (value for record in (*messages, *blocks) for value in vars(record).values())
    return [value for value in fields if isinstance(value, dict)]
