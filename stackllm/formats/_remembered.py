"""Reading a long history of dicts once, though it is sent again on every turn."""

import marshal
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .._records.messages import Message
from .._schema.cache import SizedCache
from ._mapping.runs import RUN_LENGTH, mutable_parts

Read = Callable[[Any, int], Sequence[Message]]
"""Gives the records for one message, which is at the given position. It keeps no state."""

_CHUNK = 8
_CHUNKS = SizedCache(2 * 1024 * 1024)


class _Chunk(NamedTuple):
    records: list[Sequence[Message]]
    mutable: list[Any]
    snapshot: bytes | None
    """`mutable` as it was read, in case a layer has since changed a record's dict in place."""


def read_each(messages: Sequence[Any], read: Read) -> Iterator[Sequence[Message]]:
    """`read` of each message. Earlier messages that are unchanged give the same records again.

    They are recognised by content, so a dict that the caller has changed is read again.
    """
    settled = (len(messages) - 1) // _CHUNK * _CHUNK if len(messages) > RUN_LENGTH else 0
    for start in range(0, settled, _CHUNK):
        yield from _read_chunk(messages[start : start + _CHUNK], start, read)
    yield from _read(messages[settled:], settled, read)


def _read_chunk(messages: Sequence[Any], start: int, read: Read) -> list[Sequence[Message]]:
    if content := _content(messages):

        def read_copy() -> _Chunk:  # so that no record shares a dict with the caller
            records = _read(marshal.loads(content), start, read)
            mutable = mutable_parts([record for each in records for record in each])
            return _Chunk(records, mutable, _content(mutable))

        chunk = _CHUNKS.get((read, content), read_copy, lambda _: len(content))
        if chunk.snapshot and _content(chunk.mutable) == chunk.snapshot:
            return chunk.records
    return _read(messages, start, read)


def _read(messages: Sequence[Any], start: int, read: Read) -> list[Sequence[Message]]:
    return [read(message, position) for position, message in enumerate(messages, start)]


def _content(value: Any) -> bytes | None:
    """Bytes that are equal only for equal built-in values, or None if `value` holds any other.

    `==` would miss a change of key order or from 1 to True, and JSON one from a date to a string.
    """
    try:
        return marshal.dumps(value, 2)  # later versions also encode which objects are shared
    except ValueError:
        return None
