"""Rows of named values, read from CSV, JSON or a workbook, and written to any of them."""

import csv
import io
import json
import math
import pickle
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import count, islice, takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

from .._util.json import Json, excerpt
from . import _workbook
from ._inputs import STDIN, name_of
from ._terminal import CommandError

_JSONL_SUFFIXES = (".jsonl", ".ndjson")
OUTPUT_SUFFIXES = (".csv", ".xlsx", *_JSONL_SUFFIXES)
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
"""How many records, titles and empty rows included, may come before the header."""
_MAX_CELL_CHARACTERS = 2**26
_JSON_ARRAY = re.compile(r"\[\s*(\{|\]\s*$)")
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)*([eE][+-]?\d+)?", re.ASCII)
_FENCE = "```"
"""A table that was copied from Markdown has one before its header and one after its rows."""
_BOM = "\ufeff"


class CsvStyle(NamedTuple):
    """How to write CSV so that the program that saved the input can open it."""

    delimiter: str = ","
    encoding: str = "utf-8"


class Table:
    """A file's rows, checked in full and kept in a temporary file. It can be iterated again."""

    def __init__(self) -> None:
        self.columns: list[str] = []
        self.style = CsvStyle()
        self._positions: dict[str, int] | None = None
        self._file, self._size = tempfile.TemporaryFile(), 0  # noqa: SIM115

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Json]:
        offset = 0
        for _ in range(self._size):
            self._file.seek(offset)
            row, offset = pickle.load(self._file), self._file.tell()
            if self._positions is not None:
                row = {name: row[at] if row[at:] else "" for name, at in self._positions.items()}
            yield row

    def close(self) -> None:
        self._file.close()

    def fill_with_objects(self, rows: Iterable[Json]) -> None:
        keys: Json = {}
        for row in rows:
            keys |= dict.fromkeys(row)
            self._append(row)
        self.columns = list(keys)

    def fill_with_records(self, header: Sequence[str], records: Iterable[Sequence[str]]) -> None:
        """Empty records are left out, as are columns with no title and no value."""
        used = {at for at, title in enumerate(header) if title.strip()}
        for record in records:
            if filled := [at for at, cell in enumerate(record) if cell.strip()]:
                used.update(filled)
                self._append(record)
        self._positions = {}
        for at in sorted(used):
            title = header[at].strip() if header[at:] else ""
            self._positions[unique(title or f"column_{at + 1}", self._positions)] = at
        self.columns = list(self._positions)

    def _append(self, row: object) -> None:
        pickle.dump(row, self._file)
        self._size += 1


def folded(name: str) -> str:
    """A column's name, as it is compared: letter case and spacing don't count."""
    return " ".join(name.split()).casefold()


def unique(name: str, taken: Collection[str]) -> str:
    """`name`, numbered if it is taken."""
    others = set(map(folded, taken))
    candidates = (name if n == 1 else f"{name}_{n}" for n in count(1))
    return next(candidate for candidate in candidates if folded(candidate) not in others)


def as_text(value: object) -> str:
    """A value as a cell or a prompt holds it. Null and NaN, a data frame's null, are empty."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_table(
    path: Path, needed: Collection[str], encoding: str = "utf-8", sheet: str | None = None
) -> Table:
    """The rows of a file whose header has the `needed` columns. The caller closes the table."""
    name, wanted = name_of(path), set(map(folded, needed))
    with ExitStack() as files, ExitStack() as on_failure:
        file, table = _open_seekable(path, files), Table()
        on_failure.callback(table.close)
        if _workbook.is_workbook(file, name):
            _read_workbook(table, files.enter_context(_workbook.Book(file, name)), sheet, wanted)
        elif sheet is not None:
            raise CommandError(f"{name} isn't a workbook, so leave --sheet out")
        else:
            try:
                _read_text(table, _Text(file, encoding), name, path.suffix.lower(), wanted)
            except UnicodeError as error:
                raise CommandError(
                    f"{name} isn't {encoding} text ({getattr(error, 'reason', error)}); name its "
                    "encoding with --encoding, such as cp1252 or utf-16, or save it as UTF-8"
                ) from None
        on_failure.pop_all()
    return table


def write_table(
    file: IO[bytes], suffix: str, columns: Sequence[str], rows: Iterable[Json], style: CsvStyle
) -> None:
    if suffix == ".xlsx":
        _workbook.write(file, columns, ([_typed(row.get(c)) for c in columns] for row in rows))
        return
    encoding = style.encoding if suffix == ".csv" else "utf-8"
    text = io.TextIOWrapper(file, encoding, errors="backslashreplace", newline="")
    if suffix == ".csv":
        writer = csv.writer(text, delimiter=style.delimiter)
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    else:
        text.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    text.detach()


def _cell(value: object) -> str:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _typed(value: object) -> str | float:
    """A workbook keeps 15 digits of a number, so a longer integer goes as text."""
    return value if isinstance(value, int | float) and abs(value) < 1e15 else as_text(value)


def _open_seekable(path: Path, files: ExitStack) -> IO[bytes]:
    """The file, or a copy of a pipe's contents, since the header is looked for more than once."""
    try:
        if str(path) != STDIN:
            source: IO[bytes] = files.enter_context(path.open("rb"))
        else:
            source = sys.stdin.buffer if sys.stdin else io.BytesIO()
    except OSError as error:
        raise CommandError(f"can't read {path}: {error.strerror}") from None
    if str(path) != STDIN and source.seekable():
        return source
    copy = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(source, copy)
    copy.seek(0)
    return copy


