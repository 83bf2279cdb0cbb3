"""Streaming a reply to the caller: the service's own frames, for as long as no layer changes it."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

from .._records.events import Event
from .._records.response import Response
from .._util.json import Json, loads
from ..formats._inward import Asked
from ..formats._writer import StreamWriter
from ..providers._http.sse import EventSplitter
from ._http import Outlet

KEEP_ALIVE_SECONDS = 10.0
"""A stream that we write is silent for at most twice this, or a proxy might take it for dead."""

_CONTENT = ("text_delta", "thinking_delta", "tool_call_start", "tool_call_delta")
_OF_THE_LOOP = ("tool_result", "tool_event", "steered", "compacted")
_NAMED_FRAMES = ("anthropic", "responses")


class Tape:
    """One reply in the caller's format, as it came from the service.

    A frame may go to the caller only when its events, and all before them, have come out of the
    layers unchanged. Until then it waits here.
    """

    def __init__(self, relay: Relay | None) -> None:
        self.response: Response | None = None
        self.data: bytes | None = None
        """The body, if the reply wasn't streamed."""
        self.expected: deque[tuple[Event, bytes]] = deque()
        """The events that are on their way through the layers, and the frames that each frees."""
        self.waiting: list[bytes] = []
        """The frames after those. They wait for a later event, or for the call's end."""
        self.relay = relay

    def frame(self, name: str, data: bytes, events: Sequence[Event], complete: bool) -> None:
        if (relay := self.relay) is None or (not events and relay.is_unasked_usage(data)):
            return
        if not name and relay.names_frames:  # Bedrock's framing has no names
            name = _type_in(data)
        if not data.startswith(b" "):
            data = b" " + data
        frame = b"data:%b\n\n" % data.replace(b"\n", b"\ndata:")
        self.waiting.append(b"event: %b\n%b" % (name.encode(), frame) if name else frame)
        # A frame that says how the reply ended waits, since a layer may yet change that.
        may_go = not complete and name != "message_delta"
        if events:
            for event in events[:-1]:
                self.expected.append((event, b""))
            self.expected.append((events[-1], self.take() if may_go else b""))
        elif may_go and relay.tape is self and not self.expected and len(self.waiting) == 1:
            relay.pass_on(self.take())

    async def flush(self) -> None:
        if self.relay:
            await self.relay.outlet.drain()

    def end(self, response: Response, data: bytes | None = None) -> None:
        self.response, self.data = response, data

    def take(self) -> bytes:
        frames = b"".join(self.waiting)
        self.waiting.clear()
        return frames

    def holds(self, response: Response) -> bool:
        """Whether `response` is this reply, with nothing changed that the caller would see."""
        own = self.response
        return own is not None and own.raw is response.raw and _seen(own) == _seen(response)


