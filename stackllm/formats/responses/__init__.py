"""OpenAI's Responses API."""

from collections.abc import Sequence

from ..._records.request import Request
from ..._records.response import Strategy
from .._openai import OpenAIBase
from . import _request, _response, _stream


class ResponsesCodec(OpenAIBase):
    wire_format = "responses"
    vendor = "openai"
    url_endings = ("/responses",)
    binds_reasoning_to_account = True

    check = staticmethod(_request.check)
    encode = staticmethod(_request.encode)
    encode_count = staticmethod(_request.encode_count)
    decode = staticmethod(_response.decode)
    assembler = staticmethod(_stream.ItemAssembler)
    reports_error = staticmethod(_response.reports_error)
    error = staticmethod(_response.error)

    def path(self, model: str, streaming: bool) -> str:
        return "/responses"

    def output_strategies(self, request: Request) -> Sequence[Strategy]:
        native = request.provider.capabilities.native_structured_output
        return ("native", "prompt") if native else ("prompt",)
