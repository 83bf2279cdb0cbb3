"""Google's Gemini API."""

import re
from collections.abc import Mapping, Sequence

from ..._records.capabilities import Capabilities
from ..._records.request import Request
from ..._util.json import Json
from .._billing import Billing, billing, member
from .._codec import Codec
from .._mapping.listing import path_segment
from .._mapping.reading import token_count
from . import _request, _response, _stream
from ._batch import GeminiBatches
from ._uploads import GeminiUploads

_VERTEX_TIERS = {
    "ON_DEMAND": "standard",
    "ON_DEMAND_PRIORITY": "priority",
    "ON_DEMAND_FLEX": "flex",
}


class GeminiCodec(Codec):
    wire_format = "gemini"
    vendor = "gcp.gemini"
    operation = "generate_content"
    default_base_url = "https://generativelanguage.googleapis.com"
    base_url_variable = "GOOGLE_GEMINI_BASE_URL"
    key_variables = ("GOOGLE_API_KEY", "GEMINI_API_KEY")
    url_endings = ("/v1beta/models", "/v1beta", "/v1")
    uploads = GeminiUploads()
    batches = GeminiBatches()
    tool_name = re.compile(r"[A-Za-z_][A-Za-z0-9_.:-]{0,127}")

    check = staticmethod(_request.check)
    encode = staticmethod(_request.encode)
    decode = staticmethod(_response.decode)
    assembler = staticmethod(_stream.CandidateAssembler)
    output_strategies = staticmethod(_request.strategies)
    adapt_schema = staticmethod(_request.DIALECT.adapt)

    def capabilities(self, model: str) -> Capabilities:
        return Capabilities()  # with audio and video

    def path(self, model: str, streaming: bool) -> str:
        method = "streamGenerateContent?alt=sse" if streaming else "generateContent"
        return f"/v1beta/{_resource(model)}:{method}"

    def credentials(self, key: str, variable: str | None) -> Mapping[str, str]:
        return {"x-goog-api-key": key}

    def billing(self, request: Request, body: Json) -> Billing:
        usage = body.get("usageMetadata")
        served = member(usage, "serviceTier") or _VERTEX_TIERS.get(
            str(member(usage, "trafficType"))
        )
        tier = served or request.config.extras.get("serviceTier")
        return billing(request, {"service_tier": tier}, "service_tier")

    def probe_paths(self, model: str) -> Sequence[str]:
        return (f"/v1beta/{_resource(model)}",)

    def encode_count(self, request: Request) -> tuple[str, Json]:
        resource = _resource(request.provider.model)
        counted = {"model": resource, **self.encode(request)}
        return f"/v1beta/{resource}:countTokens", {"generateContentRequest": counted}

    def decode_count(self, body: Json) -> int:
        return token_count(body, "totalTokens")


def _resource(model: str) -> str:
    collection = "tunedModels/" if model.startswith("tunedModels/") else "models/"
    return collection + path_segment(model.removeprefix(collection))
