"""The Gemini API's batch mode. Requests go inline, so nothing is uploaded or left behind."""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from ..._records.wire import Wire
from ..._util.json import Json
from .._batch import BatchFormat, Kind, RemoteBatch, Result, text_in
from .._mapping.listing import path_segment

_UNANSWERED: dict[str, Kind] = {
    "SUCCEEDED": "missing",
    "FAILED": "errored",
    "CANCELLED": "cancelled",
    "EXPIRED": "expired",
}
"""For each final state, what became of a request that has no result."""
_STATUSES = {3: 400, 4: 504, 5: 404, 7: 403, 8: 429, 9: 400, 11: 400, 14: 503, 16: 401}
"""Errors in a batch have gRPC's codes. Any other code is a failure of the service."""
_GRPC_CANCELLED = 1
_BATCH = b'{"batch":{"displayName":"%s","inputConfig":{"requests":{"requests":[%s]}}}}'


class GeminiBatches(BatchFormat):
    vendor = "gemini"
    max_requests = 100_000
    max_bytes = 20_000_000
    root = "/v1beta/batches"
    page_size: ClassVar[Mapping[str, str]] = {"pageSize": "100"}
    cursor = "pageToken"
    polls_have_results = True

    def item(self, id: str, wire: Wire) -> bytes:
        return b'{"request":%s,"metadata":{"key":"%s"}}' % (wire.body, id.encode())

    def creation(
        self, tag: str, path: str, items: Sequence[bytes], file: str | None
    ) -> tuple[str, bytes]:
        path = path.replace(":generateContent", ":batchGenerateContent")
        return path, _BATCH % (tag.encode(), b",".join(items))

    def read(self, body: Json) -> RemoteBatch:
        ended = bool(body.get("done")) or _state(body) in _UNANSWERED
        # Only a batch that ran to its end has an output. The counts are written as strings.
        counts = body.get("metadata", {}).get("batchStats") if _state(body) == "SUCCEEDED" else None
        succeeded = int((counts or {}).get("successfulRequestCount") or 0)
        return RemoteBatch(text_in(body, "name"), ended, body, succeeded)

    def path(self, id: str) -> str:
        return f"{self.root}/{path_segment(id.removeprefix('batches/'))}"

    def cancel_path(self, id: str) -> str:
        return f"{self.path(id)}:cancel"

    def read_page(self, page: Json) -> tuple[list[RemoteBatch], str | None]:
        return [*map(self.read, page.get("operations", ()))], page.get("nextPageToken")

    def may_be(self, batch: RemoteBatch, tag: str, size: int) -> bool:
        return bool(batch.body.get("metadata", {}).get("displayName") == tag)

    def result_paths(self, batch: RemoteBatch) -> Iterable[str]:
        if file := _output(batch.body).get("responsesFile"):
            yield f"/v1beta/files/{path_segment(file.removeprefix('files/'))}:download?alt=media"

    def read_result(self, line: Json) -> tuple[str, Result]:
        return text_in(line, "key"), _result(line)

    def inline_results(
        self, batch: RemoteBatch, ids: Sequence[str]
    ) -> Iterable[tuple[str, Result]]:
        inline = _output(batch.body).get("inlinedResponses", {}).get("inlinedResponses", ())
        for position, item in enumerate(inline):
            if key := item.get("metadata", {}).get("key"):
                yield key, _result(item)
            elif len(inline) == len(ids):  # a whole list is in the requests' order
                yield ids[position], _result(item)

    def unanswered(self, batch: RemoteBatch, ids: Sequence[str]) -> Result:
        body = batch.body
        kind = _UNANSWERED.get(_state(body), "errored" if "error" in body else "missing")
        if kind == "errored":
            return _result({"error": body.get("error") or {"message": "The batch failed."}})
        return Result(kind)


def _state(body: Json) -> str:
    return str(body.get("metadata", {}).get("state")).rpartition("_")[2]


def _output(body: Json) -> Json:
    return body.get("metadata", {}).get("output") or body.get("response") or {}


def _result(item: Json) -> Result:
    if "response" in item:
        return Result("succeeded", item["response"])
    error = item.get("error") or item.get("status")
    if not error:
        return Result("missing")
    code = error.get("code")
    status = code if code in range(400, 600) else _STATUSES.get(code, 500)
    return Result("cancelled" if code == _GRPC_CANCELLED else "errored", {"error": error}, status)
