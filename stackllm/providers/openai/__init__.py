"""OpenAI's Chat Completions API, and the servers that copy it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, Unpack

from ..._records.errors import InvalidRequestError
from ..._records.request import Request
from ..._records.response import Response, Strategy
from ..._util.json import Json
from .._codec import Assembler, Codec
from .._mapping.environment import openai_headers
from .._mapping.strict_schema import DIALECT
from .._provider import Provider, ProviderOptions
from ..hosts._profiles import quirks_of, recognise
from ..hosts._quirks import Quirks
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

    recognise = staticmethod(recognise)
    environment_headers = staticmethod(openai_headers)
    check = staticmethod(_request.check)
    error = staticmethod(_errors.error)

    def path(self, model: str, streaming: bool) -> str:
        return "/chat/completions"

    def encode(self, request: Request) -> Json:
        return _request.encode(request, self._quirks(request), self.reasoning_field)

    def decode(self, request: Request, body: Json) -> Response:
        return _response.decode(request, body, self._quirks(request).think_tags)

    def assembler(self, request: Request) -> Assembler:
        return _stream.ChunkAssembler(request, self._quirks(request).think_tags)

    def reports_error(self, payload: Json) -> bool:
        return _errors.holder(payload) is not None

    def output_strategies(self, request: Request) -> Sequence[Strategy]:
        can, quirks = request.provider.capabilities, self._quirks(request)
        if "native_structured_output" in can.model_fields_set:  # the caller's word stands
            native = can.native_structured_output
        else:
            native = quirks.json_schema and (quirks.json_schema_with_tools or not request.tools)
        return ("native", "prompt") if native else ("prompt",)

    def adapt_schema(self, schema: Json) -> Json:
        # What can't be made strict still works natively, as a schema that isn't enforced.
        return DIALECT.adapt(schema) or schema

    def _quirks(self, request: Request) -> Quirks:
        provider = request.provider
        quirks = quirks_of(provider.host, provider.base_url)
        return _resolved(quirks, provider.model, self.max_tokens_field)


@lru_cache(maxsize=256)
def _resolved(quirks: Quirks, model: str, max_tokens_field: str | None) -> Quirks:
    quirks = quirks.for_model(model)
    return replace(quirks, max_tokens_field=max_tokens_field or quirks.max_tokens_field)


class OpenAI(Provider):
    """OpenAI, or a compatible server. `base_url` includes the `/v1`. Thinking blocks aren't sent.

    Requests are fitted to the `Profile` given as `host`, or else to the service that `base_url`
    is recognised as. `max_tokens_field` overrides that service's name for `max_tokens`.
    `send_reasoning` returns every turn's reasoning to the server that produced it, in the field
    named, or `reasoning_content` if True.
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
