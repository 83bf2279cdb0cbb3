"""Splitting a byte stream into server-sent events."""

import codecs
import io
import re
from typing import Protocol, TypeAlias

Frame: TypeAlias = tuple[bytes | None, bytes]
"""An event's name, if it has one, and its JSON data. The name `error` fails the stream."""

_IGNORED = (b":", b"id:", b"retry:")
_USUAL_EVENT = re.compile(rb"^(?:event:(.*)\n)?data:(.*)\n\n", re.MULTILINE)


class Framing(Protocol):
    """Splits one streamed reply into events. It raises ValueError for bytes that it can't split."""

    def feed(self, chunk: bytes) -> list[Frame]:
        """The events that `chunk` completes."""

    def finish(self) -> tuple[Frame | None, bytes]:
        """A last event that nothing terminated, and all the bytes that belonged to no event."""


class EventSplitter:
    """The framing of server-sent events.

    It works on bytes, where only CR and LF end a line: text would also split at U+2028, and a read
    may end inside a character.
    """

    def __init__(self, max_event_bytes: int) -> None:
        self._limit = max_event_bytes
        self._pending = bytearray()
        self._after_cr = False
        self._stray = bytearray()

    def feed(self, chunk: bytes) -> list[Frame]:
        """The events that `chunk` completes. Raises ValueError past the size limit."""
        pending = self._pending
        # While a model writes, nearly every read is exactly one event.
        plain = not pending and not self._after_cr and b"\r" not in chunk
        if plain and len(chunk) <= self._limit and (one := _USUAL_EVENT.fullmatch(chunk)):
            return [(one[1], one[2])]
        unsearched = max(len(pending) - 1, 0)
        pending += self._with_lf(chunk)
        events = []
        if (end := pending.rfind(b"\n\n", unsearched)) >= 0:
            self._pending = pending[end + 2 :]  # the short part is the one to copy
            del pending[end + 2 :]
            events = self._events(pending)
        self._check(len(self._pending))
        return events

    def finish(self) -> tuple[Frame | None, bytes]:
        """A last event that no blank line ended, and all the lines that weren't SSE.

        Those are a plain JSON reply, a proxy's page, or a bare error that breaks a stream off.
        """
        last = self._events(self._pending + b"\n\n")
        return last[0] if last else None, bytes(self._stray).strip()

    def _with_lf(self, chunk: bytes) -> bytes:
        if not chunk:
            return chunk
        after_cr, self._after_cr = self._after_cr, chunk.endswith(b"\r")
        if after_cr:
            chunk = chunk.removeprefix(b"\n")
        return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in chunk else chunk

    def _events(self, text: bytearray) -> list[Frame]:
        if len(text) <= self._limit:
            parts = _USUAL_EVENT.split(text)
            if not any(parts[::3]):  # nothing lay between the matches
                return list(zip(parts[1::3], parts[2::3], strict=True))
        events: list[Frame] = []
        name, data, size = None, bytearray(), 0
        for line in io.BytesIO(text):
            if line == b"\n":
                self._check(size)
                if data:
                    events.append((name, bytes(data[:-1])))
                name, data, size = None, bytearray(), 0
                continue
            size += len(line)
            line = line.removeprefix(codecs.BOM_UTF8)
            if line.startswith(b"data:"):
                data += line[5:]
            elif line.startswith(b"event:"):
                name = line[6:-1]
            elif not line.startswith(_IGNORED):
                self._stray += line
        self._check(len(self._stray))
        return events

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise ValueError(f"an event is over {self._limit} bytes (Limits.max_event_bytes)")
