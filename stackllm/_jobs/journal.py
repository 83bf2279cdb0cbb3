"""The checkpoint's record of batched requests, from before they are sent until their rows end."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._util.json import loads, serialise
from ..formats._batch import Result
from .checkpoint import Checkpoint, Key

_RECORD = "SELECT id, row, request, origin, turn, messages, reserved_at, payers FROM batch_requests"
_IS_KEY = "row = ? AND request = ? AND origin = ?"
_SUCCEEDED = """result LIKE '["succeeded"%'"""
_MAY_BE_WANTED = f"""{_SUCCEEDED} AND NOT EXISTS (
    SELECT 1 FROM replies WHERE replies.id = row AND replies.request = batch_requests.request
)"""


class StoredRequest(NamedTuple):
    id: str
    key: Key
    """Its row's."""
    turn: str
    """The wire format, model and number of messages, which tell a reask from the first request."""
    messages: str
    """A digest of the messages as the layers left them."""
    reserved_at: float | None = None
    payers: Sequence[str | None] = ()
    """The tenant on each budget that has reserved for it."""


class StoredBatch(NamedTuple):
    tag: str
    """Our own name for it, chosen before it is submitted."""
    id: str | None
    """The vendor's. None until the vendor is known to have taken the batch."""
    vendor: str
    account: str
    """The `key` of the provider that submitted it."""
    requests: Sequence[str]


