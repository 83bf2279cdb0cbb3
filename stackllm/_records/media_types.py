"""Reading media from whatever form the caller holds it in, and telling its type."""

import base64
import codecs
import os
import re
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import unquote_to_bytes

from .errors import InvalidRequestError

Data = bytes | bytearray | memoryview | IO[bytes] | str
"""Bytes, an open binary file, base64 text or a `data:` URL."""

PDF = "application/pdf"
TEXT = "text/plain"
PCM = "audio/pcm;rate=24000"
"""What OpenAI calls pcm16."""
MIB = 1024 * 1024
MAX_INLINE_BYTES = 100 * MIB
"""The largest file that any service takes inside a request."""
HEAD_BYTES = 8192
"""How much of a file's start decides its type."""

_LONGEST_QUOTED_PATH = 255
_OFFICE = "application/vnd.openxmlformats-officedocument"
# Python's mimetypes reads the machine's own tables, so a request's bytes would vary with them.
SUFFIXES = {
    "image/png": ("png",),
    "image/jpeg": ("jpg", "jpeg"),
    "image/gif": ("gif",),
    "image/webp": ("webp",),
    "image/heic": ("heic",),
    "image/heif": ("heif",),
    "audio/wav": ("wav",),
    "audio/mpeg": ("mp3",),
    "audio/aac": ("aac",),
    "audio/flac": ("flac",),
    "audio/ogg": ("ogg", "oga", "opus"),
    "audio/mp4": ("m4a",),
    "audio/aiff": ("aiff", "aif"),
    "audio/webm": ("weba",),
    "video/mp4": ("mp4", "m4v"),
    "video/quicktime": ("mov",),
    "video/webm": ("webm",),
    "video/x-matroska": ("mkv",),
    "video/mpeg": ("mpeg", "mpg"),
    "video/x-msvideo": ("avi",),
    "video/x-flv": ("flv",),
    "video/x-ms-wmv": ("wmv",),
    "video/3gpp": ("3gp",),
    PDF: ("pdf",),
    "application/msword": ("doc",),
    "application/vnd.ms-excel": ("xls",),
    "application/vnd.ms-powerpoint": ("ppt",),
    f"{_OFFICE}.wordprocessingml.document": ("docx",),
    f"{_OFFICE}.spreadsheetml.sheet": ("xlsx",),
    f"{_OFFICE}.presentationml.presentation": ("pptx",),
    "application/vnd.oasis.opendocument.text": ("odt",),
    TEXT: ("txt",),
    "text/csv": ("csv",),
    "text/html": ("html", "htm"),
    "text/markdown": ("md",),
}
"""Each media type's file extensions, the usual one first."""

