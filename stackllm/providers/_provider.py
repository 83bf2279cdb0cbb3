"""The terminal handler. It joins a codec, a host and a credential: encode, send, decode."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypedDict
from urllib.parse import urlsplit

from .._records.capabilities import Capabilities
from .._records.config import ConfigLike, RuntimeConfig, parse_config
from .._records.errors import (
    InvalidRequestError,
    InvalidResponseError,
    MalformedToolCallError,
    ProviderError,
    UnavailableError,
)
from .._records.limits import Limits
from .._records.messages import Messages
from .._records.request import Request
from .._records.response import Response, Strategy
from .._records.tools import ToolChoice, Tools
from .._records.wire import Wire, parse_headers
from .._transports import AsyncTransport
from .._util.json import Json
from ..formats._codec import Codec
from ..formats._families import family_named
from ..formats._mapping.rules import check_request
from ..formats._quirks import Quirks
from ..formats._settings import has_side_effects
from . import _encoding
from ._arguments import RemembersArguments, with_changes
from ._http.connection import Connection
from ._model_strings import from_string
from ._ready import check_ready
from ._routing import for_provider
from .hosts._endpoint import Endpoint
from .hosts._host import Host, TokenSource, VendorHost
from .hosts._profile import quirks_of, recognise

if TYPE_CHECKING:
    import httpx

_SAME_ENDPOINT = {
    *("model", "name", "origin", "config", "transport", "timeout", "capabilities", "limits")
}


_MAKERS = {"anthropic": "anthropic", "gemini": "google", "openai": "openai", "responses": "openai"}
# These services accept Claude's model names, but serve the calls with their own models.
_MAKERS_TAKING_ANY_NAME = ("deepseek", "moonshot", "zai")
_NEVER_CONNECTED = ("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError")


class ProviderOptions(TypedDict, total=False):
    """The keywords of `Provider`, for subclasses that add their own."""

    host: Host | None
    api_key: str | TokenSource | None
    auth: httpx.Auth | None
    account: str | None
    base_url: str | None
    transport: AsyncTransport | None
    name: str | None
    origin: str | None
    config: ConfigLike | None
    headers: Mapping[str, str] | None
    timeout: float | httpx.Timeout | None
    capabilities: Capabilities | Mapping[str, bool] | None
    limits: Limits | Mapping[str, int] | None


class Provider(RemembersArguments):
    """One model at one endpoint. It keeps no conversation, never retries and never loops.

    A wire format is a subclass that sets `codec`. `host` says where the format is served, by
    default at its vendor. `api_key` and `base_url` default to the host's variables, but a key
    from the environment goes to no other `base_url`. `api_key=""` sends no key. A function as
    `api_key`, or an `httpx.Auth` as `auth`, is asked at each attempt, and needs `account`: the name
    that stands in for the secret in `key`.

    `name` is what errors, logs and responses call the provider. `origin` marks the turns that it
    produces, and providers that are given the same one take each other's signed reasoning.
    `timeout` is the longest silence, in seconds, or None or an `httpx.Timeout`; the `Timeout` layer
    bounds a whole call. `headers` go with every call. A call's own override them, except that
    `anthropic-beta` values add up.

    A pickled provider carries its base URL and any key that it was given. It reads a key from the
    environment anew.
    """

    codec: Codec

    def __init__(
        self,
        model: str,
        *,
        host: Host | None = None,
        api_key: str | TokenSource | None = None,
        auth: httpx.Auth | None = None,
        account: str | None = None,
        base_url: str | None = None,
        transport: AsyncTransport | None = None,
        name: str | None = None,
        origin: str | None = None,
        config: ConfigLike | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | httpx.Timeout | None = 600.0,
        capabilities: Capabilities | Mapping[str, bool] | None = None,
        limits: Limits | Mapping[str, int] | None = None,
    ) -> None:
        if not isinstance(model, str) or not model.strip() or not model.isprintable():
            raise InvalidRequestError(f"model must be a name on one line, not {model!r}")
        for argument, text in (("name", name), ("origin", origin)):
            if text is not None and not (isinstance(text, str) and text.isprintable()):
                raise InvalidRequestError(f"{argument} must be text on one line, not {text!r}")
        host = VendorHost(self.codec) if host is None else _checked_host(host, self)
        self.model = model
        self.name = name or host.name or self.codec.wire_format
        self.config = parse_config(config)
        self.limits = Limits.parse(limits or {}, "limits")
        family = family_named(model, self.codec.wire_format, host.name)
        has = {
            "native_structured_output": family.native_output,
            "forced_tool_choice": family.forced_tools,
            **dict.fromkeys(("audio", "video"), family.audio_and_video),
        }
        lacks = Capabilities(**{feature: False for feature in has if not has[feature]})
        self.capabilities = self.codec.capabilities(model).override(lacks)
        if capabilities is not None:
            overrides = Capabilities.parse(capabilities, "capabilities")
            self.capabilities = self.capabilities.override(overrides)
        self._given_host, self._given_origin = host, origin or name
        self._shares_reasoning = origin is not None
        endpoint = Endpoint(
            self.codec, host, base_url, parse_headers(headers), api_key, auth, account
        )
        self._connection = Connection(endpoint, transport, timeout)
        if endpoint.is_from_environment and endpoint.url("") == endpoint.base_url:
            # In a process without the variable, a gateway's key would go to the vendor's host.
            self._pin("base_url", endpoint.base_url)

    @staticmethod
    def from_string(text: str, /, **options: Any) -> Provider:
        """The provider for a string such as "groq:llama-3.3-70b". `options` are its keywords."""
        provider: Provider = from_string(text, options)
        return provider

    async def __call__(self, request: Request) -> Response:
        request = request.route(self)
        wire = request.wire or self.encode(request)
        try:
            return await self._connection.send(
                self, wire, request.headers, lambda reply: reply.response(request), request.timeout
            )
        except ProviderError as error:
            if _may_have_been_run(error) and self.has_side_effects(request):
                error.forbid_repeat()
            raise

    def has_side_effects(self, request: Request) -> bool:
        """Whether the service may act on the world while it answers, as a remote MCP tool does.

        Such a request is never answered from a cache, or sent again once it may have run.
        """
        return has_side_effects(request)

    def check(self, request: Request) -> None:
        """Raise for anything in `request` that this vendor is known to refuse."""
        check_request(request, self.codec.tool_name)
        self.codec.check(request)

    def encode(self, request: Request) -> Wire:
        """Check `request` and put it in the vendor's format."""
        return _encoding.encode_call(self, request.route(self))

    def fingerprint(self, request: Request) -> str:
        """A digest that is equal for requests that ask the same of the same account.

        Whether the reply is streamed makes no difference to it.
        """
        request = request.route(self)
        return _encoding.fingerprint(self, request, request.wire or self.encode(request))

    def output_strategies(self, request: Request) -> Sequence[Strategy]:
        """The ways of asking for structured output that will work for `request`, best first."""
        return self.codec.output_strategies(request)

    def adapt_schema(self, schema: Json) -> Json | None:
        """The schema as native output can take it, or None if that would lose its meaning."""
        return self.codec.adapt_schema(schema)

    async def ready(self) -> None:
        """Look the model up, and raise what a call would if it is missing or the key is wrong."""
        await check_ready(self, self._connection)

    async def count_tokens(
        self,
        messages: Messages,
        tools: Tools | None = None,
        config: ConfigLike | None = None,
        *,
        tool_choice: ToolChoice | Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> int:
        """The vendor's count of a call's input tokens. It passes through no layer."""
        request = Request(self, messages, tools, config, tool_choice=tool_choice, headers=headers)
        wire, host = _encoding.encode_count(self, request), self._endpoint.host
        return await self._connection.send(
            self,
            wire,
            request.headers,
            lambda reply: reply.value(lambda body: host.decode_count(self, body)),
        )

    def replace(self, **changes: Any) -> Self:
        """A provider with some arguments changed. It is cheap, and shares the connections.

        Another credential drops `account`, unless that is given again.
        """
        copy = with_changes(self, changes)
        copy._connection.pool = self._connection.pool
        if changes.keys() <= _SAME_ENDPOINT:  # keep the key and address, if the environment changed
            copy._connection.endpoint = self._endpoint
        return copy

    async def aclose(self) -> None:
        """Close idle connections. A later call opens new ones."""
        await self._connection.aclose()

    @property
    def wire_format(self) -> str:
        return self.codec.wire_format

    # These are cached properties so that a subclass may have attributes of the same names.
    @cached_property
    def host(self) -> Host:
        """The host that was given, or else the one recognised by `base_url`, or the vendor's."""
        return self._endpoint.host

    @cached_property
    def account(self) -> str | None:
        """The name that stands in for the secret in `key`: the one given, or else the host's."""
        return self._endpoint.credential.account

    @cached_property
    def origin(self) -> str:
        """The mark on this provider's turns. It takes signed reasoning from turns that have it."""
        return self._origin({})

    def origin_for(self, request: Request) -> str:
        """`origin`, unless reasoning is bound to an account and the call's headers name another."""
        is_bound = request.headers and self.codec.binds_reasoning_to_account
        return self._origin(request.headers) if is_bound else self.origin

    @cached_property
    def signer(self) -> str | None:
        """Who can verify this model's reasoning: its maker, or else only this model at this server.

        It tells apart the models that share a default `origin`. With `origin=` it is None.
        """
        if self._shares_reasoning:
            return None
        service, maker = recognise(self.base_url), family_named(self.model).maker
        if service and service.name in _MAKERS_TAKING_ANY_NAME:
            return service.name
        if self.is_official:
            maker = maker or _MAKERS.get(self.wire_format)
        server = f"{urlsplit(self.base_url).netloc} {self.model}"
        return maker or hashlib.sha256(server.encode()).hexdigest()[:12]

    @cached_property
    def quirks(self) -> Quirks:
        """What the service needs of a Chat Completions request."""
        return quirks_of(self.host, self.base_url)

    @property
    def is_official(self) -> bool:
        """Whether this is the vendor's own service, on any cloud, and not a compatible server."""
        return self._endpoint.is_official

    @property
    def vendor(self) -> str:
        """The service, as OpenTelemetry names it."""
        host = self._given_host
        return host.vendor or host.name or self.codec.vendor or self.codec.wire_format

    @property
    def price_list(self) -> str | None:
        """The id under which genai-prices lists the host, if the host knows it."""
        return self._endpoint.host.price_list

    @property
    def operation(self) -> str:
        """What OpenTelemetry calls a request to this vendor."""
        return self.codec.operation

    @property
    def base_url(self) -> str:
        """Without its query, which may hold a key."""
        return self._endpoint.base_url

    @cached_property
    def key(self) -> str:
        """A digest of endpoint, model and account, under which limits and breakers are kept."""
        return self._digest({})

    def key_for(self, request: Request) -> str:
        """`key`, or a key of its own for a call whose `headers` hold another credential."""
        if request.headers and (own := self._endpoint.own_credentials(request.headers)):
            return self._digest(own)
        return self.key

    def account_digest(self, headers: Mapping[str, str] | None = None) -> str:
        """A digest of the account that a call with these headers goes to, whatever its model."""
        return self._endpoint.account_digest(headers or {})

    def __repr__(self) -> str:
        name = f", name={self.name!r}" if self.name != self.wire_format else ""
        url = "" if self._endpoint.is_default_address else f", base_url={self.base_url!r}"
        return f"{type(self).__name__}({self.model!r}{name}{url})"

    @property
    def _endpoint(self) -> Endpoint:
        return self._connection.endpoint

    def _take_over(self, request: Request, given: RuntimeConfig) -> dict[str, Any]:
        return for_provider(request, self, given)

    def _digest(self, credentials: Mapping[str, str]) -> str:
        # A host's own path may name a project or a deployment, each with its own limits.
        path = _encoding.call_path(self, streaming=False)
        is_usual = path == self.codec.path(self.model, False)
        return self._endpoint.digest("" if is_usual else path, self.model, credentials)

    def _origin(self, call_headers: Mapping[str, str]) -> str:
        if origin := self._given_origin or self._given_host.origin(self):
            return origin
        if self.codec.binds_reasoning_to_account:
            return f"{self.wire_format}:{self._endpoint.account_digest(call_headers)}"
        return self.name


def _checked_host(host: Host, provider: Provider) -> Host:
    if not isinstance(host, Host):
        raise InvalidRequestError(
            f"host must be a Host, such as Bedrock(), not {type(host).__name__}; "
            "pass an address as base_url="
        )
    if host.wire_formats is not None and provider.wire_format not in host.wire_formats:
        raise InvalidRequestError(
            f"{host.name or type(host).__name__} doesn't serve {type(provider).__name__}'s wire "
            f"format, {provider.wire_format}; it serves {', '.join(host.wire_formats)}"
        )
    return host


def _may_have_been_run(error: ProviderError) -> bool:
    """False only if the request never left, or was refused. A 5xx can follow a tool's run."""
    if isinstance(error, MalformedToolCallError):
        return True
    if error.status is None:
        is_fault = isinstance(error, UnavailableError | InvalidResponseError)
        return is_fault and type(error.__cause__).__name__ not in _NEVER_CONNECTED
    return error.status in (408, 424) or not 300 <= error.status < 500
