"""Matching a request to a recorded one, and explaining a mismatch."""

import difflib
import json
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from ..._util.json import Json
from ._file import Exchange, Sent

_MAX_LINES = 60
_MAX_WIDTH = 200
_LEAD = 60
_ADVICE = "If the change is meant, record it again: mode='record', or pytest --cassettes=record"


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
