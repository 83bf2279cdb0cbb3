"""The terminal handler, which all vendors share: encode, send, decode."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar

from .._records.config import ConfigLike, parse_config
from .._records.errors import AuthenticationError, InvalidRequestError, ProviderError
from .._records.limits import Limits
from .._records.messages import Messages
from .._records.request import Request
from .._records.response import Response, Strategy
from .._records.tools import ToolChoice, Tools
from .._records.wire import Wire, dumps, parse_headers
from .._transports import pooled_transport
from .._util.headers import is_secret_header
from .._util.json import Json
from ._arguments import RemembersArguments
from ._capabilities import Capabilities
from ._codec import Codec
from ._http.reply import Reply
from ._mapping.rules import check_request
from .hosts._endpoint import Endpoint, secret_headers

if TYPE_CHECKING:
    import httpx

_T = TypeVar("_T")
_CONNECT_SECONDS = 10.0
_SAME_ACCOUNT = {"model", "name", "config", "transport", "timeout", "capabilities", "limits"}
_BASE_HEADERS = {"content-type": "application/json", "user-agent": "stackllm"}


class ProviderOptions(TypedDict, total=False):
    """The keywords of `Provider`, for subclasses that add their own."""

    api_key: str | None
    base_url: str | None
    transport: httpx.AsyncBaseTransport | None
    name: str | None
    config: ConfigLike | None
    headers: Mapping[str, str] | None
    timeout: float | httpx.Timeout | None
    capabilities: Capabilities | Mapping[str, bool] | None
    limits: Limits | Mapping[str, int] | None


class Provider(RemembersArguments):
    """One model at one endpoint. It keeps no conversation, never retries and never loops.

    A vendor is a subclass that sets `codec`. `api_key` and `base_url` default to the vendor's
    variables, and `api_key=""` sends no key. `name` marks the turns that the provider produces.
    `timeout` is the longest silence, in seconds; the `Timeout` layer bounds a whole call.
    """

    codec: Codec

    def __init__(
        self,
        model: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        transport: httpx.AsyncBaseTransport | None = None,
        name: str | None = None,
        config: ConfigLike | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | httpx.Timeout | None = 600.0,
        capabilities: Capabilities | Mapping[str, bool] | None = None,
        limits: Limits | Mapping[str, int] | None = None,
    ) -> None:
        if not isinstance(model, str) or not model.strip() or not model.isprintable():
            raise InvalidRequestError(f"model must be a name on one line, not {model!r}")
        if transport is not None and not hasattr(transport, "handle_async_request"):
            raise TypeError(
                f"transport must be an httpx async transport, not {type(transport).__name__}"
            )
        if name is not None and not (isinstance(name, str) and name.isprintable()):
            raise InvalidRequestError(f"name must be text on one line, not {name!r}")
        self.model = model
        self.name = name or self.codec.wire_format
        self.config = parse_config(config)
        self.limits = Limits.parse(limits or {}, "limits")
        self.capabilities = self.codec.capabilities(model)
        if capabilities is not None:
            overrides = Capabilities.parse(capabilities, "capabilities")
            self.capabilities = self.capabilities.override(overrides)
        own_headers = parse_headers(headers)
        self._headers = {**_BASE_HEADERS, **self.codec.headers(), **_public(own_headers)}
        self._endpoint = Endpoint(self.codec, base_url, api_key, own_headers)
        self._timeout = _timeouts(timeout)
        self._custom_transport = transport
        # Filled at the first call, and shared with every copy that replace() makes.
        self._pool: list[httpx.AsyncBaseTransport] = []
        if self._endpoint.is_from_environment and self._endpoint.url("") == self.base_url:
            # In a process without the variable, a gateway's key would go to the vendor's host.
            self._keywords["base_url"] = self.base_url

    async def __call__(self, request: Request) -> Response:
        request = request.route(self)
        wire = request.wire or self.encode(request)
        return await self._exchange(wire, request.headers, lambda reply: reply.response(request))

    def check(self, request: Request) -> None:
        """Raise for anything in `request` that this vendor is known to refuse."""
        check_request(request, self.codec.tool_name)
        self.codec.check(request)

    def encode(self, request: Request) -> Wire:
        """Check `request` and put it in the vendor's format."""
        request = request.route(self)
        request.validate()
        self._check_output(request)
        return Wire(
            self.codec.path(self.model, request.on_event is not None),
            self._headers_for(request.headers),
            _serialise(self.codec.encode(request), request),
        )

    def fingerprint(self, request: Request) -> str:
        """A digest that is equal for requests that ask the same of the same account.

        Whether the reply is streamed makes no difference to it.
        """
        request = request.route(self)
        wire = request.wire or self.encode(request)
        body = wire.json()
        for key in ("stream", "stream_options"):
            body.pop(key, None)
        streamed, buffered = self.codec.path(self.model, True), self.codec.path(self.model, False)
        path = wire.path.replace(streamed, buffered)
        headers = sorted({**wire.headers, **secret_headers(request.headers)}.items())
        return hashlib.sha256(dumps([self.key, self.name, path, headers, body], "body")).hexdigest()

    def output_strategies(self, request: Request) -> Sequence[Strategy]:
        """The ways of asking for structured output that will work for `request`, best first."""
        return self.codec.output_strategies(request)

    def adapt_schema(self, schema: Json) -> Json | None:
        """The schema as native output can take it, or None if that would lose its meaning."""
        return self.codec.adapt_schema(schema)

    async def ready(self) -> None:
        """Look the model up, and raise what a call would if it is missing or the key is wrong."""

        async def check(reply: Reply) -> None:
            await reply.value(lambda body: self.codec.check_probe(self.model, body))

        paths = self.codec.probe_paths(self.model)
        for path in paths:
            try:
                return await self._exchange(Wire(path, self._headers, b""), {}, check)
            except ProviderError as error:
                if error.status != 404 or path == paths[-1]:
                    raise
        return None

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
        if request.config.max_tokens is None:  # a call may need one, but a count doesn't
            request = request.replace(config=request.config.replace(max_tokens=1))
        request.validate()
        path, body = self.codec.encode_count(request)
        wire = Wire(path, self._headers_for(request.headers), _serialise(body, request))
        return await self._exchange(
            wire, request.headers, lambda reply: reply.value(self.codec.decode_count)
        )

    def replace(self, **changes: Any) -> Self:
        """A provider with some arguments changed. It is cheap, and shares the connections."""
        positional = self._positional
        if positional and "model" in changes:
            positional = (changes.pop("model"), *positional[1:])
        copy = type(self)(*positional, **self._keywords | changes)
        copy._pool = self._pool
        if changes.keys() <= _SAME_ACCOUNT:  # whatever the environment says by now
            copy._endpoint = self._endpoint
        return copy

    async def aclose(self) -> None:
        """Close idle connections. A later call opens new ones."""
        if self._custom_transport is not None or self._pool:
            await self._transport().aclose()

    @property
    def wire_format(self) -> str:
        return self.codec.wire_format

    @property
    def vendor(self) -> str:
        """The vendor, as OpenTelemetry names it."""
        return self.codec.vendor or self.codec.wire_format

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
        """A digest of endpoint, model and credential. Holds, limits and breakers are kept by it."""
        return self._endpoint.digest(self.model)

    def __repr__(self) -> str:
        name = f", name={self.name!r}" if self.name != self.wire_format else ""
        url = f", base_url={self.base_url!r}" if not self._is_hosted() else ""
        return f"{type(self).__name__}({self.model!r}{name}{url})"

    async def _exchange(
        self, wire: Wire, call_headers: Mapping[str, str], read: Callable[[Reply], Awaitable[_T]]
    ) -> _T:
        from ._http.exchange import (  # late, so that importing us doesn't load httpx
            RETRY_AFTER,
            Exchange,
        )

        endpoint = self._endpoint
        secrets = endpoint.secret_headers | secret_headers(call_headers)
        if not secrets and self._custom_transport is None and self._is_hosted():
            self._refuse_keyless_call()
        exchange = Exchange(self.name, self.limits.max_reply_bytes, endpoint, call_headers)
        try:
            url, headers = endpoint.url(wire.path), {**wire.headers, **secrets}
            await exchange.open(self._transport(), url, headers, wire.body or None, self._timeout)
            return await read(Reply(self, exchange))
        except ProviderError as error:
            if error.provider is None:
                error.provider, error.model = self.name, self.model
            if error.retry_after is None and error.retryable:
                error.retry_after = exchange.extensions.get(RETRY_AFTER)
            raise
        finally:
            await exchange.aclose()

    def _transport(self) -> httpx.AsyncBaseTransport:
        if self._custom_transport is not None:
            return self._custom_transport
        if not self._pool:
            self._pool.append(pooled_transport())
        return self._pool[0]

    def _is_hosted(self) -> bool:
        return self.base_url == self.codec.default_base_url

    def _refuse_keyless_call(self) -> None:
        if self.codec.key_variables:
            raise AuthenticationError(
                f"{self.name} has no key; set {self.codec.key_variables[0]} or pass api_key="
            )

    def _headers_for(self, call_headers: Mapping[str, str]) -> dict[str, str]:
        headers = self._headers | _public(call_headers)
        for name in self.codec.list_headers:
            if name in call_headers and name in self._headers:
                values = f"{self._headers[name]},{call_headers[name]}".split(",")
                headers[name] = ",".join(dict.fromkeys(map(str.strip, values)))
        return headers

    def _check_output(self, request: Request) -> None:
        if request.output is None:
            if request.response_schema is not None:
                raise InvalidRequestError(
                    "response_schema needs the StructuredOutput layer, outside any layer that "
                    "encodes the request; start from default_layers(), and add() the rest"
                )
        # Native output is the service's to refuse. Coercion would hide the caller's own tools.
        elif request.output.strategy == "tool" and "tool" not in self.output_strategies(request):
            raise InvalidRequestError(
                f"the 'tool' output strategy can't be used for this call to {self.name}: it needs "
                "a model that takes forced tools, no tools of yours and no thinking budget; "
                f"use one of {list(self.output_strategies(request))}"
            )


def _public(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if not is_secret_header(name)}


def _timeouts(timeout: float | httpx.Timeout | None) -> dict[str, float | None]:
    if timeout is None:
        return {"connect": _CONNECT_SECONDS, "read": None, "write": None}
    if hasattr(timeout, "as_dict"):  # an httpx.Timeout, told apart without importing httpx
        return timeout.as_dict()
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InvalidRequestError(
            f"timeout must be a positive number of seconds, or None for no limit, not {timeout!r}"
        )
    return {"connect": min(timeout, _CONNECT_SECONDS), "read": timeout, "write": timeout}


def _serialise(body: Json, request: Request) -> bytes:
    try:
        return dumps(body, "body")
    except InvalidRequestError as error:
        in_body = error
    # A position in the body isn't the caller's, so look for the culprit in what they passed.
    dumps([message.to_dict() for message in request.messages], "messages")
    dumps([tool.to_dict() for tool in request.tools], "tools")
    dumps(request.config.to_dict(), "config")
    raise in_body
