"""What a provider needs of a request that reached a gateway in a vendor's own format."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

from .._util.json import Json

if TYPE_CHECKING:
    from .events import Event
    from .request import Request
    from .response import Response
    from .wire import Wire

TENANT: ContextVar[str | None] = ContextVar("tenant", default=None)
"""Gives `Request.tenant`, so that calls made by a gateway's layers and tools have it too."""


class Recording(Protocol):
    """Takes one reply as it came, from a provider of the caller's format."""

    def frame(self, name: str, data: bytes, events: Sequence[Event], complete: bool) -> None:
        """Take a frame, before the sink gets its `events`. `complete` is the assembler's."""

    async def flush(self) -> None:
        """The sink has had the events of all the frames so far."""

    def end(self, response: Response, data: bytes | None = None) -> None:
        """Take the decoded reply, and its body if it wasn't streamed."""


class Received(Protocol):
    """The caller's side of a call through a gateway."""

    @property
    def wire_format(self) -> str:
        """The caller's."""

    def body_for(self, request: Request) -> Json:
        """The caller's own body with the layers' changes, for a provider of its format."""

    def as_written(self, wire: Wire) -> Wire:
        """`wire` with the caller's bytes, if those say exactly what its body says."""

    def portable(self, request: Request) -> Request:
        """`request` for a provider of another format. Raises for what has no counterpart."""

    def kept_on_route(self, request: Request, changes: Json) -> Json:
        """The `changes` of `request.route()`, altered to keep all that the caller sent."""

    def record(self, request: Request) -> Recording | None:
        """Called for each reply that a provider begins. None if it is in another format."""
