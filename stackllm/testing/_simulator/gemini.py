"""The server side of the Gemini API."""

import json
import re
from collections.abc import Iterator
from typing import ClassVar

import httpx

from ..._records.blocks import OpaqueBlock, ThinkingBlock
from ..._records.errors import BillingError, ContextOverflowError
from ..._records.response import Response
from ..._util.json import Json
from ...formats._writer import Part, StreamWriter
from .gemini_rules import check, signature
from .received import WireFormat
from .steps import Rejection, Text, Thought
from .vendor import Events, Route, Turn, Vendor, require_unpaused, to_bytes

_METHOD = re.compile(
    r"/(?:models/|(?=tunedModels/))(.+):(generateContent|streamGenerateContent|countTokens)\Z"
)
_MODELS = re.compile(r"/(v1|v1beta)/(?:models(?:/|\Z)|(?=tunedModels/))(.+)?\Z")
_TOO_LONG = "The input token count (1048577) exceeds the maximum number of tokens allowed."


class GeminiService(Vendor):
    wire_format: ClassVar[WireFormat] = "gemini"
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
        check(route, body)

    def parts(self, turn: Turn) -> Iterator[Part]:
        """Of parallel calls, only the first is signed. Without calls, an empty last part is."""
        signed = False
        for position, part in enumerate(turn.parts):
            if isinstance(part, Text):
                yield Part("text", [part.text])
            elif isinstance(part, Thought):
                if part.text and not part.redacted:
                    yield Part("thinking", [part.text], block=ThinkingBlock(text=part.text))
            elif not turn.is_cut_off(position):  # Gemini sends a call whole or not at all
                call = {"functionCall": {"name": part.name, "args": json.loads(part.text)}}
                yield _whole(call if signed else call | {"thoughtSignature": signature(part.name)})
                signed = True
        if not signed and any(isinstance(part, Thought) for part in turn.parts):
            yield _whole({"text": "", "thoughtSignature": signature("")})

    def response(self, turn: Turn) -> Response:
        require_unpaused(turn)
        return turn.response({})

    def writer(self, turn: Turn) -> StreamWriter:
        writer = super().writer(turn)
        writer.recall({"responseId": f"response_{turn.number:06}"})
        return writer

    def events(self, turn: Turn) -> Events:
        """Each chunk but the last is one piece, and has the input's tokens."""
        so_far = {"promptTokenCount": turn.tokens.input, "totalTokenCount": turn.tokens.input}
        *chunks, last = (event for event in super().events(turn) if isinstance(event, dict))
        yield None
        for chunk in chunks:
            yield from (chunk | {"usageMetadata": so_far}, None)
        yield last

    def frame(self, payload: Json | str) -> bytes:
        return b"data: %s\r\n\r\n" % to_bytes(payload)

    def error_frame(self, error: Json) -> bytes:
        return json.dumps(error, indent=2).encode() + b"\n"  # bare, and not an event

    def error(self, status: int, message: str, code: str | None, wait: float | None) -> Json:
        body, details = super().error(status, message, code, wait), []
        if code:
            details.append({"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": code})
        if wait:
            retry_info = "type.googleapis.com/google.rpc.RetryInfo"
            details.append({"@type": retry_info, "retryDelay": f"{wait:g}s"})
        body["error"] |= {"details": details} if details else {}
        return body

    def wait_headers(self, seconds: float) -> dict[str, str]:
        return {}  # the wait is in the body

    def unknown_model(self, model: str) -> Rejection:
        return Rejection(404, f"models/{model} is not found for API version v1beta.")

    def model(self, name: str) -> Json:
        described: Json = self.listing([name])["models"][0]
        return described


def _whole(part: Json) -> Part:
    """A part that is sent in one chunk, as given. The writer would add an id to a call."""
    return Part("other", block=OpaqueBlock(data=part, wire_format="gemini"))
