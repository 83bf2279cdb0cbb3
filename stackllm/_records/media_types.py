"""Telling what media is from its first bytes, in whatever form the caller holds it."""

import base64
import os
import re
from pathlib import Path
from typing import IO
from urllib.parse import unquote_to_bytes

from .errors import InvalidRequestError

PDF = "application/pdf"
Data = bytes | bytearray | memoryview | IO[bytes] | str
"""Bytes, an open binary file, base64 text or a `data:` URL."""

_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/avif": rb"....ftyp(?:avi[fs]|mif1.{4,24}avif)",
    "image/heic": rb"....ftyphe[iv][cxms]",
    "image/heif": rb"....ftypm[is]f1",
    "image/tiff": rb"II\*\x00|MM\x00\*",
    "image/bmp": rb"BM....\x00{4}",
    "application/zip": rb"PK\x03\x04",
    PDF: rb"(?:\xef\xbb\xbf)?\s*%PDF-",
    "image/svg+xml": rb"(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*)?<svg",
    "text/html": rb"(?:\xef\xbb\xbf)?\s*<(?i:!doctype html|html)",
}
_HEAD = 128  # characters of base64
_DATA_URL = re.compile(r"data:([^;,]*)((?:;[^;,]*)*),", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")


def sniff(data: bytes) -> str | None:
    """The media type that `data`'s first bytes show, if they show one."""
    return next((kind for kind, s in _SIGNATURES.items() if re.match(s, data, re.DOTALL)), None)


def sniff_base64(text: str) -> str | None:
    try:
        head = "".join(text[:_HEAD].split())
        return sniff(base64.b64decode(head[: len(head) // 4 * 4]))
    except ValueError:
        return None


def standard_type(label: str | None) -> str | None:
    """A label as vendors take it: in lower case, with no parameters, and never `image/jpg`."""
    kind = (label or "").partition(";")[0].strip().lower()
    return {"image/jpg": "image/jpeg", "application/octet-stream": ""}.get(kind, kind) or None


def is_data_url(text: object) -> bool:
    return isinstance(text, str) and text[:5].lower() == "data:"


def as_base64(text: str) -> tuple[str, str | None]:
    """Standard base64 from a `data:` URL or any variant of base64, and the URL's media type."""
    label = None
    if url := _DATA_URL.match(text):
        text, label = text[url.end() :], url[1] or None
        if "base64" not in url[2].lower() or "%" in text:
            data = unquote_to_bytes(text)
            text = (data if "base64" in url[2].lower() else base64.b64encode(data)).decode(
                "latin-1"
            )
    # A search is far quicker than a translation, and this runs for each image of each call.
    if "\n" in text or "-" in text or "_" in text or " " in text:
        standard = text.translate(_URL_SAFE).rstrip("=")
        standard += "=" * (-len(standard) % 4)
        text = standard if sniff_base64(standard) else text
    elif len(text) % 4 and sniff_base64(text):
        text += "=" * (-len(text) % 4)
    return text, label


def read_data(data: Data) -> tuple[bytes, str | None]:
    """The bytes that `data` holds, and the media type of a `data:` URL."""
    if isinstance(data, str):
        text, label = as_base64(data)
        try:
            return base64.b64decode("".join(text.split()), validate=True), label
        except ValueError:
            raise InvalidRequestError(
                "media given as a string must be base64 or a data: URL; "
                "for a file use from_path, and for an address from_url"
            ) from None
    held = data.read() if hasattr(data, "read") else data
    if not isinstance(held, bytes | bytearray | memoryview):
        raise InvalidRequestError(
            f"media must be bytes or a file opened in binary mode, not {type(data).__name__}"
        )
    if not (content := bytes(held)):
        raise InvalidRequestError("the media is empty; if it is an open file, seek(0) first")
    if sniff(content) is None and sniff_base64(content[:_HEAD].decode("latin-1")):
        return read_data(content.decode("latin-1"))  # what b64encode returns is bytes too
    return content, None


def read_file(path: str | os.PathLike[str]) -> bytes:
    if re.match(r"https?://|data:", str(path)):
        raise InvalidRequestError("from_path was given a URL; use from_url")
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"can't read {path}: {error.strerror}") from error
    if not data:
        raise InvalidRequestError(f"{path} is empty")
    return data
