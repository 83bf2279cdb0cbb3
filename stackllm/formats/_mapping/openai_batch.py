"""OpenAI's Batch API, for Chat Completions and Responses. Requests and results travel as files."""

import os
from collections.abc import Iterable, Sequence

from ..._records.wire import Wire, dumps
from ..._util.json import Json
from .._batch import BatchFormat, Kind, RemoteBatch, Result, Upload, text_in
from .listing import path_segment
from .reading import counter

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


class OpenAIBatches(BatchFormat):
    vendor = "openai"
    max_requests = 50_000
    max_bytes = 200_000_000
    root = "/batches"
    cursor = "after"

    def item(self, id: str, wire: Wire) -> bytes:
        # A layer may have indented the body. In JSON, a line break is never part of a string.
        body, url = wire.body.translate(None, b"\r\n"), dumps(f"/v1{wire.path}", "path")
        return b'{"custom_id":"%s","method":"POST","url":%s,"body":%s}' % (id.encode(), url, body)

    def upload(self, tag: str, items: Sequence[bytes]) -> Upload:
        boundary = os.urandom(16).hex()
        parts = {b"boundary": boundary.encode(), b"tag": tag.encode(), b"lines": b"\n".join(items)}
        return Upload("/files", f"multipart/form-data; boundary={boundary}", _FORM % parts)

    def creation(
        self, tag: str, path: str, items: Sequence[bytes], file: str | None
    ) -> tuple[str, bytes]:
        batch = {"input_file_id": file, "endpoint": f"/v1{path}", "completion_window": "24h"}
        return self.root, dumps(batch | {"metadata": {_TAG: tag}}, "batch")

    def read(self, body: Json) -> RemoteBatch:
        succeeded = counter(body, "request_counts", "completed") or 0
        return RemoteBatch(text_in(body, "id"), body["status"] in _UNANSWERED, body, succeeded)

    def path(self, id: str) -> str:
        return f"{self.root}/{path_segment(id)}"

    def may_be(self, batch: RemoteBatch, tag: str, size: int) -> bool:
        return (batch.body.get("metadata") or {}).get(_TAG) == tag

    def result_paths(self, batch: RemoteBatch) -> Iterable[str]:
        files = filter(None, map(batch.body.get, ("output_file_id", "error_file_id")))
        return [f"/files/{path_segment(file)}/content" for file in files]

    def read_result(self, line: Json) -> tuple[str, Result]:
        id = text_in(line, "custom_id")
        if response := line.get("response"):
            status = int(response["status_code"])
            kind: Kind = "succeeded" if status == 200 else "errored"
            return id, Result(kind, response["body"], status, response.get("request_id") or None)
        error = line["error"]
        return id, Result(_ERROR_CODES.get(error.get("code"), "errored"), {"error": error})

    def inline_results(self, batch: RemoteBatch, ids: Sequence[str]) -> list[tuple[str, Result]]:
        # A file that fails validation isn't run at all. Its errors may name lines, counted from 1.
        named = (error for error in _errors(batch) if 0 < (error.get("line") or 0) <= len(ids))
        return [(ids[e["line"] - 1], Result("errored", {"error": e}, 400)) for e in named]

    def unanswered(self, batch: RemoteBatch, ids: Sequence[str]) -> Result:
        if not (errors := _errors(batch)):
            return Result(_UNANSWERED[batch.body["status"]])
        first = {"error": errors[0]}
        if errors[0].get("code") in _OVER_QUOTA:
            return Result("over_quota", first, 429)
        return Result("skipped" if self.inline_results(batch, ids) else "errored", first, 400)


def _errors(batch: RemoteBatch) -> list[Json]:
    errors = (batch.body.get("errors") or {}).get("data") or []
    return errors if batch.body["status"] == "failed" else []
