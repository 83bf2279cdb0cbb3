"""The vendors' formats where a cloud changes the path or the body.

Each checks what the cloud adds, and hands the vendor's own request to the vendor's service. Mantle,
Foundry, Azure's v1 API and Gemini on Vertex change only the start of the path, and need no class.
"""

import base64
import json
import re
from typing import Literal

import httpx

from ..._records.errors import BillingError, ContextOverflowError
from ..._util.json import Json
from ...formats._inward import Asked
from .. import _event_stream
from .anthropic import AnthropicService
from .anthropic_rules import check_on_bedrock
from .openai import OpenAIService
from .steps import Rejection
from .vendor import RefusedError, Route, reject, to_bytes

_EXCEPTIONS = {
    401: "UnrecognizedClientException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    408: "ModelTimeoutException",
    424: "ModelErrorException",
    429: "ThrottlingException",
    500: "InternalServerException",
}
_NO_PAYMENT = (
    "Model access is denied due to INVALID_PAYMENT_INSTRUMENT: "
    "A valid payment instrument must be provided."
)
_INVOKE = re.compile(r"/model/(.+)/(invoke|invoke-with-response-stream|count-tokens)\Z")
_RAW_PREDICT = re.compile(r"/publishers/anthropic/models/(.+):(rawPredict|streamRawPredict)\Z")
_CURRENT_VERSION = "2026-10-21"


class BedrockRuntime(AnthropicService):
    """What Bedrock's two APIs share: errors, and the framing of streams."""

    request_id_header = "x-amzn-requestid"
    stream_type = _event_stream.CONTENT_TYPE
    named_failures = {  # noqa: RUF012
        BillingError: (403, _NO_PAYMENT, None),
        ContextOverflowError: (400, "Input is too long for requested model.", None),
    }

    def error(self, status: int, message: str, code: str | None, wait: float | None) -> Json:
        usual = "ServiceUnavailableException" if status >= 500 else "ValidationException"
        return {"__type": code or _EXCEPTIONS.get(status, usual), "message": message}

    def error_reply(self, error: Json) -> tuple[dict[str, str], Json]:
        name = f"{error['__type']}:http://internal.amazon.com/coral/com.amazon.bedrock/"
        return {"x-amzn-errortype": name}, {"message": error["message"]}

    def error_frame(self, error: Json) -> bytes:
        name = error["__type"]
        headers = {":message-type": "exception", ":exception-type": name[0].lower() + name[1:]}
        return _frame(headers, {"message": error["message"]})

    def wait_headers(self, seconds: float) -> dict[str, str]:
        return {"x-amz-retry-after": f"{seconds * 1000:.0f}"}

    def unknown_model(self, model: str) -> Rejection:
        return Rejection(400, "The provided model identifier is invalid.")

    def count(self, tokens: int) -> Json:
        return {"inputTokens": tokens}


def event(name: str, fields: Json) -> bytes:
    return _frame({":message-type": "event", ":event-type": name}, fields)


def _frame(headers: dict[str, str], fields: Json) -> bytes:
    return _event_stream.frame({**headers, ":content-type": "application/json"}, to_bytes(fields))


class BedrockInvokeService(BedrockRuntime):
    """Claude through InvokeModel."""

    def route(self, request: httpx.Request) -> Route | None:
        if request.method != "POST" or not (found := _INVOKE.search(request.url.path)):
            return None
        if found[2] == "count-tokens":  # Converse has the same path
            return Route("count", found[1]) if b'"invokeModel"' in request.content[:64] else None
        return Route("generate", found[1], stream=found[2] != "invoke")

    def unwrapped(self, route: Route, body: Json) -> Json:
        if route.action != "count":
            return body
        inner: Json = json.loads(base64.b64decode(body["input"]["invokeModel"]["body"]))
        return inner

    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        for name in ("model", "stream"):
            if name in body:
                reject(f"{name}: Extra inputs are not permitted")
        if "max_tokens" not in body:  # even for a count
            reject("max_tokens: Field required")
        if _has_url_source(body.get("messages")):
            reject("URL content sources are not yet supported for this model")
        own = {"anthropic-version": _version(body, "bedrock-2023-05-31")}
        if betas := body.get("anthropic_beta"):
            own["anthropic-beta"] = ",".join(betas)
        super().check(route, httpx.Headers(own), _as_messages(route, body))
        check_on_bedrock(_as_messages(route, body))

    def read(self, route: Route, body: Json) -> Asked:
        return super().read(route, _as_messages(route, body) | {"stream": route.stream})

    def frame(self, payload: Json | str) -> bytes:
        return event("chunk", {"bytes": base64.b64encode(to_bytes(payload)).decode()})


class VertexClaudeService(AnthropicService):
    def route(self, request: httpx.Request) -> Route | None:
        if request.method != "POST" or not (found := _RAW_PREDICT.search(request.url.path)):
            return None
        return Route("count") if found[1] == "count-tokens" else Route("generate", found[1])

    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        if route.model and "model" in body:
            reject("model: Extra inputs are not permitted")
        own = httpx.Headers(headers)
        own["anthropic-version"] = _version(body, "vertex-2023-10-16")
        super().check(route, own, _as_messages(route, body))

    def read(self, route: Route, body: Json) -> Asked:
        return super().read(route, _as_messages(route, body))


class AzureDeploymentService(OpenAIService):
    """Chat Completions on Azure's dated API, where the path names the deployment."""

    path = re.compile(r"/openai/deployments/(.+)/chat/completions\Z")
    action: Literal["generate", "embed"] = "generate"

    def route(self, request: httpx.Request) -> Route | None:
        if request.method != "POST" or not (found := self.path.search(request.url.path)):
            return None
        return Route(self.action, found[1] if "api-version" in request.url.params else None)

    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        if route.model is None:  # what Azure answers when api-version is missing
            raise RefusedError(Rejection(404, "Resource not found", "404"))
        super().check(route, headers, body | {"model": route.model})

    def read(self, route: Route, body: Json) -> Asked:
        model = route.model or body["model"]
        return super().read(route, body | {"model": model})

    def unknown_model(self, model: str) -> Rejection:
        message = "The API deployment for this resource does not exist."
        return Rejection(404, message, "DeploymentNotFound")


def _version(body: Json, older: str) -> str:
    """The `anthropic-version` header that the body's `anthropic_version` stands for."""
    given = body["anthropic_version"]
    if given not in (older, _CURRENT_VERSION):
        reject(f"Invalid API version: {given}")
    return "2023-06-01" if given == older else _CURRENT_VERSION


def _as_messages(route: Route, body: Json) -> Json:
    own = {k: v for k, v in body.items() if k not in ("anthropic_version", "anthropic_beta")}
    return own | ({"model": route.model} if route.model else {})


def _has_url_source(blocks: object) -> bool:
    """Whether any of these turns or blocks, or any within them, points at a URL."""
    return isinstance(blocks, list) and any(
        (isinstance(source := block.get("source"), dict) and source.get("type") == "url")
        or _has_url_source(block.get("content"))
        for block in blocks
    )
