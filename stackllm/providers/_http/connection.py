"""Sends one HTTP attempt for a provider, with its transport, timeouts and credential."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, ClassVar, TypeVar

from ..._records.errors import InvalidRequestError, ProviderError
from ..._records.wire import Wire
from ..._transports import AsyncTransport, pooled_transport
from ..hosts._endpoint import Endpoint
from .reply import Reply
from .secrets import Secrets, secret_headers

if TYPE_CHECKING:
    import httpx

    from ..._records.protocols import Timeouts
    from .._provider import Provider
    from .exchange import Exchange, StreamedBody

_T = TypeVar("_T")
_CONNECT_SECONDS = 10.0


class Connection:
    stand_in: ClassVar[AsyncTransport | None] = None
    """While set, it answers for every provider in the process, and no credential is fetched."""

    def __init__(
        self,
        endpoint: Endpoint,
        transport: AsyncTransport | None,
        timeout: float | Timeouts | None,
    ) -> None:
        if transport is not None and not hasattr(transport, "handle_async_request"):
            raise TypeError(
                f"transport must be an httpx async transport, not {type(transport).__name__}"
            )
        self.endpoint = endpoint
        self.pool: list[AsyncTransport] = []
        """The default transport, made at the first call. `Provider.replace` shares this list."""
        self._custom_transport = transport
        self._timeout = _timeouts(timeout)

    async def send(
        self,
        provider: Provider,
        wire: Wire,
        call_headers: Mapping[str, str],
        read: Callable[[Reply], Awaitable[_T]],
        call_timeout: float | Timeouts | None = None,
        *,
        method: str | None = None,
        body: StreamedBody | None = None,
    ) -> _T:
        """Make one attempt, and return what `read` makes of the reply.

        `body` takes the place of the wire's. With no `method`, a body means a POST, and none a GET.
        """
        from .exchange import RETRY_AFTER, Exchange  # late, so that importing us doesn't load httpx

        endpoint, stand_in = self.endpoint, Connection.stand_in
        timeout = self._timeout if call_timeout is None else _timeouts(call_timeout)
        own = secret_headers(call_headers) if call_headers else {}
        if not own and self._custom_transport is None and stand_in is None:
            endpoint.check_has_key(provider.name)
        transport = self._transport() if stand_in is None else stand_in
        secrets = Secrets((*endpoint.secrets, *own.values()))
        exchange = Exchange(provider, endpoint.host, transport, secrets)
        try:
            headers, auth = endpoint.secret_headers | own, None
            if stand_in is None and (endpoint.credential.source or endpoint.credential.auth):
                headers, auth = await self._authenticate(exchange, headers)
            url, headers = endpoint.url(wire.path), {**wire.headers, **headers}
            await exchange.open(url, headers, body or wire.body or None, timeout, auth, own, method)
            return await read(Reply(provider, endpoint.host, exchange))
        except ProviderError as error:
            if error.provider is None:
                error.provider, error.model = provider.name, provider.model
            if error.retry_after is None and error.retryable:
                error.retry_after = exchange.extensions.get(RETRY_AFTER)
            raise
        finally:
            await exchange.aclose()

    @property
    def is_simulated(self) -> bool:
        """Whether a test's stand-in answers, and not the service at the endpoint's address."""
        return Connection.stand_in is not None or hasattr(self._custom_transport, "is_simulated")

    async def aclose(self) -> None:
        if self._custom_transport is not None or self.pool:
            await self._transport().aclose()

    async def _authenticate(
        self, exchange: Exchange, given: dict[str, str]
    ) -> tuple[dict[str, str], httpx.Auth | None]:
        """This attempt's secret headers and auth flow. A credential in `given` replaces ours."""
        credential = self.endpoint.credential
        if (credential.source or credential.is_host_default) and credential.is_replaced_by(given):
            return given, None
        if credential.source is None:
            return given, credential.auth
        try:
            fetched = await credential.token_headers()
        except Exception as error:
            failure = exchange.credential_failure(error)
        else:
            exchange.secrets.add(fetched.values())
            return {**fetched, **given}, None
        raise failure  # outside the handler, so that no unscrubbed context goes with it

    def _transport(self) -> AsyncTransport:
        if self._custom_transport is not None:
            return self._custom_transport
        if not self.pool:
            self.pool.append(pooled_transport())
        return self.pool[0]


def _timeouts(timeout: float | Timeouts | None) -> dict[str, float | None]:
    if timeout is None:
        return {"connect": _CONNECT_SECONDS, "read": None, "write": None}
    if hasattr(timeout, "as_dict"):  # an httpx.Timeout, told apart without importing httpx
        return timeout.as_dict()
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InvalidRequestError(
            f"timeout must be a positive number of seconds, or None for no limit, not {timeout!r}"
        )
    return {"connect": min(timeout, _CONNECT_SECONDS), "read": timeout, "write": timeout}
