"""The Gemini API's batch mode and the files that it uses, as their server."""

import json
from typing import Any

import httpx

from ...._util.json import Json
from ..gemini import GeminiService
from ..playback import Head, ReplyAction, answered
from ..vendor import reject, to_bytes
from .service import (
    Batch,
    BatchService,
    Outcome,
    Submission,
    find,
    from_lines,
    require_size,
    to_lines,
)

_VERSION = "/v1(?:beta)?"
_TYPE = "type.googleapis.com/google.ai.generativelanguage.v1main.GenerateContentBatch"
_GRPC_CODES = {400: 3, 401: 16, 402: 8, 403: 7, 404: 5, 429: 8, 503: 14, 504: 4}
_GRPC_CANCELLED, _GRPC_INTERNAL = 1, 13


class GeminiBatches(BatchService):
    vendor = GeminiService()
    routes = (
        ("POST", f"{_VERSION}/models/(.+):batchGenerateContent", "create"),
        ("GET", f"{_VERSION}/batches", "list_batches"),
        ("GET", f"{_VERSION}/(batches/[^/]+)", "retrieve"),
        ("DELETE", f"{_VERSION}/(batches/[^/]+)", "delete"),
        ("POST", f"{_VERSION}/(batches/[^/]+):cancel", "cancel"),
        ("POST", f"/upload{_VERSION}/files", "upload"),
        ("GET", f"{_VERSION}/(files/[^/]+):download", "content"),
        ("GET", f"{_VERSION}/(files/[^/:]+)", "file"),
        ("DELETE", f"{_VERSION}/(files/[^/:]+)", "delete_file"),
    )
    max_bytes = 20_000_000

    def receive(self, request: httpx.Request) -> Submission | list[ReplyAction] | None:
        # Under /v1 these paths are OpenAI's too, so only the header tells them apart.
        path = request.url.path
        if "/v1beta/" in path or "/upload/" in path or "x-goog-api-key" in request.headers:
            return super().receive(request)
        return None

    def create(self, request: httpx.Request, model: str) -> Submission:
        require_size(request.content, self.max_bytes)
        given = json.loads(request.content)["batch"]
        source = given["inputConfig"]
        file = source.get("fileName")
        items = from_lines(find(self.files, file)) if file else source["requests"]["requests"]
        if not items:
            reject("The batch has no requests.")
        # A result carries whatever came with its request: a line's `key`, or else `metadata`.
        labels = [{k: item[k] for k in ("key", "metadata") if k in item} for item in items]
        fields = {"model": f"models/{model}", "displayName": given.get("displayName"), "file": file}
        bodies = [{k: v for k, v in item["request"].items() if k != "model"} for item in items]
        return Submission(
            [(f"/v1beta/models/{model}:generateContent", body) for body in bodies],
            lambda replies: answered(self._describe(self.add("batches/", labels, replies, fields))),
        )

    def list_batches(self, request: httpx.Request) -> list[ReplyAction]:
        query = request.url.params
        batches, more = self.page(query.get("pageToken"), query.get("pageSize", 50))
        page: Json = {"operations": [*map(self._describe, batches)]} if batches else {}
        return answered(page | ({"nextPageToken": batches[-1].id} if more else {}))

    def retrieve(self, request: httpx.Request, id: str) -> list[ReplyAction]:
        (batch := find(self.batches, id)).poll()
        return answered(self._describe(batch))

    def delete(self, request: httpx.Request, id: str) -> list[ReplyAction]:
        del self.batches[find(self.batches, id).id]
        return answered({})

    def cancel(self, request: httpx.Request, id: str) -> list[ReplyAction]:
        if not (batch := find(self.batches, id)).ended:
            batch.cancel()
        return answered({})

    def upload(self, request: httpx.Request) -> list[ReplyAction]:
        """A resumable upload: one request starts it, and the others bring the bytes."""
        command = request.headers["x-goog-upload-command"]
        if command == "start":
            self.files[name := self.new_id("files/")] = b""
            self.described[name] = {
                "name": name,
                "uri": str(request.url.copy_with(path=f"/v1beta/{name}", query=None)),
                "mimeType": request.headers.get("x-goog-upload-header-content-type", ""),
                "state": "ACTIVE",
            }
            url = request.url.copy_with(params={"upload_id": name})
            return _uploading("active", {}, {"x-goog-upload-url": str(url)})
        name = request.url.params["upload_id"]
        received, offset = find(self.files, name), int(request.headers["x-goog-upload-offset"])
        if offset > len(received):
            reject(f"The upload's offset is {offset}, but {len(received)} bytes have arrived.")
        self.files[name] = received[:offset] + request.content
        if "finalize" not in command:
            return _uploading("active", {}, {})
        file = self.described[name]
        file["sizeBytes"] = str(len(self.files[name]))
        if file["mimeType"].startswith("video/"):  # it is ready at the first poll
            file = file | {"state": "PROCESSING"}
        return _uploading("final", {"file": file}, {})

    def delete_file(self, request: httpx.Request, name: str) -> list[ReplyAction]:
        self.delete_upload(name)
        return answered({})

    def _describe(self, batch: Batch) -> Json:
        state, total = _state(batch), len(batch.outcomes)
        stats = {"requestCount": total, "pendingRequestCount": 0 if batch.ended else total}
        stats["successfulRequestCount"] = batch.count("succeeded")
        stats["failedRequestCount"] = batch.count("errored")
        metadata = {
            "@type": _TYPE,
            "name": batch.id,
            "model": batch.fields["model"],
            "displayName": batch.fields["displayName"],
            "createTime": batch.timestamp(),
            "state": f"BATCH_STATE_{state}",
            "batchStats": {name: str(count) for name, count in stats.items() if count},
        }
        operation: Json = {"name": batch.id, "metadata": metadata}
        if state == "SUCCEEDED":
            metadata["output"] = output = self._output(batch)
            operation["response"] = {"@type": f"{_TYPE}Output", **output}
        elif state == "CANCELLED":
            operation["error"] = {"code": _GRPC_CANCELLED, "message": "The batch was cancelled."}
        return operation | ({"done": True} if batch.ended else {})

    def _output(self, batch: Batch) -> Json:
        results = [label | _result(outcome) for label, outcome in batch.outcomes]
        if not batch.fields["file"]:
            return {"inlinedResponses": {"inlinedResponses": results}}
        name = batch.id.replace("batches/", "files/batch-")
        self.files[name] = to_lines(results)
        return {"responsesFile": name}


def _state(batch: Batch) -> str:
    """A batch that is cancelled or expires has no results at all."""
    if not batch.ended:
        return "RUNNING" if batch.polls else "PENDING"
    if batch.cancelled:
        return "CANCELLED"
    return "EXPIRED" if batch.count("expired") else "SUCCEEDED"


def _result(outcome: Outcome) -> Json:
    assert not isinstance(outcome, str)
    if outcome.status == 200:
        return {"response": outcome.body}
    error = {k: v for k, v in outcome.body["error"].items() if k in ("message", "details")}
    return {"error": {"code": _GRPC_CODES.get(outcome.status, _GRPC_INTERNAL), **error}}


def _uploading(status: str, body: Any, headers: dict[str, str]) -> list[ReplyAction]:
    headers = {"content-type": "application/json", "x-goog-upload-status": status, **headers}
    return [Head(200, headers), to_bytes(body)]
