"""Reusing the JSON of a long history's earlier turns, for as long as nothing in them changes."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ..._records.errors import InvalidRequestError
from ..._records.messages import Message
from ..._records.wire import dumps
from ..._util.json import Json
from .runs import MEMO_BYTES, MEMOS, Run, mutable_parts

_LARGEST = MEMO_BYTES // 16


class _Kept(NamedTuple):
    data: bytes
    mutable: list[Json]
    snapshot: bytes
    """`mutable` as it was when `data` was made."""


_SEEN_ONCE = _Kept(b"", [], snapshot=b"")  # no snapshot equals this one


class MixedTurns(list[Json | bytes]):
    """A body's `messages`, of which some are the result of `serialised_turns`."""


def serialised_turns(
    run: Run, key: Hashable, encode: Callable[[], list[Json] | None]
) -> bytes | None:
    """The turns that `encode()` makes of the run, as JSON values with commas between them.

    `key` holds all else that they depend on. None means that the caller has to encode the run:
    it is new, too large or not valid JSON, or `encode` has declined by returning None.
    """
    if key not in run.memo:  # a history that is loaded anew for each call is never seen again
        run.memo[key] = _SEEN_ONCE
        return None
    kept: _Kept | None = run.memo[key]
    try:
        if kept and dumps(kept.mutable, "messages") != kept.snapshot:
            kept = run.memo[key] = _keep(run.messages, encode)
    except InvalidRequestError:  # the caller meets it again, and can say where it is
        return None
    return kept.data if kept else None


def members_of(body: Json) -> dict[str, bytes]:
    """Each of a body's fields as `"name":value`. Its `messages` may be `MixedTurns`."""
    return {name: _member(name, value) for name, value in body.items()}


def _member(name: str, value: object) -> bytes:
    if not isinstance(value, MixedTurns):
        return dumps({name: value}, "body")[1:-1]
    turns = [turn if type(turn) is bytes else dumps(turn, "body") for turn in value]
    return b'"messages":[%b]' % b",".join(turns)


def _keep(messages: Sequence[Message], encode: Callable[[], list[Json] | None]) -> _Kept | None:
    mutable = mutable_parts(messages)
    snapshot, turns = dumps(mutable, "messages"), encode()
    if not turns or len(data := dumps(turns, "messages")[1:-1]) + len(snapshot) > _LARGEST:
        return None
    MEMOS.charge(len(data) + len(snapshot))
    return _Kept(data, mutable, snapshot)
