"""A conversation, printed as it happens."""

import json

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from .._records.events import Event
from ._terminal import visible

_SPEAKERS = {
    "user": "bold",
    "thinking": "dim italic",
    "assistant": "green",
    "tool call": "magenta",
    "result": "magenta",
}
_MARGIN = max(map(len, _SPEAKERS)) + 2


class Transcript:
    """Prints a word at a time, wrapped beside the speakers' names. `show` is a call's sink."""

    def __init__(self, screen: Console) -> None:
        self._screen = screen
        self._speaker: str | None = None
        self._word = ""
        self._column = 0

    def show(self, event: Event) -> None:
        if event.type == "thinking_delta":
            self.say("thinking", event.text)
        elif event.type == "text_delta":
            self.say("assistant", event.text)
        elif event.type == "tool_call_end":
            arguments = json.dumps(event.call.arguments, ensure_ascii=False)
            self.say("tool call", f"{event.call.name} {arguments}")
            self.end_line()
        elif event.type == "tool_result":
            self.say("result", event.result.text)
            self.end_line()

    def say(self, speaker: str, text: str) -> None:
        if speaker != self._speaker:
            self.end_line()
            self._speaker, self._column = speaker, _MARGIN
            self._print(speaker.ljust(_MARGIN), _SPEAKERS[speaker])
        for character in visible(text):
            if character.isspace():
                self._end_word()
            else:
                self._word += character
            if character == "\n":
                self._new_line()

    def end_line(self) -> None:
        if self._speaker:
            self._end_word()
            self._print("\n")
        self._speaker = None

    def _end_word(self) -> None:
        word, self._word = self._word, ""
        if word and self._column > _MARGIN:
            if self._column + 1 + cell_len(word) > self._screen.width:
                self._new_line()
            else:
                word = " " + word
        self._print(word, _SPEAKERS["thinking"] if self._speaker == "thinking" else "")
        self._column += cell_len(word)

    def _new_line(self) -> None:
        self._print("\n" + " " * _MARGIN)
        self._column = _MARGIN

    def _print(self, text: str, style: str = "") -> None:
        self._screen.print(Text(text, style), end="", soft_wrap=True)
