"""Separating the reasoning that opens a reply's text, as `<think>...</think>`, from the answer."""

from collections.abc import Iterator
from typing import Literal

from ..._records.events import TextDelta, ThinkingDelta

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkTagSplitter:
    """Takes text in pieces that may break anywhere. Tags later in the answer are ordinary text."""

    def __init__(self) -> None:
        self._state: Literal["start", "opened", "thinking", "closed", "answer"] = "start"
        self._held = ""
        """Text that may turn out to be part of a tag, or the white space around one."""

    def feed(self, piece: str) -> Iterator[TextDelta | ThinkingDelta]:
        text, self._held = self._held + piece, ""
        if self._state == "start":
            opening = text.lstrip()
            if opening.startswith(_OPEN):
                self._state, text = "opened", opening.removeprefix(_OPEN)
            elif _OPEN.startswith(opening):
                self._held = text
                return
            else:
                self._state = "answer"
        if self._state == "opened" and (text := text.lstrip()):
            self._state = "thinking"
        if self._state == "thinking":
            inside, closed, text = text.partition(_CLOSE)
            thought = (inside if closed else _without_partial_tag(inside)).rstrip()
            if closed:
                self._state = "closed"
            else:
                self._held = inside[len(thought) :]
            if thought:
                yield ThinkingDelta(thought)
        if self._state == "closed" and (text := text.lstrip()):
            self._state = "answer"
        if text:
            yield TextDelta(text)

    def flush(self) -> Iterator[TextDelta | ThinkingDelta]:
        """What was held back, once the text has ended."""
        held, self._held = self._held, ""
        if held:
            yield TextDelta(held) if self._state == "start" else ThinkingDelta(held)


def split_think_tags(text: str) -> tuple[str, str]:
    """The reasoning and the answer of a whole text. With no closing tag, it is all reasoning."""
    splitter = ThinkTagSplitter()
    pieces = [*splitter.feed(text), *splitter.flush()]
    return (
        "".join(piece.text for piece in pieces if isinstance(piece, ThinkingDelta)),
        "".join(piece.text for piece in pieces if isinstance(piece, TextDelta)),
    )


def _without_partial_tag(text: str) -> str:
    start = text.rfind("<")
    return text[:start] if start >= 0 and _CLOSE.startswith(text[start:]) else text
