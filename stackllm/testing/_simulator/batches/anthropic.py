"""Anthropic's Message Batches and Files APIs, as their server."""

import json
import re

import httpx

from ...._util.json import Json
from ..anthropic import AnthropicService
from ..playback import ReplyAction, answered
from ..vendor import reject
from .service import (
    Batch,
    BatchService,
    Outcome,
    Submission,
    download,
    find,
    form_of,
    require_size,
    to_lines,
)

_PATH = "/v1/messages/batches"


class AnthropicBatches(BatchService):
    vendor = AnthropicService()
    routes = (
        ("POST", _PATH, "create"),
        ("GET", _PATH, "list_batches"),
        ("GET", rf"{_PATH}/([^/]+)", "retrieve"),
        ("DELETE", rf"{_PATH}/([^/]+)", "delete"),
        ("GET", rf"{_PATH}/([^/]+)/results", "results"),
        ("POST", rf"{_PATH}/([^/]+)/cancel", "cancel"),
        ("POST", "/v1/files", "upload"),
        ("GET", "/v1/files/([^/]+)", "file"),
        ("DELETE", "/v1/files/([^/]+)", "delete_file"),
    )
    max_requests, max_bytes = 100_000, 256_000_000

    def receive(self, request: httpx.Request) -> Submission | list[ReplyAction] | None:
        # OpenAI's files are at the same path, so only the header tells them apart.
        if "/files" in request.url.path and "anthropic-version" not in request.headers:
            return None
        return super().receive(request)

    def upload(self, request: httpx.Request) -> list[ReplyAction]:
        data, name, media_type = form_of(request)["file"]
        require_size(data, 500 * 2**20)
        self.files[id := self.new_id("file_")] = data
        about = {"filename": name, "mime_type": media_type, "size_bytes": len(data)}
        self.described[id] = {
            "id": id,
            "type": "file",
            "created_at": "1970-01-01T00:00:00Z",
        } | about
        return answered(self.described[id])

    def delete_file(self, request: httpx.Request, id: str) -> list[ReplyAction]:
        self.delete_upload(id)
        return answered({"id": id, "type": "file_deleted"})

    def create(self, request: httpx.Request) -> Submission:
        require_size(request.content, self.max_bytes)
        items = json.loads(request.content)["requests"]
        if not 0 < len(items) <= self.max_requests:
            reject(f"requests: List should have between 1 and {self.max_requests} items")
        ids = [item["custom_id"] for item in items]
        for position, item in enumerate(items):
            if not re.fullmatch(pattern := "[a-zA-Z0-9_-]{1,64}", item["custom_id"]):
                reject(f"requests.{position}.custom_id: String should match pattern '^{pattern}$'")
            if item["params"].get("stream"):
                reject(f"requests.{position}.params.stream: Batch requests can't be streamed")
        if len(set(ids)) < len(ids):
            reject("requests: each custom_id must be unique within a batch")
        return Submission(
            [("/v1/messages", item["params"]) for item in items],
            lambda replies: answered(_describe(self.add("msgbatch_", ids, replies, {}), request)),
        )

    def list_batches(self, request: httpx.Request) -> list[ReplyAction]:
        query = request.url.params
        batches, more = self.page(query.get("after_id"), query.get("limit", 20))
        return answered(self.listing([_describe(batch, request) for batch in batches], more))

    def retrieve(self, request: httpx.Request, id: str) -> list[ReplyAction]:
        (batch := find(self.batches, id)).poll()
        return answered(_describe(batch, request))

    def delete(self, request: httpx.Request, id: str) -> list[ReplyAction]:
        del self.batches[self._ended(id).id]
        return answered({"id": id, "message_batch_id": id, "type": "message_batch_deleted"})

    def results(self, request: httpx.Request, id: str) -> list[ReplyAction]:
        unordered = reversed(self._ended(id).outcomes)
        return download(to_lines({"custom_id": k, "result": _result(v)} for k, v in unordered))

    def cancel(self, request: httpx.Request, id: str) -> list[ReplyAction]:
        if (batch := find(self.batches, id)).ended:
            reject(f"Batch {id} has already finished processing.")
        batch.cancel()
        return answered(_describe(batch, request))

    def _ended(self, id: str) -> Batch:
        if not (batch := find(self.batches, id)).ended:
            reject(f"Batch {id} is still processing.")
        return batch


def _describe(batch: Batch, request: httpx.Request) -> Json:
    results = f"{str(request.url).partition(_PATH)[0]}{_PATH}/{batch.id}/results"
    running = "canceling" if batch.cancelled else "in_progress"
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": "ended" if batch.ended else running,
        "request_counts": {
            "processing": 0 if batch.ended else len(batch.outcomes),
            "canceled": batch.count("cancelled"),
            **{kind: batch.count(kind) for kind in ("succeeded", "errored", "expired")},
        },
        "created_at": batch.timestamp(),
        "expires_at": batch.timestamp(86_400),
        "ended_at": batch.timestamp() if batch.ended else None,
        "cancel_initiated_at": batch.timestamp() if batch.cancelled else None,
        "archived_at": None,
        "results_url": results if batch.ended else None,
    }


def _result(outcome: Outcome) -> Json:
    if isinstance(outcome, str):
        return {"type": "canceled" if outcome == "cancelled" else outcome}
    if outcome.status == 200:
        return {"type": "succeeded", "message": outcome.body}
    return {"type": "errored", "error": outcome.body | {"request_id": outcome.request_id}}
