"""OpenAI's Chat Completions API, and the servers that copy it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Unpack

from ..._records.errors import InvalidRequestError
from ..._records.request import Request
from ..._records.response import Strategy
from ..._util.json import Json
from .._codec import Codec
from .._mapping.strict_schema import DIALECT
from .._provider import Provider, ProviderOptions
from . import _errors, _request, _response, _stream

__all__ = ["OpenAI"]


@dataclass(frozen=True)
class OpenAICodec(Codec):
    max_tokens_field: str | None
    reasoning_field: str | None

    wire_format = "openai"
    default_base_url = "https://api.openai.com/v1"
    base_url_variable = "OPENAI_BASE_URL"
    key_variables = ("OPENAI_API_KEY",)
    url_endings = ("/chat/completions",)

    check = staticmethod(_request.check)
    decode = staticmethod(_response.decode)
    assembler = staticmethod(_stream.ChunkAssembler)
    error = staticmethod(_errors.error)

    def path(self, model: str, streaming: bool) -> str:
        return "/chat/completions"

    def encode(self, request: Request) -> Json:
        return _request.encode(request, self.max_tokens_field, self.reasoning_field)

    def reports_error(self, payload: Json) -> bool:
        return _errors.holder(payload) is not None

    def output_strategies(self, request: Request) -> Sequence[Strategy]:
        native = request.provider.capabilities.native_structured_output
        return ("native", "prompt") if native else ("prompt",)

    def adapt_schema(self, schema: Json) -> Json:
        # What can't be made strict still works natively, as a schema that isn't enforced.
        return DIALECT.adapt(schema) or schema


class OpenAI(Provider):
    """OpenAI, or a compatible server. `base_url` includes the `/v1`. Thinking blocks aren't sent.

    `max_tokens_field` defaults to `max_completion_tokens` on OpenAI's own host, whose reasoning
    models refuse the old name, and to `max_tokens` elsewhere. `send_reasoning` returns a turn's
    reasoning to the server that produced it, in the field named, or `reasoning_content` if True.
    """

    def __init__(
        self,
        model: str,
        *,
        max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None,
        send_reasoning: bool | Literal["reasoning", "reasoning_content"] = False,
        **options: Unpack[ProviderOptions],
    ) -> None:
        for name, value, choices in (
            ("max_tokens_field", max_tokens_field, (None, "max_tokens", "max_completion_tokens")),
            ("send_reasoning", send_reasoning, (False, True, "reasoning", "reasoning_content")),
        ):
            if value not in choices:
                raise InvalidRequestError(f"{name} is {value!r}; use one of {choices}")
        reasoning_field = "reasoning_content" if send_reasoning is True else send_reasoning or None
        self.codec = OpenAICodec(max_tokens_field, reasoning_field)
        super().__init__(model, **options)
