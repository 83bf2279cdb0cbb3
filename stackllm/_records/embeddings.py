"""What an embedding call sends through the layers, and what it returns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Self

from .errors import InvalidRequestError
from .messages import UserMessage
from .protocols import ProviderLike
from .request import Request
from .tokens import Tokens
from .wire import dumps

TASKS = {
    "query": "retrieval_query",
    "document": "retrieval_document",
    "similarity": "semantic_similarity",
    "classification": "classification",
    "clustering": "clustering",
    "question_answering": "question_answering",
    "fact_verification": "fact_verification",
    "code_query": "code_retrieval_query",
}
"""Each task's short name, and its full one. A call may give either, in any case."""


@dataclass(frozen=True, repr=False)
class Embeddings:
    """One vector for each text, in the texts' order."""

    vectors: Sequence[list[float]]
    """A list, or for over 4 million numbers a sequence that keeps them as float32."""
    tokens: Tokens = field(default_factory=Tokens)
    """Added up over all the call's requests. `input` is None if the service reported none."""
    model: str | None = None
    cached: bool = False
    """Every vector came from the `Cache` layer."""

    @property
    def cost(self) -> Decimal | None:
        """Dollars, from the `Cost` layer. None if the price is unknown."""
        return self.tokens.cost

    def __repr__(self) -> str:
        shape = f"{len(self.vectors)} x {len(self.vectors[0]) if self.vectors else 0}"
        return f"<Embeddings: {shape}, model={self.model!r}, input tokens={self.tokens.input}>"


class EmbeddingRequest(Request):
    """A `Request` whose `messages` are the texts, one user message each.

    Layers therefore serve it as they serve any request. It can't be routed to another model.
    """

    dimensions: int | None
    task: str | None
    """One of the full names in `TASKS`."""

    def __init__(
        self,
        provider: ProviderLike,
        texts: str | Iterable[str],
        dimensions: int | None = None,
        task: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> None:
        if dimensions is not None:
            require_count("dimensions", dimensions)
        messages = [UserMessage(content=text) for text in parse_texts(texts)]
        super().__init__(provider, messages, headers=headers, context=context)
        self.__dict__.update(dimensions=dimensions, task=_parse_task(task))

    def route(self, provider: ProviderLike) -> Self:
        if provider is not self.provider:
            require_same_vectors(self.provider, provider)
        return super().route(provider)


def require_same_vectors(provider: ProviderLike, other: ProviderLike) -> None:
    """Raise unless `other` can stand in for the embedding provider `provider`."""
    own, others = (getattr(each, "vector_model", None) for each in (provider, other))
    if others is None:
        raise InvalidRequestError(
            f"{other!r} is a chat provider, so it can't stand in for {provider!r}; "
            "an Embedder's Fallback or Balance takes objects such as OpenAIEmbeddings(...), "
            "of the same model"
        )
    if others != own:
        raise InvalidRequestError(
            f"{other!r} can't stand in for {provider!r}, because vectors of different models "
            f"can't be compared; if it serves the same model, give it same_as={own!r}"
        )


def require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise InvalidRequestError(f"{name} must be a whole number from 1, not {value!r}")


def parse_texts(texts: str | Iterable[str]) -> list[str]:
    if isinstance(texts, str):
        texts = [texts]
    # A set has no order to match the vectors to, and a dict would have its keys embedded.
    if isinstance(texts, bytes | Mapping | set | frozenset) or not isinstance(texts, Iterable):
        raise InvalidRequestError(
            f"texts must be a string or a list of strings, not {type(texts).__name__}"
        )
    given: list[Any] = list(texts)
    for position, text in enumerate(given):
        if not isinstance(text, str):
            raise InvalidRequestError(
                f"texts[{position}] must be a string, not {type(text).__name__}"
            )
        if not text:
            raise InvalidRequestError(f"texts[{position}] is empty; leave it out")
    dumps(given, "texts")  # finds a lone surrogate before any part of the list has been paid for
    return given


def _parse_task(task: object) -> str | None:
    if task is None:
        return None
    name = task.lower() if isinstance(task, str) else ""
    if name not in TASKS and name not in TASKS.values():
        raise InvalidRequestError(f"task is {task!r}; use one of {', '.join(TASKS)}")
    return TASKS.get(name, name)
