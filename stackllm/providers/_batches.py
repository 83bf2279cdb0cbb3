"""Calling a vendor's batch API, which answers many requests in a day or two, at half the price."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import cast

import httpx

from .._records.errors import (
    InvalidRequestError,
    InvalidResponseError,
    ProviderError,
    UnavailableError,
)
from .._records.progress import Delivery
from .._records.protocols import ProviderLike
from .._records.request import Request
from .._records.response import Response
from .._util.json import serialise
from ..formats._batch import BatchFormat, Kind, RemoteBatch, Result, text_in
from ._channel import Channel
from ._http.exchange import Exchange
from ._http.reply import Reply
from ._http.secrets import Secrets
from ._provider import Provider
from .hosts._host import VendorHost

Keep = Callable[[str, Result], None]
"""Takes a request's id and its result."""

_MAX_INLINE_BYTES = 2**31
"""The limit on a reply that holds all of a batch's results."""
_UNANSWERED: dict[Kind, tuple[type[ProviderError], str]] = {
    "expired": (UnavailableError, "expired before this request was processed"),
    "cancelled": (ProviderError, "was cancelled before this request was processed"),
    "missing": (UnavailableError, "has no result for this request"),
}


def batch_format_for(provider: ProviderLike) -> BatchFormat:
    """Raises unless the provider is at its vendor, or at an address that may be a proxy for it."""
    host = provider.host
    format: BatchFormat | None = provider.codec.batches
    if format is None or not (isinstance(host, VendorHost) or host.name == format.vendor):
        where = provider.name if isinstance(host, VendorHost) else host.name or type(host).__name__
        raise InvalidRequestError(
            f"batch=True can't be used with {where}: it needs the batch API of Anthropic, OpenAI "
            "or Gemini, at the vendor's own service; run the job without batch=True"
        )
    return format


class BatchAPI:
    """No method retries. `headers` go with every request, over the provider's own."""

    def __init__(self, provider: Provider, headers: Mapping[str, str]) -> None:
        self.provider = provider
        self.format = batch_format_for(provider)
        self._channel = Channel(provider, headers)
        self._limit = _MAX_INLINE_BYTES if self.format.polls_have_results else 0

    async def prepare(self, tag: str, path: str, items: Sequence[bytes]) -> tuple[str, bytes]:
        """The path and body that create the batch. Nothing is charged, so it may be repeated."""
        file = None
        if upload := self.format.upload(tag, items):
            file = await self._channel.json(
                upload.path,
                lambda body: text_in(body, "id"),
                upload.body,
                content_type=upload.content_type,
            )
        return self.format.creation(tag, path, items, file)

    async def create(self, path: str, body: bytes) -> RemoteBatch:
        return await self._channel.json(path, self.format.read, body)

    async def poll(self, id: str) -> RemoteBatch:
        return await self._channel.json(self.format.path(id), self.format.read, limit=self._limit)

    async def cancel(self, id: str) -> None:
        await self._channel.json(self.format.cancel_path(id), dict, b"{}")

    async def is_forbidden(self) -> bool:
        """Whether a request with no content gets a 403, which is then about the account."""
        try:
            await self._channel.json(self.format.root, dict, limit=self._limit)
        except ProviderError as error:
            return error.status == 403
        return False

    async def candidates(self, tag: str, size: int) -> AsyncIterator[RemoteBatch]:
        """The account's batches that may be the one with this tag and number of requests."""
        format, query = self.format, dict(self.format.page_size)
        while True:
            batches, cursor = await self._channel.json(
                format.root, format.read_page, query=query, limit=self._limit
            )
            for batch in batches:
                if format.may_be(batch, tag, size):
                    yield batch
            if not cursor or cursor == query.get(format.cursor):  # a proxy may ignore the cursor
                return
            query[format.cursor] = cursor

    async def has_any(self, batch: RemoteBatch, ids: Sequence[str]) -> bool:
        """Whether a candidate holds these requests. Without `keeps_tags`, it must have ended."""
        if self.format.keeps_tags:
            return True
        found: list[str] = []
        for path in self.format.result_paths(batch):
            await self._channel.lines(
                path, lambda line: found.append(self.format.read_result(line)[0]), only_first=True
            )
        return any(id in ids for id in found)

    async def results(self, batch: RemoteBatch, ids: Sequence[str], keep: Keep) -> Result:
        """Give `keep` each result of an ended batch, and return the result of any other request.

        `ids` are in the order in which they were submitted. Raises if the download lacks results
        that the batch's counts say were paid for.
        """
        missing, arrived = set(ids), 0

        def count(id: str, result: Result) -> None:
            nonlocal arrived
            if id in missing:
                missing.remove(id)
                arrived += result.kind == "succeeded"
                keep(id, result)

        unreadable = 0
        for path in self.format.result_paths(batch):
            unreadable += await self._channel.lines(
                path, lambda line: count(*self.format.read_result(line))
            )
        for id, result in self.format.inline_results(batch, ids):
            count(id, result)
        if missing and arrived + unreadable < batch.succeeded:
            raise InvalidResponseError(
                f"it counts {batch.succeeded} successful requests, but the download had {arrived}",
                status=200,
            )
        return self.format.unanswered(batch, ids)


async def response_for(result: Result, request: Request) -> Response:
    """Decode a result or raise its error, with the same code as for a live call's reply."""
    provider = cast(Provider, request.provider)
    if result.kind != "succeeded":
        raise error_for(result, provider)
    try:
        return await _reply(result, provider).unstreamed(request, serialise(result.body, "result"))
    except ProviderError as error:
        error.provider, error.model = provider.name, provider.model
        raise


def error_for(result: Result, provider: Provider) -> ProviderError:
    if result.kind in _UNANSWERED:
        kind, what = _UNANSWERED[result.kind]
        error = kind(f"{provider.name}'s batch {what}; run the job again to resend it")
    else:
        error = _reply(result, provider).failure(serialise(result.body, "result"))
    error.provider, error.model = provider.name, provider.model
    error.delivery = Delivery(sent=True, billed=result.kind == "missing")
    return error


def _reply(result: Result, provider: Provider) -> Reply:
    exchange = Exchange(provider, provider.host, httpx.AsyncBaseTransport(), Secrets(()))
    exchange.status = result.status
    exchange.headers = {"request-id": result.request_id} if result.request_id else {}
    return Reply(provider, provider.host, exchange)
