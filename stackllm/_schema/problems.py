"""Validation errors as text that is safe to log, though a model chose the keys that they quote."""

from collections.abc import Mapping
from typing import NoReturn

from pydantic import ValidationError

MAX_PROBLEMS = 5
_MAX_LENGTH = 4000


def printable(text: str) -> str:
    """`text`, shortened, with line breaks and terminal controls written as Python escapes."""
    text = text if len(text) <= _MAX_LENGTH else text[:_MAX_LENGTH] + "..."
    return text if text.isprintable() else "".join(map(_escaped, text))


def _escaped(character: str) -> str:
    return character if character.isprintable() else repr(character)[1:-1]


def describe(error: ValidationError, value: object, where: str) -> str:
    """Each of pydantic's complaints, at the path by which the caller would reach the field."""
    problems = []
    for problem in error.errors(include_url=False)[:MAX_PROBLEMS]:
        path, node = where, value
        for position, step in enumerate(problem["loc"], 1):
            missing = problem["type"] == "missing" and position == len(problem["loc"])
            # Any other step names a branch of a union, which the caller never wrote.
            if isinstance(step, int):
                path += f"[{step}]"
                node = node[step] if isinstance(node, list | tuple) and step < len(node) else None
            elif missing or (isinstance(node, Mapping) and step in node):
                path += f".{step}"
                node = node.get(step) if isinstance(node, Mapping) else None
        problems.append(f"{path.lstrip('.')}: {problem['msg'].removeprefix('Value error, ')}")
    return "; ".join(dict.fromkeys(problems))


def raise_problems(error: ValidationError, value: object) -> NoReturn:
    """Raise pydantic's complaints about `value` as a ValueError."""
    # A traceback prints the cause, and pydantic writes keys and messages there unescaped.
    safe = all(
        str(part).isprintable()
        for problem in error.errors(include_url=False, include_input=False)
        for part in (*problem["loc"], problem["msg"])
    )
    raise ValueError(printable(describe(error, value, "$"))) from error if safe else None
