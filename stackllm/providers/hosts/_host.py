"""Where a wire format is served."""

from __future__ import annotations

import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Literal, TypeAlias
from urllib.parse import urlsplit

from ..._records.errors import ProviderError
from ..._records.request import Request
from ..._util.json import Json
from .._http.sse import EventSplitter, Framing

if TYPE_CHECKING:
    import httpx

    from ...formats._codec import Codec
    from ...formats._failure import Failure
    from .._provider import Provider

Purpose: TypeAlias = Literal["call", "stream", "count"]
"""What a request is for: a buffered call, a streamed call, or `count_tokens`."""
TokenSource: TypeAlias = Callable[[], str | Awaitable[str]]


class Host:
    """A service that serves a wire format. Override only what differs from the format's vendor.

    The methods that take a `codec` run once, while the provider is being built. Those that take a
    `provider` run for its requests. None of them may do I/O, except through a credential.
    """

    name: str | None = None
    """The default `name` of a provider on this host."""
    vendor: str | None = None
    """OpenTelemetry's name for the service, if it isn't `name`."""
    price_list: str | None = None
    """The id under which genai-prices lists the service."""
    default_base_url: str | None = None
    hostnames: str | None = None
    """A pattern for the service's other host names, which may get its key from the environment."""
    base_url_variable: str | None = None
    key_variables: tuple[str, ...] = ()
    """Environment variables that may hold the API key. The first that is set is used."""
    needs_key: bool = True
    """Whether a call to the default address is refused, unsent, when there is no key."""
    wire_formats: tuple[str, ...] | None = None
    """The formats that the host serves. None means any."""
    official: bool = False
    """True for the vendor's own API, as on a cloud. False for a compatible server."""
    request_id_headers: tuple[str, ...] = ()
    """Response headers that hold the request id, besides `request-id` and `x-request-id`."""

    def address(self, codec: Codec) -> str | None:
        """The base URL, when neither `base_url=` nor a variable gives one."""
        return self.default_base_url

    def variables(self, codec: Codec) -> tuple[str | None, Sequence[str]]:
        """The environment variable for the base URL, and those for the key."""
        return self.base_url_variable, self.key_variables

    def owns(self, codec: Codec, base_url: str) -> bool:
        """Whether a credential from the environment may go to `base_url`.

        It may go to the service's own address, and to the one in its base URL variable.
        """
        default = self.default_base_url
        if not (default or self.hostnames):
            return True  # the service has no address but the one that it is given
        url, own = urlsplit(base_url), urlsplit(default or "")
        hostname = url.hostname or ""
        if url.scheme == own.scheme == "https" and f".{hostname}".endswith(f".{own.hostname}"):
            return True  # such as a regional subdomain
        if url.scheme == "https" and self.hostnames and re.fullmatch(self.hostnames, hostname):
            return True
        variable = os.environ.get(self.variables(codec)[0] or "")
        return any(is_under(base_url, given, codec) for given in (default, variable))

    def key_headers(self, codec: Codec, key: str, variable: str | None) -> Mapping[str, str]:
        """The headers that carry `key`. `variable` is its environment variable, if it had one."""
        return codec.credentials(key, variable)

    def token_headers(self, codec: Codec, token: str) -> Mapping[str, str]:
        """The headers that carry a token that a function returned."""
        return self.key_headers(codec, token, None)

    def credential(self, codec: Codec) -> TokenSource | httpx.Auth | None:
        """The credential for a provider that has no `api_key`, no `auth` and no key variable."""
        return None

    def account(self, codec: Codec) -> str:
        """A name for the account behind `credential()`. It isn't secret, and outlasts tokens."""
        return ""

    def origin(self, provider: Provider) -> str | None:
        """The provider's default `origin`, such as "anthropic". None leaves it to the provider."""
        return None

    def path(self, provider: Provider, path: str, purpose: Purpose) -> str:
        """The request's path on this host, after the base URL. `path` is the codec's."""
        return path

    def body(
        self, provider: Provider, body: Json, headers: dict[str, str], purpose: Purpose
    ) -> Json:
        """The request's body on this host. `body` is the codec's; `headers` may be changed."""
        return body

    def framing(self, provider: Provider, headers: Mapping[str, str]) -> Framing:
        """The parser that splits a streamed reply into events. `headers` are the reply's."""
        return EventSplitter(provider.limits.max_event_bytes)

    def error(self, provider: Provider, failure: Failure) -> ProviderError:
        """The error to raise for an error reply, or for an error inside a stream."""
        return provider.codec.error(failure)

    def premium(self, provider: Provider) -> Decimal | int:
        """What this endpoint charges for the model's tokens, as a multiple of the listed price."""
        return 1

    def probe_paths(self, provider: Provider) -> Sequence[str]:
        """Paths at which `ready()` looks the model up. With none, it sends an empty call."""
        return provider.codec.probe_paths(provider.model)

    def decode_count(self, provider: Provider, body: Json) -> int:
        """The number of tokens in the reply to `count_tokens`."""
        return provider.codec.decode_count(body)

    def _encode(self, codec: Codec, request: Request) -> Json:
        """The body of a call, as `body` will get it."""
        return codec.encode(request)


class VendorHost(Host):
    """The host of a provider that was given none: the codec's own address and variables."""

    def __init__(self, codec: Codec) -> None:
        self.vendor = codec.vendor
        self.default_base_url = codec.default_base_url
        self.base_url_variable = codec.base_url_variable
        self.key_variables = codec.key_variables

    def _encode(self, codec: Codec, request: Request) -> Json:
        # This host never reads a body, so earlier turns can stay as they were serialised.
        return codec._encode_reusing(request)


def is_under(base_url: str, other: str | None, codec: Codec) -> bool:
    """Whether `base_url` is `other`, or a path below it. A gateway's paths may be its tenants'."""
    other = (other or "").strip().partition("?")[0].rstrip("/")
    for ending in codec.url_endings:
        other = other.removesuffix(ending)
    return bool(other) and f"{base_url}/".lower().startswith(f"{other}/".lower())
