"""OpenAI's Responses API."""

from collections.abc import Sequence

from ..._records.request import Request
from ..._records.response import Strategy
from ..._util.json import Json
from .._billing import openai_billing
from .._codec import Codec, openai_headers
from .._mapping.dialect import DIALECT
from .._mapping.openai_batch import OpenAIBatches
from .._uploads import OPENAI_UPLOADS
from . import _request, _response, _stream


class ResponsesCodec(Codec):
    wire_format = "responses"
    vendor = "openai"
    default_base_url = "https://api.openai.com/v1"
    base_url_variable = "OPENAI_BASE_URL"
    key_variables = ("OPENAI_API_KEY",)
    url_endings = ("/responses",)
    uploads = OPENAI_UPLOADS
    batches = OpenAIBatches()
    binds_reasoning_to_account = True

    environment_headers = staticmethod(openai_headers)
    billing = staticmethod(openai_billing)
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

    def adapt_schema(self, schema: Json) -> Json:
        # What can't be made strict still works natively, as a schema that isn't enforced.
        return DIALECT.adapt(schema) or schema
