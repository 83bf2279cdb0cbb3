"""Amazon Bedrock: Converse, Claude by InvokeModel, and the Mantle endpoint."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import os
import re
import struct
import threading
import uuid
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

from ..._records.errors import InvalidRequestError, ProviderError
from ..._records.wire import dumps
from ..._util.json import Json, loads, serialise
from ..._util.threads import run_in_thread
from ...formats._families import family_named
from ...formats._mapping.listing import path_segment
from ...formats._mapping.reading import token_count
from .._http.sse import Frame
from ._cloud import (
    Cloud,
    dns_label,
    from_environment,
    import_extra,
    is_simulated,
    require_strings,
    required,
)

if TYPE_CHECKING:
    import httpx

    from ...formats._codec import Codec
    from ...formats._failure import Failure
    from .._http.sse import Framing
    from .._provider import Provider
    from ._host import Purpose

_SUFFIXES = {  # the domain of each AWS partition, by how its regions' names begin
    "cn-": "amazonaws.com.cn",
    "eusc-": "amazonaws.eu",
    "us-iso-": "c2s.ic.gov",
    "us-isob-": "sc2s.sgov.gov",
    "us-isof-": "csp.hci.ic.gov",
    "eu-isoe-": "cloud.adc-e.uk",
    "": "amazonaws.com",
}
_ACTIONS = {"call": "invoke", "stream": "invoke-with-response-stream", "count": "count-tokens"}
# The prefix that makes a model id into a cross-region inference profile.
_GEOGRAPHY = re.compile(r"^(?:global|apac|us-gov|[a-z]{2})\.(?=[\w-]+\.)")

_MACHINE_ROLES = ("iam-role", "container-role", "assume-role-with-web-identity")
_session_ids: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class Bedrock(Cloud):
    """Amazon Bedrock, for `Converse`, `Anthropic`, `OpenAI` and `OpenAIResponses`.

    `session` is a botocore or boto3 session. Without one, AWS_BEARER_TOKEN_BEDROCK or else AWS's
    credential chain is used. `mantle=True` sends Claude to the Mantle endpoint, which OpenAI's
    formats always use. `anthropic_version` goes in the body of an InvokeModel request.

    The region comes from `region`, the session, AWS_REGION, AWS_DEFAULT_REGION or AWS's config
    file, in that order. ANTHROPIC_BEDROCK_BASE_URL (for `Anthropic`) and then
    AWS_ENDPOINT_URL_BEDROCK_RUNTIME replace the region's address, but only `base_url=` replaces
    Mantle's. Except from Mantle, streaming needs the `aws` extra even with an API key.

    A session with no named profile is asked for its credentials while the provider is built.
    A session can't be pickled, so make such a provider in each process.
    """

    name = "bedrock"
    vendor = "aws.bedrock"
    price_list = "aws"
    hostnames = (
        r"(vpce-[\w-]+\.)?bedrock-(runtime|mantle)(-fips)?\.[a-z-]+-\d+\.(vpce\.)?"
        f"({'|'.join(map(re.escape, ['api.aws', *_SUFFIXES.values()]))})"
    )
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
        partition = (suffix for start, suffix in _SUFFIXES.items() if self.region.startswith(start))
        return f"https://bedrock-runtime.{self.region}.{next(partition)}"

    def variables(self, codec: Codec) -> tuple[str | None, Sequence[str]]:
        address = None if self._is_mantle(codec) else "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"
        if self._is_invoke(codec) and from_environment("ANTHROPIC_BEDROCK_BASE_URL"):
            address = "ANTHROPIC_BEDROCK_BASE_URL"
        return address, () if self._has_session else ("AWS_BEARER_TOKEN_BEDROCK",)

    def key_headers(self, codec: Codec, key: str, variable: str | None) -> Mapping[str, str]:
        return self.token_headers(codec, key)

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
    return family_named(provider.model).mantle_path


class Identity:
    """The credentials of a botocore or boto3 session, or of the default one."""

    def __init__(self, session: Any) -> None:
        self._given = session
        self._default: Any = None
        self._locks: dict[int, threading.Lock] = {}  # by pid, since a fork may copy a held lock

    def region(self) -> str | None:
        """The region that the session or the AWS config file names."""
        session = self._session()
        if hasattr(session, "region_name"):  # boto3
            return session.region_name  # type: ignore[no-any-return]
        return session.get_config_variable("region")  # type: ignore[no-any-return]

    def name(self) -> str:
        """A name for this identity in `Provider.key`. Refreshed keys don't change it."""
        session = self._given
        if session is None:
            return from_environment("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_ROLE_ARN") or "default"
        profile = getattr(session, "profile_name", None) or getattr(session, "profile", None)
        if profile not in (None, "default"):
            return str(profile)
        if not is_simulated():  # asking the session may run AWS's credential chain
            with contextlib.suppress(Exception):  # the first call reports what is wrong
                credentials = session.get_credentials()
                if not hasattr(credentials, "refresh_needed"):
                    return str(credentials.access_key)
                if credentials.method in _MACHINE_ROLES:
                    return str(credentials.method)
        # The role is unknown. A random name per session keeps tenants from sharing a cache.
        return _session_ids.setdefault(session, uuid.uuid4().hex)

    def current(self) -> Any:
        """Return frozen credentials. This blocks while botocore finds or refreshes them."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):  # a session isn't thread-safe
            credentials = self._session().get_credentials()
        if credentials is None:
            raise LookupError(
                "AWS has no credentials; set AWS_PROFILE, AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_BEARER_TOKEN_BEDROCK, or pass Bedrock(session=...)"
            )
        return credentials.get_frozen_credentials()

    def _session(self) -> Any:
        if self._given is None and self._default is None:
            self._default = import_extra("botocore.session", "aws", "signing for Bedrock").Session()
        return self._given or self._default


class SigV4:
    """An auth flow, as `httpx.Auth` defines it. Subclassing that would load httpx at import."""

    requires_response_body = False

    def __init__(self, identity: Identity, service: str, region: Callable[[], str]) -> None:
        self._identity, self._service, self._region = identity, service, region

    async def async_auth_flow(self, request: httpx.Request) -> AsyncIterator[httpx.Request]:
        request.headers.update(await run_in_thread(self._signature_headers, request))
        yield request

    def _signature_headers(self, request: httpx.Request) -> dict[str, str]:
        auth = import_extra("botocore.auth", "aws", "signing for Bedrock")
        requests = import_extra("botocore.awsrequest", "aws", "signing for Bedrock")
        # A proxy may change any other header, which would break the signature.
        signed = {
            name: value
            for name, value in request.headers.items()
            if name in ("host", "content-type") or name.startswith(("x-amz-", "x-amzn-bedrock-"))
        }
        aws = requests.AWSRequest(request.method, str(request.url), signed, request.content)
        auth.SigV4Auth(self._identity.current(), self._service, self._region()).add_auth(aws)
        return dict(aws.headers.items())


class EventStream:
    """The framing of `application/vnd.amazon.eventstream`."""

    def __init__(self, max_event_bytes: int) -> None:
        self._botocore = import_extra("botocore.eventstream", "aws", "streaming from Bedrock")
        self._buffer = self._botocore.EventStreamBuffer()
        self._limit = max_event_bytes
        self._pending = 0

    def feed(self, chunk: bytes) -> list[Frame]:
        self._buffer.add_data(chunk)
        self._pending += len(chunk)
        frames = []
        try:
            for message in self._buffer:
                self._check(message.prelude.total_length)
                self._pending -= message.prelude.total_length
                frames.append(_frame(message.headers, message.payload))
        except (self._botocore.ParserError, struct.error) as error:
            raise ValueError(f"its event stream is corrupt: {error}") from None
        self._check(self._pending)
        return frames

    def finish(self) -> tuple[Frame | None, bytes]:
        return None, b""  # a partial frame is dropped; the assembler reports the stream as cut

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise ValueError(f"an event is over {self._limit} bytes (Limits.max_event_bytes)")


def _frame(headers: dict[str, Any], payload: bytes) -> Frame:
    kind = headers.get(":message-type")
    if kind == "exception":
        try:
            fields = {**loads(payload)}
        except (ValueError, TypeError):
            fields = {"message": payload.decode(errors="replace")}
        return b"error", serialise({**fields, "code": headers.get(":exception-type")}, "error")
    if kind == "error":
        fields = {"code": headers.get(":error-code"), "message": headers.get(":error-message")}
        return b"error", serialise(fields, "error")
    name = headers.get(":event-type", "")
    if name == "chunk":  # InvokeModel wraps each of the model's own events
        return None, base64.b64decode(loads(payload)["bytes"])
    return name.encode(), payload
