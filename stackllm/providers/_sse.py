"""Splitting a byte stream into server-sent events."""

import codecs

_IGNORED = (b"event:", b":", b"id:", b"retry:")


class EventSplitter:
    """Yields each event's data. It works on bytes, where only CR and LF end a line: text would also
    split at U+2028, and a read may end inside a character.
    """

    def __init__(self, max_event_bytes: int) -> None:
        self._limit = max_event_bytes
        self._partial = bytearray()
        self._after_cr = False
        self._data: list[bytes] = []
        self._size = 0
        self._stray = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of the events that `chunk` completes. Raises ValueError past the size limit."""
        events = []
        data, size = self._data, self._size
        for line in self._lines(chunk):
            if line.startswith(b"data:"):
                data.append(line[5:])
                size += len(line)
            elif not line:
                if size > self._limit:
                    break
                if data:
                    events.append(b"\n".join(data))
                    data, size = [], 0
            elif not line.startswith(_IGNORED):
                line = line.removeprefix(codecs.BOM_UTF8)
                if line.startswith(b"data:"):
                    data.append(line[5:])
                elif not line.startswith(_IGNORED):
                    self._stray += line + b"\n"
        self._data, self._size = data, size
        if max(size + len(self._partial), len(self._stray)) > self._limit:
            raise ValueError(f"an event is over {self._limit} bytes (Limits.max_event_bytes)")
        return events

    def finish(self) -> tuple[bytes, bytes]:
        """The data of a last event that no blank line ended, and all the lines that weren't SSE.

        Those are a plain JSON reply, a proxy's page, or a bare error that breaks a stream off.
        """
        return b"".join(self.feed(b"\n\n\n")), bytes(self._stray).strip()

    def _lines(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        lines = chunk.splitlines()
        if self._after_cr and chunk.startswith(b"\n"):
            del lines[0]
        self._after_cr = chunk.endswith(b"\r")
        unfinished = b"" if chunk.endswith((b"\n", b"\r")) else lines.pop()
        if lines and self._partial:
            lines[0] = bytes(self._partial + lines[0])
            self._partial.clear()
        self._partial += unfinished
        return lines
