"""Deciding where to cut a history."""

import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from pydantic_core import to_json

from stackllm import Message, Request, Schema

from .._shared.correction import is_correction

_KEPT_SHARE = 3
"""A cut keeps a third of the room that the pinned messages leave, so the next cut is far off."""


class _Entry(NamedTuple):
    position: int
    tokens: int
    role: str
    starts_turn: bool
    """The history may be cut just before this message."""


class Window:
    """The part of a history that is sent: the recent messages, and the pinned ones before them.

    It takes messages one at a time and cuts whenever they pass the limit. So the cuts depend on the
    history alone, and a process that sees it whole makes the same ones as the process that saw it
    grow. The system messages are pinned, and so is the user message that the oldest kept turn
    answers.
    """

    def __init__(self, limit: int, fixed: int, summary_room: int) -> None:
        self.limit = limit
        self.length = 0
        """How many messages have been added."""
        self.cuts: list[int] = []
        """For each cut so far, the position of the first message after it."""
        self.digests: list[str] = []
        """For each cut, a hash of the messages before it. `Summarizer` fills this in."""
        self.was_cut_elsewhere = False
        """The service has refused this history's thinking, so every request is marked `edited`."""
        self._fixed, self._summary_room = fixed, summary_room
        self._recent: deque[_Entry] = deque()
        self._recent_tokens = 0
        self._system: list[_Entry] = []
        self._question: _Entry | None = None
        self._last_role = "system"
        self._last_turn = 0

    @property
    def tokens(self) -> int:
        """The estimated size of the request, without a summary."""
        return self._pinned_tokens() + self._recent_tokens

    def extend(self, messages: Sequence[Message]) -> None:
        """Add those of `messages` that are new since the last call."""
        for position in range(self.length, len(messages)):
            self._add(position, messages[position])
            if self.tokens + (self._summary_room if self.cuts else 0) > self.limit:
                self._cut()
        self.length = len(messages)

    def tighten(self) -> bool:
        """Lower the limit to below the present size, and cut. Returns whether anything was cut."""
        before, limit = self.tokens, self.limit
        self.limit = min(limit, before * 3 // 4)
        self._cut()
        if self.tokens < before:
            return True
        self.limit = limit
        return False

    def select(self, messages: Sequence[Message], summary: Message | None) -> list[Message]:
        """The messages to send, in order."""
        question = self._pinned_question()
        return [
            *(messages[entry.position] for entry in self._system),
            *([summary] if summary else []),
            *([messages[question.position]] if question else []),
            *messages[self._recent[0].position :],
        ]

    def largest(self) -> tuple[int, int]:
        """The position and the size of the largest message that is sent."""
        entries = filter(None, [*self._system, self._pinned_question(), *self._recent])
        return max(entries, key=lambda entry: entry.tokens)[:2]

    def _add(self, position: int, message: Message) -> None:
        # A layer's correction must not take the place of the user's own latest message.
        role = "correction" if message.role == "user" and is_correction(message) else message.role
        # An assistant message straight after another continues a paused turn.
        starts_turn = role == "user" or (role == "assistant" and self._last_role != "assistant")
        self._recent.append(entry := _Entry(position, message_tokens(message), role, starts_turn))
        self._recent_tokens += entry.tokens
        if starts_turn:
            self._last_turn = position
        if role != "system":
            self._last_role = role

    def _cut(self) -> None:
        """Drop whole turns until the rest fit in their share of the room, or one turn is left."""
        start = self._recent[0].position
        while self._recent[0].position < self._last_turn:
            self._drop_oldest()
            room = self.limit - self._pinned_tokens() - self._summary_room
            if self._recent[0].starts_turn and self._recent_tokens * _KEPT_SHARE <= room:
                break
        if self._recent[0].position > start:
            self.cuts.append(self._recent[0].position)

    def _drop_oldest(self) -> None:
        entry = self._recent.popleft()
        self._recent_tokens -= entry.tokens
        if entry.role == "system":
            self._system.append(entry)
            self._fixed += entry.tokens
        elif entry.role == "user":
            self._question = entry

    def _pinned_question(self) -> _Entry | None:
        return None if self._recent and self._recent[0].role == "user" else self._question

    def _pinned_tokens(self) -> int:
        question = self._pinned_question()
        return self._fixed + (question.tokens if question else 0)


_MAX_CONVERSATIONS = 1024


class _Kept(NamedTuple):
    last: "weakref.ref[Message]"
    earlier: tuple[Message, ...]
    settings: Hashable
    window: Window


class RecentWindows:
    """Finds a window by the identity of the last message that it has seen.

    An entry is removed when that message is garbage collected, so it keeps no history alive.
    """

    def __init__(self) -> None:
        self._kept: dict[int, _Kept] = {}

    def take(self, messages: tuple[Message, ...], settings: Hashable) -> Window | None:
        """Remove and return the window of a history that `messages` extends."""
        for position in reversed(range(len(messages))):
            if kept := self._kept.pop(id(messages[position]), None):
                fits = kept.last() is messages[position] and kept.settings == settings
                return kept.window if fits and kept.earlier == messages[:position] else None
        return None

    def keep(self, messages: tuple[Message, ...], settings: Hashable, window: Window) -> None:
        kept, key = self._kept, id(messages[-1])
        if len(kept) >= _MAX_CONVERSATIONS:
            for oldest in list(kept)[: _MAX_CONVERSATIONS // 2]:
                kept.pop(oldest, None)
        last = weakref.ref(messages[-1], lambda _: kept.pop(key, None))
        kept[key] = _Kept(last, messages[:-1], settings, window)


BYTES_PER_TOKEN = 4
_FRAMING = 20  # tokens for the role, ids and punctuation around a message or a block
_ATTACHMENT = 1600  # tokens for an image or a PDF: about the most that one image costs


def message_tokens(message: Message) -> int:
    tokens = _FRAMING
    if message.role == "assistant":
        tokens += _tokens_in([message.reasoning, message.extras])
    if isinstance(message.content, str):
        return tokens + _tokens_in(message.content)
    for block in message.content:
        if (block.type == "image" or block.type == "document") and block.source.type != "text":
            tokens += _ATTACHMENT
        else:
            tokens += _FRAMING + _tokens_in([value for value in vars(block).values() if value])
    return tokens


def fixed_tokens(request: Request) -> int:
    """The tokens of what is sent besides the messages: the tools and the answer's schema."""
    tokens = _FRAMING + sum(_tokens_in(tool) + _FRAMING for tool in request.tools)
    if request.response_schema is not None:
        schema = Schema(request.response_schema, "response_schema", request.provider.limits)
        tokens += _tokens_in(schema.json()) + _FRAMING
    return tokens


def _tokens_in(value: object) -> int:
    try:
        return len(to_json(value, fallback=str)) // BYTES_PER_TOKEN + 1
    except ValueError:  # the provider can't encode this value either, and will report it
        return len(ascii(value)) // BYTES_PER_TOKEN
