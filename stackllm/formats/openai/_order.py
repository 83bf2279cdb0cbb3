"""Putting a Chat Completions history in an order of roles that the server takes."""

from itertools import pairwise
from typing import Any

from ..._util.json import Json
from .._quirks import Quirks
from ._content import with_name_in_text

# Servers that need a turn in these places refuse an empty one, so it says as little as it can.
_ACKNOWLEDGEMENT = {"role": "assistant", "content": "OK."}
_OPENING = {"role": "user", "content": "Begin."}


def in_accepted_order(turns: list[Json], quirks: Quirks) -> list[Json]:
    adjacent = set(pairwise([turn["role"] for turn in turns]))
    if any(role == "system" and before not in quirks.system_after for before, role in adjacent):
        return in_accepted_order(_with_one_system_message(turns), quirks)
    if not quirks.repeated_roles and adjacent & {("user", "user"), ("assistant", "assistant")}:
        turns = _with_repeats_joined(turns)
    if not quirks.user_after_tool and ("tool", "user") in adjacent:
        turns = _with_results_acknowledged(turns)
    if not quirks.assistant_first:
        first = next((i for i, turn in enumerate(turns) if turn["role"] != "system"), 0)
        if turns[first]["role"] == "assistant":
            turns = [*turns[:first], _OPENING, *turns[first:]]
    return turns


def _with_one_system_message(turns: list[Json]) -> list[Json]:
    text = "\n\n".join(with_name_in_text(t)["content"] for t in turns if t["role"] == "system")
    return [{"role": "system", "content": text}, *(t for t in turns if t["role"] != "system")]


def _with_repeats_joined(turns: list[Json]) -> list[Json]:
    joined = turns[:1]
    for turn in turns[1:]:
        last = joined[-1]
        if turn["role"] == last["role"] and turn["role"] in ("user", "assistant"):
            if last.get("name") != turn.get("name"):
                last, turn = with_name_in_text(last), with_name_in_text(turn)
            joined[-1] = last | turn | {"content": _join(last["content"], turn["content"])}
        else:
            joined.append(turn)
    return joined


def _join(first: Any, second: Any) -> Any:
    if isinstance(first, list) or isinstance(second, list):
        return [*_parts(first), *_parts(second)]
    return "\n\n".join(filter(None, (first, second)))  # a turn of calls may have no text


def _parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _with_results_acknowledged(turns: list[Json]) -> list[Json]:
    spaced = turns[:1]
    for before, turn in pairwise(turns):
        if (before["role"], turn["role"]) == ("tool", "user"):
            spaced.append(_ACKNOWLEDGEMENT)
        spaced.append(turn)
    return spaced
