"""The server side of the embedding endpoints.

A vector is made from a hash of each word. Equal texts get equal vectors, and texts that share
words get similar ones, so an application's search can be tested.
"""

import hashlib
import math
import re
import struct
from collections.abc import Sequence
from typing import Any

import httpx

from ..._records.embeddings import Embeddings
from ..._records.messages import UserMessage
from ..._records.tokens import Tokens
from ..._util.json import Json
from ...formats._inward import Asked
from ...formats.openai._embeddings import write_embedding
from .clouds import AzureDeploymentService
from .gemini import GeminiService
from .openai import OpenAIService
from .received import tokens_in
from .vendor import Route, Turn, Vendor, reject

_GEMINI_PATH = re.compile(r"/models/(.+):(batchEmbedContents|embedContent|predict)\Z")
_WIDTHS = {"3-small": 1536, "ada-002": 1536, "3-large": 3072, "gemini-embedding": 3072}
_USUAL_WIDTH = 768
_PLACES_PER_WORD = 4
_TASK_TYPES = (
    *("RETRIEVAL_QUERY", "RETRIEVAL_DOCUMENT", "SEMANTIC_SIMILARITY", "CLASSIFICATION"),
    *("CLUSTERING", "QUESTION_ANSWERING", "FACT_VERIFICATION", "CODE_RETRIEVAL_QUERY"),
    "TASK_TYPE_UNSPECIFIED",
)


class OpenAIEmbeddingService(OpenAIService):
    """`/embeddings`, at OpenAI, at a compatible server, or on Azure's v1 API."""

    def route(self, request: httpx.Request) -> Route | None:
        is_ours = request.method == "POST" and request.url.path.endswith("/embeddings")
        return Route("embed") if is_ours else None

    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        texts, model = _inputs(body), body["model"]
        if not 1 <= len(texts) <= 2048 or not all(texts):
            reject("'$.input' is invalid: it takes 1 to 2048 strings, and none may be empty.")
        sizes = [tokens_in(text) for text in texts]
        if max(sizes) > 8192:
            reject(
                "This model's maximum context length is 8192 tokens, "
                f"however you requested {max(sizes)} tokens."
            )
        if sum(sizes) > 300_000:
            message = f"Requested {sum(sizes)} tokens, max 300000 tokens per request"
            reject(message, "max_tokens_per_request")
        if body.get("encoding_format") not in (None, "float", "base64"):
            reject("Invalid value for 'encoding_format'. Supported values: ['float', 'base64'].")
        if "dimensions" in body and "ada-002" in model:
            reject("This model does not support specifying dimensions.")
        _width(model, body.get("dimensions"))

    def read(self, route: Route, body: Json) -> Asked:
        return _asked(self, body["model"], _inputs(body), body)

    def body(self, turn: Turn) -> Json:
        call, used = turn.call, turn.tokens.input
        width = _width(call.model, call.body.get("dimensions", call.body.get("output_dimension")))
        vectors = [_vector(call.model, message.text, width) for message in call.messages]
        return write_embedding(call.body, Embeddings(vectors, Tokens(used), call.model))


class AzureEmbeddingService(AzureDeploymentService, OpenAIEmbeddingService):
    path = re.compile(r"/openai/deployments/(.+)/embeddings\Z")
    action = "embed"


class GeminiEmbeddingService(GeminiService):
    """`batchEmbedContents` and `embedContent`, and Vertex's `predict`."""

    def route(self, request: httpx.Request) -> Route | None:
        found = _GEMINI_PATH.search(request.url.path) if request.method == "POST" else None
        return Route("embed", found[1]) if found else None

    def check(self, route: Route, headers: httpx.Headers, body: Json) -> None:
        items, most = _items(body), 250 if "instances" in body else 100
        if not 1 <= len(items) <= most:
            reject(f"A batch holds at least 1 and at most {most} requests.")
        for position, (text, settings) in enumerate(items):
            if not text:
                reject(f"requests[{position}].content: The text content is empty.")
            task = settings.get("taskType", settings.get("task_type"))
            if task is not None and task not in _TASK_TYPES:
                reject(f"Invalid value at 'requests[{position}].task_type': {task!r}")
            named = settings.get("model", f"models/{route.model}")
            if not named.endswith(f"models/{route.model}"):
                reject(f"requests[{position}].model: it must match the model in the path.")
            _width(route.model or "", settings.get("outputDimensionality"))

    def read(self, route: Route, body: Json) -> Asked:
        return _asked(self, route.model or "", [text for text, _ in _items(body)], body)

    def body(self, turn: Turn) -> Json:
        model, body, items = turn.call.model, turn.call.body, _items(turn.call.body)
        embeddings: list[Json] = [
            {"values": _vector(model, text, _width(model, settings.get("outputDimensionality")))}
            for text, settings in items
        ]
        if "instances" in body:
            for embedding, (text, _) in zip(embeddings, items, strict=True):
                embedding["statistics"] = {"token_count": tokens_in(text), "truncated": False}
            return {"predictions": [{"embeddings": embedding} for embedding in embeddings]}
        reply = {"embeddings": embeddings} if "requests" in body else {"embedding": embeddings[0]}
        return {**reply, "usageMetadata": {"promptTokenCount": turn.tokens.input}}


def _inputs(body: Json) -> list[str]:
    """The texts of an OpenAI request. A list of token ids reads as one word for each id."""
    given = body["input"]
    if isinstance(given, str) or (given and isinstance(given[0], int)):
        given = [given]
    return [each if isinstance(each, str) else " ".join(map(str, each)) for each in given]


def _items(body: Json) -> list[tuple[str, Json]]:
    """Each text of a Google request, with the settings that apply to it."""
    if "instances" in body:
        return [(each["content"], body.get("parameters", {}) | each) for each in body["instances"]]
    return [
        (
            " ".join(part["text"] for part in each["content"]["parts"]),
            each | each.get("embedContentConfig", {}),
        )
        for each in body.get("requests", [body])
    ]


def _asked(service: Vendor, model: str, texts: Sequence[str], body: Json) -> Asked:
    return Asked(service.inward, body, model, messages=tuple(UserMessage(content=t) for t in texts))


def _width(model: str, asked: Any) -> int:
    full = next((width for name, width in _WIDTHS.items() if name in model), None)
    if asked is None:
        return full or _USUAL_WIDTH
    most = full or 65_536
    if not isinstance(asked, int) or not 1 <= asked <= most:
        reject(f"The dimensions must be from 1 to {most}.")
    return asked


def _vector(model: str, text: str, width: int) -> list[float]:
    """A unit vector of float32 values, so that it reads the same in either encoding."""
    counts = [0] * width
    for word in re.findall(r"\w+", text.lower()) or [text]:
        digest = hashlib.sha256(f"{model} {word}".encode(errors="replace")).digest()
        for place in struct.unpack_from(f"<{_PLACES_PER_WORD}I", digest):
            counts[place % width] += 1
    norm = math.hypot(*counts)
    layout = f"<{width}f"
    return list(struct.unpack(layout, struct.pack(layout, *(count / norm for count in counts))))