class _Text:
    """A text file that can be read from its start again. CRLF and CR read as LF."""

    def __init__(self, file: IO[bytes], encoding: str) -> None:
        self._text = io.TextIOWrapper(file, encoding)
        self._has_mark = self._text.read(1) == _BOM
        # Excel takes a file with no mark to be in the local code page, which few replies fit.
        self.output_encoding = "utf-8-sig"
        if "16" in (name := encoding.lower().replace("_", "-")) and name.startswith("utf"):
            self.output_encoding = "utf-16"
        elif name in ("utf-8", "utf8") and not self._has_mark:
            self.output_encoding = "utf-8"

    def start(self) -> IO[str]:
        self._text.seek(0)
        self._text.read(self._has_mark)
        return self._text


def _read_text(table: Table, text: _Text, name: str, suffix: str, needed: set[str]) -> None:
    file, opening = text.start(), ""
    while len(opening) < 100 and (more := file.read(1000)):
        opening = (opening + more).lstrip()
    if not opening:
        raise CommandError(f"{name} is empty")
    delimiter = ","
    if _JSON_ARRAY.match(opening) or (suffix == ".json" and opening.startswith("[")):
        table.fill_with_objects(_json_array(text.start(), name))
    elif suffix in _JSONL_SUFFIXES or opening.startswith("{"):
        lines = ((n, line) for n, line in enumerate(text.start(), 1) if line.strip())
        table.fill_with_objects(_json_line(line, f"{name}, line {n}") for n, line in lines)
    else:
        delimiter = _read_csv(table, text, name, needed)
    table.style = CsvStyle(delimiter, text.output_encoding)


def _json_array(file: IO[str], name: str) -> list[Json]:
    text = file.read()
    try:
        rows: list[Any] = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{name} isn't a valid JSON array: {error}") from None
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise CommandError(f"{name}, item {number}: each item must be an object, one to a row")
    return rows


def _json_line(line: str, where: str) -> Json:
    try:
        if isinstance(row := json.loads(line), dict):  # it takes the NaN that Python writes
            return row
        problem = "this isn't an object"
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at column {error.pos + 1}"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise CommandError(
        f"{where}: JSONL has one whole JSON object on each line; {problem}: "
        + excerpt(line.strip(), 40)
    )


