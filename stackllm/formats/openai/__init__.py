"""OpenAI's Chat Completions API, and the servers that copy it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from ..._records.capabilities import Capabilities
from ..._records.request import Request
from ..._records.response import Response, Strategy
from ..._util.json import Json
from .._codec import Assembler
from .._mapping.reading import objects_in
from .._openai import OpenAIBase
from .._quirks import Quirks
from . import _request, _response, _stream


@dataclass(frozen=True)
class OpenAICodec(OpenAIBase):
    max_tokens_field: str | None
    reasoning_field: str | None

    wire_format = "openai"
    url_endings = ("/chat/completions",)

    error = staticmethod(_response.error)

    def capabilities(self, model: str) -> Capabilities:
        return Capabilities()  # with audio and video

    def path(self, model: str, streaming: bool) -> str:
        return "/chat/completions"

    def check(self, request: Request) -> None:
        _request.check(request, self._quirks(request))

    def encode(self, request: Request) -> Json:
        return _request.encode(request, self._quirks(request), self.reasoning_field)

    def decode(self, request: Request, body: Json) -> Response:
        return _response.decode(request, body, self._quirks(request).think_tags)

    def assembler(self, request: Request) -> Assembler:
        return _stream.ChunkAssembler(request, self._quirks(request).think_tags)

    def reports_error(self, payload: Json) -> bool:
        return _response.holder(payload) is not None

    def reports_block(self, body: Json) -> bool:
        choices = objects_in(body, "choices")[:1]
        return super().reports_block(body) or any(map(_response.was_filtered, choices))

    def output_strategies(self, request: Request) -> Sequence[Strategy]:
        can, quirks = request.provider.capabilities, self._quirks(request)
        if "native_structured_output" in can.model_fields_set:  # the caller's word stands
            native = can.native_structured_output
        else:
            native = quirks.json_schema and (quirks.json_schema_with_tools or not request.tools)
        return ("native", "prompt") if native else ("prompt",)

    def _quirks(self, request: Request) -> Quirks:
        provider = request.provider
        return _resolved(provider.quirks, provider.model, self.max_tokens_field)


@lru_cache(maxsize=256)
def _resolved(quirks: Quirks, model: str, max_tokens_field: str | None) -> Quirks:
    quirks = quirks.for_model(model)
    return replace(quirks, max_tokens_field=max_tokens_field or quirks.max_tokens_field)
