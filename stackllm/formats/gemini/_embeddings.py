"""Google's embeddings: `batchEmbedContents`, and Vertex's `predict` for its older models."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..._records.embeddings import EmbeddingRequest
from ..._util.json import Json
from .._embeddings import EmbeddingCodec, Row
from .._families import family_named
from .._mapping.extras import merge_extras
from .._mapping.reading import counter
from . import GeminiCodec

_DOCUMENT = "retrieval_document"
_PREFIXES = {
    _DOCUMENT: "title: none | text: ",
    "retrieval_query": "task: search result | query: ",
    "semantic_similarity": "task: sentence similarity | query: ",
    "classification": "task: classification | query: ",
    "clustering": "task: clustering | query: ",
    "question_answering": "task: question answering | query: ",
    "fact_verification": "task: fact checking | query: ",
    "code_retrieval_query": "task: code retrieval | query: ",
}


class GeminiEmbeddingCodec(EmbeddingCodec, GeminiCodec):
    method = "batchEmbedContents"
    rows_key = "embeddings"

    def path(self, model: str, streaming: bool) -> str:
        return f"{self.probe_paths(model)[0]}:{self.method}"

    def encode_texts(self, request: EmbeddingRequest, texts: list[str]) -> Json:
        prefix, task = "", request.task
        as_prefix = family_named(getattr(request.provider, "vector_model", "")).task_as_prefix
        settings = _settings(request, taskType=task.upper() if task and not as_prefix else None)
        if as_prefix and (title := settings.pop("title", None)) and task in (None, _DOCUMENT):
            prefix = f"title: {title} | text: "
        elif as_prefix and task:
            prefix = _PREFIXES[task]
        shared = self.shared_fields(request.provider.model, settings)
        contents = ({"role": "user", "parts": [{"text": prefix + text}]} for text in texts)
        return {"requests": [{**shared, "content": content} for content in contents]}

    def shared_fields(self, model: str, settings: Json) -> Json:
        """What each text's own request has beside its content."""
        return {"model": model if "/" in model else f"models/{model}", **settings}

    def rows(self, items: Any) -> Sequence[Row]:
        return [item["values"] for item in items]

    def truncated(self, items: Any) -> list[bool]:
        embeddings = (item.get("embeddings", item) for item in items)  # `predict` nests them
        return [bool((e.get("statistics") or e).get("truncated")) for e in embeddings]

    def input_tokens(self, body: Json) -> int | None:
        return counter(body, "usageMetadata", "promptTokenCount")

    def batch_limits(self, service: str | None, extras: Mapping[str, Any]) -> tuple[int, int]:
        return 100, 1_000_000  # no limit on tokens is published, and a text's own is 8,192


class VertexGeminiCodec(GeminiEmbeddingCodec):
    def shared_fields(self, model: str, settings: Json) -> Json:
        return {"embedContentConfig": settings} if settings else {}


class VertexPredictCodec(GeminiEmbeddingCodec):
    method = "predict"
    rows_key = "predictions"

    def encode_texts(self, request: EmbeddingRequest, texts: list[str]) -> Json:
        each, settings = (
            {"task_type": request.task.upper()} if request.task else {},
            _settings(request),
        )
        if "title" in settings:
            each["title"] = settings.pop("title")
        return {"instances": [{"content": text, **each} for text in texts], "parameters": settings}

    def rows(self, items: Any) -> Sequence[Row]:
        return [item["embeddings"]["values"] for item in items]

    def input_tokens(self, body: Json) -> int | None:
        # A prediction is a protobuf Struct, so a count may be written as 6.0.
        statistics = (item["embeddings"].get("statistics") or {} for item in body[self.rows_key])
        counts: list[Any] = [each.get("token_count") for each in statistics]
        are_known = all(isinstance(n, int | float) and 0 <= n < math.inf for n in counts)
        return sum(map(int, counts)) if are_known else None

    def batch_limits(self, service: str | None, extras: Mapping[str, Any]) -> tuple[int, int]:
        return 250, 20_000


def _settings(request: EmbeddingRequest, **more: object) -> Json:
    given = {**more, "outputDimensionality": request.dimensions}
    settings = {key: value for key, value in given.items() if value is not None}
    return merge_extras(settings, request.config.extras)
