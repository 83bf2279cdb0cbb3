"""Turning the reply of an open exchange into a response or an error."""

from __future__ import annotations

import codecs
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ..._records.errors import ProviderError
from ..._records.events import replay
from ..._records.request import Request
from ..._records.response import Response
from ..._util.json import Json, loads
from ...formats._failure import Failure
from ...formats._mapping.finish import finish_by_content
from ...formats._mapping.origins import marked
from .streamed import MALFORMED, StreamedReply

if TYPE_CHECKING:
    from .._provider import Provider
    from ..hosts._host import Host
    from .exchange import Exchange

_T = TypeVar("_T")


class Reply:
    def __init__(self, provider: Provider, host: Host, exchange: Exchange) -> None:
        self.provider = provider
        self.host = host
        self.exchange = exchange

    async def value(self, read: Callable[[Json], _T]) -> _T:
        """What `read` makes of the whole body. Some servers list their models in a bare array."""
        await self.raise_for_status()
        data = await self.exchange.read()
        return self._parse(b'{"data":%s}' % data if data.startswith(b"[") else data, read)

    async def response(self, request: Request) -> Response:
        await self.raise_for_status()
        sink = request.on_event
        if sink and (assembler := self.provider.codec.assembler(request)):
            return await StreamedReply(self, request, assembler, sink).read()
        return await self.unstreamed(request, await self.exchange.read())

    async def unstreamed(self, request: Request, data: bytes) -> Response:
        response = self._parse(data, lambda body: self.decode(request, body))
        await replay(response, request.on_event)
        return response

    def decode(self, request: Request, body: Json) -> Response:
        response = self.provider.codec.decode(request, body)
        stamps = {
            "message": marked(response.message, request),
            "finish_reason": finish_by_content(response),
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
        data = exchange.scrub(data)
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
        return self.host.error(self.provider, failure)

    def _parse(self, data: bytes, read: Callable[[Json], _T]) -> _T:
        # Errors are raised outside the handlers, so that no unscrubbed context goes with them.
        try:
            body = loads(data.removeprefix(codecs.BOM_UTF8), self.provider.limits.max_json_depth)
            if not isinstance(body, dict):
                raise TypeError("it isn't a JSON object")
            if not self.provider.codec.reports_error(body):
                return read(body)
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
