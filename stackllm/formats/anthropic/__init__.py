"""Anthropic's Messages API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..._records.request import Request
from ..._records.wire import parse_headers
from ..._util.json import Json
from .._billing import REGIONAL_PREMIUM, Billing, billing, member
from .._codec import Codec, custom_headers
from .._mapping import claude
from .._mapping.listing import path_segment
from .._uploads import FormUploads
from . import _request, _response, _stream
from ._batch import AnthropicBatches

_COUNTED = (
    *("model", "messages", "system", "tools", "tool_choice", "thinking", "output_config"),
    *("cache_control", "mcp_servers", "context_management", "speed"),
)


@dataclass(frozen=True)
class AnthropicCodec(Codec):
    version: str

    wire_format = "anthropic"
    default_base_url = "https://api.anthropic.com"
    base_url_variable = "ANTHROPIC_BASE_URL"
    key_variables = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
    url_endings = ("/v1/messages", "/v1")
    uploads = FormUploads("anthropic", 500 * 2**20, "/v1/files")
    batches = AnthropicBatches()
    list_headers = ("anthropic-beta",)
    tool_name = _request.IDENTIFIER

    check = staticmethod(_request.check)
    encode = staticmethod(_request.encode)
    decode = staticmethod(_response.decode)
    assembler = staticmethod(_stream.MessageAssembler)
    output_strategies = staticmethod(claude.strategies)
    adapt_schema = staticmethod(claude.DIALECT.adapt)

    def path(self, model: str, streaming: bool) -> str:
        return "/v1/messages"

    def headers(self) -> Mapping[str, str]:
        return parse_headers({"anthropic-version": self.version})

    def environment_headers(self) -> Mapping[str, str]:
        return custom_headers("ANTHROPIC_CUSTOM_HEADERS")

    def request_headers(self, request: Request) -> Mapping[str, str]:
        needed = claude.betas(request)
        return {"anthropic-beta": ",".join(needed)} if needed else {}

    def named_event(self, name: str, payload: Json) -> Json:
        # Some gateways give an event's type only as its name.
        return payload if "type" in payload else {"type": name, **payload}

    def credentials(self, key: str, variable: str | None) -> Mapping[str, str]:
        if variable == "ANTHROPIC_AUTH_TOKEN":
            return super().credentials(key, variable)
        return {"x-api-key": key}

    def billing(self, request: Request, body: Json) -> Billing:
        usage = body.get("usage")
        terms = billing(request, usage, "service_tier", "speed", "inference_geo")
        if terms.settings.get("inference_geo") == "us":
            terms = terms._replace(multiplier=REGIONAL_PREMIUM)
        is_itemised = terms.cache_lifetime and member(usage, "cache_creation")
        return terms._replace(cache_lifetime=None) if is_itemised else terms

    def probe_paths(self, model: str) -> Sequence[str]:
        # Only the first path resolves a model's aliases, but compatible servers lack it.
        return (f"/v1/models/{path_segment(model)}", "/v1/models")

    def encode_count(self, request: Request) -> tuple[str, Json]:
        # A count has no max_tokens, so none may rule out the request's thinking budget.
        body = self.encode(request.replace(config=request.config.replace(max_tokens=None)))
        return "/v1/messages/count_tokens", {k: v for k, v in body.items() if k in _COUNTED}

    def _encode_reusing(self, request: Request) -> Json:
        return _request.encode(request, reusing=True)
