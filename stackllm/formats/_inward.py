"""The inward half of a wire format: reading a caller's request, and writing the reply to it.

`Codec` is the outward half. Like it, this one maps values and does no I/O.
"""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from .._records.config import RuntimeConfig
from .._records.events import Event
from .._records.messages import Message
from .._records.request import Request
from .._records.response import Response
from .._records.tools import ServerTool, Tool, ToolChoice
from .._util.json import Json

INWARD_FORMATS = ("anthropic", "openai", "responses", "gemini")


class Route(NamedTuple):
    """What a path asks for. Only Gemini's paths name the model, and say whether it streams."""

    action: Literal["generate", "count", "embed", "models"]
    model: str | None = None
    stream: bool = False


class Reference(NamedTuple):
    """Something that is kept at the vendor, such as a file or an earlier response."""

    kind: str
    id: str


@dataclass(slots=True)
class Asked:
    """A caller's request, as records."""

    inward: Inward
    body: Json
    """As it came. Nothing here changes it."""
    model: str
    stream: bool = False
    messages: tuple[Message, ...] = ()
    tools: tuple[Tool | ServerTool, ...] = ()
    tool_choice: ToolChoice | None = None
    config: RuntimeConfig = field(default_factory=RuntimeConfig)
    """Its extras hold every field that we don't model. `max_tokens` is the largest spelling's."""
    response_schema: Json | None = None
    choices: int = 1
    """How many replies the service is to generate, and bill."""
    verbatim: bool = True
    """False if `body` holds reasoning that we wrote for another vendor's model.

    The format's own service would refuse that, so such a body must go through `body_for`.
    """

    def body_for(self, request: Request) -> Json:
        """The body for a provider of the caller's format, with no check of ours applied.

        Whatever `request` still has as it was read stays exactly as the caller wrote it.
        """
        raise NotImplementedError

    def portable(self, request: Request) -> Request:
        """`request` for a provider of another format, without the caller's hints and extras.

        Raises InvalidRequestError for what it still holds that has no counterpart there.
        """
        raise NotImplementedError

    def references(self) -> list[Reference]:
        """The state at the vendor that the request refers to."""
        raise NotImplementedError

    def other_models(self) -> list[str]:
        """The models that the request names beside `model`, as in a tool or a list of backups."""
        raise NotImplementedError


class StreamWriter(ABC):
    """Writes one reply as server-sent events. Each method returns whole frames, or no bytes."""

    @abstractmethod
    def feed(self, event: Event) -> bytes:
        """The frames for an event. The first that are returned open the stream."""

    @abstractmethod
    def finish(self, response: Response) -> bytes:
        """The frames for what `response` has beyond the events so far, and the stream's end.

        Raises InvalidResponseError if it contradicts what was streamed. Call `fail` with that.
        """

    @abstractmethod
    def fail(self, error: Exception) -> bytes:
        """The format's error event. A writer that was fed nothing can end a relayed stream."""


class Inward(ABC):
    wire_format: ClassVar[str]
    passed_headers: ClassVar[tuple[str, ...]] = ()
    """The format's version and beta headers."""

    @abstractmethod
    def route(self, path: str) -> Route | None:
        """What a percent-decoded path, without its query, asks for in this format."""

    @abstractmethod
    def read(self, body: object, route: Route | None = None) -> Asked:
        """Read a parsed body. Bad input raises InvalidRequestError, and nothing else."""

    @abstractmethod
    def write(self, asked: Asked, response: Response) -> Json:
        """The buffered reply."""

    @abstractmethod
    def writer(self, asked: Asked) -> StreamWriter: ...

    @abstractmethod
    def error_body(self, status: int, message: str) -> Json:
        """The body of an error, with the type and code that the vendor gives that status."""

    def write_error(self, error: Exception) -> tuple[int, Json]:
        """The status and body for a failed call.

        A spent budget is a 402, and an overflow has the vendor's wording. A failure of our own
        credential is a 502, and an exception that isn't ours a 500. Neither quotes the error.
        """
        raise NotImplementedError

    def write_count(self, tokens: int) -> Json:
        return {"input_tokens": tokens}

    @abstractmethod
    def write_models(self, names: Sequence[str]) -> Json: ...

    def introduced(self, reply: Mapping[str, object]) -> list[Reference]:
        """The state at the vendor that a buffered body of this format tells its caller about."""
        raise NotImplementedError


def inward_for(wire_format: str) -> Inward:
    """The inward half of one of `INWARD_FORMATS`."""
    inward: Inward = importlib.import_module(f".{wire_format}._inward", __package__).INWARD
    return inward
