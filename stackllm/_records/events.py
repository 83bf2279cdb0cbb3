"""The events of a streamed call. They are provisional, and the `Response` is authoritative."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

from pydantic_core import to_jsonable_python

from .._util.json import Json
from .blocks import ToolCall
from .media import GeneratedBlock
from .messages import ToolMessage, UserMessage
from .record import Record
from .response import Response
from .wire import dumps

if TYPE_CHECKING:
    from .request import Request


@dataclass(frozen=True)
class _Event:
    def to_dict(self) -> Json:
        """The event's type and fields, ready for `json.dumps`.

        A response is reduced to its message, finish reason and tokens. Its headers and raw body
        describe your account, and these dicts often go to a browser.
        """
        names = ["type", *(each.name for each in fields(self))]
        plain: Json = to_jsonable_python({name: _plain(getattr(self, name)) for name in names})
        return plain


def _plain(value: object) -> object:
    if isinstance(value, Response):
        return {
            "message": value.message.to_dict(),
            "finish_reason": value.finish_reason,
            "tokens": value.tokens.to_dict(),
        }
    return value.to_dict() if isinstance(value, Record | _Event) else value


@dataclass(frozen=True, init=False)
class TextDelta(_Event):
    text: str
    index: int = 0
    """The position of the block that this text belongs to."""
    type: Literal["text_delta"] = field(default="text_delta", init=False, repr=False)

    def __init__(self, text: str, index: int = 0) -> None:
        values = self.__dict__  # quicker than the generated __init__, and it runs for each token
        values["text"], values["index"] = text, index


@dataclass(frozen=True)
class ThinkingDelta(_Event):
    text: str
    index: int = 0
    type: Literal["thinking_delta"] = field(default="thinking_delta", init=False, repr=False)


@dataclass(frozen=True)
class ToolCallStart(_Event):
    id: str
    name: str
    type: Literal["tool_call_start"] = field(default="tool_call_start", init=False, repr=False)


@dataclass(frozen=True)
class ToolCallDelta(_Event):
    id: str
    partial_json: str
    """A fragment of the arguments, for display. It isn't valid JSON by itself."""
    type: Literal["tool_call_delta"] = field(default="tool_call_delta", init=False, repr=False)


@dataclass(frozen=True)
class ToolCallEnd(_Event):
    """Sent once the stop reason is known, since only that says whether the call is whole."""

    call: ToolCall
    type: Literal["tool_call_end"] = field(default="tool_call_end", init=False, repr=False)


@dataclass(frozen=True)
class GeneratedMedia(_Event):
    """An image, audio or video that the model made. It is sent whole, when the reply has ended."""

    block: GeneratedBlock
    index: int = 0
    """The block's position in the turn."""
    type: Literal["media"] = field(default="media", init=False, repr=False)


@dataclass(frozen=True)
class TurnEnd(_Event):
    """From `ToolLoop`: the model finished a turn."""

    response: Response
    type: Literal["turn_end"] = field(default="turn_end", init=False, repr=False)


@dataclass(frozen=True)
class ToolResult(_Event):
    """From `ToolLoop`: a call was answered."""

    call: ToolCall
    result: ToolMessage
    type: Literal["tool_result"] = field(default="tool_result", init=False, repr=False)


@dataclass(frozen=True)
class TurnDiscarded(_Event):
    """From `Reask` or `ToolLoop`: forget the turn that was just streamed; another follows."""

    response: Response
    reason: str
    type: Literal["turn_discarded"] = field(default="turn_discarded", init=False, repr=False)


@dataclass(frozen=True)
class ToolEvent(_Event):
    """An event of a call that a tool made, such as a sub-agent's. It isn't part of the history."""

    call: ToolCall
    event: "Event"
    type: Literal["tool_event"] = field(default="tool_event", init=False, repr=False)


@dataclass(frozen=True)
class Steered(_Event):
    """From `ToolLoop`: a message from `stream.send()` has joined the conversation."""

    message: UserMessage
    type: Literal["steered"] = field(default="steered", init=False, repr=False)


