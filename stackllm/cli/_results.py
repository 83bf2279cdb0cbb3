"""A bulk job's output: the outcomes beside the input's columns, and when it may be replaced."""

import asyncio
import hashlib
import os
import pickle
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import closing, suppress
from decimal import Decimal
from pathlib import Path

from .._jobs.checkpoint import Checkpoint
from .._records.response import Response
from .._util.json import Json
from ._tables import Table, folded, read_table, unique, write_table
from ._terminal import UNFINISHED, CommandError

_DIGEST_BYTES = 8


class Results:
    """The outcomes by the row's position, in a temporary database. A row with none wasn't run."""

    def __init__(self, source: Table, schema: Json | None) -> None:
        self.source, self.columns = source, list(source.columns)
        self._fields = {field: self._add(field) for field in (schema or {}).get("properties", ())}
        self._answer = None if self._fields else self._add("answer")
        self.error, self._cost = self._add("error"), self._add("cost")
        self._has_schema = schema is not None
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE outcomes (position INTEGER PRIMARY KEY, cells BLOB)")
        self.answered = 0
        self.cost: Decimal | None = None

    def close(self) -> None:
        self._db.close()

    def record(self, position: int, outcome: Response | Exception) -> None:
        cells: Json = {}
        if isinstance(outcome, Response):
            if self._answer:
                cells[self._answer] = outcome.parsed if self._has_schema else outcome.text
            elif isinstance(outcome.parsed, dict):
                cells = {column: outcome.parsed.get(f) for f, column in self._fields.items()}
            cells[self.error] = UNFINISHED.get(outcome.finish_reason)
            self.answered += cells[self.error] is None
        else:
            cells[self.error] = str(outcome) or type(outcome).__name__
        if (cost := getattr(outcome, "total_cost", None)) is not None:
            cells[self._cost] = float(cost)
            self.cost = (self.cost or 0) + cost
        self._db.execute("INSERT INTO outcomes VALUES (?, ?)", (position, pickle.dumps(cells)))

    def __iter__(self) -> Iterator[tuple[Json, Json]]:
        """Each of the input's rows, and the cells to add to it."""
        blank = dict.fromkeys(self.columns[len(self.source.columns) :]) | {self.error: "not run"}
        for position, row in enumerate(self.source):
            query = "SELECT cells FROM outcomes WHERE position = ?"
            found = self._db.execute(query, (position,)).fetchone()
            yield row, blank | pickle.loads(found[0]) if found else blank

    def _add(self, name: str) -> str:
        taken = folded(name) in map(folded, self.columns)
        self.columns.append(unique(f"answer_{name}" if taken else name, self.columns))
        return self.columns[-1]


class Output:
    """Replaces only a file that its checkpoint wrote, unless `force` is set.

    The checkpoint has each such file's digest, with the digests of the rows that it answers.
    """

    def __init__(self, path: Path, checkpoint: Path, *, force: bool) -> None:
        self._path, self._checkpoint, self._force = path, checkpoint, force
        self._aside = path.with_name(f"{path.stem}.new{path.suffix}")

    def check(self, results: Results) -> None:
        """Raise, before anything is sent, if the file is someone else's."""
        if not self._checkpoint.exists():
            self._answers_in(self._path, None)
            return
        with closing(self._open()) as checkpoint:
            if checkpoint.setting("upgraded"):  # its release recorded no output, so trust this one
                if self._path.exists():
                    unknown = bytes(_DIGEST_BYTES * _count_answers(self._path, results.error))
                    checkpoint.set_setting(_name_of(self._path), unknown)
                checkpoint.set_setting("upgraded", None)
            self._answers_in(self._path, checkpoint)

    def write(self, results: Results, *, sent: int, is_whole: bool) -> Path | None:
        """Write the results, to another file if this one would lose answers. Returns that path.

        `sent` is the number of rows that should have an answer. A job that stopped early may not
        have read all its finished rows back, so it writes nothing if the file would lose any.
        """
        with closing(self._open()) as checkpoint:
            path, earlier = self._path, self._answers_in(self._path, checkpoint)
            if results.answered < sent and _loses_answers(results, earlier):
                if not is_whole:
                    return None
                if not self._force:
                    self._answers_in(path := self._aside, checkpoint)
            _replace(path, results, checkpoint, like=self._path)
            is_stale = path == self._path and self._aside.is_file()
            if is_stale and checkpoint.setting(_name_of(self._aside)) is not None:
                self._aside.unlink()
        return path

    def _open(self) -> Checkpoint:
        return asyncio.run(Checkpoint.open(self._checkpoint.absolute()))

    def _answers_in(self, path: Path, checkpoint: Checkpoint | None) -> bytes:
        if not path.exists() or not path.stat().st_size:
            return b""
        answers: bytes | None = checkpoint.setting(_name_of(path)) if checkpoint else None
        if answers is None and not self._force:
            raise CommandError(
                f"{path} wasn't written by this job's checkpoint, or has been changed since; move "
                "it away, name another output, or overwrite it with --force"
            )
        return answers or b""


def _replace(path: Path, results: Results, checkpoint: Checkpoint, *, like: Path) -> None:
    """Write through a temporary file, so that a failure leaves any earlier output whole.

    The file gets the owner and permissions of `like`, if that exists.
    """
    answers = bytearray()

    def rows() -> Iterator[Json]:
        for row, cells in results:
            if cells[results.error] is None:
                answers.extend(_digest_of(row))
            yield row | cells

    target = path.resolve()  # a link stays a link
    partial = target.with_name(f".{target.name}.partial")
    partial.unlink(missing_ok=True)
    old = like.stat() if like.exists() else None
    partial.touch(0o600 if old else 0o666, exist_ok=False)
    try:
        with partial.open("wb") as file:
            write_table(file, path.suffix.lower(), results.columns, rows(), results.source.style)
        if old:
            with suppress(AttributeError, OSError):  # only root may give a file away
                os.chown(partial, -1, old.st_gid)
                os.chown(partial, old.st_uid, -1)
            partial.chmod(stat.S_IMODE(old.st_mode))
        replaced, name = target.exists() and _name_of(target), _name_of(partial)
        checkpoint.set_setting(name, bytes(answers))  # first, so that a kill can't disown the file
        os.replace(partial, target)
        if replaced and replaced != name:
            checkpoint.set_setting(replaced, None)
    finally:
        partial.unlink(missing_ok=True)


def _loses_answers(results: Results, earlier: bytes) -> bool:
    """Whether the results have fewer answers, or an error for a row that had an answer."""
    if results.answered < len(earlier) // _DIGEST_BYTES:
        return True
    had = {earlier[at : at + _DIGEST_BYTES] for at in range(0, len(earlier), _DIGEST_BYTES)}
    failed: set[bytes] = set()
    answered: set[bytes] = set()
    for row, cells in results if had else ():
        if (digest := _digest_of(row)) in had:
            (failed if cells[results.error] else answered).add(digest)
    return bool(failed - answered)


def _count_answers(path: Path, error_column: str) -> int:
    with suppress(CommandError), closing(read_table(path, [error_column])) as table:
        return sum(error_column in row and not row[error_column] for row in table)
    return 0


def _digest_of(row: Json) -> bytes:
    return hashlib.blake2b(ascii(row).encode(), digest_size=_DIGEST_BYTES).digest()


def _name_of(path: Path) -> str:
    with path.open("rb") as file:
        return f"output {hashlib.file_digest(file, 'sha256').hexdigest()}"
