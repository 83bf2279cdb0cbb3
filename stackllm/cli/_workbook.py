"""Excel workbooks: cells read as the sheet shows them, and written so that none is a formula."""

import importlib
import posixpath
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, Self
from xml.etree import ElementTree

from ._number_formats import shown
from ._terminal import CommandError

_ZIP, _OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_MAX_INFLATED_BYTES = 2**30
_MAX_ROWS, _MAX_CELL_CHARACTERS = 1_048_576, 32_767
_ESCAPED = re.compile(r"_x([0-9A-Fa-f]{4})_")
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


class Shown(str):
    """A number, date or truth value as its cell shows it. A workbook gets the value back."""

    value: Any
    number_format: str


def require_openpyxl() -> Any:
    try:
        return importlib.import_module("openpyxl")
    except ImportError:
        raise CommandError("workbooks need an extra: pip install 'stackllm[excel]'") from None


def is_workbook(file: IO[bytes], name: str) -> bool:
    magic = file.read(len(_ZIP))
    file.seek(0)
    if magic == _OLD_EXCEL:
        raise CommandError(
            f"{name} is an .xls workbook, or has a password; save it as .xlsx with no password"
        )
    return magic == _ZIP


class Book:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name, self._openpyxl = name, require_openpyxl()
        with self._reading():
            self._archive = zipfile.ZipFile(file)
            if sum(part.file_size for part in self._archive.infolist()) > _MAX_INFLATED_BYTES:
                raise CommandError(f"{name} inflates to over 1 GiB; save its sheet as CSV")
            self._book = self._openpyxl.load_workbook(file, read_only=True, data_only=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._book.close()

    def sheets(self, chosen: str | None) -> list[str]:
        """The titles of the visible sheets, or of the chosen one."""
        sheets = self._book.worksheets
        if chosen is None:
            return [sheet.title for sheet in sheets if sheet.sheet_state == "visible"]
        titles = [sheet.title for sheet in sheets]
        if found := [title for title in titles if title.casefold() == chosen.casefold()]:
            return found
        raise CommandError(f"{self.name} has no sheet {chosen!r}; its sheets are {titles}")

    def first_rows(self, title: str) -> Iterator[list[str]]:
        """The sheet's rows with no regard to merged cells, for finding its header."""
        sheet = self._book[title]
        sheet.reset_dimensions()  # some programs state a size that leaves rows out
        rows = sheet.iter_rows()
        while True:
            with self._reading():
                if (row := next(rows, None)) is None:
                    return
                cells = [*map(_text_of, row)]
            yield cells

    def rows(self, title: str, skipped: int) -> Iterator[list[str]]:
        """The rows below the first `skipped`. A cell merged over several shows in each."""
        with self._reading():
            merges = self._merges(title, skipped)
        spans: dict[int, tuple[int, str]] = {}
        for number, cells in enumerate(self.first_rows(title), 1):
            if number <= skipped:
                continue
            for at, last in merges.get(number, ()):
                spans[at] = last, cells[at] if cells[at:] else ""
            spans = {at: span for at, span in spans.items() if span[0] >= number}
            for at, (_, text) in spans.items():
                cells += [""] * (at + 1 - len(cells))
                cells[at] = text
            yield cells

    def _merges(self, title: str, header_row: int) -> dict[int, list[tuple[int, int]]]:
        """By first row, the column and last row of each merged range.

        Raises for a formula that was never calculated, in or below the header, since every column
        is copied to the output. openpyxl reports neither of these unless it holds the whole
        workbook in memory.
        """
        merges: dict[int, list[tuple[int, int]]] = {}
        row = 0
        with self._archive.open(self._part_of(title)) as part:
            for _, element in ElementTree.iterparse(part):
                tag = element.tag.rpartition("}")[2]
                if tag == "mergeCell":
                    ref = element.get("ref")
                    column, first, _, last = self._openpyxl.utils.range_boundaries(ref)
                    merges.setdefault(first, []).append((column - 1, last))
                elif tag in ("c", "f", "v"):  # their row is yet to be read
                    continue
                elif tag == "row" and (row := int(float(element.get("r", row + 1)))) >= header_row:
                    for cell in filter(_is_uncalculated, element):
                        where = f"cell {cell.get('r')}" if cell.get("r") else f"a cell in row {row}"
                        raise CommandError(
                            f"{self.name}, {where} of {title!r}: its formula has no saved value; "
                            "open the workbook in a spreadsheet program, and save it"
                        )
                element.clear()
        return merges

    def _part_of(self, title: str) -> str:
        def target(relations: str, **wanted: str) -> str:
            folder = posixpath.dirname(posixpath.dirname(relations))
            for relation in ElementTree.fromstring(self._archive.read(relations)):
                if all(relation.attrib[k].rpartition("/")[2] == v for k, v in wanted.items()):
                    path = posixpath.join("/", folder, relation.attrib["Target"])
                    return posixpath.normpath(path)[1:]
            raise KeyError(f"{relations} has no {wanted}")

        folder, name = posixpath.split(book := target("_rels/.rels", Type="officeDocument"))
        sheets = ElementTree.fromstring(self._archive.read(book)).iterfind("{*}sheets/*")
        sheet = next(each for each in sheets if each.get("name") == title)
        id = next(value for key, value in sheet.items() if key.endswith("}id"))
        return target(posixpath.join(folder, "_rels", f"{name}.rels"), Id=id)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions
                yield
        except CommandError:
            raise
        except Exception as error:  # a damaged file can make openpyxl raise anything
            raise CommandError(
                f"{self.name} can't be read as an .xlsx workbook: {error}; save it again as .xlsx"
            ) from None


def _is_uncalculated(cell: ElementTree.Element) -> bool:
    kind, value = cell.get("t"), cell.findtext("{*}v")
    # A formula whose result is empty text has the type "str", and an empty <v>.
    has_value = value or kind == "inlineStr" or (kind == "str" and value is not None)
    return not has_value and cell.find("{*}f") is not None


def _text_of(cell: Any) -> str:
    if cell.value is None:
        return ""
    if isinstance(cell.value, str):
        text = _ESCAPED.sub(lambda found: chr(int(found[1], 16)), cell.value)
        return text.replace("\r\n", "\n").replace("\r", "\n")
    text = Shown(shown(cell.value, cell.number_format or "General"))
    text.value, text.number_format = cell.value, cell.number_format or "General"
    return text


def write(file: IO[bytes], columns: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    openpyxl = require_openpyxl()
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell_of(value: str | float, number: int) -> Any:
        if isinstance(value, Shown):
            cell = openpyxl.cell.WriteOnlyCell(sheet, value.value)
            cell.number_format = value.number_format
            return cell
        if not isinstance(value, str) or not value:
            return None if value == "" else value
        text = _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", value)
        if len(text := text.encode(errors="backslashreplace").decode()) > _MAX_CELL_CHARACTERS:
            raise _too_large(f"row {number} has a text longer than a cell's 32,767 characters")
        cell = openpyxl.cell.WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # or text that starts with = would be stored as a formula
        if text.startswith(("=", "+", "-", "@")):
            cell.quotePrefix = True  # and it stays text when the cell is edited
        return cell

    try:
        sheet.append([cell_of(name, 1) for name in columns])
        for number, row in enumerate(rows, 2):
            if number > _MAX_ROWS:
                raise _too_large(f"a sheet holds at most {_MAX_ROWS:,} rows")
            sheet.append([cell_of(value, number) for value in row])
    finally:
        book.save(file)  # which also removes the sheet's temporary file


def _too_large(problem: str) -> CommandError:
    return CommandError(
        f"the workbook wasn't written: {problem}. The answers are kept, so run again with a .csv "
        "or .jsonl output, and name this job's checkpoint with --checkpoint"
    )
