"""Requests other than calls, made with a provider's address, credential and transport."""

import re
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import TypeVar
from urllib.parse import urlencode

from .._records.errors import InvalidResponseError, UnavailableError
from .._records.wire import Wire
from .._util.json import Json, loads
from ._http.exchange import Exchange
from ._http.reply import MALFORMED, Reply
from ._http.secrets import public_headers
from ._provider import Provider

_T = TypeVar("_T")
_HAS_ERROR = re.compile(rb'"error"\s*:\s*\{')


class Channel:
    def __init__(self, provider: Provider, headers: Mapping[str, str]) -> None:
        self.provider = provider
        self._headers = headers

    async def json(
        self,
        path: str,
        read: Callable[[Json], _T],
        body: bytes = b"",
        *,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
        limit: int = 0,
    ) -> _T:
        """What `read` makes of the reply. With a body it is a POST, and otherwise a GET.

        `limit` raises `Limits.max_reply_bytes` for this reply.
        """

        async def whole(reply: Reply) -> _T:
            await reply.raise_for_status()
            reply.exchange.limit = max(reply.exchange.limit, limit)
            return _parsed(reply, await reply.exchange.read(), read)

        path += f"?{urlencode(query)}" if query else ""
        return await self._send(path, body, content_type, whole)

    async def lines(
        self, path: str, read: Callable[[Json], object], *, only_first: bool = False
    ) -> int:
        """Give `read` each line of a JSONL file as it arrives, so that the file is never held.

        Returns the number of lines that couldn't be read.
        """

        async def each(reply: Reply) -> int:
            unreadable = 0
            await reply.raise_for_status()
            async with aclosing(_lines_of(reply.exchange)) as lines:
                async for line, is_whole in lines:
                    try:
                        _parsed(reply, line, read)
                    except InvalidResponseError:
                        if not line.startswith(b"{"):
                            raise
                        if not is_whole:
                            cut = f"{self.provider.name}'s file of results ended early"
                            raise UnavailableError(cut) from None
                        unreadable += 1  # its request has no result, and the others keep theirs
                        continue
                    if only_first:
                        break
            return unreadable

        return await self._send(path, b"", "application/json", each)

    async def _send(
        self, path: str, body: bytes, content_type: str, read: Callable[[Reply], Awaitable[_T]]
    ) -> _T:
        connection = self.provider._connection
        headers = {**connection.endpoint.headers, **public_headers(self._headers)}
        wire = Wire(path, headers | {"content-type": content_type}, body)
        return await connection.send(self.provider, wire, self._headers, read)


async def _lines_of(exchange: Exchange) -> AsyncGenerator[tuple[bytes, bool]]:
    """Each line that isn't blank, and whether a line break followed it."""
    longest, exchange.limit, unread = exchange.limit, sys.maxsize, bytearray()
    while (chunk := await exchange.next_chunk()) is not None:
        unread += chunk
        if b"\n" in chunk:
            *lines, unread = unread.split(b"\n")
            for line in filter(bytearray.strip, lines):
                yield bytes(line), True
        if len(unread) > longest:
            raise exchange.unreadable(f"a result is over {longest} bytes (Limits.max_reply_bytes)")
    if unread.strip():
        yield bytes(unread), False


def _parsed(reply: Reply, data: bytes, read: Callable[[Json], _T]) -> _T:
    # Results are written to the checkpoint, and an error among them may quote the key.
    if _HAS_ERROR.search(data):
        data = reply.exchange.scrub(data)
    try:
        return read(loads(data))
    except MALFORMED as error:
        why = error
    raise reply.exchange.unreadable(why, data)  # outside the handler, to carry no context
