"""Anthropic's Message Batches API."""

from collections.abc import AsyncIterator, Sequence

from ..._records.wire import Wire
from ..._util.json import Json
from ...formats._mapping.listing import path_segment
from .api import BatchAPI, Keep, RemoteBatch, text_in
from .result import Kind, Result

_BATCHES = "/v1/messages/batches"
_KINDS: dict[str, Kind] = {"succeeded": "succeeded", "canceled": "cancelled", "expired": "expired"}


class AnthropicBatches(BatchAPI):
    vendor = "anthropic"
    max_requests = 100_000
    max_bytes = 256_000_000
    keeps_tags = False

    @staticmethod
    def item(id: str, wire: Wire) -> bytes:
        return b'{"custom_id":"%s","params":%s}' % (id.encode(), wire.body)

    async def prepare(self, tag: str, path: str, items: Sequence[bytes]) -> tuple[str, bytes]:
        return _BATCHES, b'{"requests":[%s]}' % b",".join(items)

    def read(self, body: Json) -> RemoteBatch:
        return RemoteBatch(text_in(body, "id"), body["processing_status"] == "ended", body)

    def path(self, id: str) -> str:
        return f"{_BATCHES}/{path_segment(id)}"

    async def candidates(self, tag: str, size: int) -> AsyncIterator[RemoteBatch]:
        async for batch in self.listed(_BATCHES, "after_id"):
            counts = batch.body.get("request_counts")
            if not batch.body.get("archived_at") and (not counts or sum(counts.values()) == size):
                yield batch

    async def has_any(self, batch: RemoteBatch, ids: Sequence[str]) -> bool:
        found: list[str] = []
        path = f"{self.path(batch.id)}/results"
        await self.channel.lines(
            path, lambda line: found.append(line["custom_id"]), only_first=True
        )
        return any(id in ids for id in found)

    async def results(self, batch: RemoteBatch, ids: Sequence[str], keep: Keep) -> Result:
        def read(line: Json) -> None:
            result = line["result"]
            kind = _KINDS.get(result["type"], "errored")
            body = result["message"] if kind == "succeeded" else result.get("error", result)
            keep(text_in(line, "custom_id"), Result(kind, body))

        await self.channel.lines(f"{self.path(batch.id)}/results", read)
        return Result("missing")
