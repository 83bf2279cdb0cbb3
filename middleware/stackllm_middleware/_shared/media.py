"""The files in a conversation: what they cost in tokens, and keeping their bytes out of logs.

Base64 says little about tokens: by its length, one photo would be a million.
"""

import base64
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from stackllm import (
    AudioBlock,
    DocumentBlock,
    InvalidRequestError,
    MediaBlock,
    Message,
    UserMessage,
    VideoBlock,
)

_TOKENS_PER_FILE = 1600  # about the most that one image costs
_TOKENS_PER_PAGE = 3000  # its text and a picture of it
_LEAST_TOKENS_PER_PAGE = 560  # Gemini bills the picture alone
_BYTES_PER_PAGE = 50_000  # where the pages can't be counted
_LONGEST_DIGEST = 64
_TOKENS_PER_SECOND = {"audio": 32, "video": 300}  # Gemini's rates, which are the highest
_UNKNOWN_SECONDS = 60
BYTES_PER_TOKEN = 4
_BYTES_PER_SECOND = {"audio": 8_000, "video": 125_000}
"""Low bit rates, 64 kbit/s and 1 Mbit/s, so that a guess at a length errs on the long side."""
_BYTES_PER_SECOND_OF = {"audio/ogg": 3_000, "audio/webm": 3_000, "audio/amr": 1_000}
_SAMPLE_BYTES_PER_SECOND = 32_000  # uncompressed speech: 16 bits at 16 kHz
_UNCOMPRESSED = ("audio/wav", "audio/aiff", "audio/l16", "audio/pcm")

# Where the vendors put a file. Signatures are base64 too, but stand for tokens that are billed.
_FILE_FIELDS = ("base64_data", "data", "bytes", "result", "file_data", "url", "image_url")
_BASE64 = re.compile(r"data:[^,]*;base64,|[A-Za-z0-9+/_-]{256}")
_IN_TEXT = re.compile(r"base64[:,][A-Za-z0-9+/]{256,}={0,2}")
_OMITTED = "[base64 omitted]"


class File(NamedTuple):
    base64: str
    """Empty if the message only refers to the file."""
    tokens: int
    is_audio: bool = False


def files_in(message: Message, wire_format: str | None = None) -> Iterator[File]:
    """A message's media other than text, including any that a vendor's own block holds.

    Without `wire_format`, a page counts as the least that any vendor bills for one.
    """
    per_page = _LEAST_TOKENS_PER_PAGE if wire_format in (None, "gemini") else _TOKENS_PER_PAGE
    for block in () if isinstance(message.content, str) else message.content:
        if block.type == "opaque":
            yield from (_embedded_file(data, per_page) for data in _base64_in(block.data))
        elif block.type in ("image", "audio", "video", "document"):
            assert isinstance(block, MediaBlock)
            if block.source.type != "text":
                yield _file(block, per_page)
    if message.role == "assistant" and message.extras:
        yield from (_embedded_file(data, per_page) for data in _base64_in(message.extras))


def media_in(value: object) -> MediaBlock | None:
    """The block that `value` is, or that holds it if it is the bytes of a medium or a PDF."""
    if isinstance(value, MediaBlock):
        return value
    # A hash or a key may happen to start as an MP3 does.
    if not isinstance(value, bytes | bytearray | memoryview) or len(value) <= _LONGEST_DIGEST:
        return None
    try:
        (block,) = UserMessage.parse({"content": [bytes(value)]}, "").blocks
    except InvalidRequestError:
        return None
    assert isinstance(block, MediaBlock)
    return block if block.type != "document" or block.content_type == "application/pdf" else None


def without_files(value: Any, name: str = "") -> Any:
    """JSON data, with a note in place of each file's base64."""
    if isinstance(value, dict):
        return {key: without_files(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [without_files(item, name) for item in value]
    if _is_file(name, value):
        return _OMITTED
    return without_binary(value) if isinstance(value, str) else value


def without_binary(text: str) -> str:
    """Text without the base64 of a `data:` URL, or of the bytes that a tool returned."""
    return _IN_TEXT.sub(_OMITTED, text)


def _is_file(name: str, value: object) -> bool:
    if name not in _FILE_FIELDS or not isinstance(value, str):
        return False
    return name == "base64_data" or _BASE64.match(value) is not None


def _base64_in(data: object) -> Iterator[str]:
    pending = [data]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict):
            yield from (value for name, value in node.items() if _is_file(name, value))
            pending += node.values()


def _embedded_file(data: str, per_page: int) -> File:
    for kind in (VideoBlock, AudioBlock, DocumentBlock):
        try:
            block = kind.parse({"source": {"type": "inline", "base64_data": data}}, "")
        except InvalidRequestError:
            continue
        # Unknown data passes for a PDF, but has no pages.
        if block.type != "document" or block.count_pages():
            return _file(block, per_page)._replace(base64=data)
    return File(data, _TOKENS_PER_FILE)


def _file(block: MediaBlock, per_page: int) -> File:
    data = block.source.base64_data if block.source.type == "inline" else ""
    if block.type == "audio" or block.type == "video":
        tokens = math.ceil(_seconds(block, data) * _TOKENS_PER_SECOND[block.type])
        return File(data, tokens, block.type == "audio")
    if block.type == "image":
        return File(data, _TOKENS_PER_FILE)
    if block.size and block.content_type.startswith("text/"):
        return File(data, math.ceil(block.size / BYTES_PER_TOKEN))
    pages = block.count_pages() or math.ceil((block.size or 0) / _BYTES_PER_PAGE)
    return File(data, max(pages * per_page, _TOKENS_PER_FILE))


def _seconds(block: AudioBlock | VideoBlock, data: str) -> float:
    if block.seconds or not block.size:
        return block.seconds or _UNKNOWN_SECONDS
    media_type = (block.content_type or "").lower()
    rate = _BYTES_PER_SECOND_OF.get(media_type, _BYTES_PER_SECOND[block.type])
    if media_type.startswith(_UNCOMPRESSED):
        rate = _wav_bytes_per_second(data) or _SAMPLE_BYTES_PER_SECOND
    return block.size / rate


def _wav_bytes_per_second(data: str) -> int:
    """What the usual WAV header says, or 0."""
    try:
        header = base64.b64decode(data[:48])
    except ValueError:
        return 0
    return int.from_bytes(header[28:32], "little") if header[8:16] == b"WAVEfmt " else 0
