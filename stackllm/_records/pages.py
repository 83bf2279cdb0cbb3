"""How long a document is, which decides what it costs. Its size says little: pictures fill most."""

import io
import math
import re
import zlib
from typing import IO

from .media_types import MIB, PDF

_CHUNK_BYTES = 4 * MIB
_OVERLAP_BYTES = MIB // 4
_MAX_INFLATED_BYTES = 64 * MIB
"""What is unpacked of one file, so that a small hostile one can't take long."""
_LEAST_CHARGE = 16 * 1024  # against that, for each packed part

_PAGE = re.compile(rb"/Type\s{0,32}/Page\b")
_OBJECT_STREAM = re.compile(rb"/Type\s{0,32}/ObjStm\b")
_STREAM_START = re.compile(rb"stream\r?\n")

_TEXT_PART = re.compile(
    r"(word/(document|\w+notes|comments)|ppt/\w*[sS]lides/\w+|xl/(sharedStrings|worksheets/\w+)"
    r"|content)\.xml"
)
_TAG = re.compile(rb"<[^<>]*>")
_TEXT_BYTES_PER_PAGE = 8000


def pages_in(file: IO[bytes], media_type: str) -> int | None:
    """A PDF's pages, or those that an office file's text would fill. None if it doesn't show."""
    if media_type == PDF:
        return _pdf_pages(file) or None
    if media_type.startswith(("application/vnd.openxmlformats", "application/vnd.oasis")):
        return math.ceil(_office_text_bytes(file) / _TEXT_BYTES_PER_PAGE) or None
    return None


def _pdf_pages(file: IO[bytes]) -> int:
    """Counts page objects, so a page that was edited in place may count twice."""
    pages, allowance = 0, _MAX_INFLATED_BYTES
    for start in range(0, file.seek(0, io.SEEK_END), _CHUNK_BYTES):
        file.seek(start)
        chunk = file.read(_CHUNK_BYTES + _OVERLAP_BYTES)
        pages += len(_PAGE.findall(chunk)) - len(_PAGE.findall(chunk, _CHUNK_BYTES))
        for header in _OBJECT_STREAM.finditer(chunk):
            if header.start() >= _CHUNK_BYTES or allowance <= 0:
                break
            objects = _inflated(chunk, header.end())
            pages += len(_PAGE.findall(objects))
            allowance -= max(len(objects), _LEAST_CHARGE)
    return pages


def _inflated(chunk: bytes, position: int) -> bytes:
    """The content of the next stream. Empty if it is encrypted, or isn't compressed."""
    if not (found := _STREAM_START.search(chunk, position, position + 1024)):
        return b""
    try:
        packed = chunk[found.end() : found.end() + _OVERLAP_BYTES]
        return zlib.decompressobj().decompress(packed, _CHUNK_BYTES)
    except zlib.error:
        return b""


def _office_text_bytes(file: IO[bytes]) -> int:
    import zipfile  # late: most programs send no office file

    size, allowance = 0, _MAX_INFLATED_BYTES
    try:
        with zipfile.ZipFile(file) as archive:
            for part in archive.infolist():
                if allowance <= 0:
                    break
                if _TEXT_PART.fullmatch(part.filename) and part.compress_type <= zlib.DEFLATED:
                    with archive.open(part) as content:
                        sample = content.read(MIB // 4)
                    # The rest of a long part is taken to have the same share of markup.
                    size += len(_TAG.sub(b"", sample)) * part.file_size // max(len(sample), 1)
                    allowance -= max(len(sample), _LEAST_CHARGE)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError):
        return 0  # it is damaged or encrypted, which is for the service to judge
    return size
