"""Rows of named values, read from CSV or JSONL and written to either."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

from .._util.json import Json, excerpt
from ._inputs import name_of, read_text
from ._terminal import CommandError

JSONL_SUFFIXES = (".jsonl", ".ndjson")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
"""How many records, titles and empty rows included, may come before the header."""
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)*([eE][+-]?\d+)?", re.ASCII)


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[Json]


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


def read_table(path: Path, needed: Collection[str]) -> Table:
    """The rows of a file whose header has the `needed` columns."""
    name, text = name_of(path), read_text(path)
    if not text.strip():
        raise CommandError(f"{name} is empty")
    if path.suffix.lower() in JSONL_SUFFIXES or text.lstrip().startswith(("{", "[{", "[\n")):
        return _read_jsonl(text, name)
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    return _read_csv(text, name, set(map(folded, needed)))


def write_table(path: Path, table: Table) -> None:
    """Write through a temporary file, so that a failure leaves any earlier output whole."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        if path.suffix.lower() in JSONL_SUFFIXES:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in table.rows)
        else:
            writer = csv.writer(file)
            writer.writerow(map(_cell, table.columns))
            writer.writerows([_cell(row.get(name)) for name in table.columns] for row in table.rows)
    os.replace(partial, path)


def _cell(value: object) -> str:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _read_jsonl(text: str, name: str) -> Table:
    if text.lstrip().startswith("["):
        raise CommandError(f"{name} is a JSON array, not JSONL; convert it with: jq -c '.[]'")
    rows = [
        _read_object(line, f"{name}, line {number}")
        for number, line in enumerate(text.split("\n"), 1)  # splitlines() would split at U+2028
        if line.strip()
    ]
    return Table(list(dict.fromkeys(key for row in rows for key in row)), rows)


def _read_object(line: str, where: str) -> Json:
    try:
        if isinstance(row := json.loads(line), dict):  # it takes the NaN that Python writes
            return row
        problem = "this isn't an object"
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at column {error.colno}"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise CommandError(
        f"{where}: JSONL has one whole JSON object on each line; {problem}: {excerpt(line, 40)}"
    )


def _read_csv(text: str, name: str, needed: set[str]) -> Table:
    delimiter, skipped, header = _find_header(text, name, needed)
    spaced = len(header) > 1 and all(title.startswith(" ") for title in header[1:])
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    line, records = 1, []
    try:
        header = next(islice(reader, skipped, None))
        line = reader.line_num + 1
        for record in reader:
            if _width(record[len(header) :]):
                raise csv.Error(f"it has {len(record)} cells, but the header has {len(header)}")
            if _width(record):
                records.append(record + [""] * (len(header) - len(record)))
            line = reader.line_num + 1
    except csv.Error as error:
        raise CommandError(
            f"{name}, line {line}: {error}; a cell that holds {delimiter!r}, a quote or a line "
            'break must be in double quotes, with its own quotes doubled ("")'
        ) from None
    for wanted in needed:
        if list(map(folded, header)).count(wanted) > 1:
            raise CommandError(f"{name} has two columns named {wanted!r}; rename one")
    positions = dict(_named_positions(header, records))
    rows = [{column: record[at] for column, at in positions.items()} for record in records]
    return Table(list(positions), rows)


def _find_header(text: str, name: str, needed: set[str]) -> tuple[str, int, list[str]]:
    """The delimiter, position and cells of the widest record that names the needed columns."""
    openings: list[tuple[str, int, list[str]]] = []
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):  # the full read reports it, if this is the right delimiter
            records = islice(csv.reader(io.StringIO(text), delimiter=delimiter), _HEADER_WITHIN)
            openings += [(delimiter, index, record) for index, record in enumerate(records)]
    openings.sort(key=lambda opening: (-_width(opening[2]), opening[1]))
    for delimiter, index, record in openings:
        if needed <= set(map(folded, record)):
            return (delimiter if len(record) > 1 else _unused_delimiter(text)), index, record
    raise CommandError(
        f"{name} has no header row with the prompt's columns, {sorted(needed)}; "
        f"the likeliest header is {excerpt(', '.join(openings[0][2]), 200)}"
    )


def _unused_delimiter(text: str) -> str:
    """A delimiter that splits no row of a one-column file, whose header can't show which it has.

    A spreadsheet that separates cells with semicolons leaves the commas in a cell unquoted.
    """
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            if all(len(row) < 2 for row in csv.reader(io.StringIO(text), delimiter=delimiter)):
                return delimiter
    return _DELIMITERS[0]


def _named_positions(
    header: Sequence[str], records: Sequence[Sequence[str]]
) -> Iterator[tuple[str, int]]:
    names: list[str] = []
    for at, title in enumerate(header):
        if title.strip() or any(record[at].strip() for record in records):
            names.append(unique(title.strip() or f"column_{at + 1}", names))
            yield names[-1], at


def _width(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
