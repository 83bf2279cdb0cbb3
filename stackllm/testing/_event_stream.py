"""Writing AWS's binary event streams. botocore can only read them."""

import struct
import zlib
from collections.abc import Callable, Mapping

CONTENT_TYPE = "application/vnd.amazon.eventstream"

_LENGTHS = struct.Struct(">II")
_PRELUDE_BYTES = 12
_CHECKSUM_BYTES = 4
_STRING = 7


def frame(headers: Mapping[str, str], payload: bytes) -> bytes:
    encoded = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name.encode(), _STRING, len(value.encode()))
        + value.encode()
        for name, value in headers.items()
    )
    return _frame(encoded, payload)


def with_payloads_changed(stream: bytes, change: Callable[[bytes], bytes]) -> bytes:
    """`stream` with each payload changed, and with lengths and checksums to match.

    From a frame that is cut off or damaged, the rest is changed as plain bytes.
    """
    frames, start = [], 0
    while len(stream) - start >= _PRELUDE_BYTES:
        total, header_bytes = _LENGTHS.unpack_from(stream, start)
        whole = stream[start : start + total]
        middle = whole[_PRELUDE_BYTES:-_CHECKSUM_BYTES]
        headers, payload = middle[:header_bytes], middle[header_bytes:]
        if _frame(headers, payload) != whole:
            break
        frames.append(_frame(headers, change(payload)))
        start += total
    return b"".join(frames) + change(stream[start:])


def _frame(headers: bytes, payload: bytes) -> bytes:
    total = _PRELUDE_BYTES + len(headers) + len(payload) + _CHECKSUM_BYTES
    return _with_checksum(_with_checksum(_LENGTHS.pack(total, len(headers))) + headers + payload)


def _with_checksum(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)