def _read_csv(table: Table, text: _Text, name: str, needed: set[str]) -> str:
    """Returns the delimiter."""
    csv.field_size_limit(max(_MAX_CELL_CHARACTERS, csv.field_size_limit()))
    openings: list[_Opening] = []
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):  # the full read reports it, if this is the right delimiter
            records = islice(csv.reader(text.start(), delimiter=delimiter), _HEADER_WITHIN)
            openings.extend(_Opening(delimiter, at, cells) for at, cells in enumerate(records))
    delimiter, skipped, header = _find_header(openings, name, needed)
    if len(header) == 1:
        delimiter = _unused_delimiter(text)
    spaced = len(header) > 1 and all(title.startswith(" ") for title in header[1:])
    is_fenced = text.start().read(len(_FENCE)) == _FENCE
    reader = csv.reader(text.start(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = 1

    def checked() -> Iterator[list[str]]:
        nonlocal line
        line = reader.line_num + 1
        for record in reader:
            if _width(record[len(header) :]):
                raise csv.Error(f"it has {len(record)} cells, but the header has {len(header)}")
            if not (is_fenced and record == [_FENCE]):
                yield record
            line = reader.line_num + 1

    try:
        header = next(islice(reader, skipped, None))
        table.fill_with_records(header, checked())
    except csv.Error as error:
        raise CommandError(
            f"{name}, line {line}: {error}; a cell that holds {delimiter!r}, a quote or a line "
            'break must be in double quotes, with its own quotes doubled ("")'
        ) from None
    return delimiter


def _read_workbook(table: Table, book: _workbook.Book, sheet: str | None, needed: set[str]) -> None:
    openings = [
        _Opening(title, at, cells)
        for title in book.sheets(sheet)
        for at, cells in enumerate(islice(book.first_rows(title), _HEADER_WITHIN))
    ]
    if len(titles := [*dict.fromkeys(each.source for each in openings if each.has(needed))]) > 1:
        raise CommandError(
            f"{book.name} has the prompt's columns on the sheets {titles}; choose one with --sheet"
        )
    on_its_sheet = [each for each in openings if each.source in titles]
    title, skipped, header = _find_header(on_its_sheet or openings, book.name, needed)
    table.fill_with_records(header, book.rows(title, skipped + 1))
    table.style = CsvStyle(encoding="utf-8-sig")


class _Opening(NamedTuple):
    """A record that may be the header."""

    source: str
    """The delimiter that it was read with, or its sheet."""
    position: int
    cells: list[str]

    def has(self, needed: set[str]) -> bool:
        return needed <= set(map(folded, self.cells))

    def __str__(self) -> str:
        return f"row {self.position + 1} ({excerpt(', '.join(self.cells), 80)})"


def _find_header(openings: list[_Opening], name: str, needed: set[str]) -> _Opening:
    """The first record that names the needed columns, by the delimiter that splits it most."""
    openings.sort(key=lambda opening: (opening.position, -_width(opening.cells)))
    if not any(_width(each.cells) for each in openings):
        raise CommandError(f"{name} has no cell that can be read")
    if (header := next((each for each in openings if each.has(needed)), None)) is None:
        widest = max(openings, key=lambda opening: _width(opening.cells))
        raise CommandError(
            f"{name} has no header row with the prompt's columns, {sorted(needed)}; "
            f"the likeliest header is {excerpt(', '.join(widest.cells), 200)}"
        )
    for wanted in needed:
        if list(map(folded, header.cells)).count(wanted) > 1:
            raise CommandError(f"{name} has two columns named {wanted!r}; rename one")
    _refuse_a_rival(header, openings, name, needed)
    return header


def _refuse_a_rival(
    header: _Opening, openings: list[_Opening], name: str, needed: set[str]
) -> None:
    """Raise if another record could as well be the header, since a wrong choice loses rows.

    A title or a value may happen to be a column's name.
    """
    width = _width(header.cells)
    # A header of one column doesn't show the delimiter.
    others = [each for each in openings if each.source == header.source or width == 1]
    for other in others:
        if other.has(needed) and _width(other.cells) > width:
            raise CommandError(
                f"{name} has two rows that could be its header, {header} and {other}. If it is the "
                "second, delete the first. If not, give every column a title, and in a CSV put "
                "quotes around a cell that holds a delimiter"
            )
    above = reversed(others[: header.position] if _filled(header.cells) > 1 else [])
    adjoining = [*takewhile(lambda other: _width(other.cells), above)]
    for other in reversed(adjoining):
        if _filled(other.cells) >= _filled(header.cells):
            raise CommandError(
                f"{name} has two rows that could be its header, {other} and {header}. If it is the "
                f"first, it lacks the prompt's columns, {sorted(needed)}. If not, put an empty row "
                "above the second"
            )


def _unused_delimiter(text: _Text) -> str:
    """A delimiter that splits no row of a one-column file, whose header can't show which it has.

    A spreadsheet that separates cells with semicolons leaves the commas in a cell unquoted.
    """
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            if all(len(row) < 2 for row in csv.reader(text.start(), delimiter=delimiter)):
                return delimiter
    return _DELIMITERS[0]


def _width(cells: Iterable[str]) -> int:
    """The position of the last cell that isn't empty, counting from 1, or 0 if there is none."""
    return max((at for at, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
