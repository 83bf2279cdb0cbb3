"""Google's embeddings: `batchEmbedContents`, and Vertex's `predict` for its older models."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..._records.embeddings import EmbeddingRequest
from ..._util.json import Json
from .._embeddings import EmbeddingCodec, Row
from .._mapping.extras import merge_extras
from .._mapping.reading import counter
from . import GeminiCodec

# From gemini-embedding-2 on, the task is written before the text, and `taskType` isn't taken.
_TAKES_PREFIXES = re.compile(r"gemini-embedding-[2-9]")
_PREFIXES = {
    "retrieval_document": "title: none | text: ",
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
        if task and _TAKES_PREFIXES.search(getattr(request.provider, "vector_model", "")):
            prefix, task = _PREFIXES[task], None
        settings = _settings(request, taskType=task and task.upper())
        shared = self.shared_fields(request.provider.model, settings)
        contents = ({"role": "user", "parts": [{"text": prefix + text}]} for text in texts)
        return {"requests": [{**shared, "content": content} for content in contents]}

    def shared_fields(self, model: str, settings: Json) -> Json:
        """What each text's own request has beside its content."""
        return {"model": model if "/" in model else f"models/{model}", **settings}

    def rows(self, items: Any) -> Sequence[Row]:
        return [item["values"] for item in items]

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
        task = {"task_type": request.task.upper()} if request.task else {}
        instances = [{"content": text, **task} for text in texts]
        return {"instances": instances, "parameters": _settings(request)}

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
