"""The clients for embeddings. Their calls go through the same layers as chat calls."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, overload

from .._chain import Layer, name_of
from .._records.embeddings import (
    EmbeddingRequest,
    Embeddings,
    parse_texts,
    require_count,
    require_same_vectors,
)
from .._records.errors import InvalidResponseError
from .._records.tokens import Tokens
from .._stack import ORDER, Stack, backups_of, place_of
from ..formats._embeddings import Row, as_vector, compacted, mismatch, rows_of, width_of
from ..providers.embeddings import EmbeddingProvider
from .background_loop import Job
from .client import Client
from .split import MAX_PLAIN_NUMBERS, Split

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
        rows = rows_of(response)
        widths = [len(row) // 4 if isinstance(row, bytes) else width_of(row) for row in rows]
        # The codec checked each batch. Batches may still disagree, or a layer may have answered.
        if problem := mismatch(request, widths):
            raise InvalidResponseError(f"the call returned {problem}", response=response)
        vectors = Vectors(rows) if sum(widths) > MAX_PLAIN_NUMBERS else [*map(as_vector, rows)]
        return Embeddings(vectors, response.total_tokens, response.model, response.cached)

    async def ready(self) -> None:
        """As `Client.ready`: probe the provider and its backups, and raise what a call would."""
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
    found: list[Any] = backups_of(provider, layers)
    for other in found:
        require_same_vectors(provider, other)
    return found


def _tokens_per_minute(providers: Sequence[EmbeddingProvider], layers: Stack) -> int:
    """The lowest limit that a `RateLimit` may apply. It would refuse a batch with more tokens."""
    names = {name for each in providers for name in (each.key, each.model, each.name)}
    found: list[int | None] = []
    for layer in layers:
        if place_of(layer) == "RateLimit":
            found += [getattr(layer, limit, None) for limit in _TOKEN_LIMITS]
            for which, limits in (getattr(layer, "per_provider", None) or {}).items():
                if getattr(which, "key", which) in names:
                    found += map(limits.get, _TOKEN_LIMITS)
    return min(filter(None, found), default=sys.maxsize)


def _with_split(layers: Stack, split: Split) -> Sequence[Layer]:
    for layer in layers:
        if place_of(layer) in _FOR_CONVERSATIONS:
            name = name_of(layer)
            raise ValueError(
                f"{name} works on conversations, and can't serve embeddings; "
                f"give the Embedder layers.without({name})"
            )
    inner = (index for index, (rank, _) in enumerate(layers._entries) if rank >= _SPLIT_RANK)
    index = next(inner, len(layers))
    return [*layers[:index], split, *layers[index:]]


class SyncEmbedder:
    """`Embedder` for code that isn't async. It takes the same layers, and threads can share it."""

    def __init__(
        self,
        provider: EmbeddingProvider | str,
        layers: Iterable[Layer] | None = None,
        *,
        concurrency: int = 4,
    ) -> None:
        self._embedder = Embedder(provider, layers, concurrency=concurrency)

    @property
    def provider(self) -> EmbeddingProvider:
        return self._embedder.provider

    @property
    def layers(self) -> Stack:
        return self._embedder.layers

    def embed(
        self,
        texts: str | Iterable[str],
        dimensions: int | None = None,
        task: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> Embeddings:
        """See `Embedder.embed`. The texts are read in this thread, so a database cursor will do."""
        call = self._embedder.embed(
            parse_texts(texts), dimensions, task, headers=headers, context=context
        )
        return Job(call).result()

    def ready(self) -> None:
        Job(self._embedder.ready()).result()

    def close(self) -> None:
        if not sys.is_finalizing():  # by then the exit hook has closed the connections
            Job(self._embedder.aclose()).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Sync{self._embedder!r}"


class Vectors(Sequence[list[float]]):
    """A long call's vectors, each made into a list as it is read. Lists are eight times larger."""

    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> list[float]: ...

    @overload
    def __getitem__(self, index: slice) -> list[list[float]]: ...

    def __getitem__(self, index: int | slice) -> list[float] | list[list[float]]:
        if isinstance(index, slice):
            return [*map(as_vector, self._rows[index])]
        return as_vector(self._rows[index])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | Vectors):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """For `numpy.asarray`, which would otherwise make every list at once."""
        numpy = importlib.import_module("numpy")
        matrix = numpy.empty((len(self), len(self[0])), dtype or numpy.float32)
        for position, row in enumerate(self._rows):
            matrix[position] = numpy.frombuffer(compacted(row), "<f4")
        return matrix

    def __repr__(self) -> str:
        return f"<{len(self)} vectors of {len(self[0])} floats>"
