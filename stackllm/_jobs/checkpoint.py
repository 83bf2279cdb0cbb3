"""A bulk job's SQLite file. docs/bulk.md describes its format, which every later release reads."""

import asyncio
import os
import sqlite3
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from .._records.errors import CheckpointError

APPLICATION_ID = int.from_bytes(b"sllb")
VERSION = 1

_LOCK_WAIT_SECONDS = 1.0
"""A job that was just left with `break`, or killed, takes a moment to release its file."""
_SQLITE_HEADER_BYTES = 100
_CREATE = f"""
    BEGIN;
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {VERSION};
    CREATE TABLE replies (id TEXT PRIMARY KEY, request TEXT NOT NULL, response TEXT NOT NULL);
    COMMIT;
"""
# A commit to the write-ahead log survives a killed process without waiting for the disk. The ids
# of this run go in a temporary table, which spills to a file, so that memory stays flat.
_START_RUN = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA temp_store = FILE;
    PRAGMA temp.journal_mode = OFF;
    CREATE TEMP TABLE seen (id TEXT PRIMARY KEY) WITHOUT ROWID;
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


class Checkpoint:
    """Replies by row id. It holds the file's lock until it is closed or its process dies."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # Not tied to a thread, since the garbage collector may close it from any.
        self._db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
        self.close = weakref.finalize(self, _close, self._db, os.getpid())
        try:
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
            await asyncio.sleep(0.02)

    def is_new_id(self, id: str) -> bool:
        """Record that this run has met `id`. Returns False if it had met it before."""
        return self.execute("INSERT OR IGNORE INTO seen VALUES (?)", id).rowcount == 1

    def load(self, id: str, request: str) -> str | None:
        """The row's stored reply, if it answers the request with this digest."""
        query = "SELECT response FROM replies WHERE id = ? AND request = ?"
        found = self.execute(query, id, request).fetchone()
        return found[0] if found else None

    def save(self, id: str, request: str, response: str) -> None:
        """Store a reply in place of any earlier one. Once this returns, a kill can't lose it."""
        self.execute("INSERT OR REPLACE INTO replies VALUES (?, ?, ?)", id, request, response)
        self._check_in_place()

    def has_batched_rows(self) -> bool:
        """Whether an earlier run has left any row in a batch, or on its way to one."""
        if not self.execute("SELECT 1 FROM sqlite_master WHERE name = 'batch_requests'").fetchall():
            return False
        return bool(self.execute("SELECT 1 FROM batch_requests LIMIT 1").fetchall())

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
            self._db.executescript(_CREATE)
        elif owner != APPLICATION_ID:
            raise _error(self._path, _FOREIGN)
        elif version > VERSION:
            raise _error(
                self._path,
                f"has format version {version}, which is newer than the version {VERSION} "
                "that this stackllm reads; upgrade stackllm",
            )


def _close(db: sqlite3.Connection, opened_by: int) -> None:
    if os.getpid() == opened_by:
        db.close()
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
