"""OpenAI's Batch API, for Chat Completions and Responses. Requests and results travel as files."""

import os
from collections.abc import AsyncIterator, Sequence

from ..._records.wire import Wire, dumps
from ..._util.json import Json
from ...formats._mapping.listing import path_segment
from .api import BatchAPI, Keep, RemoteBatch, text_in
from .result import Kind, Result

_TAG = "stackllm_batch"
_UNANSWERED: dict[str, Kind] = {
    "completed": "missing",
    "failed": "missing",
    "expired": "expired",
    "cancelled": "cancelled",
}
"""For each final status, what became of a request that has no result."""
_ERROR_CODES: dict[str, Kind] = {"batch_expired": "expired", "batch_cancelled": "cancelled"}
_OVER_QUOTA = ("token_limit_exceeded", "request_limit_exceeded")
_FORM = (
    b'--%(boundary)s\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
    b'--%(boundary)s\r\nContent-Disposition: form-data; name="file"; filename="%(tag)s.jsonl"\r\n'
    b"Content-Type: application/jsonl\r\n\r\n%(lines)s\n\r\n--%(boundary)s--\r\n"
)


class OpenAIBatches(BatchAPI):
    vendor = "openai"
    max_requests = 50_000
    max_bytes = 200_000_000

    @staticmethod
    def item(id: str, wire: Wire) -> bytes:
        # A layer may have indented the body. In JSON, a line break is never part of a string.
        body, url = wire.body.translate(None, b"\r\n"), dumps(f"/v1{wire.path}", "path")
        return b'{"custom_id":"%s","method":"POST","url":%s,"body":%s}' % (id.encode(), url, body)

    async def prepare(self, tag: str, path: str, items: Sequence[bytes]) -> tuple[str, bytes]:
        boundary = os.urandom(16).hex()
        parts = {b"boundary": boundary.encode(), b"tag": tag.encode(), b"lines": b"\n".join(items)}
        file = await self.channel.json(
            "/files",
            lambda body: text_in(body, "id"),
            _FORM % parts,
            content_type=f"multipart/form-data; boundary={boundary}",
        )
        batch = {"input_file_id": file, "endpoint": f"/v1{path}", "completion_window": "24h"}
        return "/batches", dumps(batch | {"metadata": {_TAG: tag}}, "batch")

    def read(self, body: Json) -> RemoteBatch:
        return RemoteBatch(text_in(body, "id"), body["status"] in _UNANSWERED, body)

    def path(self, id: str) -> str:
        return f"/batches/{path_segment(id)}"

    async def candidates(self, tag: str, size: int) -> AsyncIterator[RemoteBatch]:
        async for batch in self.listed("/batches", "after"):
            if (batch.body.get("metadata") or {}).get(_TAG) == tag:
                yield batch
                return

    async def results(self, batch: RemoteBatch, ids: Sequence[str], keep: Keep) -> Result:
        for file in filter(None, map(batch.body.get, ("output_file_id", "error_file_id"))):
            await self.channel.lines(
                f"/files/{path_segment(file)}/content",
                lambda line: keep(text_in(line, "custom_id"), _result(line)),
            )
        errors = (batch.body.get("errors") or {}).get("data")
        if batch.body["status"] == "failed" and errors:
            return _refusal(errors, ids, keep)
        return Result(_UNANSWERED[batch.body["status"]])


def _result(line: Json) -> Result:
    if response := line.get("response"):
        status = int(response["status_code"])
        kind: Kind = "succeeded" if status == 200 else "errored"
        return Result(kind, response["body"], status, response.get("request_id") or None)
    error = line["error"]
    return Result(_ERROR_CODES.get(error.get("code"), "errored"), {"error": error})


def _refusal(errors: list[Json], ids: Sequence[str], keep: Keep) -> Result:
    """A file that fails validation isn't run at all. Its errors may name lines, counted from 1."""
    first = {"error": errors[0]}
    if errors[0].get("code") in _OVER_QUOTA:
        return Result("over_quota", first, 429)
    named = [error for error in errors if 0 < (error.get("line") or 0) <= len(ids)]
    for error in named:
        keep(ids[error["line"] - 1], Result("errored", {"error": error}, 400))
    return Result("skipped" if named else "errored", first, 400)
