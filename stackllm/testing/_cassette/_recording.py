"""A recording in progress, and whether it may replace the file that was there."""

import logging
from pathlib import Path

from ..._records.errors import AuthenticationError
from ...providers._http.failure import Failure
from ._file import CassetteError, Exchange, save, to_bytes
from ._matching import is_same

_log = logging.getLogger("stackllm")


class Recording:
    """Nothing says when a recording is over, so the file is decided anew after each exchange."""

    def __init__(self, path: Path, *, once: bool) -> None:
        self.exchanges: list[Exchange | None] = []
        """In the order of sending. None stands for one that is still in flight."""
        self._path = path
        self._once = once
        self._earlier: bytes | None = None
        self._is_written = False

    def save(self, *, keep_errors: bool, passed: bool | None = None) -> None:
        """Write the recording, or put back what was there. `passed` is the test's result."""
        if not (exchanges := [exchange for exchange in self.exchanges if exchange]):
            return
        if not self._is_written:
            self._earlier = self._read()
        if not (flaw := self._flaw(exchanges, keep_errors, passed)):
            save(self._path, to_bytes(exchanges))
        else:
            _log.warning("Not saving the cassette %s: %s", self._path, flaw)
            if self._is_written:
                save(self._path, self._earlier)
        self._is_written = not flaw

    def _flaw(
        self, exchanges: list[Exchange], keep_errors: bool, passed: bool | None
    ) -> str | None:
        replaces = self._earlier is not None
        if replaces and passed is False:
            return "its test failed, so the earlier file stays"
        if keep_errors:
            return None
        if (replaces or self._once) and _has_lasting_denial(exchanges):
            return "the service refused the credential; to record that, set keep_errors"
        if replaces and not passed and not _succeeded(exchanges[-1]):
            return "its last request failed, so the earlier file stays unless keep_errors is set"
        return None

    def _read(self) -> bytes | None:
        try:
            return self._path.read_bytes() if self._path.is_file() else None
        except OSError as error:
            raise CassetteError(
                f"can't read the cassette {self._path}: {error.strerror}"
            ) from error


def _succeeded(exchange: Exchange) -> bool:
    return not exchange.fault and exchange.response is not None and exchange.response.status < 400


def _has_lasting_denial(exchanges: list[Exchange]) -> bool:
    """Whether a request was denied for good. An auth flow may answer a 401 and send it again."""
    return any(
        _is_denial(exchange)
        and not any(
            _succeeded(later) and is_same(later.request, exchange.request)
            for later in exchanges[position + 1 :]
        )
        for position, exchange in enumerate(exchanges)
    )


def _is_denial(exchange: Exchange) -> bool:
    """By meaning, and not by status: Gemini answers a wrong key with a 400."""
    if (reply := exchange.response) is None or reply.status < 400:
        return False
    error = Failure("", reply.status, reply.headers, reply.body.object).error()
    return isinstance(error, AuthenticationError)
