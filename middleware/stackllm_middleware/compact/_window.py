"""Deciding where to cut a history."""

import weakref
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from pydantic_core import to_json

from stackllm import MediaBlock, Message, Request, Schema, ToolMessage

from .._shared.correction import is_correction
from .._shared.media import BYTES_PER_TOKEN, files_in, without_files

_KEPT_SHARE = 3
"""A cut keeps a third of the room that the pinned messages leave, so the next cut is far off."""
_SHORTEST_RESULT = 80
"""Tokens: room for the note that says what was left out."""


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
    grow. The system messages are pinned, and so are the first user message, which usually sets the
    task, and the one that the oldest kept turn answers. Tool results that can't fit are shortened.
    """

    def __init__(self, limit: int, fixed: int, summary_room: int, wire_format: str | None) -> None:
        self.limit = limit
        self.length = 0
        """How many messages have been added."""
        self.cuts: list[int] = []
        """For each cut so far, the position of the first message after it."""
        self.digests: list[str] = []
        """For each cut, a hash of the messages before it. `Summarizer` fills this in."""
        self.allowances: dict[int, int] = {}
        """For each tool result that is shortened, by position: the tokens that it may take."""
        self.changes = 0
        """How many times it has cut or shortened."""
        self._shortened: dict[int, Message] = {}
        self._fixed, self._summary_room = fixed, summary_room
        self._wire_format = wire_format
        self._recent: deque[_Entry] = deque()
        self._recent_tokens = 0
        self._system: list[_Entry] = []
        self._first: _Entry | None = None
        self._question: _Entry | None = None
        self._last_role = "system"
        self._last_turn = 0
        self._unread = 0
        """Where the last turn starts, or the one before if the user wrote after its results."""

    @property
    def tokens(self) -> int:
        """The estimated size of the request, without a summary."""
        return self._fixed + sum(entry.tokens for entry in self._pinned()) + self._recent_tokens

    def extend(self, messages: Sequence[Message]) -> None:
        """Add those of `messages` that are new since the last call."""
        for position in range(self.length, len(messages)):
            self._add(position, messages[position])
            if self._wanted() + (self._summary_room if self.cuts else 0) > self.limit:
                self._make_room()
        self.length = len(messages)

    def tighten(self) -> bool:
        """Lower the limit to below the present size, and cut. Returns whether anything was cut."""
        before, limit = self.tokens, self.limit
        self.limit = min(limit, before * 3 // 4)
        self._make_room()
        if self.tokens < before:
            return True
        self.limit = limit
        return False

    def select(self, messages: Sequence[Message], summary: Message | None) -> list[Message]:
        """The messages to send, in order."""
        start = self._recent[0].position
        self._shortened = {at: kept for at, kept in self._shortened.items() if at >= start}
        return [
            *(messages[entry.position] for entry in self._system),
            *([summary] if summary else []),
            *(messages[entry.position] for entry in self._pinned()),
            *self.read(messages, start, len(messages)),
        ]

    def read(self, messages: Sequence[Message], start: int, stop: int) -> Iterator[Message]:
        """`messages[start:stop]`, with their oversized results shortened."""
        for position in range(start, stop):
            message = messages[position]
            if position in self.allowances and message.role == "tool":
                if position not in self._shortened:
                    self._shortened[position] = _shorten(message, self.allowances[position])
                message = self._shortened[position]
            yield message

    def counts(self) -> tuple[int, int]:
        """How many messages are left out, and how many of those that are sent are shortened."""
        sent = len(self._system) + len(self._pinned()) + len(self._recent)
        return self.length - sent, sum(entry.position in self.allowances for entry in self._recent)

    def largest(self) -> tuple[int, int]:
        """The position and the size of the largest message that is sent."""
        entries = [*self._system, *self._pinned(), *self._recent]
        return max(entries, key=lambda entry: entry.tokens)[:2]

    def _add(self, position: int, message: Message) -> None:
        # A layer's correction must not take the place of the user's own latest message.
        role = "correction" if message.role == "user" and is_correction(message) else message.role
        # An assistant message straight after another continues a paused turn.
        starts_turn = role == "user" or (role == "assistant" and self._last_role != "assistant")
        tokens = message_tokens(message, self._wire_format)
        self._recent.append(entry := _Entry(position, tokens, role, starts_turn))
        self._recent_tokens += entry.tokens
        if role == "tool" and entry.tokens > self.limit:
            self._allow(len(self._recent) - 1, self.limit // 2)
        if starts_turn:
            self._last_turn = position
            if not (role == "user" and self._last_role == "tool"):
                self._unread = position
        if role != "system":
            self._last_role = role

    def _make_room(self) -> None:
        self._cut(self._unread)
        self._shorten_results()
        if self.tokens > self.limit:
            self._cut(self._last_turn)

    def _cut(self, stop: int) -> None:
        """Drop whole turns before `stop`, until the rest fit in their share of the room."""
        start = self._recent[0].position
        while self._recent[0].position < stop:
            self._drop_oldest()
            room = self.limit - (self._wanted() - self._recent_tokens) - self._summary_room
            if self._recent[0].starts_turn and self._recent_tokens * _KEPT_SHARE <= room:
                break
        if self._recent[0].position > start:
            self.cuts.append(self._recent[0].position)
            self.changes += 1

    def _shorten_results(self) -> None:
        """If the last turn is over the limit by itself, share the room among its tool results."""
        if self._wanted() <= self.limit:
            return
        results = sorted((e.tokens, i) for i, e in enumerate(self._recent) if e.role == "tool")
        room = self.limit - self._wanted() + sum(tokens for tokens, _ in results)
        room -= self._summary_room if self.cuts else 0
        for done, (_, index) in enumerate(results):  # a short one leaves more for the longer ones
            self._allow(index, room // (len(results) - done))
            room -= self._recent[index].tokens

    def _allow(self, index: int, tokens: int) -> None:
        entry, tokens = self._recent[index], max(int(tokens), _SHORTEST_RESULT)
        if tokens < entry.tokens:
            self._recent[index] = entry._replace(tokens=tokens)
            self._recent_tokens -= entry.tokens - tokens
            self.allowances[entry.position] = tokens
            self._shortened.pop(entry.position, None)
            self.changes += 1

    def _drop_oldest(self) -> None:
        entry = self._recent.popleft()
        self._recent_tokens -= entry.tokens
        if entry.role == "system":
            self._system.append(entry)
            self._fixed += entry.tokens
        elif entry.role == "user":
            # A first message that takes most of the room would leave none for the work.
            if self._question is None and entry.tokens <= self.limit // 2:
                self._first = entry
            self._question = entry

    def _wanted_entries(self) -> list[_Entry]:
        """The user messages from before the cut that should be sent."""
        question = None if self._recent and self._recent[0].role == "user" else self._question
        return [entry for entry in dict.fromkeys([self._first, question]) if entry]

    def _wanted(self) -> int:
        pinned = sum(entry.tokens for entry in self._wanted_entries())
        return self._fixed + pinned + self._recent_tokens

    def _pinned(self) -> list[_Entry]:
        """The wanted entries that are sent. Over the limit, only the open question is kept."""
        entries = self._wanted_entries()
        if self._wanted() <= self.limit:
            return entries
        is_asked = self._recent[0].role != "user"
        return [entry for entry in entries if is_asked and entry is self._question]


def _shorten(result: ToolMessage, tokens: int) -> ToolMessage:
    """`result` in at most `tokens`: its start and its end, with a note in between.

    Media goes before any text does.
    """
    pieces = [
        block.text
        if block.type == "text"
        else block.source.text
        if block.type == "document" and block.source.type == "text"
        else f"[{block.type} left out, to fit the context window]"
        for block in result.blocks
    ]
    text = "\n".join(pieces)
    keep = min(len(text), tokens * BYTES_PER_TOKEN)
    while True:
        head, tail = text[: keep - keep // 4], text[len(text) - keep // 4 :]
        note = (
            f"\n[{len(text) - keep} characters left out here, to fit the context window. "
            "Ask for less at a time to see them.]\n"
        )
        shorter = result.replace(content=head + note + tail if keep < len(text) else text)
        size = message_tokens(shorter)
        if size <= tokens or not keep:
            return shorter
        keep = max(0, min(keep * tokens // size, keep - 16))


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


_FRAMING = 20  # tokens for the role, ids and punctuation around a message or a block


def message_tokens(message: Message, wire_format: str | None = None) -> int:
    tokens = _FRAMING + sum(file.tokens for file in files_in(message, wire_format))
    if message.role == "assistant":
        tokens += _tokens_in([message.reasoning, without_files(message.extras)])
    if isinstance(message.content, str):
        return tokens + _tokens_in(message.content)
    for block in message.content:
        if block.type == "opaque":
            tokens += _FRAMING + _tokens_in(without_files(block.data))
        elif not isinstance(block, MediaBlock) or block.source.type == "text":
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
