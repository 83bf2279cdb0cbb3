"""The sync client for embeddings: the async one, run on the background loop."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any, Self

from ..._chain import Layer
from ..._records.embeddings import Embeddings, parse_texts
from ..._stack import Stack
from ...providers.embeddings import EmbeddingProvider
from ..background_loop import Job
from .embedder import Embedder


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
