"""Model strings for embeddings. The prefixes, and the hosts that they name, are those of chat."""

from collections.abc import Mapping
from typing import Any

from ..._records.errors import InvalidRequestError
from ..hosts._azure import Azure
from ..hosts._profiles import find_profile, profile_names
from ..hosts._vertex import Vertex
from ._base import EmbeddingProvider
from ._gemini import GeminiEmbeddings
from ._openai import OpenAIEmbeddings

_FORMATS: dict[str, type[EmbeddingProvider]] = {
    "openai": OpenAIEmbeddings,
    "gemini": GeminiEmbeddings,
    "azure": OpenAIEmbeddings,
    "vertex": GeminiEmbeddings,
}
_CLOUDS = {"azure": Azure, "vertex": Vertex}


def from_string(text: str, options: Mapping[str, Any]) -> EmbeddingProvider:
    if not isinstance(text, str):
        raise InvalidRequestError(f"a model string must be text, not {type(text).__name__}")
    prefix, _, model = text.partition(":")
    prefix, model = prefix.strip().lower(), model.strip()
    profile = find_profile(prefix)
    if not model or not (profile or prefix in _FORMATS):
        raise InvalidRequestError(
            f"{text!r} names no service with embeddings; write openai:NAME, or a model's name "
            f"after another prefix: {', '.join([*list(_FORMATS)[1:], *profile_names()])}"
        )
    host = options.get("host") or (_CLOUDS[prefix]() if prefix in _CLOUDS else profile)
    return _FORMATS.get(prefix, OpenAIEmbeddings)(model, **{**options, "host": host})
