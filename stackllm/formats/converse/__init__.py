"""Amazon Bedrock's Converse API."""

from collections.abc import Sequence

from ..._records.capabilities import Capabilities
from ..._records.request import Request
from ..._records.response import Strategy
from ..._util.json import Json
from .._billing import Billing, billing, member
from .._codec import Codec
from .._mapping import claude
from .._mapping.listing import path_segment
from .._mapping.reading import token_count
from . import _request, _response, _stream

_COUNTED = ("messages", "system", "toolConfig", "additionalModelRequestFields")


class ConverseCodec(Codec):
    wire_format = "converse"
    default_base_url = "https://bedrock-runtime.us-east-1.amazonaws.com"

    check = staticmethod(_request.check)
    encode = staticmethod(_request.encode)
    decode = staticmethod(_response.decode)
    assembler = staticmethod(_stream.BlockAssembler)
    # Bedrock holds every model's native output to the subset that Claude takes.
    adapt_schema = staticmethod(claude.DIALECT.adapt)

    def capabilities(self, model: str) -> Capabilities:
        return Capabilities()  # with audio and video

    def path(self, model: str, streaming: bool) -> str:
        return f"/model/{path_segment(model)}/{'converse-stream' if streaming else 'converse'}"

    def named_event(self, name: str, payload: Json) -> Json:
        return {name: payload}

    def output_strategies(self, request: Request) -> Sequence[Strategy]:
        # Not "tool": many of Bedrock's models can't be forced to call one.
        return [strategy for strategy in claude.strategies(request) if strategy != "tool"]

    def billing(self, request: Request, body: Json) -> Billing:
        tier = body.get("serviceTier") or request.config.extras.get("serviceTier")
        terms = billing(request, {"service_tier": member(tier, "type")}, "service_tier")
        return Billing(terms.settings) if member(body, "usage", "cacheDetails") else terms

    def probe_paths(self, model: str) -> Sequence[str]:
        return ()  # models are listed by another service, with its own permissions

    def encode_count(self, request: Request) -> tuple[str, Json]:
        counted = {k: v for k, v in self.encode(request).items() if k in _COUNTED}
        path = f"/model/{path_segment(request.provider.model)}/count-tokens"
        return path, {"input": {"converse": counted}}

    def decode_count(self, body: Json) -> int:
        return token_count(body, "inputTokens")
