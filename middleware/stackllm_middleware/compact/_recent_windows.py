"""Remembering each conversation's window, so that a turn measures only its new messages."""

import weakref
from collections.abc import Hashable
from typing import NamedTuple

from stackllm import Message

from ._window import Window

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
