"""The cassette file, and matching a request to an exchange in it.

Every later release must go on reading each version of the file.
"""

import base64
import difflib
import json
import os
import re
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import httpx
from pydantic import Field, field_validator, model_validator

from ..._records.errors import InvalidRequestError
from ..._records.record import Record
from ..._records.wire import dumps
from ..._util.json import Json, loads

FORMAT = "stackllm.cassette"
VERSION = 1

FAULTS: dict[str, type[httpx.RequestError]] = {
    "connect_timeout": httpx.ConnectTimeout,
    "timeout": httpx.ReadTimeout,
    "connect_error": httpx.ConnectError,
    "disconnect": httpx.RemoteProtocolError,
    "undecodable": httpx.DecodingError,
    "network_error": httpx.RequestError,
}
"""A fault is stored under the first name that fits it."""

_LINE = re.compile(r"[^\n]*\n|[^\n]+")  # str.splitlines would also split at U+2028
_MAX_LINES = 60
_MAX_WIDTH = 200
_LEAD = 60
_ADVICE = "If the change is meant, record it again: mode='record', or pytest --cassettes=record"


class CassetteError(AssertionError):
    """A cassette can't be read, or doesn't hold a request. No layer retries or falls back."""


class Body(Record):
    """A body as a JSON object if it is one, else as lines of text, else as base64."""

    object: dict[str, Any] | None = None
    lines: tuple[str, ...] | None = None
    base64: str | None = None

    @classmethod
    def of(cls, data: bytes) -> Self:
        try:
            if isinstance(value := loads(data), dict):
                return cls(object=value)
        except ValueError:
            pass
        try:
            return cls(lines=tuple(_LINE.findall(data.decode())) or None)
        except UnicodeDecodeError:
            return cls(base64=base64.b64encode(data).decode())

    def chunks(self) -> list[bytes]:
        if self.object is not None:
            return [dumps(self.object, "body")]
        if self.base64 is not None:
            return [base64.b64decode(self.base64, validate=True)]
        return [line.encode() for line in self.lines or ()]

    @model_validator(mode="after")
    def _is_playable(self) -> Self:
        self.chunks()
        return self


class Sent(Record):
    method: str
    url: str
    headers: dict[str, str] = Field(default_factory=dict)
    body: Body = Field(default_factory=Body)


class Reply(Record):
    status: int
    headers: dict[str, str] = Field(default_factory=dict)
    body: Body = Field(default_factory=Body)


class Exchange(Record):
    request: Sent
    response: Reply | None = None
    fault: str | None = None
    """What went wrong after the response's body, or in place of a response."""

    @field_validator("fault")
    @classmethod
    def _is_known(cls, fault: str | None) -> str | None:
        if fault is not None and fault not in FAULTS:
            raise ValueError(f"a fault is one of {', '.join(FAULTS)}")
        return fault

    @model_validator(mode="after")
    def _has_an_outcome(self) -> Self:
        if self.response is None and self.fault is None:
            raise ValueError("an exchange needs a response or a fault")
        return self


def load(path: Path) -> list[Exchange]:
    try:
        return _exchanges(json.loads(path.read_text(encoding="utf-8-sig")))
    except FileNotFoundError:
        raise CassetteError(
            f"there is no cassette at {path}; record it with mode='once', "
            "or for the fixture, with pytest --cassettes=once"
        ) from None
    except OSError as error:
        problem = str(error.strerror)
    except UnicodeDecodeError as error:
        problem = f"it isn't UTF-8 text (see byte {error.start})"
    except (json.JSONDecodeError, RecursionError) as error:
        problem = f"it isn't valid JSON: {error}"
    except (ValueError, InvalidRequestError) as error:
        problem = str(error)
    raise CassetteError(f"can't read the cassette {path}: {problem}")


def to_bytes(exchanges: Sequence[Exchange]) -> bytes:
    stored = {"format": FORMAT, "version": VERSION, "exchanges": [e.to_dict() for e in exchanges]}
    return (json.dumps(stored, indent=2, ensure_ascii=False) + "\n").encode()


def save(path: Path, data: bytes | None) -> None:
    """Replace the file atomically, or for None, delete it."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if data is None:
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(data)
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:  # a provider would take an OSError for a network fault, and retry
        raise CassetteError(f"can't write the cassette {path}: {error.strerror}") from error


def _exchanges(stored: object) -> list[Exchange]:
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise ValueError(f'it isn\'t an object with "format": "{FORMAT}"')
    version, exchanges = stored.get("version"), stored.get("exchanges")
    if type(version) is not int or version < 1:
        raise ValueError(f"its format version, {version!r}, isn't valid")
    if version > VERSION:
        raise ValueError(
            f"it has format version {version}, which is newer than the version {VERSION} "
            "that this stackllm reads; upgrade stackllm"
        )
    if not isinstance(exchanges, list):
        raise ValueError('it has no "exchanges" list')
    return [Exchange.parse(entry, f"exchanges[{i}]") for i, entry in enumerate(exchanges)]


def is_same(sent: Sent, recorded: Sent) -> bool:
    return _compared(sent) == _compared(recorded)


def explain_mismatch(
    path: Path, sent: Sent, unplayed: Sequence[Exchange], played: Sequence[Exchange]
) -> str:
    if repeats := sum(is_same(sent, exchange.request) for exchange in played):
        return f"{path} holds this request {repeats} time(s), and it came once more. {_ADVICE}"
    if not (candidates := unplayed or played):
        return f"{path} holds no exchanges. {_ADVICE}"
    lines = _lines(sent)
    nearest = min((_lines(e.request) for e in candidates), key=lambda r: len({*r} ^ {*lines}))
    diff = list(difflib.unified_diff(nearest, lines, "recorded", "sent", n=2, lineterm=""))
    shown = [_shortened(line, diff) for line in diff[:_MAX_LINES]]
    if len(diff) > _MAX_LINES:
        shown.append(f"... and {len(diff) - _MAX_LINES} more lines")
    left = "doesn't hold this request" if unplayed else "is used up, and another request came"
    return "\n".join([f"{path} {left}. The nearest differs so:", *shown, _ADVICE])


def _compared(sent: Sent) -> Json:
    # Host and port are left out, because a local server's differ from run to run.
    url = urlsplit(sent.url)
    target = f"{sent.method} {url.path}{'?' if url.query else ''}{url.query}"
    return {"request": target, "headers": sent.headers, "body": sent.body.object or sent.body}


def _lines(sent: Sent) -> list[str]:
    """The request as lines of ASCII JSON, so that no control character reaches a terminal."""
    return json.dumps(_compared(sent), indent=2, sort_keys=True, default=Sent.to_dict).split("\n")


def _shortened(line: str, diff: list[str]) -> str:
    """A long diff line, cut to start just before its first difference from the other side."""
    if len(line) <= _MAX_WIDTH:
        return line
    opposite = {"+": "-", "-": "+"}.get(line[0])
    shared = max(
        (_shared(line[1:], other[1:]) for other in diff if other[0] == opposite), default=0
    )
    start = max(1, shared - _LEAD)
    return f"{line[0]}{'...' if start > 1 else ''}{line[start : start + _MAX_WIDTH]}..."


def _shared(first: str, second: str) -> int:
    """The length of the common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
