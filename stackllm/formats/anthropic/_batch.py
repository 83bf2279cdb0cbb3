"""Anthropic's Message Batches API."""

from collections.abc import Iterable, Sequence

from ..._records.wire import Wire
from ..._util.json import Json
from .._batch import BatchFormat, Kind, RemoteBatch, Result, text_in
from .._mapping.listing import path_segment
from .._mapping.reading import counter

_KINDS: dict[str, Kind] = {"succeeded": "succeeded", "canceled": "cancelled", "expired": "expired"}


class AnthropicBatches(BatchFormat):
    vendor = "anthropic"
    max_requests = 100_000
    max_bytes = 256_000_000
    root = "/v1/messages/batches"
    cursor = "after_id"
    keeps_tags = False

    def item(self, id: str, wire: Wire) -> bytes:
        return b'{"custom_id":"%s","params":%s}' % (id.encode(), wire.body)

    def creation(
        self, tag: str, path: str, items: Sequence[bytes], file: str | None
    ) -> tuple[str, bytes]:
        return self.root, b'{"requests":[%s]}' % b",".join(items)

    def read(self, body: Json) -> RemoteBatch:
        ended = body["processing_status"] == "ended"
        succeeded = counter(body, "request_counts", "succeeded") or 0
        return RemoteBatch(text_in(body, "id"), ended, body, succeeded)

    def path(self, id: str) -> str:
        return f"{self.root}/{path_segment(id)}"

    def may_be(self, batch: RemoteBatch, tag: str, size: int) -> bool:
        counts = batch.body.get("request_counts")
        return not batch.body.get("archived_at") and (not counts or sum(counts.values()) == size)

    def result_paths(self, batch: RemoteBatch) -> Iterable[str]:
        return [f"{self.path(batch.id)}/results"]

    def read_result(self, line: Json) -> tuple[str, Result]:
        result = line["result"]
        kind = _KINDS.get(result["type"], "errored")
        body = result["message"] if kind == "succeeded" else result.get("error", result)
        return text_in(line, "custom_id"), Result(kind, body)
