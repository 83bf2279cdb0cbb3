"""OpenAI's `/embeddings`, and the servers that copy it."""

import base64
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from ..._records.embeddings import EmbeddingRequest, Embeddings
from ..._records.errors import InvalidRequestError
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
_READ_FIELDS = ("model", "input", "dimensions", "encoding_format", "user")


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


def read_embedding(body: Any) -> tuple[str, list[str], int | None]:
    """The model, texts and dimensions that a gateway's caller asks for."""
    if not isinstance(body, dict):
        raise InvalidRequestError("the request's body must be a JSON object")
    model, given = body.get("model"), body.get("input")
    texts: list[Any] = given if isinstance(given, list) else [given]
    if not isinstance(model, str) or not model.strip() or not model.isprintable():
        raise InvalidRequestError("model must be a model's name, on one line")
    if not texts or not all(isinstance(text, str) and text for text in texts):
        raise InvalidRequestError(
            "input must be a text or a list of texts, none of them empty; token ids aren't taken"
        )
    if len(texts) > (most := _OPENAI_LIMITS[0]):
        raise InvalidRequestError(f"input has {len(texts):,} texts, and a request takes {most:,}")
    if body.get("encoding_format") not in (None, "float", "base64"):
        raise InvalidRequestError("encoding_format must be 'float' or 'base64'")
    # Another field, such as a router's input_type, might have changed the vectors.
    if unknown := [name for name in body if name not in _READ_FIELDS and body[name] is not None]:
        raise InvalidRequestError(
            f"{unknown[0][:100]} isn't passed on for embeddings; leave it out"
        )
    return model, texts, body.get("dimensions")


def write_embedding(body: Json, found: Embeddings) -> Json:
    """The reply to a body that `read_embedding` has read."""
    rows: Sequence[Any] = found.vectors
    if body.get("encoding_format") == "base64":
        rows = [base64.b64encode(struct.pack(f"<{len(row)}f", *row)).decode() for row in rows]
    tokens = found.tokens.input or 0
    return {
        "object": "list",
        "data": [{"object": "embedding", "index": i, "embedding": r} for i, r in enumerate(rows)],
        "model": found.model or body["model"],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _asks_for_base64(service: str | None, extras: Mapping[str, Any]) -> bool:
    chosen = extras.get("encoding_format", "base64")
    return chosen == "base64" and service in _KNOWN_TO_TAKE_BASE64
