"""What both transports share: which certificates to trust, and which proxy to use."""

import contextlib
import os
import ssl
from functools import cached_property
from ipaddress import ip_address, ip_network
from typing import Any, ClassVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx

from .._records.errors import InvalidRequestError
from ._libraries import library_of, send

KEEP_ALIVE_SECONDS = 30.0


class Transport(httpx.AsyncBaseTransport):
    proxy_schemes: ClassVar[tuple[str, ...]] = ("http", "https")

    def __init__(self, ca_file: str | os.PathLike[str] | None, proxy: str | None) -> None:
        self._ca_file = ca_file
        self._proxy = proxy

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._ca_file, self._proxy)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if library_of(request) is httpx:
            return await self._handle(request)
        return await send(self, request)  # comes back here, with the request converted

    async def _handle(self, request: httpx.Request) -> httpx.Response:
        raise NotImplementedError

    def _proxy_for(self, url: httpx.URL) -> str | None:
        proxy = _from_variables(url) if self._proxy is None else self._proxy
        if not (proxy := proxy.strip()):
            return None
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        if _scheme_of(proxy) not in self.proxy_schemes:
            # The URL isn't quoted, since it may hold a password.
            raise InvalidRequestError(
                "the proxy must be a URL such as http://host:3128 (socks5:// needs the default "
                "transport and httpx[socks]); check proxy=, HTTPS_PROXY, HTTP_PROXY and ALL_PROXY"
            )
        return proxy

    def _tls_for(self, url: httpx.URL, proxy: str | None) -> ssl.SSLContext:
        secure = url.scheme == "https" or (proxy and _scheme_of(proxy) == "https")
        return self._trusted if secure else self._unused

    @cached_property
    def _trusted(self) -> ssl.SSLContext:
        """Loading certificates takes tens of milliseconds, so all connections share the result."""
        try:
            if self._ca_file is None:
                return httpx.create_ssl_context()
            return ssl.create_default_context(cafile=self._ca_file)
        except OSError as error:
            source = self._ca_file or "SSL_CERT_FILE"
            raise InvalidRequestError(f"can't load certificates from {source}: {error}") from None

    @cached_property
    def _unused(self) -> ssl.SSLContext:
        """A context with no certificates, which is quick to make, for connections without TLS."""
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _from_variables(url: httpx.URL) -> str:
    """httpx ignores the proxy variables once it is given a transport, so we read them."""
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(url.host) or proxy_bypass(url.netloc.decode()):
        return ""
    return "" if _is_in_ranges(url.host, proxies.get("no", "")) else proxy


def _is_in_ranges(host: str, no_proxy: str) -> bool:
    """Whether `host` is an IP address in a listed range. As in curl, names aren't looked up."""
    for entry in no_proxy.replace(",", " ").split():
        with contextlib.suppress(ValueError):
            network = entry.replace("[", "").replace("]", "")
            if ip_address(host) in ip_network(network, strict=False):
                return True
    return False


def _scheme_of(proxy: str) -> str | None:
    """The proxy URL's scheme, or None if the URL is malformed."""
    try:
        parts = urlsplit(proxy)
        return parts.scheme if parts.hostname and parts.port != 0 and proxy.isprintable() else None
    except ValueError:
        return None
