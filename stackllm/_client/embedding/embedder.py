"""The async client for embeddings. Its calls go through the same layers as chat calls."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from ..._chain import Layer, name_of
from ..._records.embeddings import (
    EmbeddingRequest,
    Embeddings,
    require_count,
    require_same_vectors,
)
from ..._records.errors import InvalidResponseError
from ..._records.tokens import Tokens
from ..._stack import ORDER, Stack
from ...providers.embeddings import EmbeddingProvider
from ...providers.embeddings._base import mismatch
from ...providers.embeddings._vectors import as_vector, rows_of
from ..client import Client
from .split import Split

_FOR_CONVERSATIONS = ("ToolLoop", "Compact", "Reask")
_TOKEN_LIMITS = ("tokens_per_minute", "input_tokens_per_minute")
_SPLIT_RANK = ORDER.index("ToolLoop")


class Embedder:
    """An embedding provider with layers around it. Tasks, threads and processes can share one.

    `provider` may be a model string, such as "openai:text-embedding-3-small". `layers` are as for
    `Client`, and the two can share them. `concurrency` is how many of one call's batches are in
    flight at a time.
    """

    def __init__(
        self,
        provider: EmbeddingProvider | str,
        layers: Iterable[Layer] | None = None,
        *,
        concurrency: int = 4,
    ) -> None:
        require_count("concurrency", concurrency)
        self._provider = provider = _as_provider(provider)
        self._layers = Client(provider, layers=layers).layers  # checked, or else the default ones
        # A batch must also suit whichever provider a layer moves it to.
        providers = [provider, *_alternatives(provider, self._layers)]
        batch_size = min(each.batch_size for each in providers)
        batch_bytes = min(each.batch_bytes for each in providers)
        batch_bytes = min(batch_bytes, _tokens_per_minute(providers, self._layers))
        split = Split(batch_size, batch_bytes, concurrency)
        self._client = Client(provider, layers=_with_split(self._layers, split))

    @property
    def provider(self) -> EmbeddingProvider:
        return self._provider

    @property
    def layers(self) -> Stack:
        return self._layers

    async def embed(
        self,
        texts: str | Iterable[str],
        dimensions: int | None = None,
        task: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> Embeddings:
        """One vector for each text, in order. A long list is sent in batches.

        `dimensions` asks for shorter vectors. `task` says what they are for, such as "query" or
        "document", to a model that tells tasks apart. `context` is your own data, for layers.
        """
        provider = self._provider
        request = EmbeddingRequest(
            provider, texts, dimensions, task, headers=headers, context=context
        )
        if not request.messages:
            return Embeddings([], Tokens(0, 0), provider.model)
        response = await self._client._send(request)
        vectors = [as_vector(row) for row in rows_of(response)]
        # The codec checked each batch. Batches may still disagree, or a layer may have answered.
        if problem := mismatch(request, [len(vector) for vector in vectors]):
            raise InvalidResponseError(f"the call returned {problem}", response=response)
        return Embeddings(vectors, response.total_tokens, response.model, response.cached)

    async def ready(self) -> None:
        """Probe the provider cheaply, and raise what a call would. It passes through no layer."""
        await self._client.ready()

    async def aclose(self) -> None:
        """Close the provider's connections and every layer that has an `aclose()`."""
        await self._client.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"Embedder({self.provider!r}, layers={self.layers!r})"


def _as_provider(provider: object) -> EmbeddingProvider:
    if isinstance(provider, str):
        return EmbeddingProvider.from_string(provider)
    if not isinstance(provider, EmbeddingProvider):
        raise TypeError(
            "an Embedder takes OpenAIEmbeddings('model'), GeminiEmbeddings('model') or a string "
            f"such as 'openai:model', not {type(provider).__name__}"
        )
    return provider


def _alternatives(provider: EmbeddingProvider, layers: Stack) -> list[EmbeddingProvider]:
    """The providers that `Fallback` and `Balance` may move a batch to.

    Raises if one has another model, so that the mistake shows now and not during an outage.
    """
    found: list[Any] = []
    for layer in layers:
        place = getattr(layer, "place", None)
        if place == "Fallback":
            found += getattr(layer, "providers", ())
        elif place == "Balance":
            members = getattr(layer, "members", ())
            # It acts only on calls to its members, so one that balances chat does no harm.
            found += members if any(each.key == provider.key for each in members) else ()
    for other in found:
        require_same_vectors(provider, other)
    return found


def _tokens_per_minute(providers: Sequence[EmbeddingProvider], layers: Stack) -> int:
    """The lowest limit that a `RateLimit` may apply. It would refuse a batch with more tokens."""
    names = {name for each in providers for name in (each.key, each.model, each.name)}
    found: list[int | None] = []
    for layer in layers:
        if getattr(layer, "place", None) == "RateLimit":
            found += [getattr(layer, limit, None) for limit in _TOKEN_LIMITS]
            for which, limits in (getattr(layer, "per_provider", None) or {}).items():
                if getattr(which, "key", which) in names:
                    found += map(limits.get, _TOKEN_LIMITS)
    return min(filter(None, found), default=sys.maxsize)


def _with_split(layers: Stack, split: Split) -> Sequence[Layer]:
    for layer in layers:
        if getattr(layer, "place", None) in _FOR_CONVERSATIONS:
            name = name_of(layer)
            raise ValueError(
                f"{name} works on conversations, and can't serve embeddings; "
                f"give the Embedder layers.without({name})"
            )
    inner = (index for index, (rank, _) in enumerate(layers._entries) if rank >= _SPLIT_RANK)
    index = next(inner, len(layers))
    return [*layers[:index], split, *layers[index:]]
