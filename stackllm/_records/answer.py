"""Finding the structured answer in a reply's text."""

import re
from itertools import islice

from .._util.json import loads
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
