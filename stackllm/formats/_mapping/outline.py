"""A summary of a history, which tells `history()` which of its repairs are needed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from ..._records.messages import Message
from .runs import runs_of


@dataclass(slots=True)
class Outline:
    ids: list[str] = field(default_factory=list)
    """Of the tool results. Each call has one result, so these are the calls' ids too."""
    names: set[str] = field(default_factory=set)
    """Of the tools that were called."""
    marks: set[tuple[str | None, str | None]] = field(default_factory=set)
    """The `origin` and `wire_format` of the assistant turns."""
    has_invalid_id: bool = False
    has_system_to_rearrange: bool = False
    """A system message has several sections, or comes just before a tool result."""

    def add(self, other: "Outline") -> None:
        self.ids += other.ids
        self.names |= other.names
        self.marks |= other.marks
        self.has_invalid_id |= other.has_invalid_id
        self.has_system_to_rearrange |= other.has_system_to_rearrange


def outline_of(messages: Sequence[Message], valid_id: re.Pattern[str] | None) -> Outline:
    *earlier, last = runs_of(messages)
    outline = _scan(last.messages, valid_id)
    for run in earlier:
        outline.add(run.once((_scan, valid_id), partial(_scan, run.messages, valid_id)))
    return outline


def _scan(run: Sequence[Message], valid_id: re.Pattern[str] | None) -> Outline:
    outline, after_system = Outline(), False
    for message in run:
        if message.role == "tool":
            outline.ids.append(message.tool_call_id)
            outline.has_system_to_rearrange |= after_system
        elif message.role == "assistant":
            outline.marks.add((message.origin, message.wire_format))
            for block in () if isinstance(content := message.content, str) else content:
                if block.type == "tool_use":
                    outline.names.add(block.name)
        elif message.role == "system" and message.sections:
            outline.has_system_to_rearrange = True
        after_system = message.role == "system"
    if valid_id:
        outline.has_invalid_id = not all(map(valid_id.fullmatch, outline.ids))
    return outline
