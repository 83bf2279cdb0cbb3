"""OpenAI's `/embeddings`, and the servers that copy it."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..._records.embeddings import EmbeddingRequest
from ..._util.json import Json
from .._embeddings import EmbeddingCodec, Row
from .._mapping.extras import merge_extras
from .._mapping.reading import counter
from . import OpenAICodec

# These tables are keyed by the host's name.
_LIMITS = {"mistral": (64, 16_384), "google": (100, 300_000)}
_DIMENSIONS_KEYS = {"mistral": "output_dimension"}
_KNOWN_TO_TAKE_BASE64 = ("openai", "azure")

_OPENAI_LIMITS = (2048, 300_000)
# As JSON numbers, 2,048 wide vectors would pass `Limits.max_reply_bytes`.
_LIMITS_WITHOUT_BASE64 = (512, 300_000)


class OpenAIEmbeddingCodec(EmbeddingCodec, OpenAICodec):
    url_endings = ("/embeddings",)
    rows_key = "data"

    def path(self, model: str, streaming: bool) -> str:
        return "/embeddings"

    def encode_texts(self, request: EmbeddingRequest, texts: list[str]) -> Json:
        service = request.provider.host.name or ""
        body: Json = {"model": request.provider.model, "input": texts}
        if request.dimensions is not None:
            body[_DIMENSIONS_KEYS.get(service, "dimensions")] = request.dimensions
        merge_extras(body, request.config.extras)
        if _asks_for_base64(service, request.provider.config.extras):
            body.setdefault("encoding_format", "base64")
        return body

    def rows(self, items: Any) -> Sequence[Row]:
        rows = [item["embedding"] for item in items]
        if not any("index" in item for item in items):
            return rows
        # Google's compatible endpoint leaves an index of 0 out.
        indexes = [item.get("index") or 0 for item in items]
        if sorted(indexes) != list(range(len(rows))):
            raise ValueError("its indexes don't number the embeddings from 0, each once")
        by_index = dict(zip(indexes, rows, strict=True))
        return [by_index[index] for index in range(len(rows))]

    def input_tokens(self, body: Json) -> int | None:
        prompt = counter(body, "usage", "prompt_tokens")
        return counter(body, "usage", "total_tokens") if prompt is None else prompt

    def batch_limits(self, service: str | None, extras: Mapping[str, Any]) -> tuple[int, int]:
        usual = _OPENAI_LIMITS if _asks_for_base64(service, extras) else _LIMITS_WITHOUT_BASE64
        return _LIMITS.get(service or "", usual)


def _asks_for_base64(service: str | None, extras: Mapping[str, Any]) -> bool:
    chosen = extras.get("encoding_format", "base64")
    return chosen == "base64" and service in _KNOWN_TO_TAKE_BASE64
