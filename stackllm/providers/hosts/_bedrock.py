"""Amazon Bedrock: Converse, Claude by InvokeModel, and the Mantle endpoint."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

from ..._records.errors import InvalidRequestError, ProviderError
from ..._records.wire import dumps
from ..._util.json import Json
from ...formats._mapping.listing import path_segment
from ...formats._mapping.reading import token_count
from ._cloud import Cloud, dns_label, from_environment, require_strings, required
from ._event_stream import EventStream
from ._sigv4 import Identity, SigV4

if TYPE_CHECKING:
    import httpx

    from ...formats._codec import Codec
    from ...formats._failure import Failure
    from .._http.sse import Framing
    from .._provider import Provider
    from ._host import Purpose

_ACTIONS = {"call": "invoke", "stream": "invoke-with-response-stream", "count": "count-tokens"}
# The prefix that makes a model id into a cross-region inference profile.
_GEOGRAPHY = re.compile(r"^(?:global|apac|us-gov|[a-z]{2})\.(?=[\w-]+\.)")


class Bedrock(Cloud):
    """Amazon Bedrock, for `Converse`, `Anthropic`, `OpenAI` and `OpenAIResponses`.

    `session` is a botocore or boto3 session. Without one, AWS_BEARER_TOKEN_BEDROCK or else AWS's
    credential chain is used. `mantle=True` sends Claude to the Mantle endpoint, which OpenAI's
    formats always use. `anthropic_version` goes in the body of an InvokeModel request.
    """

    name = "bedrock"
    vendor = "aws.bedrock"
    price_list = "aws"
    wire_formats = ("converse", "anthropic", "openai", "responses")
    request_id_headers = ("x-amzn-requestid",)

    def __init__(
        self,
        region: str | None = None,
        session: Any = None,
        *,
        mantle: bool = False,
        anthropic_version: str = "bedrock-2023-05-31",
    ) -> None:
        require_strings(region=region, anthropic_version=anthropic_version)
        if session is not None and not hasattr(session, "get_credentials"):
            raise InvalidRequestError(
                f"session must be a botocore or boto3 session, not {type(session).__name__}"
            )
        self._given_region, self._has_session = region, session is not None
        self._identity = Identity(session)
        self._mantle, self._anthropic_version = mantle, anthropic_version

    @cached_property
    def region(self) -> str:
        region = self._given_region or (self._identity.region() if self._has_session else None)
        region = region or from_environment("AWS_REGION", "AWS_DEFAULT_REGION")
        if not region:
            with contextlib.suppress(InvalidRequestError):  # botocore isn't installed
                region = self._identity.region()
        fix = "Bedrock has no region; set AWS_REGION or pass Bedrock(region=...)"
        return dns_label(required(region, fix), "region")

    def address(self, codec: Codec) -> str:
        if self._is_mantle(codec):
            return f"https://bedrock-mantle.{self.region}.api.aws"
        china = ".cn" if self.region.startswith("cn-") else ""
        return f"https://bedrock-runtime.{self.region}.amazonaws.com{china}"

    def variables(self, codec: Codec) -> tuple[str | None, Sequence[str]]:
        address = None if self._is_mantle(codec) else "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"
        if self._is_invoke(codec) and from_environment("ANTHROPIC_BEDROCK_BASE_URL"):
            address = "ANTHROPIC_BEDROCK_BASE_URL"
        return address, () if self._has_session else ("AWS_BEARER_TOKEN_BEDROCK",)

    def key_headers(self, codec: Codec, key: str, variable: str | None) -> Mapping[str, str]:
        return {"authorization": f"Bearer {key}"}

    def credential(self, codec: Codec) -> httpx.Auth:
        service = "bedrock-mantle" if self._is_mantle(codec) else "bedrock"
        return cast("httpx.Auth", SigV4(self._identity, service, lambda: self.region))

    def account(self, codec: Codec) -> str:
        return f"aws:{self._identity.name()}"

    def origin(self, provider: Provider) -> str | None:
        if provider.codec.binds_reasoning_to_account:
            return None
        if provider.wire_format == "anthropic":
            return "anthropic"
        # The origin is the vendor in the model id. An ARN with no model id is its own origin.
        return _without_geography(provider.model.rpartition("/")[2]).partition(".")[0]

    def path(self, provider: Provider, path: str, purpose: Purpose) -> str:
        if self._is_mantle(provider.codec):
            return path if urlsplit(provider.base_url).path else _mantle_prefix(provider) + path
        # CountTokens refuses an inference profile, but takes the model that it stands for.
        model = _without_geography(provider.model) if purpose == "count" else provider.model
        if self._is_invoke(provider.codec) or purpose == "count":
            return f"/model/{path_segment(model)}/{_ACTIONS[purpose]}"
        return path

    def body(
        self, provider: Provider, body: Json, headers: dict[str, str], purpose: Purpose
    ) -> Json:
        if not self._is_invoke(provider.codec):
            return body
        kept = {key: value for key, value in body.items() if key not in ("model", "stream")}
        body = {"anthropic_version": self._anthropic_version, **kept}
        headers.pop("anthropic-version", None)
        if betas := headers.pop("anthropic-beta", None):
            listed = [*body.get("anthropic_beta", ()), *map(str.strip, betas.split(","))]
            body["anthropic_beta"] = list(dict.fromkeys(listed))
        if purpose != "count":
            return body
        # CountTokens takes a whole InvokeModel body, whose max_tokens must exceed any budget.
        body["max_tokens"] = (body.get("thinking") or {}).get("budget_tokens", 0) + 1
        return {"input": {"invokeModel": {"body": base64.b64encode(dumps(body, "body")).decode()}}}

    def framing(self, provider: Provider, headers: Mapping[str, str]) -> Framing:
        is_text = re.match(r"text/|application/json", headers.get("content-type", ""))
        if is_text or self._is_mantle(provider.codec):
            return super().framing(provider, headers)
        return EventStream(provider.limits.max_event_bytes)

    def error(self, provider: Provider, failure: Failure) -> ProviderError:
        code = failure.headers.get("x-amzn-errortype", "").partition(":")[0]
        return super().error(provider, dataclasses.replace(failure, code=code or None))

    def probe_paths(self, provider: Provider) -> Sequence[str]:
        return ()  # models are listed by another service, which needs other permissions

    def decode_count(self, provider: Provider, body: Json) -> int:
        if self._is_invoke(provider.codec):
            return token_count(body, "inputTokens")
        return super().decode_count(provider, body)

    def _is_mantle(self, codec: Codec) -> bool:
        return codec.wire_format != "converse" and not self._is_invoke(codec)

    def _is_invoke(self, codec: Codec) -> bool:
        return codec.wire_format == "anthropic" and not self._mantle


def _without_geography(model: str) -> str:
    return _GEOGRAPHY.sub("", model)


def _mantle_prefix(provider: Provider) -> str:
    if provider.wire_format == "anthropic":
        return "/anthropic"
    is_closed_gpt = provider.model.startswith("openai.") and "gpt-oss" not in provider.model
    return "/openai/v1" if is_closed_gpt else "/v1"
