"""A recording in progress, and whether it may replace the file that was there."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..._records.errors import AuthenticationError
from ...formats._failure import Failure
from ._file import CassetteError, Exchange, is_same, save, to_bytes

# An error in a reply whose status was 200: an event, Gemini's bare JSON, or one of AWS's frames.
_STREAM_ERROR = re.compile(
    rb"^event: ?(?:error|response\.failed)\s"
    rb'|^(?:data: ?)?\{\s*"error"\s*:\s*[{"]'
    rb"|\x0f:exception-type",
    re.MULTILINE,
)

_log = logging.getLogger("stackllm")


@dataclass(frozen=True)
class Outcome:
    """How one request ended."""

    exchange: Exchange | None
    """None if the request was cancelled before any reply."""
    failed: bool
    denied: bool = False
    """The service, or a token endpoint, refused the credential."""


def outcome_of(exchange: Exchange, *, cancelled: bool, is_auth_step: bool) -> Outcome:
    if (reply := exchange.response) is None:
        return Outcome(exchange, failed=True)
    if reply.status < 400:
        has_error = _STREAM_ERROR.search(b"".join(reply.body.chunks()))
        return Outcome(exchange, failed=bool(cancelled or exchange.fault or has_error))
    # The status alone doesn't tell: Gemini and OAuth servers answer a wrong secret with a 400.
    error = Failure("", reply.status, reply.headers, reply.body.object).error()
    denied = isinstance(error, AuthenticationError) or (is_auth_step and reply.status == 400)
    return Outcome(exchange, failed=True, denied=denied)


class Recording:
    """The outcomes so far. `save` runs after each, since a transport can't tell the last one."""

    def __init__(self, path: Path, *, once: bool) -> None:
        self.outcomes: list[Outcome | None] = []
        """In the order of sending. None stands for a request that is still in flight."""
        self.passed: bool | None = None
        """The test's result, once it is known."""
        self._path = path
        self._once = once
        self._earlier: bytes | None = None
        self._is_written = False

    def save(self, *, keep_errors: bool) -> None:
        """Write the recording. If it isn't fit to keep, put back the file that was there."""
        outcomes = [outcome for outcome in self.outcomes if outcome]
        if not (exchanges := [outcome.exchange for outcome in outcomes if outcome.exchange]):
            return
        if not self._is_written:
            self._earlier = self._read()
        if not (flaw := self._flaw(outcomes, keep_errors)):
            save(self._path, to_bytes(exchanges))
        else:
            _log.warning("Not saving the cassette %s: %s", self._path, flaw)
            if self._is_written:
                save(self._path, self._earlier)
        self._is_written = not flaw

    def _flaw(self, outcomes: Sequence[Outcome], keep_errors: bool) -> str | None:
        """The reason not to save the recording, if there is one."""
        replaces = self._earlier is not None
        if replaces and self.passed is False:
            return "its test failed, so the earlier file stays"
        if keep_errors:
            return None
        if (replaces or self._once) and _has_lasting_denial(outcomes):
            return "the service refused the credential; to record that, set keep_errors"
        if replaces and not self.passed and outcomes[-1].failed:
            return "its last request failed, so the earlier file stays unless keep_errors is set"
        return None

    def _read(self) -> bytes | None:
        try:
            return self._path.read_bytes() if self._path.is_file() else None
        except OSError as error:
            raise CassetteError(
                f"can't read the cassette {self._path}: {error.strerror}"
            ) from error


def _has_lasting_denial(outcomes: Sequence[Outcome]) -> bool:
    """Whether a denied request never succeeded. An auth flow may answer a 401 and send it again."""
    return any(
        outcome.denied and not any(_repairs(later, outcome) for later in outcomes[position + 1 :])
        for position, outcome in enumerate(outcomes)
    )


def _repairs(later: Outcome, denial: Outcome) -> bool:
    if later.failed or not (later.exchange and denial.exchange):
        return False
    return is_same(later.exchange.request, denial.exchange.request)
