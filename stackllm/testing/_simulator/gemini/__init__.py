"""The server side of the Gemini API."""

import json
import re

import httpx

from ...._records.errors import BillingError, ContextOverflowError
from ...._util.json import Json
from ..received import ReceivedCall
from ..steps import Rejection
from ..vendor import Events, Route, Turn, Vendor, to_bytes
from . import _reading, _reply, _rules

_METHOD = re.compile(
    r"/(?:models/|(?=tunedModels/))(.+):(generateContent|streamGenerateContent|countTokens)\Z"
)
_MODELS = re.compile(r"/(v1|v1beta)/(?:models(?:/|\Z)|(?=tunedModels/))(.+)?\Z")
_STATUSES = {
    401: "UNAUTHENTICATED",
    402: "RESOURCE_EXHAUSTED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ABORTED",
    429: "RESOURCE_EXHAUSTED",
    499: "CANCELLED",
    500: "INTERNAL",
    504: "DEADLINE_EXCEEDED",
}
_TOO_LONG = "The input token count (1048577) exceeds the maximum number of tokens allowed."


class GeminiService(Vendor):
    named_failures = {  # noqa: RUF012
        BillingError: (402, "Your prepayment credits are depleted.", None),
        ContextOverflowError: (400, _TOO_LONG, None),
    }

    def route(self, request: httpx.Request) -> Route | None:
        if request.method == "POST" and (found := _METHOD.search(request.url.path)):
            action = found[2]
            stream = action == "streamGenerateContent"
            return Route("count" if action == "countTokens" else "generate", found[1], stream)
        found = _MODELS.search(request.url.path) if request.method == "GET" else None
        # Under /v1 the path is OpenAI's too, so only the header tells them apart.
        if found and (found[1] == "v1beta" or "x-goog-api-key" in request.headers):
            return Route("models", found[2])
        return None

    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        _rules.check(route, _reading.normalised(body))

    def read(self, route: Route, body: Json) -> ReceivedCall:
        return _reading.read(route, body)

    def body(self, turn: Turn) -> Json:
        return _reply.body(turn)

    def events(self, turn: Turn) -> Events:
        return _reply.events(turn)

    def count(self, tokens: int) -> Json:
        return {"totalTokens": tokens}

    def frame(self, payload: Json | str) -> bytes:
        return b"data: %s\r\n\r\n" % to_bytes(payload)

    def error_frame(self, error: Json) -> bytes:
        return json.dumps(error, indent=2).encode() + b"\n"  # bare, and not an event

    def error(self, status: int, message: str, code: str | None, wait: float | None) -> Json:
        kind = _STATUSES.get(status, "UNAVAILABLE" if status >= 500 else "INVALID_ARGUMENT")
        details = []
        if code:
            details.append({"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": code})
        if wait:
            retry_info = "type.googleapis.com/google.rpc.RetryInfo"
            details.append({"@type": retry_info, "retryDelay": f"{wait:g}s"})
        error = {"code": status, "message": message, "status": kind}
        return {"error": error | ({"details": details} if details else {})}

    def wait_headers(self, seconds: float) -> dict[str, str]:
        return {}  # the wait is in the body

    def unknown_model(self, model: str) -> Rejection:
        return Rejection(404, f"models/{model} is not found for API version v1beta.")

    def model(self, name: str) -> Json:
        methods = ["generateContent", "countTokens"]
        return {
            "name": f"models/{name}",
            "displayName": name,
            "supportedGenerationMethods": methods,
        }

    def listing(self, models: list[Json]) -> Json:
        return {"models": models}
