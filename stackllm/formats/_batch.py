"""What a format must know of its vendor's batch API: its paths and bodies."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from .._records.errors import ProviderError
from .._records.wire import Wire
from .._util.json import Json

Kind = Literal["succeeded", "errored", "expired", "cancelled", "missing", "skipped", "over_quota"]


class Result(NamedTuple):
    """One request's result in a batch. A checkpoint stores it as a JSON array.

    `skipped` means that the batch was refused for another request's fault, and `over_quota` that
    the account had too much queued. Neither was processed, so both may be submitted again.
    """

    kind: Kind
    body: Any = None
    status: int = 200
    """For an error, 200 means that the vendor gave no HTTP status."""
    request_id: str | None = None


class RemoteBatch(NamedTuple):
    """A batch as its vendor last described it."""

    id: str
    ended: bool
    body: Json
    succeeded: int = 0
    """How many paid results it has, by the vendor's count."""


class Upload(NamedTuple):
    path: str
    content_type: str
    body: bytes


class BatchFormat(ABC):
    """Every path is made from an id, so that no URL from a reply is followed."""

    vendor: ClassVar[str]
    max_requests: ClassVar[int]
    max_bytes: ClassVar[int]
    root: ClassVar[str]
    """The path that lists the account's batches."""
    page_size: ClassVar[Mapping[str, str]] = {"limit": "100"}
    cursor: ClassVar[str]
    """The query parameter that names the next page of the listing."""
    keeps_tags: ClassVar[bool] = True
    """The vendor lists a batch with its tag, so that `may_be` is certain."""
    polls_have_results: ClassVar[bool] = False
    """A batch's state may hold all of its replies, and so be far larger than any one of them."""

    @abstractmethod
    def item(self, id: str, wire: Wire) -> bytes:
        """One request as it stands in a batch. Its body's bytes are those of a live call."""

    def upload(self, tag: str, items: Sequence[bytes]) -> Upload | None:
        """The file that must be sent before the batch is created. Its reply has an `id`."""
        return None

    @abstractmethod
    def creation(
        self, tag: str, path: str, items: Sequence[bytes], file: str | None
    ) -> tuple[str, bytes]:
        """The path and body that create a batch.

        `tag` is the job's own name for it, `path` is where a live call would go, and `file` is
        the id of the upload.
        """

    @abstractmethod
    def read(self, body: Json) -> RemoteBatch: ...

    @abstractmethod
    def path(self, id: str) -> str: ...

    def cancel_path(self, id: str) -> str:
        return f"{self.path(id)}/cancel"

    def read_page(self, page: Json) -> tuple[list[RemoteBatch], str | None]:
        """The batches on a page of the listing, and the cursor of the next page."""
        batches = [*map(self.read, page["data"])]
        return batches, batches[-1].id if batches and page.get("has_more") else None

    @abstractmethod
    def may_be(self, batch: RemoteBatch, tag: str, size: int) -> bool:
        """Whether a listed batch may be the one with this tag and number of requests."""

    @abstractmethod
    def result_paths(self, batch: RemoteBatch) -> Iterable[str]:
        """The JSONL files that hold an ended batch's results."""

    @abstractmethod
    def read_result(self, line: Json) -> tuple[str, Result]:
        """The request's id and its result, from a line of such a file."""

    def inline_results(
        self, batch: RemoteBatch, ids: Sequence[str]
    ) -> Iterable[tuple[str, Result]]:
        """The results in the batch's own body. `ids` are in the order of submission."""
        return ()

    def unanswered(self, batch: RemoteBatch, ids: Sequence[str]) -> Result:
        """The result of any request for which an ended batch has none."""
        return Result("missing")

    def named_in(self, refusal: ProviderError, ids: Sequence[str]) -> list[str]:
        """The requests for whose fault a whole batch was refused, if the vendor says."""
        positions = map(int, re.findall(r"requests[.\[](\d{1,6})\b", str(refusal)))
        return [ids[position] for position in positions if position < len(ids)]


def text_in(body: Json, field: str) -> str:
    if not isinstance(value := body[field], str) or not value:
        raise TypeError(f"its {field} isn't text")
    return value
