"""What a bulk job needs of a vendor's batch API."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from typing import ClassVar, NamedTuple

from ..._records.errors import ProviderError
from ..._records.wire import Wire
from ..._util.json import Json
from .channel import Channel
from .result import Result

Keep = Callable[[str, Result], None]
"""Takes a request's id and its result."""


class RemoteBatch(NamedTuple):
    """A batch as its vendor last described it."""

    id: str
    ended: bool
    body: Json


class BatchAPI(ABC):
    """No method retries, and none follows a URL from a reply: every path is made from an id."""

    vendor: ClassVar[str]
    max_requests: ClassVar[int]
    max_bytes: ClassVar[int]
    keeps_tags: ClassVar[bool] = True
    """The vendor lists a batch with its tag, so that a match in `candidates` is certain."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel

    @staticmethod
    @abstractmethod
    def item(id: str, wire: Wire) -> bytes:
        """One request as it stands in a batch. Its body's bytes are those of a live call."""

    @abstractmethod
    async def prepare(self, tag: str, path: str, items: Sequence[bytes]) -> tuple[str, bytes]:
        """The path and body that create the batch. Nothing is charged yet, so it may be repeated.

        `path` is where a live call would go. `tag` is the job's own name for the batch.
        """

    @abstractmethod
    def read(self, body: Json) -> RemoteBatch: ...

    @abstractmethod
    def path(self, id: str) -> str: ...

    @abstractmethod
    def candidates(self, tag: str, size: int) -> AsyncIterator[RemoteBatch]:
        """The account's batches that may be the one with this tag and number of requests."""

    @abstractmethod
    async def results(self, batch: RemoteBatch, ids: Sequence[str], keep: Keep) -> Result:
        """Give `keep` each result of an ended batch, and return the result of any other request.

        `ids` are in the order in which they were submitted.
        """

    async def has_any(self, batch: RemoteBatch, ids: Sequence[str]) -> bool:
        """Whether a candidate holds these requests. Without `keeps_tags`, it must have ended."""
        return True

    def named_in(self, refusal: ProviderError, ids: Sequence[str]) -> list[str]:
        """The requests for whose fault a whole batch was refused, if the vendor says."""
        positions = map(int, re.findall(r"requests[.\[](\d{1,6})\b", str(refusal)))
        return [ids[position] for position in positions if position < len(ids)]

    async def create(self, path: str, body: bytes) -> RemoteBatch:
        return await self.channel.json(path, self.read, body)

    async def poll(self, id: str) -> RemoteBatch:
        return await self.channel.json(self.path(id), self.read)

    async def cancel(self, id: str) -> None:
        await self.channel.json(f"{self.path(id)}/cancel", dict, b"{}")

    async def listed(self, path: str, cursor: str) -> AsyncIterator[RemoteBatch]:
        """Every batch of a listing that is paged by `has_more` and the last id."""

        def read(page: Json) -> tuple[list[RemoteBatch], bool]:
            return [*map(self.read, page["data"])], bool(page.get("has_more"))

        query, more = {"limit": "100"}, True
        while more:
            batches, more = await self.channel.json(path, read, query=query)
            if not batches or batches[-1].id == query.get(cursor):  # a proxy ignores the cursor
                return
            query[cursor] = batches[-1].id
            for batch in batches:
                yield batch


def text_in(body: Json, field: str) -> str:
    if not isinstance(value := body[field], str) or not value:
        raise TypeError(f"its {field} isn't text")
    return value
