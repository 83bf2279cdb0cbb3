"""Signatures and ids that can be verified from their own value, so the simulator keeps no state."""

import re
from typing import Any

from ...._util.json import Json
from ..steps import Thought
from ..vendor import SEAL_LENGTH, Turn, is_simulated, seal
from ._reading import blocks_of

_AFTER_THOUGHTS = re.compile(r"toolu_\d+_\d+_t(\d+)(\w{6})")


def signature(text: str, body: Json, position: int) -> str:
    """A digest of the conversation before `position`, then a digest of that and the thought."""
    before = _conversation(body, position)
    return before + seal(text, before)


def is_genuine(text: str, signed: str) -> bool:
    if not is_simulated(signed):
        return bool(signed)
    return signed[SEAL_LENGTH:] == seal(text, signed[:SEAL_LENGTH])


def is_bound_to(signed: str, body: Json, position: int) -> bool:
    return not is_simulated(signed) or signed[:SEAL_LENGTH] == _conversation(body, position)


def redacted_data(number: int) -> str:
    return seal(number) + seal("redacted", seal(number))


def is_genuine_data(data: str) -> bool:
    return is_genuine("redacted", data)


def call_id(turn: Turn, position: int) -> str:
    """An id that encodes the turn's number of thinking blocks, so a missing one is detected."""
    thoughts = sum(isinstance(part, Thought) for part in turn.parts)
    mark = f"_t{thoughts}{seal(turn.call.model)[:6]}" if thoughts else ""
    return f"toolu_{turn.number:06}_{position}{mark}"


def thoughts_behind(call_id: str, model: str) -> int:
    found = _AFTER_THOUGHTS.fullmatch(call_id)
    return int(found[1]) if found and found[2] == seal(model)[:6] else 0


def _conversation(body: Json, position: int) -> str:
    turns = body["messages"][:position]
    while turns and turns[-1]["role"] == "assistant":  # a paused turn, which this one continues
        turns = turns[:-1]
    contents = [_without_cache_hints(blocks_of(turn["content"])) for turn in turns]
    system, tools = blocks_of(body.get("system", [])), body.get("tools", [])
    return seal(_without_cache_hints(system), _without_cache_hints(tools), contents)


def _without_cache_hints(blocks: list[Json]) -> list[Any]:
    """The blocks without their cache hints, which may move between calls and bind nothing."""
    return [{k: v for k, v in block.items() if k != "cache_control"} for block in blocks]
