"""The server side of Chat Completions."""

import re

import httpx

from ...._records.errors import BillingError, ContextOverflowError
from ...._util.json import Json
from ..received import ReceivedCall
from ..steps import Rejection
from ..vendor import Events, Route, Turn, Vendor
from . import _reading, _reply, _rules
from ._service_rules import check_service

_MODELS = re.compile(r"/models(?:/(.+))?\Z")
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_TOO_LONG = "This model's maximum context length is 128000 tokens. Please reduce the length."


class OpenAIService(Vendor):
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
        _rules.check(body)
        check_service(headers.get("host", ""), body)

    def read(self, route: Route, body: Json) -> ReceivedCall:
        return _reading.read(body)

    def body(self, turn: Turn) -> Json:
        return _reply.body(turn)

    def events(self, turn: Turn) -> Events:
        return _reply.events(turn)

    def error(self, status: int, message: str, code: str | None, wait: float | None) -> Json:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        if status == 429:
            kind = code if code == "insufficient_quota" else "requests"
        code = code or _CODES.get(status)
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def unknown_model(self, model: str) -> Rejection:
        message = f"The model `{model}` does not exist or you do not have access to it."
        return Rejection(404, message, "model_not_found")

    def model(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": _reply.CREATED, "owned_by": "system"}

    def listing(self, models: list[Json]) -> Json:
        return {"object": "list", "data": models}
