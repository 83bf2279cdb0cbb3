"""What a command reads from files and from standard input."""

import io
import os
import select
import sys
from pathlib import Path

from .._records.media import MediaBlock, media_block, url_block
from .._records.schema import Schema
from .._util.json import Json, loads
from ._terminal import CommandError, tell

STDIN = "-"
_STDIN_SECONDS = 1


def name_of(path: Path) -> str:
    return "standard input" if str(path) == STDIN else str(path)


def read_text(path: Path) -> str:
    return _decode(_read_bytes(path), name_of(path))


def is_url(given: str) -> bool:
    return given.startswith(("http://", "https://", "gs://", "s3://"))


def read_attachment(given: str) -> MediaBlock:
    """A file's type comes from its content, and a URL's from its extension (default: image)."""
    if is_url(given):
        return url_block(given)
    return media_block(_read_bytes(Path(given)) if given == STDIN else Path(given))


def read_schema(path: Path) -> Json:
    try:
        schema = loads(read_text(path))
    except ValueError as error:
        raise CommandError(f"{name_of(path)} isn't valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise CommandError(f'{path} must hold a JSON Schema, such as {{"type": "object", ...}}')
    return Schema(schema, str(path)).json()


def read_stdin(wanted: bool | None, *, has_prompt: bool) -> str:
    """Standard input if it is `wanted`, and if that is None, whatever was piped in."""
    if sys.stdin is None or wanted is False or (wanted is None and sys.stdin.isatty()):
        return ""
    if wanted is None and has_prompt and _stays_silent():
        tell("waiting for standard input to end; pass --no-stdin if nothing will come")
    return _decode(sys.stdin.buffer.read(), "standard input")


def _stays_silent() -> bool:
    """A pipe that a parent process left open looks just like a slow program's."""
    can_poll = os.name == "posix"  # Windows selects on sockets only
    return can_poll and not select.select([sys.stdin], [], [], _STDIN_SECONDS)[0]


def _read_bytes(path: Path) -> bytes:
    if str(path) == STDIN:
        return sys.stdin.buffer.read() if sys.stdin else b""
    try:
        return path.read_bytes()
    except OSError as error:
        raise CommandError(f"can't read {path}: {error.strerror}") from None


def _decode(data: bytes, name: str) -> str:
    try:
        return io.StringIO(data.decode("utf-8-sig"), newline=None).read()  # CRLF and CR become LF
    except UnicodeDecodeError as error:
        raise CommandError(
            f"{name} isn't UTF-8 text (see byte {error.start}); save it as UTF-8"
        ) from None
