"""What `Stream` and `SyncStream` share: the call, and the turns that it has finished."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, Generic

from .._records.events import Event, Sink
from .._records.messages import Message
from .._records.response import Parsed, Response

Call = Callable[[Sink], Coroutine[Any, Any, Response[Parsed]]]


class StreamedCall(Generic[Parsed]):
    """Keeps `new_messages` up to date as events are sent, whether or not anyone reads them."""

    def __init__(self, call: Call[Parsed]) -> None:
        self._call = call
        self.new_messages: tuple[Message, ...] = ()
        # A turn is held here until all its calls have results, as every vendor requires.
        self._open_turn: list[Message] = []
        self._unanswered: set[str] = set()

    async def run(self, deliver: Callable[[Event], None]) -> Response[Parsed]:
        async def sink(event: Event) -> None:
            if event.type != "text_delta":
                self._record(event)
            deliver(event)

        try:
            response = await self._call(sink)
        except BaseException as error:
            # The error's list is fuller: ToolLoop adds the interrupted turn, with every result.
            kept = getattr(error, "new_messages", ())
            if isinstance(kept, tuple) and len(kept) >= len(self.new_messages):
                self.new_messages = kept
            raise
        self.new_messages = response.new_messages
        return response

    def _record(self, event: Event) -> None:
        if event.type == "turn_end" and event.response.problem is None:
            self._open_turn = list(event.response.new_messages)
            self._unanswered = {call.id for call in event.response.tool_calls}
        elif event.type == "tool_result":
            self._open_turn.append(event.result)
            self._unanswered.discard(event.call.id)
        if self._open_turn and not self._unanswered:
            self.new_messages += tuple(self._open_turn)
            self._open_turn = []
