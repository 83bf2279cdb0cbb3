"""Validation errors as text that is safe to log, though a model chose the keys that they quote."""

from typing import NoReturn

from pydantic import ValidationError

from .._records.record import describe

MAX_PROBLEMS = 5
_MAX_LENGTH = 4000


def printable(text: str) -> str:
    """`text`, shortened, with line breaks and terminal controls written as Python escapes."""
    text = text if len(text) <= _MAX_LENGTH else text[:_MAX_LENGTH] + "..."
    return text if text.isprintable() else "".join(map(_escaped, text))


def _escaped(character: str) -> str:
    return character if character.isprintable() else repr(character)[1:-1]


def raise_problems(error: ValidationError, value: object) -> NoReturn:
    """Raise pydantic's complaints about `value` as a ValueError."""
    # A traceback prints the cause, and pydantic writes keys and messages there unescaped.
    safe = all(
        str(part).isprintable()
        for problem in error.errors(include_url=False, include_input=False)
        for part in (*problem["loc"], problem["msg"])
    )
    raise ValueError(printable(describe(error, value, "$"))) from error if safe else None
