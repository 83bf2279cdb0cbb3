"""The clients for embeddings. Their calls go through the same layers as chat calls."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from .._chain import Handler, Layer, name_of
from .._records.embeddings import (
    EmbeddingRequest,
    Embeddings,
    parse_texts,
    require_count,
    require_same_vectors,
)
from .._records.errors import InvalidResponseError
from .._records.messages import Message
from .._records.progress import keep_progress
from .._records.request import Request
from .._records.response import Response
from .._records.tokens import Tokens
from .._stack import ORDER, Stack, backups_of
from ..formats._embeddings import as_message, as_vector, mismatch, rows_of
from ..providers.embeddings import EmbeddingProvider
from .background_loop import Job
from .client import Client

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


@dataclass(frozen=True)
class Split:
    """Sends the texts in batches, `concurrency` at a time, and joins the replies in order.

    It sits where `ToolLoop` does in a chat stack. `CallSpan`, `Logging` and `Timeout` therefore see
    the whole call, and each batch is cached, retried, limited and charged on its own.
    """

    batch_size: int
    batch_bytes: int
    concurrency: int

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        batches = list(self._batches(request.messages))
        if len(batches) == 1:
            return await call_next(request)
        waiting = iter(batches)
        replies: dict[int, Response] = {}
        errors: list[BaseException] = []

        async def work() -> None:
            # After a failure no batch starts. Those in flight are paid for, so they may finish.
            while not errors and (batch := next(waiting, None)):
                try:
                    replies[batch.start] = await call_next(_part(request, batch))
                except BaseException as error:
                    error.add_note(f"This was the request for texts[{batch.start}:{batch.stop}].")
                    errors.append(error)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in batches[: self.concurrency]:
                    group.create_task(work())
            if errors:
                raise errors.pop(0)
        except BaseException as error:
            others = [each for each in errors if each is not error]
            keep_progress(error, tokens=_spent([*replies.values(), *others]))
            raise
        return _joined([replies[batch.start] for batch in batches])

    def _batches(self, messages: Sequence[Message]) -> Iterator[slice]:
        """A text that is larger than `batch_bytes` goes alone, for the service to judge."""
        start = used = 0
        for position, message in enumerate(messages):
            size = len(message.text.encode())
            is_full = position - start == self.batch_size or used + size > self.batch_bytes
            if is_full and position > start:
                yield slice(start, position)
                start, used = position, 0
            used += size
        yield slice(start, len(messages))


def _part(request: Request, batch: slice) -> Request:
    # `Balance` keeps the requests of one call on one member, so each batch gets an id of its own.
    call_id = Request(request.provider, ()).call_id
    return request.replace(messages=request.messages[batch], call_id=call_id)


def _joined(replies: Sequence[Response]) -> Response:
    return replies[-1].replace(
        message=as_message([row for reply in replies for row in rows_of(reply)]),
        earlier_tokens=_spent(replies[:-1]) + replies[-1].earlier_tokens,
        cached=all(reply.cached for reply in replies),
    )


def _spent(outcomes: Sequence[Response | BaseException]) -> Tokens:
    counts = (getattr(outcome, "total_tokens", None) for outcome in outcomes)
    return sum((each for each in counts if isinstance(each, Tokens)), Tokens())
