"""Calling `on_turn`, so that a call's progress is saved in order and in full."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from stackllm import Message, Request

from ._runner import invoke, isolated

OnTurn = Callable[[tuple[Message, ...], Request], object]

_LAST_SAVE_SECONDS = 3.0
"""How long a call that has failed or was cancelled waits for `on_turn`."""

_log = logging.getLogger("stackllm")


class Saver:
    """The saves of one call.

    Each runs in a task of its own, after the one before. So an older state never overwrites a newer
    one, and a caller that leaves doesn't interrupt the save of a tool that has finished.
    """

    def __init__(self, on_turn: OnTurn | None, request: Request) -> None:
        self._on_turn = None if _saves_an_ancestor(on_turn, request) else on_turn
        self._request = request
        self._messages: list[Message] = []
        self._settled = 0
        """How many of `_messages` are finished turns, which no later save changes."""
        self._task: asyncio.Task[None] | None = None
        self._error: BaseException | None = None

    async def save(self, done: Sequence[Message], results: Iterable[Message]) -> None:
        """Save the finished turns, the last one's results so far, and any steering that waits.

        `done` only ever grows. Raises what `on_turn` does.
        """
        if task := self._start(done, results):
            await asyncio.wait([task])
            if self._error:
                raise self._error

    async def save_after_failure(self, done: Sequence[Message]) -> None:
        """The same, within a time limit. It only logs an error, since the call has its own."""
        if self._error or not (task := self._start(done, ())):
            return
        await asyncio.wait([task], timeout=_LAST_SAVE_SECONDS)
        if task.cancel():
            _log.error("on_turn didn't save the call's last state in %g s", _LAST_SAVE_SECONDS)
        elif self._error:
            _log.error("on_turn failed to save the call's last state", exc_info=self._error)

    def _start(
        self, done: Sequence[Message], results: Iterable[Message]
    ) -> asyncio.Task[None] | None:
        """Queue a save if there is anything new. Returns the latest save, unless it has ended."""
        if self._on_turn is None:
            return None
        start, self._settled = self._settled, len(done)
        end = [*done[start:], *results, *self._request.state.messages]
        if end != self._messages[start:]:
            self._messages[start:] = end
            write = partial(self._on_turn, tuple(self._messages), self._request)
            self._task = asyncio.create_task(self._write(write, self._task))
        return None if self._task is None or self._task.done() else self._task

    async def _write(self, write: Callable[[], object], after: asyncio.Task[None] | None) -> None:
        try:
            if after:
                await after  # cancelling this task then cancels that one too
            if not self._error:
                await isolated(invoke(write))
        except BaseException as error:
            self._error = error


def _saves_an_ancestor(on_turn: OnTurn | None, request: Request) -> bool:
    """A child has its parent's context, so the same function would save it over the parent."""
    state = request.state.parent
    while on_turn and state:
        if any(getattr(layer, "on_turn", None) == on_turn for layer in state.layers):
            return True
        state = state.parent
    return False
