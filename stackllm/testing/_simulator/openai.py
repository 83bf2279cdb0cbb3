"""The server side of Chat Completions."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import httpx

from ..._records.errors import BillingError, ContextOverflowError
from ..._records.response import Response
from ..._util.json import Json
from ...formats._writer import Part, StreamWriter
from .openai_rules import check
from .received import WireFormat
from .steps import Rejection, Text, ToolUse
from .vendor import CREATED, Events, Route, Turn, Vendor, require_unpaused

_MODELS = re.compile(r"/models(?:/(.+))?\Z")
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_TOO_LONG = "This model's maximum context length is 128000 tokens. Please reduce the length."


class OpenAIService(Vendor):
    wire_format: ClassVar[WireFormat] = "openai"
    request_id_header = "x-request-id"
    named_failures = {  # noqa: RUF012
        BillingError: (429, "You exceeded your current quota.", "insufficient_quota"),
        ContextOverflowError: (400, _TOO_LONG, "context_length_exceeded"),
    }

    def route(self, request: httpx.Request) -> Route | None:
        if request.method == "POST" and request.url.path.endswith("/chat/completions"):
            return Route("generate")
        found = request.method == "GET" and _MODELS.search(request.url.path)
        return Route("models", found[1]) if found else None

    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        check(headers.get("host", ""), body)

    def parts(self, turn: Turn) -> Iterator[Part]:
        for position, part in enumerate(turn.parts):
            if isinstance(part, ToolUse):
                yield Part("call", [part.text], f"call_{turn.number:06}_{position}", part.name)
            elif isinstance(part, Text):
                yield Part("text", [part.text])
            elif not part.redacted:  # as compatible servers send it; OpenAI shows none
                yield Part("thinking", [part.text])

    def response(self, turn: Turn) -> Response:
        require_unpaused(turn)
        kept = {"id": f"audio_{turn.number:06}", "expires_at": 2 * CREATED}
        media = [b.replace(extras=kept) if b.type == "audio" else b for b in turn.media]
        response = replace(turn, media=media).response({})
        return response.replace(finish_reason="stop") if turn.stop == "refusal" else response

    def writer(self, turn: Turn) -> StreamWriter:
        writer = super().writer(turn)
        writer.recall({"id": f"chatcmpl-{turn.number:06}", "created": CREATED})
        return writer

    def body(self, turn: Turn) -> Json:
        return _as_refusal(turn, super().body(turn), "message")

    def events(self, turn: Turn) -> Events:
        for event in super().events(turn):
            yield _as_refusal(turn, event, "delta") if isinstance(event, dict) else event

    def error(self, status: int, message: str, code: str | None, wait: float | None) -> Json:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        if status == 429:
            kind = code if code == "insufficient_quota" else "requests"
        code = code or _CODES.get(status)
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def unknown_model(self, model: str) -> Rejection:
        message = f"The model `{model}` does not exist or you do not have access to it."
        return Rejection(404, message, "model_not_found")


def _as_refusal(turn: Turn, payload: Json, key: str) -> Json:
    """OpenAI reports a refusal by the field that holds its text, and not by the finish reason."""
    for choice in payload.get("choices", ()) if turn.stop == "refusal" else ():
        if text := choice[key].get("content"):
            choice[key] |= {"content": None, "refusal": text}
    return payload
