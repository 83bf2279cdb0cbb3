"""What the vendors' batch services share: a batch, its replies, and routing."""

import json
import math
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import httpx

from ...._util.json import Json
from ..playback import Head, ReplyAction, answered
from ..steps import Rejection
from ..vendor import RefusedError, Vendor, reject, to_bytes

_T = TypeVar("_T")


class Reply(NamedTuple):
    status: int
    body: Json
    request_id: str | None = None


Outcome = Reply | Literal["expired", "cancelled"]


class Submission(NamedTuple):
    """A new batch's requests, as live calls. `accept` takes their replies, and makes the batch."""

    calls: Sequence[tuple[str, Json]]
    """The path and body of each."""
    accept: Callable[[list[list[ReplyAction]]], list[ReplyAction]]


@dataclass
class Batch:
    id: str
    outcomes: list[tuple[Any, Outcome]]
    """Each request's id, and what it will come to."""
    fields: Json
    """What the vendor's description of the batch repeats from its submission."""
    polls_needed: float
    polls: int = 0
    cancelled: bool = False
    ended: bool = False
    created: float = field(default_factory=time.time)

    def poll(self) -> None:
        self.polls += 1
        self.ended = self.cancelled or self.polls >= self.polls_needed

    def cancel(self) -> None:
        """The requests are processed in order, an equal share at each poll."""
        done = int(len(self.outcomes) * self.polls / self.polls_needed)
        self.outcomes[done:] = [(id, "cancelled") for id, _ in self.outcomes[done:]]
        self.cancelled = True

    def count(self, kind: str) -> int:
        return sum(kind_of(outcome) == kind for _, outcome in self.outcomes) if self.ended else 0

    def timestamp(self, later: float = 0) -> str:
        return datetime.fromtimestamp(self.created + later, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class BatchService:
    vendor: ClassVar[Vendor]
    routes: ClassVar[Sequence[tuple[str, str, str]]]
    """An HTTP method, a pattern for the end of the path, and the method that takes its groups."""

    def __init__(self, polls: float) -> None:
        self.batches: dict[str, Batch] = {}
        self.files: dict[str, bytes] = {}
        self.described: dict[str, Json] = {}
        """What the service says of each file that was uploaded, even once it is deleted."""
        self._polls, self._made = polls, 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"described": {}} | state)  # 0.2's pickles don't have it

    def receive(self, request: httpx.Request) -> Submission | list[ReplyAction] | None:
        for method, pattern, name in self.routes:
            if request.method == method and (found := re.search(rf"{pattern}\Z", request.url.path)):
                serve: Callable[..., Submission | list[ReplyAction]] = getattr(self, name)
                try:
                    return serve(request, *found.groups())
                except (LookupError, TypeError, ValueError, AttributeError) as error:
                    why = f"{error}: Field required" if isinstance(error, KeyError) else error
                    reject(f"The request body is not valid: {why}")
        return None

    def file(self, request: httpx.Request, id: str) -> list[ReplyAction]:
        find(self.files, id)
        return answered(self.described[id])

    def content(self, request: httpx.Request, id: str) -> list[ReplyAction]:
        return download(find(self.files, id))

    def delete_upload(self, id: str) -> None:
        find(self.files, id)
        del self.files[id]

    def new_id(self, prefix: str) -> str:
        self._made += 1
        return f"{prefix}{self._made:06}"

    def add(
        self, prefix: str, ids: Iterable[Any], replies: list[list[ReplyAction]], fields: Json
    ) -> Batch:
        outcomes = [*zip(ids, map(self._outcome, replies), strict=True)]
        batch = Batch(self.new_id(prefix), outcomes, fields, self._polls)
        self.batches[batch.id] = batch
        return batch

    def page(self, after: str | None, size: str | int) -> tuple[list[Batch], bool]:
        """The newest batches that were made before `after`, and whether there are more."""
        rest = [batch for id, batch in reversed(self.batches.items()) if not after or id < after]
        return rest[: int(size)], len(rest) > int(size)

    def listing(self, described: list[Json], more: bool) -> Json:
        first, last = (described[0]["id"], described[-1]["id"]) if described else (None, None)
        return {"data": described, "has_more": more, "first_id": first, "last_id": last}

    def _outcome(self, actions: list[ReplyAction]) -> Outcome:
        if math.inf in actions:
            return "expired"
        if "drop" in actions:
            return Reply(500, self.vendor.error(500, "Internal Server Error", None, None))
        head = next(action for action in actions if isinstance(action, Head))
        body = json.loads(b"".join(action for action in actions if isinstance(action, bytes)))
        return Reply(head.status, body, head.headers.get(self.vendor.request_id_header or ""))


def kind_of(outcome: Outcome) -> str:
    if isinstance(outcome, str):
        return outcome
    return "succeeded" if outcome.status == 200 else "errored"


def find(things: dict[str, _T], id: str) -> _T:
    if id not in things:
        raise RefusedError(Rejection(404, f"Not found: {id}"))
    return things[id]


def require_size(data: bytes, most: int) -> None:
    if len(data) > most:
        raise RefusedError(Rejection(413, f"The request exceeds the limit of {most} bytes."))


def to_lines(lines: Iterable[Json]) -> bytes:
    return b"".join(to_bytes(line) + b"\n" for line in lines)


def from_lines(data: bytes) -> list[Json]:
    return [json.loads(line) for line in data.splitlines() if line.strip()]


def download(data: bytes) -> list[ReplyAction]:
    """In pieces that end mid-line, as a socket's do."""
    pieces = (data[start : start + 16_384] for start in range(0, len(data), 16_384))
    return [Head(200, {"content-type": "application/octet-stream"}), *pieces]


class Field(NamedTuple):
    data: bytes
    filename: str
    media_type: str


def form_of(request: httpx.Request) -> dict[str, Field]:
    """The fields of a multipart form."""
    boundary = request.headers["content-type"].partition("boundary=")[2].strip('"').encode()
    fields = {}
    for part in (b"\r\n" + request.content).split(b"\r\n--" + boundary)[1:-1]:
        head, _, data = part.partition(b"\r\n\r\n")
        names = dict(re.findall(r'(\w+)="([^"]*)"', head.decode()))
        typed = re.search(r"(?im)^content-type: *([^\r]*)", head.decode())
        fields[names["name"]] = Field(data, names.get("filename", ""), typed[1] if typed else "")
    return fields
