"""The server side of the Messages API."""

import re

import httpx

from ...._records.errors import BillingError, ContextOverflowError
from ...._util.json import Json
from ..received import ReceivedCall
from ..steps import Rejection
from ..vendor import Events, Route, Turn, Vendor
from . import _reading, _reply, _rules

_MODELS = re.compile(r"/v1/models(?:/(.+))?\Z")
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class AnthropicService(Vendor):
    request_id_header = "request-id"
    named_failures = {  # noqa: RUF012
        BillingError: (429, "You have reached your spend limit.", "enforced_spend_limit_reached"),
        ContextOverflowError: (400, "prompt is too long: 200001 tokens > 200000 maximum", None),
    }

    def route(self, request: httpx.Request) -> Route | None:
        path = request.url.path
        if request.method == "POST" and path.endswith("/v1/messages"):
            return Route("generate")
        if request.method == "POST" and path.endswith("/v1/messages/count_tokens"):
            return Route("count")
        # OpenAI has the same path, so only the header tells them apart.
        found = request.method == "GET" and _MODELS.search(path)
        return (
            Route("models", found[1]) if found and "anthropic-version" in request.headers else None
        )

    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        _rules.check(route, headers, body)

    def read(self, route: Route, body: Json) -> ReceivedCall:
        return _reading.read(body)

    def body(self, turn: Turn) -> Json:
        return _reply.body(turn)

    def events(self, turn: Turn) -> Events:
        return _reply.events(turn)

    def frame(self, payload: Json | str) -> bytes:
        assert isinstance(payload, dict)
        return b"event: %s\n%s" % (payload["type"].encode(), super().frame(payload))

    def error(self, status: int, message: str, code: str | None, wait: float | None) -> Json:
        kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        details = {"details": {"error_code": code}} if code else {}
        return {"type": "error", "error": {"type": kind, "message": message, **details}}

    def unknown_model(self, model: str) -> Rejection:
        return Rejection(404, f"model: {model}")

    def model(self, name: str) -> Json:
        life = {"created_at": "2026-01-01T00:00:00Z", "lifecycle": "active"}
        return {"type": "model", "id": name, "display_name": name, **life}

    def listing(self, models: list[Json]) -> Json:
        return {"data": models, "has_more": False, "first_id": None, "last_id": None}
