"""Matching a schema's `pattern`, in linear time where the pattern allows it.

Python's `re` backtracks, and holds the GIL while it does: 30 characters from a model can stall a
process for a minute. pydantic-core's engine is linear, but has no lookaround or backreferences.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import lru_cache

from pydantic_core import SchemaError, SchemaValidator

Matcher = Callable[[str], object]

_PROPERTY = re.compile(r"\\[pP](?:\{[^}]*\}|[A-Z])")
_TOKEN = re.compile(
    r"\[\^\]|\[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])*\]"  # a whole character class
    r"|\(\?<(?![=!])|\(\?[=!]|\\k<\w+>|\\c[A-Za-z]|\\0(?!\d)|\\.|.",
    re.DOTALL,
)
_IN_CLASS = re.compile(
    r"\[:\^?[a-z]+:\]|\\[pPu]\{[^}]*\}|\\[pP][A-Z]|\\c[A-Za-z]|\\0(?!\d)|\\.|.", re.DOTALL
)
_SHORTHAND = re.compile(r"\\[dDwWsSpP]")
# ECMAScript's spellings, which JSON Schema uses, in a form that both engines read alike.
_SPELLINGS = {"[^]": r"[\s\S]", "(?<": "(?P<", r"\0": r"\x00", r"\<": "<", r"\>": ">"}
_IN_CLASS_SPELLINGS = {"[": r"\[", "&": r"\&", "~": r"\~", r"\b": r"\x08"}
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_ASCII_CLASSES = {r"\w": "[[:word:]]", r"\W": "[[:^word:]]", r"\d": "[0-9]", r"\D": "[^0-9]"}


def check_pattern(pattern: str) -> None:
    """Raise a ValueError if `pattern` isn't a regular expression."""
    try:
        re.compile(_PROPERTY.sub(r"\\w", _for_re(_tokens(pattern))))
    except (re.error, OverflowError) as error:
        if _linear(_tokens(pattern)) is None:
            raise ValueError(f"{pattern!r} isn't a regular expression: {error}") from None


def matcher(pattern: str) -> Matcher:
    """A function that tells whether `pattern` is found in a string."""
    return lambda text: _compiled(pattern, text.isascii())(text)


@lru_cache(maxsize=64)  # as many as pydantic-core keeps by itself
def _compiled(pattern: str, for_ascii: bool) -> Matcher:
    tokens = narrowed = _tokens(pattern)
    if for_ascii:
        # The linear engine copies a class for each repeat, so Unicode's \w{1,100} takes 6 MiB.
        narrowed = [_ESCAPE.sub(lambda m: _ASCII_CLASSES.get(m[0], m[0]), t) for t in tokens]
    if linear := _linear(narrowed) or _with_lookaheads(narrowed):
        return linear
    try:
        return re.compile(_for_re(tokens)).search
    except re.error:
        return lambda text: re.search(_without_properties(_for_re(tokens), text), text)


def _without_properties(pattern: str, text: str) -> str:
    """`pattern`, with each `\\p{...}`, which `re` lacks, as the characters of `text` in it."""
    present = set(text)
    absent = next(chr(code) for code in itertools.count() if chr(code) not in present)

    def members(found: re.Match[str]) -> str:
        if not _PROPERTY.fullmatch(found[0]):
            return found[0]
        has_it = _linear([found[0]]) or (lambda character: False)
        # `absent` keeps the class from being empty, and matches nothing.
        return "".join(rf"\U{ord(c):08x}" for c in (absent, *sorted(filter(has_it, present))))

    def spell(found: re.Match[str]) -> str:
        if _PROPERTY.fullmatch(found[0]):
            return f"[{members(found)}]"
        return _IN_CLASS.sub(members, found[0]) if found[0].startswith("[") else found[0]

    return re.sub(f"{_PROPERTY.pattern}|{_TOKEN.pattern}", spell, pattern, flags=re.DOTALL)


def _linear(tokens: list[str]) -> Matcher | None:
    pattern = "".join(r"\z" if token == r"\Z" else token for token in tokens)
    try:
        return SchemaValidator({"type": "str", "pattern": pattern}).isinstance_python
    except SchemaError:
        return None


def _with_lookaheads(tokens: list[str]) -> Matcher | None:
    """Run `^(?=a)(?!b)c`, the usual form of an email or password rule, as separate patterns."""
    if tokens[:1] != ["^"] or ("|", 0) in zip(tokens, _depths(tokens), strict=True):
        return None
    parts: list[tuple[Matcher | None, bool]] = []
    rest = tokens[1:]
    while rest and rest[0] in ("(?=", "(?!"):
        end = list(_depths(rest)).index(0)
        parts.append((_linear(["^(?:", *rest[1:end], ")"]), rest[0] == "(?="))
        rest = rest[end + 1 :]
    parts.append((_linear(["^(?:", *rest, ")"]), True))
    usable = [(matches, wanted) for matches, wanted in parts if matches]
    if len(usable) < len(parts):
        return None
    return lambda text: all(matches(text) == wanted for matches, wanted in usable)


def _depths(tokens: list[str]) -> Iterator[int]:
    """How many groups are open after each token."""
    depth = 0
    for token in tokens:
        depth += token.startswith("(") - (token == ")")
        yield depth


def _for_re(tokens: list[str]) -> str:
    def spell(token: str) -> str:
        if token.startswith(r"\k<"):
            return f"(?P={token[3:-1]})"
        return r"\Z" if token in ends else token

    # In `re`, $ also matches before a final line break.
    ends = (r"\z",) if "(?m" in "".join(tokens) else (r"\z", "$")
    return "".join(map(spell, tokens))


def _tokens(pattern: str) -> list[str]:
    return [_respell(token) for token in _TOKEN.findall(pattern)]


def _respell(token: str) -> str:
    if token in _SPELLINGS:
        return _SPELLINGS[token]
    if len(token) == 3 and token.startswith(r"\c"):
        return f"\\x{ord(token[2]) % 32:02x}"
    if len(token) > 1 and token.startswith("["):
        opening = "[^" if token.startswith("[^") else "["
        return opening + "".join(_members(_IN_CLASS.findall(token[len(opening) : -1]))) + "]"
    return token


def _members(members: list[str]) -> Iterator[str]:
    """A character class's members, with the literal ones that an engine would misread escaped."""
    for index, member in enumerate(members):
        before, after = members[index - 1] if index else "", "".join(members[index + 1 : index + 2])
        if member == "-" and (before in ("", "-") or any(map(_SHORTHAND.match, (before, after)))):
            yield r"\-"
        elif member.startswith("[:"):
            yield member
        else:
            yield _IN_CLASS_SPELLINGS.get(member) or _respell(member)
