"""The Gemini API's batch mode. Requests go inline, so nothing is uploaded or left behind."""

from collections.abc import AsyncIterator, Sequence

from ..._records.wire import Wire
from ..._util.json import Json
from ...formats._mapping.listing import path_segment
from .api import BatchAPI, Keep, RemoteBatch, text_in
from .result import Kind, Result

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


class GeminiBatches(BatchAPI):
    vendor = "gemini"
    max_requests = 100_000
    max_bytes = 20_000_000

    @staticmethod
    def item(id: str, wire: Wire) -> bytes:
        return b'{"request":%s,"metadata":{"key":"%s"}}' % (wire.body, id.encode())

    async def prepare(self, tag: str, path: str, items: Sequence[bytes]) -> tuple[str, bytes]:
        path = path.replace(":generateContent", ":batchGenerateContent")
        return path, _BATCH % (tag.encode(), b",".join(items))

    def read(self, body: Json) -> RemoteBatch:
        ended = bool(body.get("done")) or _state(body) in _UNANSWERED
        return RemoteBatch(text_in(body, "name"), ended, body)

    def path(self, id: str) -> str:
        return f"/v1beta/batches/{path_segment(id.removeprefix('batches/'))}"

    async def cancel(self, id: str) -> None:
        await self.channel.json(f"{self.path(id)}:cancel", dict, b"{}")

    async def candidates(self, tag: str, size: int) -> AsyncIterator[RemoteBatch]:
        def read(page: Json) -> tuple[list[RemoteBatch], str | None]:
            return [*map(self.read, page.get("operations", ()))], page.get("nextPageToken")

        query = {"pageSize": "100"}
        while True:
            batches, token = await self.channel.json("/v1beta/batches", read, query=query)
            for batch in batches:
                if batch.body.get("metadata", {}).get("displayName") == tag:
                    yield batch
                    return
            if not token or token == query.get("pageToken"):
                return
            query["pageToken"] = token

    async def results(self, batch: RemoteBatch, ids: Sequence[str], keep: Keep) -> Result:
        body = batch.body
        output = body.get("metadata", {}).get("output") or body.get("response") or {}
        if file := output.get("responsesFile"):
            await self.channel.lines(
                f"/v1beta/files/{path_segment(file.removeprefix('files/'))}:download?alt=media",
                lambda line: keep(text_in(line, "key"), _result(line)),
            )
        inline = output.get("inlinedResponses", {}).get("inlinedResponses", ())
        for position, item in enumerate(inline):
            if key := item.get("metadata", {}).get("key"):
                keep(key, _result(item))
            elif len(inline) == len(ids):  # a whole list is in the requests' order
                keep(ids[position], _result(item))
        kind = _UNANSWERED.get(_state(body), "errored" if "error" in body else "missing")
        if kind == "errored":
            return _result({"error": body.get("error") or {"message": "The batch failed."}})
        return Result(kind)


def _state(body: Json) -> str:
    return str(body.get("metadata", {}).get("state")).rpartition("_")[2]


def _result(item: Json) -> Result:
    if "response" in item:
        return Result("succeeded", item["response"])
    error = item.get("error") or item.get("status")
    if not error:
        return Result("missing")
    code = error.get("code")
    status = code if code in range(400, 600) else _STATUSES.get(code, 500)
    return Result("cancelled" if code == _GRPC_CANCELLED else "errored", {"error": error}, status)
