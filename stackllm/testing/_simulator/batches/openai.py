"""OpenAI's Batch API and the files that it uses, as their server."""

import json

import httpx

from ...._util.json import Json
from ..openai import OpenAIService
from ..playback import ReplyAction, answered
from ..steps import Rejection
from ..vendor import RefusedError, reject
from .service import (
    Batch,
    BatchService,
    Outcome,
    Submission,
    find,
    form_of,
    from_lines,
    kind_of,
    require_size,
    to_lines,
)

_ENDPOINTS = ("/v1/chat/completions", "/v1/responses", "/v1/embeddings")


class OpenAIBatches(BatchService):
    vendor = OpenAIService()
    routes = (
        ("POST", "/files", "upload"),
        ("GET", "/files/([^/]+)/content", "content"),
        ("GET", "/files/([^/]+)", "file"),
        ("DELETE", "/files/([^/]+)", "delete_file"),
        ("POST", "/batches", "create"),
        ("GET", "/batches", "list_batches"),
        ("GET", "/batches/([^/]+)", "retrieve"),
        ("POST", "/batches/([^/]+)/cancel", "cancel"),
    )
    max_requests, max_bytes = 50_000, 200_000_000

    def upload(self, request: httpx.Request) -> list[ReplyAction]:
        form = form_of(request)
        (data, name, _), purpose = form["file"], form["purpose"].data.decode()
        require_size(data, self.max_bytes if purpose == "batch" else 512 * 2**20)
        if purpose == "batch" and not name.endswith(".jsonl"):
            reject("Invalid file format for Batch API. Must be .jsonl")
        self.files[id := self.new_id("file-")] = data
        about = {"bytes": len(data), "created_at": 0, "filename": name, "purpose": purpose}
        self.described[id] = {"id": id, "object": "file", "status": "processed", **about}
        return answered(self.described[id])

    def delete_file(self, request: httpx.Request, id: str) -> list[ReplyAction]:
        self.delete_upload(id)
        return answered({"id": id, "object": "file", "deleted": True})

    def create(self, request: httpx.Request) -> Submission:
        body = json.loads(request.content)
        if body["endpoint"] not in _ENDPOINTS:
            reject(f"Invalid value for 'endpoint'. Supported values are {_ENDPOINTS}.")
        if body["completion_window"] != "24h":
            reject("Invalid value for 'completion_window'. The supported value is '24h'.")
        lines = from_lines(find(self.files, body["input_file_id"]))
        errors = self._problems(lines, body["endpoint"])
        lines = [] if errors else lines
        fields = body | {"errors": {"object": "list", "data": errors} if errors else None}
        ids = [line["custom_id"] for line in lines]
        return Submission(
            [(line["url"], line["body"]) for line in lines],
            lambda replies: answered(self._describe(self.add("batch_", ids, replies, fields))),
        )

    def list_batches(self, request: httpx.Request) -> list[ReplyAction]:
        query = request.url.params
        batches, more = self.page(query.get("after"), query.get("limit", 20))
        return answered({"object": "list", **self.listing([*map(self._describe, batches)], more)})

    def retrieve(self, request: httpx.Request, id: str) -> list[ReplyAction]:
        if not (batch := find(self.batches, id)).ended:
            batch.poll()
            if batch.ended:
                self._write_results(batch)
        return answered(self._describe(batch))

    def cancel(self, request: httpx.Request, id: str) -> list[ReplyAction]:
        if (batch := find(self.batches, id)).ended:
            raise RefusedError(Rejection(409, "Cannot cancel a batch that has ended."))
        batch.cancel()
        return answered(self._describe(batch))

    def _problems(self, lines: list[Json], endpoint: str) -> list[Json]:
        """A file's faults don't refuse the batch. They fail it, with no request run."""
        if not 0 < len(lines) <= self.max_requests:
            message = f"A batch holds from 1 to {self.max_requests} requests."
            return [{"code": "too_many_tasks" if lines else "empty_file", "message": message}]
        problems, seen, model = [], set(), lines[0]["body"].get("model")
        for number, line in enumerate(lines, 1):
            faults = {
                "duplicate_custom_id": line["custom_id"] in seen,
                "invalid_method": line["method"] != "POST",
                "mismatched_endpoint": line["url"] != endpoint,
                "mismatched_model": line["body"].get("model") != model,
                "streaming_unsupported": line["body"].get("stream"),
            }
            seen.add(line["custom_id"])
            problems += [
                {"code": code, "message": f"The line is invalid: {code}.", "line": number}
                for code, is_found in faults.items()
                if is_found
            ]
        return problems

    def _write_results(self, batch: Batch) -> None:
        for name, wanted in (("output_file_id", True), ("error_file_id", False)):
            lines = [
                _line(id, outcome)
                for id, outcome in reversed(batch.outcomes)
                if (kind_of(outcome) == "succeeded") == wanted
            ]
            if lines:
                batch.fields[name] = file = self.new_id("file-")
                self.files[file] = to_lines(lines)

    def _describe(self, batch: Batch) -> Json:
        total, completed = len(batch.outcomes), batch.count("succeeded")
        failed = total - completed if batch.ended else 0
        return {
            "id": batch.id,
            "object": "batch",
            "status": _status(batch),
            "created_at": int(batch.created),
            "request_counts": {"total": total, "completed": completed, "failed": failed},
            "output_file_id": None,
            "error_file_id": None,
            **batch.fields,
        }


def _status(batch: Batch) -> str:
    if batch.cancelled:
        return "cancelled" if batch.ended else "cancelling"
    if not batch.ended:
        return "in_progress" if batch.polls else "validating"
    if batch.fields["errors"]:
        return "failed"
    return "expired" if batch.count("expired") else "completed"


def _line(id: str, outcome: Outcome) -> Json:
    line = {"id": f"batch_req_{id}", "custom_id": id, "response": None, "error": None}
    if isinstance(outcome, str):
        return line | {"error": {"code": f"batch_{outcome}", "message": f"The batch {outcome}."}}
    status, body, request_id = outcome
    return line | {"response": {"status_code": status, "request_id": request_id, "body": body}}
