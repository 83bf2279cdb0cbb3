"""Reading the structured answer from a stream's events while it is still incomplete."""

import re
from collections.abc import Iterator
from typing import Any

from .._records.answer import CLOSING, OPENING
from .._records.events import Event
from .._util.json import loads
from .._util.partial_json import PartialJson

_COPIES_PER_CHARACTER = 64
"""How many items a snapshot may copy for each character that has arrived since the last one.

Each snapshot copies the unfinished lists and strings, so one per delta would take quadratic time.
With this allowance small answers update at every delta, and very large ones less often.
"""

# What to look for in each state of the search for the answer's first character.
_LANDMARKS = {
    "start": re.compile(rf"({OPENING.pattern})|\S"),
    "thinking": CLOSING,
    "prose": re.compile(rf"```|{CLOSING.pattern}"),
    "fence": re.compile(r"[^a-zA-Z]"),  # the end of the fence's language name
}
_LONGEST_LANDMARK = 64
_UNFINISHED_OPENING = re.compile(r"(?:[<◁]\S{0,24}|\[[A-Z]{0,5})\Z")
# Prose can begin with a number or "true" too, so such an answer is known only at the text's end.
_SCALAR_ANSWER = re.compile(
    rf"(?:\A|{CLOSING.pattern}|```[a-zA-Z]*\s)\s*"
    r"(true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,2})?)\s*(?:```\s*)?\Z"
)
_TAIL_LENGTH = 200


class PartialAnswer:
    """Finds the JSON in a turn's text, past any reasoning, prose or code fence, and parses it."""

    _tail: str
    """The end of the turn's text so far."""
    _changes_shown: int
    _allowance: int

    def __init__(self) -> None:
        self._index = 0
        self._start_over("start")

    def read(self, event: Event) -> Iterator[Any]:
        """Yield the answer so far, if `event` changed it."""
        if event.type == "text_delta":
            # Citations split one answer over several blocks, so unfinished JSON continues here.
            if event.index != self._index and (self._state == "prose" or self._json.done):
                yield from self._snapshot()
                self._start_over("start")
            self._index = event.index
            self._feed(event.text)
            self._tail = (self._tail + event.text)[-_TAIL_LENGTH:]
            self._allowance += len(event.text) * _COPIES_PER_CHARACTER
            if self._json.done or self._allowance >= self._json.snapshot_cost():
                yield from self._snapshot()
        elif event.type in ("turn_end", "turn_discarded"):
            yield from self.finish()
            self._start_over("start")

    def finish(self) -> Iterator[Any]:
        """At the end of a turn, yield what hasn't been yielded yet."""
        if self._state != "json" and (scalar := _SCALAR_ANSWER.search(self._tail)):
            yield loads(scalar[1])
        yield from self._snapshot()

    def _snapshot(self) -> Iterator[Any]:
        if self._json.changes != self._changes_shown:
            self._changes_shown, self._allowance = self._json.changes, 0
            yield self._json.snapshot()

    def _start_over(self, state: str) -> None:
        self._state = state
        self._json = PartialJson()
        self._unread = ""
        self._tail = ""
        self._changes_shown = 0
        self._allowance = 0

    def _feed(self, text: str) -> None:
        if self._state != "json":
            text = self._skip_to_answer(self._unread + text)
        try:
            self._json.feed(text)
        except ValueError:  # it was prose that began like JSON; the answer may follow in a fence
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
            elif found[1]:
                self._state = "thinking"
            elif _UNFINISHED_OPENING.match(text, found.start()):
                self._unread = text[found.start() :]
                return ""
            elif found[0] in '{["':
                self._state = "json"
                return text[found.start() :]
            else:
                self._state, position = "prose", found.start()
        self._unread = text[position:][-_LONGEST_LANDMARK:]
        return ""
