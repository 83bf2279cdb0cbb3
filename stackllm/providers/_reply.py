"""Turning the reply of an open exchange into a response or an error, buffered or streamed."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from .._errors import (
    IncompleteStreamError,
    InvalidRequestError,
    ProviderError,
    UnavailableError,
)
from .._events import Event, Sink, ToolCallEnd, replay
from .._json import Json, loads
from .._request import Request
from .._response import Response
from ._codec import Assembler
from ._failure import Failure, request_id_in
from ._sse import EventSplitter

if TYPE_CHECKING:
    from ._http import Exchange
    from ._provider import Provider

_T = TypeVar("_T")
# What a codec raises when it indexes a malformed reply, or builds a record from one.
_MALFORMED = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
    InvalidRequestError,
)
_DRAIN_SECONDS = 0.25


class Reply:
    def __init__(self, provider: Provider, exchange: Exchange) -> None:
        self._provider = provider
        self._exchange = exchange
        self._max_depth = provider.limits.max_json_depth

    async def value(self, read: Callable[[Json], _T]) -> _T:
        """What `read` makes of the whole body."""
        await self._raise_for_status()
        return self._read(await self._exchange.read(), read)

    async def response(self, request: Request) -> Response:
        sink = request.on_event
        assembler = self._provider.codec.assembler(request) if sink else None
        if sink and assembler:
            await self._raise_for_status()
            return await self._stream(request, assembler, sink)
        response = await self.value(lambda body: self._decode(request, body))
        await replay(response, sink)
        return response

    async def _stream(self, request: Request, assembler: Assembler, sink: Sink) -> Response:
        splitter = EventSplitter(self._provider.limits.max_event_bytes)
        started = False
        lost: UnavailableError | None = None
        while not assembler.closed:
            try:
                chunk = await self._exchange.next_chunk()
            except UnavailableError as error:
                chunk, lost = None, error
            if chunk is None:
                break
            for data in self._split(splitter.feed, chunk):
                started = True
                # The sink is awaited outside every handler: its exceptions are the user's own.
                for event in self._feed(request, assembler, data):
                    await sink(event)

        if assembler.closed:
            await self._drain()
        else:
            last, stray = self._split(lambda _: splitter.finish(), b"")
            if stray and not (started or last or lost or _opens_an_event(stray)):
                # Not a stream at all: a server that ignores `stream`, or a proxy's page.
                response = self._read(stray, lambda body: self._decode(request, body))
                await replay(response, sink)
                return response
            for data in filter(_is_whole, (last, stray)):
                for event in self._feed(request, assembler, data):
                    await sink(event)
        if not assembler.complete:
            raise self._incomplete(request, assembler, lost)
        try:
            response = self._decode(request, assembler.body())
        except _MALFORMED as error:
            why = _explain(error)
        else:
            for call in response.tool_calls:
                await sink(ToolCallEnd(call))
            return response
        raise self._exchange.unreadable(why)

    def _split(self, split: Callable[[bytes], _T], chunk: bytes) -> _T:
        try:
            return split(chunk)
        except ValueError as error:
            raise self._exchange.unreadable(str(error)) from None

    def _feed(self, request: Request, assembler: Assembler, data: bytes) -> Sequence[Event]:
        if assembler.closed:
            return ()
        try:
            payload = loads(data, self._max_depth)
            if not payload.get("error"):
                return assembler.feed(payload)
        except _MALFORMED as error:
            if data.strip() == b"[DONE]":
                assembler.done()
            if data.strip() in (b"[DONE]", b""):
                return ()
            why = _explain(error)
        else:
            failure = self._failure(data)
            failure.response = self._partial(request, assembler)
            raise failure
        raise self._exchange.unreadable(why, data)

    def _read(self, data: bytes, read: Callable[[Json], _T]) -> _T:
        # Errors are raised outside the handlers, so that no unscrubbed context goes with them.
        try:
            body = loads(data.removeprefix(codecs.BOM_UTF8), self._max_depth)
            if not isinstance(body, dict):
                raise TypeError("it isn't a JSON object")
            if not body.get("error"):
                return read(body)
        except _MALFORMED as error:
            why = _explain(error)
        else:
            raise self._failure(data)
        raise self._exchange.unreadable(why, data)

    def _decode(self, request: Request, body: Json) -> Response:
        response = self._provider.codec.decode(request, body)
        return response.replace(
            raw=body,
            provider=self._provider.name,
            model=response.model or self._provider.model,
            headers=self._exchange.headers,
            request_id=request_id_in(self._exchange.headers),
        )

    def _partial(self, request: Request, assembler: Assembler) -> Response | None:
        try:
            return self._decode(request, assembler.body()).replace(finish_reason="error")
        except _MALFORMED:
            return None

    def _incomplete(
        self, request: Request, assembler: Assembler, lost: UnavailableError | None
    ) -> IncompleteStreamError:
        error = IncompleteStreamError(
            f"{self._provider.name}'s stream ended before the reply did"
            + (f" ({lost})" if lost else ""),
            status=self._exchange.status,
            request_id=request_id_in(self._exchange.headers),
            response=self._partial(request, assembler),
        )
        error.__cause__ = lost.__cause__ if lost else None
        return error

    async def _raise_for_status(self) -> None:
        if (self._exchange.status or 0) >= 300:
            try:
                data = await self._exchange.read()
            except ProviderError:
                data = b""  # the status still says what went wrong
            raise self._failure(data)

    def _failure(self, data: bytes) -> ProviderError:
        exchange = self._exchange
        data = exchange.scrub(data)
        try:
            body: Any = loads(data, self._max_depth)
        except ValueError:
            body = data[:8192].decode(errors="replace")
        headers = {k: exchange.scrub(v.encode()).decode() for k, v in exchange.headers.items()}
        failure = Failure(self._provider.name, exchange.status or 0, headers, body)
        return self._provider.codec.error(failure)

    async def _drain(self) -> None:
        """Read to the end, so that the connection can be reused, but don't wait on a lingerer."""
        with contextlib.suppress(ProviderError, TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while await self._exchange.next_chunk() is not None:
                    pass


def _is_whole(data: bytes) -> bool:
    """Whether something at the very end of a stream is a full event, and not the start of one."""
    try:
        return data.strip() == b"[DONE]" or isinstance(loads(data), dict)
    except ValueError:
        return False


def _explain(error: Exception) -> str:
    return f"it has no {error}" if isinstance(error, KeyError) else str(error)


def _opens_an_event(stray: bytes) -> bool:
    """Whether a stream was cut inside the name of its very first field."""
    return b"data".startswith(stray) or b"event".startswith(stray)
