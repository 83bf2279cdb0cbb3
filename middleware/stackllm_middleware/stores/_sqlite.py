"""A store in a file, for the processes of one machine."""

from __future__ import annotations

import asyncio
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from stackllm import LoopLocal, StoreUnavailableError

from .._shared.settings import require_positive
from . import _sqlite_tables as tables
from ._outage import unavailable
from ._protocol import Entry, Shortfall, Ticket

if TYPE_CHECKING:
    from sqlite3 import Connection

_T = TypeVar("_T")
_BUSY_PAUSE = 0.002

# Held while any connection is in use, so that a fork can close them all first. SQLite tracks its
# file locks in process memory, and a child that inherits that record skips locks that it needs.
_in_use = threading.Lock()
_connections: dict[_Worker, Connection] = {}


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
        self.timeout = timeout
        require_positive(self, "timeout")
        if not os.path.isdir(folder := os.path.dirname(self.path)):
            raise ValueError(
                f"the SQLite store's folder, {folder}, doesn't exist; in a URL, "
                "sqlite:///limits.db is a relative path, and sqlite:////var/limits.db is absolute"
            )
        self._worker = LoopLocal(partial(_Worker, self.path, timeout), _Worker.aclose)

    async def reserve(
        self,
        entries: Sequence[Entry],
        limits: Mapping[str, int],
        now: float,
        ticket: Ticket | None = None,
    ) -> list[Shortfall]:
        return await self._run(lambda db: tables.reserve(db, entries, limits, now, ticket))

    async def write(self, entries: Sequence[Entry], now: float) -> None:
        await self._run(lambda db: tables.write(db, entries, now))

    async def get(self, key: str, now: float) -> bytes | None:
        return await self._run(lambda db: tables.get(db, key, now), "BEGIN")

    async def put(self, key: str, value: bytes, expires: float, now: float) -> None:
        await self._run(lambda db: tables.put(db, key, value, expires, now))

    async def aclose(self) -> None:
        await self._worker.aclose()

    def __repr__(self) -> str:
        return f"SQLiteStore({self.path!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), timeout=self.timeout), (self.path,)

    async def _run(self, work: Callable[[Connection], _T], begin: str = "BEGIN IMMEDIATE") -> _T:
        return await (await self._worker.get()).run(work, begin)


class _Worker:
    """A connection and its thread. The loop's own threads are left free for name look-ups."""

    def __init__(self, path: str, timeout: float) -> None:
        from concurrent.futures import ThreadPoolExecutor

        self._path = path
        self._timeout = timeout
        self._thread = ThreadPoolExecutor(1, "stackllm-sqlite")

    def run(self, work: Callable[[Connection], _T], begin: str) -> asyncio.Future[_T]:
        # Counted from now, or the jobs queued behind a locked file would each wait in turn.
        deadline = time.monotonic() + self._timeout
        return asyncio.wrap_future(self._thread.submit(self._persist, work, begin, deadline))

    async def aclose(self) -> None:
        try:
            closed = self._thread.submit(self._disconnect)
        except RuntimeError:  # the interpreter is exiting, and has ended the thread
            self._disconnect()
        else:
            self._thread.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(closed))

    def _persist(self, work: Callable[[Connection], _T], begin: str, deadline: float) -> _T:
        import sqlite3

        # Not SQLite's own busy wait, which would keep `_in_use` and skips the switch to WAL.
        while True:
            try:
                with _in_use, self._connect() as db:
                    db.execute(begin)
                    return work(db)
            except sqlite3.Error as error:
                problem = f"the SQLite store at {self._path} failed: {error}"
                if not getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                    raise StoreUnavailableError(problem) from error
                if time.monotonic() > deadline:
                    raise unavailable(problem) from error
            time.sleep(_BUSY_PAUSE)

    def _connect(self) -> Connection:
        import sqlite3

        if self not in _connections:
            db = sqlite3.connect(
                self._path, timeout=0, isolation_level=None, check_same_thread=False
            )
            try:
                db.executescript(tables.SCHEMA)
            except sqlite3.Error:
                db.close()
                raise
            _connections[self] = db
        return _connections[self]

    def _disconnect(self) -> None:
        with _in_use:
            if self in _connections:
                _connections.pop(self).close()
