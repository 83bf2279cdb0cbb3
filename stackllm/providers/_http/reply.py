"""Turning the reply of an open exchange, buffered or streamed, into a response or an error."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from ..._records.errors import (
    AuthenticationError,
    ContextOverflowError,
    IncompleteStreamError,
    InvalidRequestError,
    ProviderError,
    UnavailableError,
)
from ..._records.events import Event, Sink, closing_events, replay
from ..._records.received import Recording
from ..._records.request import Request
from ..._records.response import Response
from ..._util.json import Json, loads
from ...formats._codec import Assembler
from ...formats._failure import Failure
from ...formats._mapping.history import marked
from ...formats._mapping.reading import finish_by_content, with_calls_withheld
from .sse import Frame

if TYPE_CHECKING:
    from .._provider import Provider
    from ..hosts._host import Host
    from .exchange import Exchange


_T = TypeVar("_T")
MALFORMED = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
    InvalidRequestError,
)
"""What a codec raises when it indexes a malformed reply, or builds a record from one."""
_DRAIN_SECONDS = 0.25


class Reply:
    def __init__(self, provider: Provider, host: Host, exchange: Exchange) -> None:
        self.provider = provider
        self.host = host
        self.exchange = exchange
        self.recording: Recording | None = None

    async def value(self, read: Callable[[Json], _T]) -> _T:
        """What `read` makes of the whole body. Some servers list their models in a bare array."""
        await self.raise_for_status()
        data = await self.exchange.read()
        return self._parse(b'{"data":%s}' % data if data.startswith(b"[") else data, read)

    async def response(self, request: Request) -> Response:
        if request.received:
            self.recording = request.received.record(request)
        await self.raise_for_status()
        sink = request.on_event
        if sink and (assembler := self.provider.codec.assembler(request)):
            return await StreamedReply(self, request, assembler, sink).read()
        return await self.unstreamed(request, await self.exchange.read())

    async def unstreamed(self, request: Request, data: bytes) -> Response:
        response = self._parse(data, lambda body: self.decode(request, body))
        if self.recording:
            self.recording.end(response, data)
        await replay(response, request.on_event)
        return response

    def decode(self, request: Request, body: Json) -> Response:
        response = self.provider.codec.decode(request, body)
        finish = finish_by_content(response, body)
        stamps = {
            "message": marked(with_calls_withheld(response.message, finish), request),
            "finish_reason": finish,
            "raw": body,
            "provider": self.provider.name,
            "model": response.model or self.provider.model,
            "headers": self.exchange.headers.copy(),
            "request_id": self.exchange.request_id,
        }
        return response.model_copy(update=stamps)  # these need no validation

    def failure(self, data: bytes) -> ProviderError:
        """The error to raise for `data`, the body of an error reply or an error event."""
        exchange = self.exchange
        data = exchange.quotable(data)
        try:
            body: Any = loads(
                data.removeprefix(codecs.BOM_UTF8), self.provider.limits.max_json_depth
            )
        except ValueError:
            body = data[:8192].decode(errors="replace")
        headers = {name: exchange.scrub_text(value) for name, value in exchange.headers.items()}
        request_id = exchange.request_id and exchange.scrub_text(exchange.request_id)
        failure = Failure(
            self.provider.name, exchange.status or 0, headers, body, request_id=request_id
        )
        error = self.host.error(self.provider, failure)
        if type(error) is AuthenticationError:
            error.args = (f"{error}{self.provider._endpoint.missing_key_advice()}",)
        return error

    def _parse(self, data: bytes, read: Callable[[Json], _T]) -> _T:
        # Errors are raised outside the handlers, so that no unscrubbed context goes with them.
        try:
            body = loads(data.removeprefix(codecs.BOM_UTF8), self.provider.limits.max_json_depth)
            if not isinstance(body, dict):
                raise TypeError("it isn't a JSON object")
            if not self.provider.codec.reports_error(body):
                return read(body)
        except ContextOverflowError:
            raise  # the codec's verdict on a reply that it could read
        except MALFORMED as error:
            why = error
        else:
            raise self.failure(data)
        raise self.exchange.unreadable(why, data)

    async def raise_for_status(self) -> None:
        if (self.exchange.status or 0) >= 300:
            try:
                data = await self.exchange.read()
            except ProviderError:
                data = b""  # the status still says what went wrong
            raise self.failure(data)


class StreamedReply:
    def __init__(self, reply: Reply, request: Request, assembler: Assembler, sink: Sink) -> None:
        self._reply = reply
        self._exchange = reply.exchange
        self._request = request
        self._assembler = assembler
        self._sink = sink
        self._depth = reply.provider.limits.max_json_depth
        self._reports_error = reply.provider.codec.reports_error
        self._lost: UnavailableError | None = None

    async def read(self) -> Response:
        splitter = self._reply.host.framing(self._reply.provider, self._exchange.headers)
        assembler, sink, started = self._assembler, self._sink, False
        recording = self._reply.recording
        while not assembler.closed:
            try:
                chunk = await self._exchange.next_chunk()
            except UnavailableError as error:
                chunk, self._lost = None, error  # it matters only if the reply isn't whole
            if chunk is None:
                break
            if batch := self._readable(splitter.feed, chunk):
                started = True
                # The sink is awaited outside every handler: its exceptions are the user's own.
                for event in self._events(batch):
                    await sink(event)
                if recording:
                    await recording.flush()

        unterminated, stray = self._readable(splitter.finish)
        name, last = unterminated or (None, b"")
        if assembler.closed:
            await self._drain()
        elif stray and not (started or last or self._lost or _opens_a_field(stray)):
            # Not a stream at all: a server that ignores `stream`, or a proxy's page.
            return await self._reply.unstreamed(self._request, stray)
        elif last.strip() == b"[DONE]" or _object_in(last) or (name or b"").strip() == b"error":
            for event in self._events([(name, last)]):  # the last event lacks only its blank line
                await sink(event)
        if stray:
            self._raise_for_stray(stray)
        if not assembler.complete:
            raise self._incomplete()
        response = self._readable(self._assembled)
        if recording:
            recording.end(response)
        for event in closing_events(response):
            await sink(event)
        return response

    def _events(self, batch: list[Frame]) -> Iterator[Event]:
        assembler, depth, reports_error = self._assembler, self._depth, self._reports_error
        codec, recording = self._reply.provider.codec, self._reply.recording
        for label, data in batch:
            if assembler.closed:
                return
            name = label.strip().decode(errors="replace") if label else ""
            failure: ProviderError | None = None
            try:
                payload = loads(data, depth)
                if not reports_error(payload):
                    if name != "error":
                        events = assembler.feed(
                            codec.named_event(name, payload) if name else payload
                        )
                        if recording:
                            recording.frame(name, data, events, assembler.complete)
                        yield from events
                        continue
                    assembler.feed(payload)  # it may raise an error of its own choosing
            except MALFORMED as error:
                if data.strip() == b"[DONE]":
                    assembler.done()
                    if recording:
                        recording.frame(name, data, (), True)
                if name != "error":
                    if data.strip() in (b"[DONE]", b"") or (name and not codec.needs_event(name)):
                        continue
                    failure = self._exchange.unreadable(error, data)
            failure = failure or self._reply.failure(data.strip())
            failure.response = failure.response or self._partial()
            raise failure  # outside the handler, so that no unscrubbed context goes with it

    def _raise_for_stray(self, stray: bytes) -> None:
        """Some servers report an error outside any event, and may then end as if all were well."""
        words = stray.removeprefix(b"error:")
        if words != stray or self._readable(lambda: self._reports_error(_object_in(stray))):
            failure = self._reply.failure(words)
            failure.response = failure.response or self._partial()
            raise failure

    def _readable(self, read: Callable[..., _T], *arguments: bytes) -> _T:
        try:
            return read(*arguments)
        except MALFORMED as error:
            failure = self._exchange.unreadable(error)
        raise failure

    def _assembled(self) -> Response:
        return self._reply.decode(self._request, self._assembler.body())

    def _partial(self) -> Response | None:
        try:
            response = self._assembled()
            turn = with_calls_withheld(response.message, "error")
            return response.replace(message=turn, finish_reason="error")
        except MALFORMED:
            return None

    def _incomplete(self) -> IncompleteStreamError:
        error = IncompleteStreamError(
            f"{self._reply.provider.name}'s stream ended before the reply did"
            + (f" ({self._lost})" if self._lost else ""),
            status=self._exchange.status,
            request_id=self._exchange.request_id,
            response=self._partial(),
        )
        error.__cause__ = self._lost.__cause__ if self._lost else None
        return error

    async def _drain(self) -> None:
        """Read to the end, so that the connection can be reused, unless the server lingers."""
        with contextlib.suppress(ProviderError, TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while await self._exchange.next_chunk() is not None:
                    pass


def _object_in(data: bytes) -> Json:
    """Empty unless `data` is a whole JSON object."""
    try:
        value = loads(data)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _opens_a_field(stray: bytes) -> bool:
    """Whether a stream was cut inside the name of its very first field, or opens with an error."""
    names = (b"data", b"event", b"id", b"retry")
    return stray.startswith(b"error:") or any(name.startswith(stray) for name in names)
