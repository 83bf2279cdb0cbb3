"""The simulator's steps, written as lines of text."""

from collections.abc import Callable, Iterable

from .._records.errors import StackLLMError
from .._util.json import excerpt, loads
from ..testing import Step, answer, call, disconnect, fail, refuse, say, think
from ._terminal import CommandError


def parse_script(lines: Iterable[tuple[str, str]]) -> list[Step]:
    """Parse `(location, line)` pairs. A line that starts with + joins the turn before it."""
    steps: list[Step] = []
    for where, given in lines:
        line = given.strip()
        if not line or line.startswith("#"):
            continue
        try:
            step = _step(line.removeprefix("+"))
            if line.startswith("+") and not steps:
                raise ValueError("there is no step before it to join")
            if line.startswith("+") and not (step.parts and steps[-1].parts):
                raise ValueError("a failure is a step of its own, so + can't join it")
        except (ValueError, StackLLMError) as error:
            raise CommandError(f"{where}, {excerpt(line, 60)}: {error}") from None
        steps.append(steps.pop() + step if line.startswith("+") else step)
    return steps


def _step(line: str) -> Step:
    verb, rest = _first_word(line)
    if verb.lower() not in _VERBS:
        raise ValueError(f"a step starts with one of {', '.join(_VERBS)}")
    return _VERBS[verb.lower()](rest)


def _first_word(text: str) -> tuple[str, str]:
    word, rest, *_ = *text.split(maxsplit=1), "", ""
    return word, rest


def _json(text: str) -> object:
    try:
        return loads(text)
    except ValueError as error:
        raise ValueError(f"its JSON is invalid: {error}") from None


def _call(rest: str) -> Step:
    tool, arguments = _first_word(rest)
    if not tool or "{" in tool:
        raise ValueError("call needs a tool's name, then a space before any arguments")
    if not isinstance(given := _json(arguments or "{}"), dict):
        raise ValueError('its JSON must be an object, such as {"city": "Paris"}')
    return call(tool, given)


def _fail(rest: str) -> Step:
    status, message = _first_word(rest)
    if not (status.isdecimal() and 400 <= int(status) <= 599):
        raise ValueError("fail needs an HTTP status from 400 to 599")
    return fail(int(status), message or None)


_VERBS: dict[str, Callable[[str], Step]] = {
    "say": say,
    "think": think,
    "call": _call,
    "answer": lambda rest: answer(_json(rest)),
    "refuse": lambda rest: refuse(rest) if rest else refuse(),
    "fail": _fail,
    "disconnect": lambda _: disconnect(),
}
