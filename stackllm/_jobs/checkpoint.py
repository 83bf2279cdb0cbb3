"""A bulk job's SQLite file. docs/bulk.md describes its format, which every later release reads."""

import asyncio
import os
import sqlite3
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from .._records.errors import CheckpointError
from .stored import is_unfinished

APPLICATION_ID = int.from_bytes(b"sllb")
VERSION = 2

_LOCK_WAIT_SECONDS = 1.0
"""A job that was just left with `break`, or killed, takes a moment to release its file."""
_SQLITE_HEADER_BYTES = 100
_CREATE = f"""
    PRAGMA application_id = {APPLICATION_ID};
    CREATE TABLE replies (id TEXT PRIMARY KEY, request TEXT NOT NULL, response TEXT NOT NULL);
"""
# A new file is made as format 1, in which the tables of batches were optional, and then upgraded.
_UPGRADE = """
    PRAGMA user_version = 2;
    CREATE TABLE IF NOT EXISTS batches (
        tag TEXT PRIMARY KEY, id TEXT, vendor TEXT NOT NULL, account TEXT NOT NULL,
        requests TEXT NOT NULL
    );
    CREATE TABLE IF NOT EXISTS batch_requests (
        id TEXT PRIMARY KEY, row TEXT NOT NULL, request TEXT NOT NULL, turn TEXT NOT NULL,
        messages TEXT NOT NULL, reserved_at REAL, batch TEXT, result TEXT
    );
    CREATE INDEX IF NOT EXISTS batch_requests_by_row ON batch_requests (row);
    CREATE INDEX batch_requests_by_request ON batch_requests (request);
    ALTER TABLE batch_requests ADD COLUMN origin TEXT;
    ALTER TABLE batch_requests ADD COLUMN payers TEXT;
    ALTER TABLE batch_requests ADD COLUMN settled INTEGER;
    ALTER TABLE replies ADD COLUMN origin TEXT;
    CREATE TABLE unfinished (
        id TEXT, request TEXT, origin TEXT, turns TEXT, error TEXT, is_own INTEGER,
        PRIMARY KEY (id, request, origin)
    );
    CREATE TABLE job (name TEXT PRIMARY KEY, value);
"""
_FROM_FORMAT_1 = """
    DELETE FROM replies WHERE is_unfinished(response);
    INSERT INTO job VALUES ('upgraded', 1);
"""
_ROW_COLUMNS = {"replies": "id", "unfinished": "id", "batch_requests": "row"}
_IS_KEY = "id = ? AND request = ? AND origin = ?"
# A commit to the write-ahead log survives a killed process without waiting for the disk. The ids
# of this run, and whatever waits for a batch, go in temporary tables, which spill to a file.
_START_RUN = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA temp_store = FILE;
    PRAGMA temp.journal_mode = OFF;
    CREATE TEMP TABLE seen (id TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TEMP TABLE spool (name TEXT PRIMARY KEY, data BLOB NOT NULL);
"""
_FOREIGN = "isn't a stackllm checkpoint, and was left as it is; give the job another path"
_PROBLEMS = {
    sqlite3.SQLITE_BUSY: "is in use by another job; wait for that job, or close its iterator",
    sqlite3.SQLITE_NOTADB: _FOREIGN,
    sqlite3.SQLITE_FULL: "can't grow, because the disk is full; free some space and run again",
    sqlite3.SQLITE_IOERR: "met an I/O error; if the disk or quota is full, free some and run again",
    sqlite3.SQLITE_CANTOPEN: "can't be opened; it must be a file in an existing, writable folder",
    sqlite3.SQLITE_READONLY: "is read-only, or its folder is",
    sqlite3.SQLITE_CORRUPT: "is damaged; restore a copy, or salvage it with sqlite3 .recover",
}


class Key(NamedTuple):
    """What a stored reply must match."""

    id: str
    request: str
    """A digest of the request."""
    origin: str


class Fault(NamedTuple):
    """How a row failed, and whether other rows showed that the error was its own."""

    error: str
    is_own: bool

    @classmethod
    def of(cls, error: Exception, *, is_own: bool) -> Self:
        return cls(type(error).__name__, is_own)

    def matches(self, error: Exception) -> bool:
        return self.error == type(error).__name__


class Checkpoint:
    """Replies by row id. It holds the file's lock until it is closed or its process dies."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # Not tied to a thread, since the garbage collector may close it from any.
        self._db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
        self._lock = _Lock(path)
        self.close = weakref.finalize(self, _close, self._db, self._lock, os.getpid())
        try:
            self._lock.acquire()
            self._lock_and_check()
            self._db.executescript(_START_RUN)
            self._inode = path.stat().st_ino
        except BaseException:
            self.close()
            raise

    @classmethod
    async def open(cls, path: Path) -> Self:
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while True:
            try:
                return cls(path)
            except sqlite3.Error as error:
                if _code_of(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise _explained(path, error) from error
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise _error(path, _PROBLEMS[sqlite3.SQLITE_BUSY]) from None
            except OSError as error:
                raise _error(path, f"can't be locked: {error}") from error
            await asyncio.sleep(0.02)

    def is_new_id(self, id: str) -> bool:
        """Record that this run has met `id`. Returns False if it had met it before."""
        return self.execute("INSERT OR IGNORE INTO seen VALUES (?)", id).rowcount == 1

    def load(self, key: Key) -> str | None:
        """The row's stored reply, if it answers this request from this origin."""
        reply: str | None = self._value(f"SELECT response FROM replies WHERE {_IS_KEY}", *key)
        return reply

    def save(self, key: Key, response: str) -> None:
        """Store a reply in place of any earlier one. Once this returns, a kill can't lose it."""
        columns = "id, request, origin, response"
        self.execute(f"REPLACE INTO replies ({columns}) VALUES (?, ?, ?, ?)", *key, response)
        self.execute("DELETE FROM unfinished WHERE id = ?", key.id)
        self._check_in_place()

    def turns(self, key: Key) -> str | None:
        """The stored tool turns of an unfinished row."""
        turns: str | None = self._value(f"SELECT turns FROM unfinished WHERE {_IS_KEY}", *key)
        return turns

    def save_turns(self, key: Key, turns: str) -> None:
        self.execute(
            "INSERT INTO unfinished VALUES (?, ?, ?, ?, NULL, NULL)"
            " ON CONFLICT (id, request, origin) DO UPDATE SET turns = excluded.turns",
            *(*key, turns),
        )

    def fault(self, key: Key) -> Fault | None:
        query = f"SELECT error, is_own FROM unfinished WHERE {_IS_KEY} AND error IS NOT NULL"
        found = self.execute(query, *key).fetchone()
        return Fault._make(found) if found else None

    def save_fault(self, key: Key, fault: Fault) -> None:
        self.execute(
            "INSERT INTO unfinished VALUES (?, ?, ?, NULL, ?, ?) ON CONFLICT (id, request, origin)"
            " DO UPDATE SET error = excluded.error, is_own = excluded.is_own",
            *(*key, *fault),
        )

    def other_origins(self, key: Key) -> list[str | None]:
        """The other origins from which this request has a reply, turns or a place in a batch."""
        query = (
            "SELECT origin FROM (SELECT request, origin FROM replies WHERE id = ?1"
            " UNION ALL SELECT request, origin FROM unfinished WHERE id = ?1 AND turns NOT NULL"
            " UNION ALL SELECT request, origin FROM batch_requests"
            " INDEXED BY batch_requests_by_row WHERE row = ?1"
            ") WHERE request = ?2"
        )
        found = {origin for (origin,) in self.execute(query, key.id, key.request)}
        return [] if key.origin in found else [*found]

    def set_origins(self, old: str | None, new: str, id: str | None = None) -> None:
        """Move one row, or every row, from the origin `old` to `new`."""
        for table, column in _ROW_COLUMNS.items():
            update = f"UPDATE OR REPLACE {table} SET origin = ? WHERE origin IS ?"
            if id is None:
                self.execute(update, new, old)
            else:
                self.execute(f"{update} AND {column} = ?", new, old, id)

    def has_rows(self) -> bool:
        """Whether any row has a reply, tool turns or a place in a batch."""
        query = "SELECT 1 FROM replies UNION ALL SELECT 1 FROM unfinished WHERE turns NOT NULL"
        return bool(self._value(f"{query} LIMIT 1")) or self.has_batched_rows()

    def has_batched_rows(self) -> bool:
        """Whether an earlier run has left a batch, or a row on its way to one or back."""
        query = "SELECT 1 FROM batch_requests UNION ALL SELECT 1 FROM batches LIMIT 1"
        return bool(self._value(query))

    def setting(self, name: str) -> Any:
        return self._value("SELECT value FROM job WHERE name = ?", name)

    def set_setting(self, name: str, value: object) -> None:
        self.execute("REPLACE INTO job VALUES (?, ?)", name, value)

    def spool(self, name: str, data: bytes) -> None:
        """Keep data out of memory, in a temporary file that ends with the run."""
        self.execute("REPLACE INTO spool VALUES (?, ?)", name, data)

    def spooled(self, name: str) -> bytes:
        return bytes(self._value("SELECT data FROM spool WHERE name = ?", name))

    def unspool(self, name: str) -> None:
        self.execute("DELETE FROM spool WHERE name = ?", name)

    def error(self, problem: str) -> CheckpointError:
        return _error(self._path, problem)

    @contextmanager
    def transaction(self, *, durable: bool = False) -> Iterator[None]:
        """Write all or nothing. With `durable`, wait for the disk. The block must not await."""
        if durable:
            self._check_in_place()
            self.execute("PRAGMA synchronous = FULL")
        self.execute("BEGIN")
        try:
            yield
            self.execute("COMMIT")
        finally:
            if self._db.in_transaction:
                self.execute("ROLLBACK")
            if durable:
                self.execute("PRAGMA synchronous = NORMAL")

    def execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        try:
            return self._db.execute(statement, values)
        except sqlite3.Error as error:
            raise _explained(self._path, error) from error

    def _value(self, query: str, *values: object) -> Any:
        found = self.execute(query, *values).fetchall()
        return found[0][0] if found else None

    def _check_in_place(self) -> None:
        try:
            in_place = os.stat(self._path).st_ino == self._inode
        except OSError:
            in_place = False
        if not in_place:  # SQLite would go on writing to a file that no later run can find
            raise _error(self._path, "was deleted or replaced while the job was running")

    def _lock_and_check(self) -> None:
        """Take the lock, and write nothing before the file is known to be ours or empty."""
        if 0 < self._path.stat().st_size < _SQLITE_HEADER_BYTES:  # SQLite takes one byte for empty
            raise _error(self._path, _FOREIGN)
        self._db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; ROLLBACK;")
        owner, version, tables = self._db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if owner == version == tables == 0:
            self._db.executescript(f"BEGIN; {_CREATE} {_UPGRADE} COMMIT;")
        elif owner != APPLICATION_ID:
            raise _error(self._path, _FOREIGN)
        elif version > VERSION:
            raise _error(
                self._path,
                f"has format version {version}, which is newer than the version {VERSION} "
                "that this stackllm reads; upgrade stackllm",
            )
        elif version == 1:
            self._db.create_function("is_unfinished", 1, is_unfinished)
            self._db.executescript(f"BEGIN; {_UPGRADE} {_FROM_FORMAT_1} COMMIT;")


class _Lock:
    """An `flock` on a file beside the checkpoint.

    SQLite's own lock is a POSIX record lock, which a process loses when it closes any descriptor
    of the file, as copying it does. On Windows, SQLite's lock is enough.
    """

    def __init__(self, checkpoint: Path) -> None:
        self._path = f"{os.path.realpath(checkpoint)}-lock"
        self._descriptor: int | None = None

    def acquire(self) -> None:
        """Raises BlockingIOError if another job has it."""
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.fstat(descriptor).st_nlink:  # its last holder has just removed it
                    raise BlockingIOError
            except BaseException:
                os.close(descriptor)
                raise
            self._descriptor = descriptor
            _held_locks.add(self)

    def release(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.unlink(self._path)
            self.close()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        _held_locks.discard(self)
        if descriptor is not None:
            os.close(descriptor)


_held_locks: set[_Lock] = set()


def _close_inherited_locks() -> None:
    """Otherwise a forked child would keep the checkpoint locked after its parent was killed."""
    for lock in [*_held_locks]:
        lock.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited_locks)


def _close(db: sqlite3.Connection, lock: _Lock, opened_by: int) -> None:
    if os.getpid() == opened_by:
        db.close()
        lock.release()
    else:
        # Closing it in a forked child would delete the log that the parent is still writing.
        # Python closes whatever it frees, even at exit, so the connection is leaked on purpose.
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(db))


def _code_of(error: sqlite3.Error) -> int:
    """SQLite's primary result code, which is the low byte of the extended one."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _explained(path: Path, error: sqlite3.Error) -> CheckpointError:
    return _error(path, _PROBLEMS.get(_code_of(error), f"can't be used: {error}"))


def _error(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(f"the checkpoint {str(path)!r} {problem}")
