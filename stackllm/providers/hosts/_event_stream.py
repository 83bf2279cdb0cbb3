"""AWS's binary event streams, which botocore splits into frames."""

import base64
import struct
from typing import Any

from ..._util.json import loads, serialise
from .._http.sse import Frame
from ._cloud import import_extra


class EventStream:
    """The framing of `application/vnd.amazon.eventstream`."""

    def __init__(self, max_event_bytes: int) -> None:
        self._botocore = import_extra("botocore.eventstream", "aws", "streaming from Bedrock")
        self._buffer = self._botocore.EventStreamBuffer()
        self._limit = max_event_bytes
        self._pending = 0

    def feed(self, chunk: bytes) -> list[Frame]:
        self._buffer.add_data(chunk)
        self._pending += len(chunk)
        frames = []
        try:
            for message in self._buffer:
                self._check(message.prelude.total_length)
                self._pending -= message.prelude.total_length
                frames.append(_frame(message.headers, message.payload))
        except (self._botocore.ParserError, struct.error) as error:
            raise ValueError(f"its event stream is corrupt: {error}") from None
        self._check(self._pending)
        return frames

    def finish(self) -> tuple[Frame | None, bytes]:
        return None, b""  # a partial frame is dropped; the assembler reports the stream as cut

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise ValueError(f"an event is over {self._limit} bytes (Limits.max_event_bytes)")


def _frame(headers: dict[str, Any], payload: bytes) -> Frame:
    kind = headers.get(":message-type")
    if kind == "exception":
        try:
            fields = {**loads(payload)}
        except (ValueError, TypeError):
            fields = {"message": payload.decode(errors="replace")}
        return b"error", serialise({**fields, "code": headers.get(":exception-type")}, "error")
    if kind == "error":
        fields = {"code": headers.get(":error-code"), "message": headers.get(":error-message")}
        return b"error", serialise(fields, "error")
    name = headers.get(":event-type", "")
    if name == "chunk":  # InvokeModel wraps each of the model's own events
        return None, base64.b64decode(loads(payload)["bytes"])
    return name.encode(), payload
