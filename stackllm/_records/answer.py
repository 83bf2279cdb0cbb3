"""Finding the structured answer in a reply's text, and removing its `{"value": ...}` wrapper."""

import re
from itertools import islice

from .._util.json import Json, loads
from .events import Event, Sink, TextDelta
from .messages import AssistantMessage
from .response import Response

_NAMES = "think|thinking|thought|reasoning|seed:think"
OPENING = re.compile(
    rf"<(?:{_NAMES})>|\[THINK\]|◁think▷|<\|begin_of_thought\|>|<\|channel>|<\|channel\|>analysis"
)
CLOSING = re.compile(
    rf"</(?:{_NAMES})>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>|<channel\|>"
    r"|<\|channel\|>final(?: ?<\|constrain\|>\w+)?<\|message\|>"
)
"""With `OPENING`, the marks that models put around reasoning that a server leaves in the text."""

_LANGUAGE = re.compile(r"json\b|json(?=[{\[])|", re.IGNORECASE)
_MAX_CLOSINGS_TRIED = 8


def answer_in(response: Response) -> str:
    """The JSON text in a reply, after any server tool's work or reasoning, with no code fence.

    Raises ValueError if the reply ends inside its reasoning, where any JSON is only a draft.
    """
    text, whole = _final_text(response.message), response.finish_reason != "length"
    if not (OPENING.search(text) or CLOSING.search(text)):
        return _unfenced(text, whole)
    # The opening mark is missing if a chat template wrote it, and the answer may quote either mark.
    ends = [match.end() for match in CLOSING.finditer(text)]
    for start in (0, *islice(ends, _MAX_CLOSINGS_TRIED), *ends[-1:]):
        if is_json(answer := _unfenced(text[start:], whole)):
            return answer
    if OPENING.search(text, ends[-1] if ends else 0):
        raise ValueError("it ends inside the model's reasoning, with no answer after it")
    return answer


def is_json(text: str) -> bool:
    try:
        loads(text)
    except ValueError:
        return False
    return True


def _final_text(message: AssistantMessage) -> str:
    """The text after the last server tool's block, without commentary."""
    text = ""
    for block in message.blocks:
        if block.type == "opaque":
            text = ""
        elif block.type == "text" and block.extras.get("phase") != "commentary":
            text += block.text
    return text or message.text


def _unfenced(text: str, whole: bool) -> str:
    if text.count("```") < 2 or text.lstrip().startswith("{") or is_json(text):
        return text
    before, _, rest = text.partition("```")
    inside, _, after = rest.rpartition("```")
    # A reply that was cut off in prose may be reasoning that never reached its closing mark.
    unfinished = not whole and before.strip() and after.strip()
    if unfinished or OPENING.search(before + after) or CLOSING.search(before + after):
        return text
    return _LANGUAGE.sub("", inside, count=1)


WRAPPER_TITLE = "wrapped-answer"
WRAPPER_KEY = "value"

_LANDMARK = re.compile(
    rf"(?P<opening>{OPENING.pattern})|(?P<closing>{CLOSING.pattern})|(?P<fence>```)"
    rf'|(?P<wrapper>\{{\s*"{WRAPPER_KEY}"\s*:)|(?P<other>[{{\[])'
)
_UNFINISHED_LANDMARK = re.compile(
    r'(?:\{\s{0,64}(?:"\w{0,5}(?:"\s{0,64})?)?|<[^\s>]{0,20}|[\[◁]/?[A-Za-z]{0,5}|(?<!`)``?)\Z'
)
_STRUCTURE = re.compile(r'[\\"{}]')


def wrap(schema: Json) -> Json:
    """A schema for an object that holds `schema`'s value, since vendors need an object root."""
    inner = dict(schema)
    shared = {"$defs": inner.pop("$defs")} if "$defs" in inner else {}
    return {
        "title": WRAPPER_TITLE,
        "type": "object",
        "properties": {WRAPPER_KEY: inner},
        "required": [WRAPPER_KEY],
        "additionalProperties": False,
        **shared,
    }


def unwrap(message: AssistantMessage) -> AssistantMessage:
    """`message` without the wrapper in its text."""
    reader = _Unwrapper()
    blocks = [
        b.replace(text=reader.feed(b.text) + reader.end_block()) if b.type == "text" else b
        for b in message.blocks
    ]
    return message.replace(content=blocks)


class UnwrappingSink:
    """Passes events on to `sink`, without the wrapper in their text."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._reader, self._index = sink, _Unwrapper(), 0

    async def __call__(self, event: Event) -> None:
        if event.type != "text_delta":
            await self._sink(event)
            return
        if event.index != self._index:
            await self.flush()
            self._index = event.index
        if text := self._reader.feed(event.text):
            await self._sink(TextDelta(text, event.index))

    async def flush(self) -> None:
        """Send the text that was held back in case it began a wrapper."""
        if text := self._reader.end_block():
            await self._sink(TextDelta(text, self._index))


class _Unwrapper:
    """Removes `{"value":` and its closing brace from text that arrives in pieces."""

    def __init__(self) -> None:
        self._state = "seeking"  # or "reasoning", "opened", "inside" or "past"
        self._held = ""
        self._depth = 0
        self._in_string = self._escaped = False

    def end_block(self) -> str:
        """Returns the text that was held back."""
        held, self._held = self._held, ""
        if self._state == "past":
            self._state = "seeking"
        return held

    def feed(self, text: str) -> str:
        """Read the next piece. Returns the text that can be shown now."""
        text, self._held, shown = self._held + text, "", []
        while text:
            if self._state == "opened":
                if text := text.lstrip():
                    self._state = "inside"
                continue
            done, text = self._inside(text) if self._state == "inside" else self._outside(text)
            shown.append(done)
        return "".join(shown)

    def _outside(self, text: str) -> tuple[str, str]:
        """Read up to a wrapper. Returns the text to show, and the text still to be read."""
        unfinished = _UNFINISHED_LANDMARK.search(text)
        end = unfinished.start() if unfinished else len(text)
        for found in _LANDMARK.finditer(text, 0, end):
            kind = found.lastgroup
            if self._state == "reasoning" and kind != "closing":
                continue
            if kind == "wrapper" and self._state == "seeking":
                self._state, self._depth = "opened", 0
                return text[: found.start()], text[found.end() :]
            next_state = {"opening": "reasoning", "closing": "seeking", "fence": "seeking"}
            self._state = next_state.get(kind or "", "past")
        self._held = text[end:]
        return text[:end], ""

    def _inside(self, text: str) -> tuple[str, str]:
        """Read up to the wrapper's closing brace. Returns the text to show, and the rest."""
        skipped = 0 if self._escaped else -1
        for found in _STRUCTURE.finditer(text):
            if found.start() == skipped:
                continue
            if found[0] == "\\":
                skipped = found.end()
            elif found[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if found[0] == "{" else -1
                if self._depth < 0:
                    self._state, self._escaped = "past", False
                    return text[: found.start()], text[found.end() :]
        self._escaped = skipped == len(text)
        return text, ""
