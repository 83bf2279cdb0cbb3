"""Providers that turn texts into vectors. They use the chat providers' hosts and HTTP path."""

from __future__ import annotations

from typing import Any, Self, Unpack

from .._records.embeddings import EmbeddingRequest, require_count
from .._records.errors import InvalidRequestError
from .._records.request import Request
from .._records.response import Response
from ..formats._embeddings import EmbeddingCodec
from ..formats.gemini._embeddings import GeminiEmbeddingCodec, VertexGeminiCodec, VertexPredictCodec
from ..formats.openai._embeddings import OpenAIEmbeddingCodec
from ._provider import Provider, ProviderOptions
from .hosts._azure import Azure
from .hosts._profile import find_profile, profile_names
from .hosts._vertex import Vertex

_DIMENSIONS_KEYS = ("dimensions", "output_dimension", "outputDimensionality")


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
        most_texts, most_tokens = self.codec.batch_limits(self.host.name, self.config.extras)
        self.batch_size = batch_size or most_texts
        self.batch_bytes = batch_bytes or most_tokens
        self.vector_model = (same_as or model).removeprefix("models/")
        """Providers with the same value give vectors that can be compared."""

    @staticmethod
    def from_string(text: str, /, **options: Any) -> EmbeddingProvider:
        """The provider for a string such as "ollama:all-minilm". `options` are its keywords."""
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


class OpenAIEmbeddings(EmbeddingProvider):
    """OpenAI's embeddings, a compatible server's, or Azure's with `host=Azure(...)`.

    `base_url` includes the `/v1`. This format has no field for a call's `task`, so none is sent.
    """

    codec = OpenAIEmbeddingCodec(None, None)


class GeminiEmbeddings(EmbeddingProvider):
    """Google's embeddings, by the Gemini API, or by Vertex AI with `host=Vertex(...)`."""

    def __init__(
        self,
        model: str,
        *,
        batch_size: int | None = None,
        batch_bytes: int | None = None,
        same_as: str | None = None,
        **options: Unpack[ProviderOptions],
    ) -> None:
        if not isinstance(options.get("host"), Vertex):
            self.codec = GeminiEmbeddingCodec()
        else:
            self.codec = VertexGeminiCodec() if "gemini" in str(model) else VertexPredictCodec()
        super().__init__(
            model, batch_size=batch_size, batch_bytes=batch_bytes, same_as=same_as, **options
        )


_FORMATS: dict[str, type[EmbeddingProvider]] = {
    "openai": OpenAIEmbeddings,
    "gemini": GeminiEmbeddings,
    "azure": OpenAIEmbeddings,
    "vertex": GeminiEmbeddings,
}
_CLOUDS = {"azure": Azure, "vertex": Vertex}
