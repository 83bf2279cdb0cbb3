"""Decompressing a body in small steps, since a few kilobytes can inflate to gigabytes."""

import zlib

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_STEP_BYTES = 256 * 1024


class Inflater:
    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._input = b""

    @property
    def finished(self) -> bool:
        return self._member.eof

    def feed(self, data: bytes) -> None:
        self._input += data

    def take(self) -> bytes:
        """Some output, or none if more input is needed. Raises zlib.error for bad input."""
        while True:
            if self._member.eof:
                if not self._input:
                    return b""
                self._member = zlib.decompressobj(_GZIP_OR_ZLIB)  # a body may have several
            member = self._member
            output = member.decompress(self._input, _STEP_BYTES)
            self._input = member.unused_data if member.eof else member.unconsumed_tail
            if output or not self._input:
                return output