@dataclass(frozen=True)
class Compacted(_Event):
    """From `Compact`: this turn's request had a new cut, or a newly shortened tool result."""

    removed: int
    """How many of the history's messages were left out."""
    shortened: int
    """How many of the tool results that were sent were shortened."""
    tokens: int
    """The request's estimated size, without any summary."""
    type: Literal["compacted"] = field(default="compacted", init=False, repr=False)


Event = (
    TextDelta
    | ThinkingDelta
    | ToolCallStart
    | ToolCallDelta
    | ToolCallEnd
    | GeneratedMedia
    | TurnEnd
    | ToolResult
    | TurnDiscarded
    | ToolEvent
    | Steered
    | Compacted
)
Sink = Callable[[Event | Any], Awaitable[None]]
"""Takes our events, and a layer's own: any object with a `type` that is none of ours."""


class Tap:
    """Wraps a call's sink, to learn whether the user has seen output and whether the sink raised.

    A layer that may call again needs both. After output, a second call would repeat it. And a sink
    can make calls of its own, so its exceptions may be of the very classes that the layer handles.
    """

    __slots__ = ("_sink", "emitted", "failed")

    def __init__(self, sink: Sink | None) -> None:
        self._sink = sink
        self.emitted = False
        """Output has reached the sink, and no `turn_discarded` has withdrawn it."""
        self.failed = False
        """The sink has raised an exception."""

    def on(self, request: "Request") -> "Request":
        """`request` with this tap as its sink. A call that isn't streamed stays as it is."""
        return request if self._sink is None else request.replace(on_event=self)

    async def __call__(self, event: Event) -> None:
        if self._sink is not None:
            self.emitted = event.type != "turn_discarded"
            try:
                await self._sink(event)
            except Exception:
                self.failed = True
                raise


class ToolSink:
    """The sink that a tool gets. It wraps each event, so that none passes for the caller's own."""

    def __init__(self, call: ToolCall, sink: Sink) -> None:
        self._call, self._sink = call, sink

    async def __call__(self, event: Event) -> None:
        await self._sink(ToolEvent(self._call, event))


class HeldTurn:
    """Holds back a turn's events until the turn is kept, and drops those of a discarded one."""

    def __init__(self) -> None:
        self._events: list[Event] = []

    def feed(self, event: Event) -> list[Event]:
        """Take the call's next event, and return the events that are now known to be kept."""
        if event.type == "turn_discarded":
            self._events.clear()
            return []
        self._events.append(event)
        return self.release() if event.type in _BETWEEN_TURNS else []

    def release(self) -> list[Event]:
        """The events still held. Call it once the call has returned, and not after an error."""
        events, self._events = self._events, []
        return events


_BETWEEN_TURNS = ("turn_end", "tool_event", "tool_result", "steered")


async def replay(response: Response, sink: Sink | None) -> None:
    """Send a finished response to `sink`, if there is one, as a stream of it would have."""
    if sink is not None:
        for event in _events_of(response):
            await sink(event)


def _events_of(response: Response) -> Iterator[Event]:
    if response.message.reasoning:
        yield ThinkingDelta(response.message.reasoning)
    for index, block in enumerate(response.message.blocks):
        if block.type == "text" and block.text:
            yield TextDelta(block.text, index)
        elif block.type == "thinking" and block.text:
            yield ThinkingDelta(block.text, index)
        elif block.type == "tool_use":
            yield ToolCallStart(block.id, block.name)
            if block.arguments:
                yield ToolCallDelta(block.id, dumps(block.arguments, "arguments").decode())
    yield from closing_events(response)


def closing_events(response: Response) -> Iterator[Event]:
    """The events that wait for the reply's end, since only then are their blocks whole."""
    for index, block in enumerate(response.message.blocks):
        if isinstance(block, GeneratedBlock):
            yield GeneratedMedia(block, index)
    yield from map(ToolCallEnd, response.message.tool_calls)
