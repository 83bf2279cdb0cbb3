"""What all embedding providers and their codecs share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self, Unpack

from ..._records.embeddings import EmbeddingRequest, require_count
from ..._records.errors import InvalidRequestError, InvalidResponseError
from ..._records.messages import AssistantMessage
from ..._records.request import Request
from ..._records.response import Response, Usage
from ..._records.tokens import Tokens
from ..._util.json import Json
from ...formats._codec import Codec
from ...formats._mapping.reading import label
from .._provider import Provider, ProviderOptions
from ._vectors import Row, as_message, width_of

_DIMENSIONS_KEYS = ("dimensions", "output_dimension", "outputDimensionality")


class EmbeddingCodec(Codec):
    """Goes before a vendor's chat codec in a class's bases, to keep its address and errors."""

    operation = "embeddings"
    rows_key: ClassVar[str]
    """The key of a reply's body that holds the vectors."""

    @abstractmethod
    def encode_texts(self, request: EmbeddingRequest, texts: list[str]) -> Json: ...

    @abstractmethod
    def rows(self, items: Any) -> Sequence[Row]:
        """The vectors in the texts' order, given what a reply has under `rows_key`."""

    @abstractmethod
    def input_tokens(self, body: Json) -> int | None: ...

    @abstractmethod
    def batch_limits(self, provider: Provider) -> tuple[int, int]:
        """The most texts, and the most tokens, that the service takes in one request."""

    def encode(self, request: Request) -> Json:
        assert isinstance(request, EmbeddingRequest)
        return self.encode_texts(request, [message.text for message in request.messages])

    def decode(self, request: Request, body: Json) -> Response:
        assert isinstance(request, EmbeddingRequest)
        rows, used = self.rows(body[self.rows_key]), self.input_tokens(body)
        response = Response(
            message=AssistantMessage(),
            usage=Usage(prompt_tokens=used, total_tokens=used),
            tokens=Tokens(used, 0),
            model=label(body.get("model")),
        )
        if problem := mismatch(request, [width_of(row) for row in rows]):
            # The reply has been paid for, so the error carries its usage.
            raise InvalidResponseError(
                f"{request.provider.name} returned {problem}", status=200, response=response
            )
        return response.replace(message=as_message(rows))


def mismatch(request: EmbeddingRequest, widths: Sequence[int]) -> str | None:
    """What is wrong with vectors of these sizes as the answer to `request`, if anything is."""
    if len(widths) != len(request.messages):
        return f"{len(widths)} vector(s) for {len(request.messages)} text(s)"
    if len(set(widths)) > 1:
        return f"vectors of different sizes: {sorted(set(widths))}"
    if widths and request.dimensions not in (None, widths[0]):
        return (
            f"vectors of {widths[0]} dimensions, not the {request.dimensions} asked for; "
            "this model or server can't shorten them, so leave dimensions out"
        )
    return None


class EmbeddingProvider(Provider):
    """An embedding model at one endpoint, for `Embedder`. It takes `Provider`'s keywords.

    `batch_size` and `batch_bytes` cap the texts, and their UTF-8 bytes, in one request. They
    default to the service's limits on texts and on tokens, since no token is shorter than a byte.
    `same_as` names the model behind a deployment or an alias, so that `Fallback` and `Balance` may
    use this provider beside others of that model.
    """

    codec: EmbeddingCodec

    def __init__(
        self,
        model: str,
        *,
        batch_size: int | None = None,
        batch_bytes: int | None = None,
        same_as: str | None = None,
        **options: Unpack[ProviderOptions],
    ) -> None:
        super().__init__(model, **options)
        for name, limit in (("batch_size", batch_size), ("batch_bytes", batch_bytes)):
            if limit is not None:
                require_count(name, limit)
        if same_as is not None and not (isinstance(same_as, str) and same_as):
            raise InvalidRequestError(f"same_as must be a model's name, not {same_as!r}")
        if declared := self.config.declared():
            raise InvalidRequestError(
                f"config has {', '.join(declared)}, but an embedding provider takes only extras"
            )
        if extra := next((key for key in _DIMENSIONS_KEYS if key in self.config.extras), None):
            # As an extra it would go unchecked, and a backup wouldn't be sent it.
            raise InvalidRequestError(
                f"config has {extra}; pass it with the call: embed(texts, dimensions=...)"
            )
        most_texts, most_tokens = self.codec.batch_limits(self)
        self.batch_size = batch_size or most_texts
        self.batch_bytes = batch_bytes or most_tokens
        self.vector_model = (same_as or model).removeprefix("models/")
        """Providers with the same value give vectors that can be compared."""

    @staticmethod
    def from_string(text: str, /, **options: Any) -> EmbeddingProvider:
        """The provider for a string such as "ollama:all-minilm". `options` are its keywords."""
        from ._model_strings import from_string  # late, because it imports our subclasses

        return from_string(text, options)

    async def __call__(self, request: Request) -> Response:
        if request.on_event is not None:  # a layer is listening, but vectors don't stream
            request = request.replace(on_event=None)
        response = await super().__call__(request)
        # The message has the vectors. Left in `raw` too, they would be cached twice.
        rest = {key: value for key, value in response.raw.items() if key != self.codec.rows_key}
        return response.replace(raw=rest)

    def check(self, request: Request) -> None:
        if not isinstance(request, EmbeddingRequest):
            raise InvalidRequestError(
                f"{self!r} makes vectors, and can't chat; use Embedder(provider).embed(texts)"
            )
        if request.tools:
            raise InvalidRequestError("a layer has added tools, but embedding models take none")
        for position, message in enumerate(request.messages):
            if message.role != "user" or not message.text:
                raise InvalidRequestError(
                    f"a layer has made messages[{position}] a {message.role} message or an empty "
                    "one, but every message of an embedding request is a text to embed"
                )

    def replace(self, **changes: Any) -> Self:
        """As `Provider.replace`. Another model drops `same_as`, unless that is given again."""
        if changes.get("model", self.model) != self.model and self._keywords.get("same_as"):
            changes.setdefault("same_as", None)
        return super().replace(**changes)