class Relay:
    """The sink of a streamed call.

    It passes the service's frames on while the layers' events are the service's. From the first
    event that differs, and for a service of another format, it writes the events itself.
    """

    def __init__(
        self, asked: Asked, outlet: Outlet, headers: Callable[[], dict[str, str]], *, hold: bool
    ) -> None:
        self.outlet = outlet
        self.names_frames = asked.inward.wire_format in _NAMED_FRAMES
        self.tape: Tape | None = None
        """The reply whose frames the caller is getting."""
        self._asked, self._headers = asked, headers
        self._tapes: list[Tape] = []
        self._held: list[Event] | None = [] if hold else None
        """Under a hold, the latest turn's events. Only the call's last turn is ever sent."""
        self._has_turn_ended = False
        self._passed: list[bytes] = []
        self._unpassed: list[Event] = []
        """Events that came through unchanged, but whose frames are still waiting."""
        self._writer: StreamWriter | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._is_silent = True
        self._hides_usage = asked.inward.wire_format == "openai" and not asked.wants_usage

    async def __call__(self, event: Event) -> None:
        if self._held is None:
            self._send(event)
            if self.outlet.room < 0:
                await self.outlet.drain()
        elif event.type == "turn_discarded":
            self._held.clear()
        elif event.type == "turn_end":
            if self._has_turn_ended:  # this turn had no events
                self._held.clear()
            self._has_turn_ended = True
        elif event.type not in _OF_THE_LOOP:
            if self._has_turn_ended:
                self._held, self._has_turn_ended = [], False
            self._held.append(event)

    def new_tape(self) -> Tape:
        self._tapes.append(tape := Tape(None if self._writer else self))
        return tape

    def release(self, response: Response) -> None:
        """Send a held turn, now that it is known to be the call's last."""
        # A turn with calls that we ran is written from the response alone, which leaves them out.
        if self._held and not response.tool_results:
            for event in self._held:
                self._send(event)

    def passes_whole(self, response: Response) -> bool:
        """Whether the caller gets all of `response` in the service's own frames."""
        if self._writer is None and self.tape is None:  # a reply with no events
            self.tape = next((tape for tape in self._tapes if tape.holds(response)), None)
        tape = self.tape
        return bool(tape and tape.waiting and not tape.expected and tape.holds(response))

    def finish(self, response: Response) -> None:
        if self.passes_whole(response):
            assert self.tape is not None
            self._write(self.tape.take())
        else:
            self._write(self._take_over().finish(response))

    def fail(self, error: Exception) -> None:
        self._write(self._take_over().fail(error))

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def pass_on(self, frames: bytes) -> None:
        self._passed.append(frames)
        self._write(frames)

    def is_unasked_usage(self, data: bytes) -> bool:
        """Whether a frame is the chunk with no choices that we asked for, and the caller didn't."""
        if not self._hides_usage or b'"usage"' not in data:
            return False
        chunk = loads(data)
        return bool(chunk.get("usage")) and not chunk.get("choices")

    def _send(self, event: Event) -> None:
        if self._writer is not None:
            self._write(self._writer.feed(event))
            return
        tape = self.tape = self.tape or self._tape_expecting(event)
        if tape and tape.expected and ((first := tape.expected[0][0]) is event or first == event):
            if frames := tape.expected.popleft()[1]:
                self._unpassed.clear()
                self.pass_on(frames)
            else:
                self._unpassed.append(event)
        elif event.type in _CONTENT or not _is_in_reply(event, tape):
            self._write(self._take_over().feed(event))

    def _tape_expecting(self, event: Event) -> Tape | None:
        tapes = [tape for tape in reversed(self._tapes) if tape.expected]
        # By identity first, since two attempts may begin with equal events.
        same = [tape for tape in tapes if tape.expected[0][0] is event]
        return next(iter(same or [tape for tape in tapes if tape.expected[0][0] == event]), None)

    def _take_over(self) -> StreamWriter:
        """The writer, which goes on from whatever frames the caller has had."""
        if self._writer is None:
            self.tape = None
            for tape in self._tapes:
                tape.relay = None
            self._writer = writer = self._asked.inward.writer(self._asked)
            if self._passed:
                writer.resume(_payloads(b"".join(self._passed)))
            for event in self._unpassed:
                self._write(writer.feed(event))
            self._watch(writer)
        return self._writer

    def _watch(self, writer: StreamWriter) -> None:
        self._is_silent = True
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(KEEP_ALIVE_SECONDS, self._keep_alive, writer)

    def _keep_alive(self, writer: StreamWriter) -> None:
        """Ping a silent stream. The writer may hold a tool call, and drops the service's pings."""
        if self._is_silent and self.outlet.room > 0:
            self._write(writer.keep_alive())
        self._watch(writer)

    def _write(self, frames: bytes) -> None:
        if frames:
            self._is_silent = False
            if self.outlet.status is None:
                self.outlet.open(200, self._headers())
            self.outlet.write(frames)


def _seen(response: Response) -> tuple[object, ...]:
    return response.message, response.finish_reason, response.usage, response.model, response.id


def _is_in_reply(event: Event, tape: Tape | None) -> bool:
    """False for the `tool_call_end` of a call that a layer has changed."""
    if event.type != "tool_call_end" or tape is None or tape.response is None:
        return True
    return event.call in tape.response.tool_calls


def _type_in(data: bytes) -> str:
    kind = loads(data).get("type") if data.lstrip().startswith(b"{") else None
    return kind if isinstance(kind, str) and kind.isprintable() else ""


def _payloads(frames: bytes) -> list[Json]:
    return [loads(data) for _, data in EventSplitter(len(frames)).feed(frames)]
