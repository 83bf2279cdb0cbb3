"""Parsing JSON as it arrives, in time linear in its length."""

import re
from typing import Any

from .json import PARSER_DEPTH, loads

NOTHING: Any = object()
"""A sentinel for a value that hasn't begun. None won't do, since it is a JSON value."""

_TOKEN = re.compile(r'\s*(?:([\[\]{},:"])|([^\s\[\]{},:"]+))')
# Plain characters and whole escapes. The two halves of a surrogate pair count as one escape.
_STRING_PIECE = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}|\\u[0-9a-fA-F]{4}\\u[0-9a-fA-F]{4})*+'
)
_LONGEST_ESCAPE = len(r"\ud83d\ude00")
_LONGEST_NUMBER = 4300
_CHARACTERS_PER_ITEM = 8
"""Copying this many characters of a string costs no more than copying one item of a list."""


class PartialJson:
    """One JSON value, fed in pieces. Text after the value's end is ignored.

    A string appears as far as it has come. A number, a literal and a key appear only when whole,
    so nothing that `snapshot()` shows is taken back later.
    """

    def __init__(self) -> None:
        self.done = False
        self.changes = 0
        """Grows whenever `snapshot()` would differ."""
        self._root: Any = NOTHING
        self._open: list[Any] = []  # the lists and dicts that aren't closed yet, outermost first
        self._keys: list[str] = []  # for each, the key under which its next value goes
        self._expecting = "value"
        self._string: list[str] | None = None
        self._string_length = 0
        self._unread = ""  # an escape or a number that the next piece may continue

    def feed(self, text: str) -> None:
        """Read the next piece. Raises ValueError if the text so far can't be JSON."""
        text, self._unread, position = self._unread + text, "", 0
        while position < len(text) and not self.done:
            if self._string is not None:
                position = self._read_string(self._string, text, position)
            elif (token := _TOKEN.match(text, position)) is None:
                return  # only white space is left
            else:
                position = token.end()
                if token[1]:
                    self._read_mark(token[1])
                elif position == len(text) and len(token[2]) <= _LONGEST_NUMBER:
                    self._unread = token[2]
                else:
                    self._add(loads(token[2]))

    def snapshot(self) -> Any:
        """The value so far, or `NOTHING`. Parts that are finished are shared between snapshots."""
        value = self._root
        if self._string is not None and self._expecting != "key":
            value = "".join(self._string)
            self._string[:] = [value]
        for container, key in zip(reversed(self._open), reversed(self._keys), strict=True):
            if value is NOTHING:
                value = container.copy()
            else:
                value = (
                    [*container, value] if type(container) is list else {**container, key: value}
                )
        return value

    def snapshot_cost(self) -> int:
        """About how many items `snapshot()` would copy."""
        return sum(map(len, self._open)) + self._string_length // _CHARACTERS_PER_ITEM

    def _read_mark(self, mark: str) -> None:
        in_dict = bool(self._open) and type(self._open[-1]) is dict
        if mark == '"' and self._expecting in ("key", "value"):
            self._string = []
            self.changes += self._expecting == "value"
        elif mark in "[{" and self._expecting == "value" and len(self._open) < PARSER_DEPTH:
            self._open.append([] if mark == "[" else {})
            self._keys.append("")
            self._expecting = "value" if mark == "[" else "key"
            self.changes += 1
        elif mark == self._expecting:  # a colon or a comma
            self._expecting = "key" if mark == "," and in_dict else "value"
        elif self._open and mark == "]}"[in_dict] and (self._expecting == "," or self._is_empty()):
            self._keys.pop()
            self._place(self._open.pop())
        else:
            raise ValueError(f"unexpected {mark!r}")

    def _read_string(self, pieces: list[str], text: str, start: int) -> int:
        """Add a string's characters to `pieces`. Returns the position after what was read."""
        match = _STRING_PIECE.match(text, start)
        end = match.end() if match else start
        if end > start:
            pieces.append(loads(f'"{text[start:end]}"'))
            self._string_length += end - start
            self.changes += self._expecting == "value"
        if not text.startswith('"', end):
            if len(text) - end >= _LONGEST_ESCAPE:
                raise ValueError("invalid escape")
            self._unread = text[end:]
            return len(text)
        self._string, self._string_length = None, 0
        if self._expecting == "key":
            self._keys[-1], self._expecting = "".join(pieces), ":"
        else:
            self._place("".join(pieces))
        return end + 1

    def _is_empty(self) -> bool:
        return not self._open[-1] and self._expecting == (
            "key" if type(self._open[-1]) is dict else "value"
        )

    def _add(self, scalar: object) -> None:
        if self._expecting != "value":
            raise ValueError(f"unexpected {scalar!r}")
        self._place(scalar)
        self.changes += 1

    def _place(self, value: object) -> None:
        self._expecting = ","
        if not self._open:
            self._root, self.done = value, True
        elif type(self._open[-1]) is list:
            self._open[-1].append(value)
        else:
            self._open[-1][self._keys[-1]] = value