class Journal:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self._execute = checkpoint, checkpoint.execute
        self.has_success = bool(self._ids(f"{_SUCCEEDED} LIMIT 1"))
        """Whether any batched request has succeeded, which shows that the account works."""

    def request(self, id: str) -> StoredRequest | None:
        found = self._execute(f"{_RECORD} WHERE id = ?", id).fetchone()
        return _record(*found) if found else None

    def requests_of(self, key: Key) -> list[StoredRequest]:
        query = f"{_RECORD} INDEXED BY batch_requests_by_row WHERE {_IS_KEY} ORDER BY rowid"
        return [_record(*found) for found in self._execute(query, *key)]

    def is_submitted(self, key: Key) -> bool:
        return any(self.state(record.id)[0] for record in self.requests_of(key))

    def has_result(self, key: Key) -> bool:
        return any(self.state(record.id)[1] for record in self.requests_of(key))

    def twins_of(self, key: Key) -> list[Key]:
        """The rows that have submitted the same request from the same origin."""
        where = "request = ?1 AND coalesce(origin, ?2) = ?2 AND batch NOT NULL"
        self._execute(f"UPDATE batch_requests SET origin = ?2 WHERE {where}", *key[1:])
        found = self._execute(f"SELECT DISTINCT row FROM batch_requests WHERE {where}", *key[1:])
        return [key._replace(id=row) for (row,) in found]

    def move(self, key: Key, row: str) -> None:
        self._execute(f"UPDATE batch_requests SET row = ? WHERE {_IS_KEY}", row, *key)

    def is_superseded(self, key: Key) -> bool:
        """Whether an open batch holds a request that the row made before it was changed."""
        query = (
            "SELECT 1 FROM batch_requests"
            " WHERE row = ? AND request != ? AND batch IS NOT NULL AND result IS NULL"
        )
        return bool(self._execute(query, key.id, key.request).fetchall())

    def unsubmitted(self) -> list[str]:
        return self._ids("batch IS NULL")

    def idle_requests(self, *, is_final: bool) -> list[str]:
        """The requests in no open batch that have to be settled or, at the end, forgotten."""
        unsettled = "settled IS NULL AND reserved_at NOT NULL"
        needs = f"{unsettled} OR NOT ({_MAY_BE_WANTED})" if is_final else unsettled
        return self._ids(f"batch IS NULL OR (result NOT NULL AND ({needs}))")

    def may_be_wanted(self, id: str) -> bool:
        """Whether the request has a paid result, and its row has no reply yet."""
        return bool(self._ids(f"id = ? AND {_MAY_BE_WANTED}", id))

    def mark_settled(self, id: str) -> None:
        self._execute("UPDATE batch_requests SET settled = 1 WHERE id = ?", id)

    def add(self, request: StoredRequest) -> None:
        id, key, turn, messages, reserved_at, payers = request
        self._execute(
            "INSERT INTO batch_requests"
            " (id, row, request, origin, turn, messages, reserved_at, payers)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id)"
            " DO UPDATE SET reserved_at = excluded.reserved_at, payers = excluded.payers",
            *(id, *key, turn, messages, reserved_at, _json(payers) if payers else None),
        )

    def state(self, id: str) -> tuple[str | None, bool]:
        """The tag of the request's batch, if it has one, and whether it has a result."""
        query = "SELECT batch, result IS NOT NULL FROM batch_requests WHERE id = ?"
        tag, ended = self._execute(query, id).fetchone() or (None, False)
        return tag, bool(ended)

    def result(self, id: str) -> Result | None:
        found = self._execute("SELECT result FROM batch_requests WHERE id = ?", id).fetchone()
        return Result(*loads(found[0])) if found and found[0] else None

    def forget(self, ids: Iterable[str]) -> None:
        with self.checkpoint.transaction():
            for id in ids:
                self._execute("DELETE FROM batch_requests WHERE id = ?", id)

    def reset_cancelled(self) -> None:
        """Mark the requests whose result is a cancellation as never submitted."""
        update = "UPDATE batch_requests SET batch = NULL, result = NULL WHERE result LIKE ?"
        self._execute(update, '["cancelled"%')

    def batch(self, tag: str) -> StoredBatch:
        *fields, requests = self._execute("SELECT * FROM batches WHERE tag = ?", tag).fetchone()
        return StoredBatch._make((*fields, loads(requests)))

    def open_batches(self) -> list[str]:
        return [tag for (tag,) in self._execute("SELECT tag FROM batches")]

    def begin(self, batch: StoredBatch) -> None:
        """Record a batch that is about to be submitted. Not even a power cut can lose this."""
        with self.checkpoint.transaction(durable=True):
            self._execute(
                "INSERT INTO batches VALUES (?, ?, ?, ?, ?)", *batch[:-1], _json(batch.requests)
            )
            for id in batch.requests:
                self._execute("UPDATE batch_requests SET batch = ? WHERE id = ?", batch.tag, id)

    def confirm(self, tag: str, id: str) -> None:
        self._execute("UPDATE batches SET id = ? WHERE tag = ?", id, tag)

    def keep(self, tag: str, results: Iterable[tuple[str, Result]]) -> None:
        """Store results. One for a request that isn't in this batch is ignored."""
        update = "UPDATE batch_requests SET result = ? WHERE id = ? AND batch = ?"
        with self.checkpoint.transaction():
            for id, result in results:
                self._execute(update, _json(result), id, tag)
                self.has_success |= result.kind == "succeeded"

    def end(self, batch: StoredBatch, rest: Result | None) -> None:
        """Give `rest` to the requests with no result. With None, they may be submitted again."""
        update = (
            "UPDATE batch_requests SET batch = ?, result = ?"
            " WHERE id = ? AND batch = ? AND result IS NULL"
        )
        state = (batch.tag, _json(rest)) if rest else (None, None)
        with self.checkpoint.transaction():
            for id in batch.requests:
                self._execute(update, *state, id, batch.tag)
            self._execute("DELETE FROM batches WHERE tag = ?", batch.tag)

    def _ids(self, condition: str, *values: object) -> list[str]:
        query = f"SELECT id FROM batch_requests WHERE {condition}"
        return [id for (id,) in self._execute(query, *values)]


def _record(id: str, row: str, request: str, origin: str, *rest: Any) -> StoredRequest:
    turn, messages, reserved_at, payers = rest
    key = Key(row, request, origin)
    return StoredRequest(id, key, turn, messages, reserved_at, loads(payers) if payers else ())


def _json(values: Iterable[object]) -> str:
    return serialise([*values], "the batch").decode()