_BY_SUFFIX = {suffix: kind for kind, suffixes in SUFFIXES.items() for suffix in suffixes}
_ALIASES = {
    "application/octet-stream": "",
    "image/jpg": "image/jpeg",
    "image/apng": "image/png",
    "audio/x-wav": "audio/wav",
    "audio/wave": "audio/wav",
    "audio/mp3": "audio/mpeg",
    "audio/x-flac": "audio/flac",
    "audio/x-aiff": "audio/aiff",
    "audio/x-m4a": "audio/mp4",
    "audio/m4a": "audio/mp4",
    "video/x-m4v": "video/mp4",
}
_PCM = re.compile(r"audio/(l16|pcm)\b", re.IGNORECASE)
_DATA_URL = re.compile(r"data:([^;,]*)((?:;[^;,]*)*),", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n")


def sniff(data: bytes) -> str | None:
    """The media type that `data`'s first bytes show, if they show one."""
    import filetype  # type: ignore[import-untyped]  # late: most programs send no media

    return standard_type(filetype.guess_mime(data))


def head_of(text: str) -> bytes:
    """The first bytes that base64 `text` holds. Empty if it isn't base64."""
    head = "".join(text[: HEAD_BYTES * 4 // 3].split())
    try:
        return base64.b64decode(head[: len(head) // 4 * 4])
    except ValueError:
        return b""


def is_text(head: bytes) -> bool:
    """Whether a file starts as UTF-8 text. Text may open like a signature: "BMW", "ID3"."""
    try:
        return "\0" not in codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False


def file_type(head: bytes, label: str | None) -> str | None:
    """The type of a file that could be anything. `label` settles what its content leaves open."""
    found = sniff(head)
    if found != PDF and is_text(head):
        return TEXT
    if found == "application/zip" and label and label.startswith("application/vnd."):
        return label  # an office document whose parts are in an unusual order
    if found and kind_of(found) == "video" and kind_of(label) == "audio":
        return found.replace("video/", "audio/")  # the same containers hold both
    return found or label


def kind_of(media_type: str | None) -> str:
    """The `type` of the block that holds media of this type."""
    kind = (media_type or "").partition("/")[0]
    return kind if kind in ("image", "audio", "video") else "document"


def type_by_name(name: str | os.PathLike[str]) -> str | None:
    """The media type that the extension of a path or a URL stands for."""
    name = os.fspath(name)
    path = re.split(r"[?#]", name)[0] if "://" in name else name
    return _BY_SUFFIX.get(PurePosixPath(path).suffix[1:].lower())


def standard_type(label: str | None) -> str | None:
    """A label as vendors take it: in lower case, with no parameters, and by its usual name."""
    if is_pcm(label):
        return label  # its parameters give the sample rate
    kind = (label or "").partition(";")[0].strip().lower()
    return _ALIASES.get(kind, kind) or None


def is_pcm(media_type: str | None) -> bool:
    """Whether it is bare 16-bit samples, which have no header to tell them by."""
    return bool(media_type and _PCM.match(media_type))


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
        text = standard if _is_media_in_base64(standard) else text
    elif len(text) % 4 and _is_media_in_base64(text):
        text += "=" * (-len(text) % 4)
    return text, label


def _is_media_in_base64(text: str) -> bool:
    found = sniff(head_of(text))
    return found in SUFFIXES or kind_of(found) != "document"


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
    head = content[:HEAD_BYTES]
    if head.isascii() and sniff(head) is None and _is_media_in_base64(head.decode()):
        return read_data(content.decode("latin-1"))  # what b64encode returns is bytes too
    return content, None


def open_file(path: str | os.PathLike[str]) -> IO[bytes]:
    if not isinstance(path, str | os.PathLike):
        raise InvalidRequestError(
            f"a file's path is needed, not {type(path).__name__}; for its content use from_bytes"
        )
    if re.match(r"(https?|gs|s3)://|data:", str(path)):
        raise InvalidRequestError("a path is needed, but this is a URL; use from_url")
    try:
        return Path(path).expanduser().open("rb")
    except OSError as error:
        if len(str(path)) <= _LONGEST_QUOTED_PATH:
            raise InvalidRequestError(f"can't read {path}: {error.strerror}") from error
        why = error.strerror
    # It may be the file's content. The OSError quotes it too, so this is outside the handler.
    raise InvalidRequestError(
        f"can't read a path of {len(str(path)):,} characters: {why}; "
        "for a file's content use from_bytes or from_text"
    )


def read_file(path: str | os.PathLike[str]) -> bytes:
    """A file's bytes. One that no request could hold is refused unread."""
    with open_file(path) as file:
        size = os.fstat(file.fileno()).st_size
        # A pipe or a device has no size, so the read is bounded too.
        data = b"" if size > MAX_INLINE_BYTES else file.read((size or MAX_INLINE_BYTES) + 1)
    if max(size, len(data)) > MAX_INLINE_BYTES:
        raise InvalidRequestError(
            f"{path} is over {in_mib(MAX_INLINE_BYTES)}, the most that any service takes in a "
            "request; upload it, with client.upload(path) or ask --upload"
        )
    if not data:
        raise InvalidRequestError(f"{path} is empty")
    return data


def in_mib(size: int) -> str:
    return f"{size / MIB:,.1f} MiB".replace(".0 ", " ")
