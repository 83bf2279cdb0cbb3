"""The structured answer in a stream of events, as far as it has come."""

import re
from collections.abc import Iterator
from typing import Any

from .._records.events import Event
from .._util.partial_json import NOTHING, PartialJson

_COPIES_PER_CHARACTER = 64
"""How many items a snapshot may copy for each character that has arrived since the last one.

Each snapshot copies the unfinished lists and strings, so one per delta would take quadratic time.
With this allowance small answers update at every delta, and very large ones less often.
"""

# What to look for in each state of the search for the answer's first character.
_LANDMARKS = {
    "start": re.compile(r"<think>|\S"),
    "thinking": re.compile(r"</think>"),
    "prose": re.compile(r"```|</think>"),
    "fence": re.compile(r"[^a-zA-Z]"),  # the end of the fence's language name
}
_LONGEST_LANDMARK = len("</think>")


class PartialAnswer:
    """Finds the JSON in a turn's text, past any reasoning, prose or code fence, and parses it.

    `wrapper` is the key that holds the answer, if its schema was wrapped in an object.
    """

    def __init__(self, wrapper: str | None) -> None:
        self._wrapper = wrapper
        self._index = 0
        self._start_over("start")

    def read(self, event: Event) -> Iterator[Any]:
        """Yield the answer so far, if `event` changed it."""
        if event.type == "text_delta":
            # Citations split one answer over several blocks, so an unfinished one carries on.
            if event.index != self._index and (self._state == "prose" or self._json.done):
                yield from self.flush()
                self._start_over("start")
            self._index = event.index
            self._feed(event.text)
            self._allowance += len(event.text) * _COPIES_PER_CHARACTER
            if self._json.done or self._allowance >= self._json.snapshot_cost():
                yield from self.flush()
        elif event.type in ("turn_end", "turn_discarded"):
            yield from self.flush()
            self._start_over("start")

    def flush(self) -> Iterator[Any]:
        """Yield the answer so far, if it has changed since it was last yielded."""
        if self._json.changes != self._changes_shown:
            self._changes_shown, self._allowance = self._json.changes, 0
            value = self._json.snapshot()
            if self._wrapper is not None and isinstance(value, dict):
                value = value.get(self._wrapper, NOTHING)
            if value is not NOTHING:
                yield value

    def _start_over(self, state: str) -> None:
        self._state = state
        self._json = PartialJson()
        self._unread = ""
        self._changes_shown = self._allowance = 0

    def _feed(self, text: str) -> None:
        if self._state != "json":
            text = self._skip_to_answer(self._unread + text)
        try:
            self._json.feed(text)
        except ValueError:  # prose that only began like JSON; the answer may follow in a fence
            self._start_over("prose")
            self._unread = text

    def _skip_to_answer(self, text: str) -> str:
        """The part of `text` from the answer's first character on, or nothing."""
        position, self._unread = 0, ""
        while found := _LANDMARKS[self._state].search(text, position):
            position = found.end()
            if self._state == "fence":
                self._state, position = "start", found.start()
            elif self._state != "start":
                self._state = "fence" if found[0] == "```" else "start"
            elif found[0] == "<think>":
                self._state = "thinking"
            elif found[0] in '{["':
                self._state = "json"
                return text[found.start() :]
            elif "<think>".startswith(rest := text[found.start() :][:_LONGEST_LANDMARK]):
                self._unread = rest
                return ""
            else:
                self._state, position = "prose", found.start()
        self._unread = text[position:][-_LONGEST_LANDMARK:]
        return ""
