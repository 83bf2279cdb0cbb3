"""The checkpoint's record of batched requests, from before they are sent until their rows end."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._util.json import loads, serialise
from ..formats._batch import Result
from .checkpoint import Checkpoint

_CREATE = (
    """CREATE TABLE IF NOT EXISTS batches (
        tag TEXT PRIMARY KEY, id TEXT, vendor TEXT NOT NULL, account TEXT NOT NULL,
        requests TEXT NOT NULL
    )""",
    """CREATE TABLE IF NOT EXISTS batch_requests (
        id TEXT PRIMARY KEY, row TEXT NOT NULL, request TEXT NOT NULL, turn TEXT NOT NULL,
        messages TEXT NOT NULL, reserved_at REAL, batch TEXT, result TEXT
    )""",
    "CREATE INDEX IF NOT EXISTS batch_requests_by_row ON batch_requests (row)",
)


class StoredRequest(NamedTuple):
    id: str
    row: str
    request: str
    """The row's digest."""
    turn: str
    """The wire format, model and number of messages, which tell a reask from the first request."""
    messages: str
    """A digest of the messages as the layers left them."""
    reserved_at: float | None = None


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
        self._checkpoint, self._execute = checkpoint, checkpoint.execute
        with checkpoint.transaction():
            for statement in _CREATE:
                self._execute(statement)

    def requests_of(self, row: str, digest: str) -> list[StoredRequest]:
        query = (
            "SELECT id, row, request, turn, messages, reserved_at FROM batch_requests"
            " WHERE row = ? AND request = ? ORDER BY rowid"
        )
        return [*map(StoredRequest._make, self._execute(query, row, digest))]

    def is_superseded(self, row: str, digest: str) -> bool:
        """Whether an open batch holds a request that the row made before it was changed."""
        query = (
            "SELECT 1 FROM batch_requests"
            " WHERE row = ? AND request != ? AND batch IS NOT NULL AND result IS NULL"
        )
        return bool(self._execute(query, row, digest).fetchall())

    def add(self, request: StoredRequest) -> None:
        self._execute(
            "INSERT INTO batch_requests VALUES (?, ?, ?, ?, ?, ?, NULL, NULL)"
            " ON CONFLICT (id) DO UPDATE SET reserved_at = excluded.reserved_at",
            *request,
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
        with self._checkpoint.transaction():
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
        with self._checkpoint.transaction(durable=True):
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
        with self._checkpoint.transaction():
            for id, result in results:
                self._execute(update, _json(result), id, tag)

    def end(self, batch: StoredBatch, rest: Result | None) -> None:
        """Give `rest` to the requests with no result. With None, they may be submitted again."""
        update = (
            "UPDATE batch_requests SET batch = ?, result = ?"
            " WHERE id = ? AND batch = ? AND result IS NULL"
        )
        state = (batch.tag, _json(rest)) if rest else (None, None)
        with self._checkpoint.transaction():
            for id in batch.requests:
                self._execute(update, *state, id, batch.tag)
            self._execute("DELETE FROM batches WHERE tag = ?", batch.tag)


def _json(values: Iterable[object]) -> str:
    return serialise([*values], "the batch").decode()
