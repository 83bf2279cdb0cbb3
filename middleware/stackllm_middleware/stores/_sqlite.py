"""A store in a file, for the processes of one machine."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from stackllm import StoreUnavailableError

from .._shared.settings import require_positive
from . import _sqlite_tables as tables
from ._outage import unavailable
from ._protocol import Entry, Shortfall, Ticket
from ._worker import shared_worker

if TYPE_CHECKING:
    from sqlite3 import Connection

_BUSY_PAUSE = 0.002
_JOURNALS = ("-shm", "-wal")

# Held while any connection is in use, so that a fork can close them all first. SQLite tracks its
# file locks in process memory, and a child that inherits that record skips locks that it needs.
# It is reentrant because the garbage collector may close a connection at any point.
_in_use = threading.RLock()
_connections: dict[_File, Connection] = {}


def _before_fork() -> None:
    _in_use.acquire()
    while _connections:
        _connections.popitem()[1].close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_in_use.release, after_in_child=_in_use.release
    )


class SQLiteStore:
    """`path` must be on a local disk. `timeout` is the longest wait for another process's lock."""

    def __init__(self, path: str | os.PathLike[str], *, timeout: float = 10.0) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError("a SQLite store needs a file; leave store= out to keep it in memory")
        # Absolute, so that a worker with another working directory finds the same file.
        self.path = os.path.abspath(os.path.expanduser(path))
        self.location = os.path.realpath(self.path)
        self.timeout = timeout
        require_positive(self, "timeout")
        if not os.path.isdir(folder := os.path.dirname(self.path)):
            raise ValueError(
                f"the SQLite store's folder, {folder}, doesn't exist; in a URL, "
                "sqlite:///limits.db is a relative path, and sqlite:////var/limits.db is absolute"
            )
        import sqlite3  # noqa: F401  (or the worker would import it, perhaps during a fork)

        # Two workers, so that a read never waits behind a write that another process blocks.
        self._writer = shared_worker(_File, timeout, self.path, "BEGIN IMMEDIATE")
        self._reader = shared_worker(_File, timeout, self.path, "BEGIN")

    async def reserve(
        self,
        entries: Sequence[Entry],
        limits: Mapping[str, int],
        now: float,
        ticket: Ticket | None = None,
    ) -> list[Shortfall]:
        shortfalls: list[Shortfall] = await self._writer.get().run(
            lambda db: tables.reserve(db, entries, limits, now, ticket)
        )
        return shortfalls

    async def write(self, entries: Sequence[Entry], now: float) -> None:
        await self._writer.get().run(lambda db: tables.write(db, entries, now))

    async def get(self, key: str, now: float) -> bytes | None:
        value: bytes | None = await self._reader.get().run(lambda db: tables.get(db, key, now))
        return value

    async def put(self, key: str, value: bytes, expires: float, now: float) -> None:
        await self._writer.get().run(lambda db: tables.put(db, key, value, expires, now))

    async def aclose(self) -> None:
        await self._writer.get().aclose()
        await self._reader.get().aclose()

    def __repr__(self) -> str:
        return f"SQLiteStore({self.path!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), timeout=self.timeout), (self.path,)

    async def reset_meter(self, meter: str, running: str, now: float) -> None:
        await self._writer.get().run(lambda db: tables.reset_meter(db, meter, running, now))

    async def expire_by(self, meter: str, latest: float) -> None:
        await self._writer.get().run(lambda db: tables.expire_by(db, meter, latest))


class _File:
    """One connection, on which each batch of commands is one transaction."""

    def __init__(self, timeout: float, path: str, begin: str) -> None:
        self._timeout, self._path, self._begin = timeout, path, begin
        self._opened: list[int | None] = []

    def execute(self, commands: Sequence[Callable[[Connection], Any]]) -> Sequence[Any]:
        import sqlite3

        # SQLite's own busy timeout would hold `_in_use`, and doesn't cover the switch to WAL.
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                with _in_use, self._connect() as db:
                    db.execute(self._begin)
                    return [command(db) for command in commands]
            except (sqlite3.Error, OverflowError) as error:
                problem = f"the SQLite store at {self._path} failed: {error}"
                if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                    if time.monotonic() > deadline:
                        raise unavailable(problem) from error
                elif len(commands) > 1:  # it was rolled back, and may be one command's fault
                    return [self._alone(command) for command in commands]
                else:
                    raise StoreUnavailableError(problem) from error
            time.sleep(_BUSY_PAUSE)

    def close(self) -> None:
        with _in_use:
            if self in _connections:
                _connections.pop(self).close()

    def _alone(self, command: Callable[[Connection], Any]) -> Any:
        try:
            return self.execute([command])[0]
        except StoreUnavailableError as error:
            return error

    def _connect(self) -> Connection:
        import logging
        import sqlite3

        if self in _connections:
            if self._inodes() == self._opened:
                return _connections[self]
            # Going on with the old file would give this process a budget of its own.
            logging.getLogger("stackllm").warning(
                "the SQLite store at %s was deleted or replaced while in use; its limits and "
                "budgets go on from what the file there now holds",
                self._path,
            )
            self.close()
        *journals, database = self._inodes()
        if database is None and any(journals):  # these journals belong to the deleted file
            for suffix in _JOURNALS:
                with suppress(OSError):
                    os.remove(self._path + suffix)
        db = sqlite3.connect(self._path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            tables.prepare(db)
        except sqlite3.Error:
            db.close()
            raise
        _connections[self], self._opened = db, self._inodes()
        return db

    def _inodes(self) -> list[int | None]:
        """The journals' inodes, then the database's: the reverse of their order of creation."""
        return [_inode(self._path + suffix) for suffix in (*_JOURNALS, "")]


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None
