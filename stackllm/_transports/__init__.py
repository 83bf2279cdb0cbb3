"""The transports that ship with stackllm. Each loads its HTTP engine only when it is made."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import httpx


class AsyncTransport(Protocol):
    """An async transport of httpx or of httpx2."""

    async def handle_async_request(self, request: Any) -> Any: ...

    async def aclose(self) -> None: ...


def pooled_transport(
    *, ca_file: str | os.PathLike[str] | None = None, proxy: str | None = None
) -> httpx.AsyncBaseTransport:
    """The default transport. Make one yourself to share it, or to change these settings.

    `ca_file` is a PEM bundle to trust in place of the usual one, and `proxy` overrides the proxy
    variables, with "" for no proxy. It pickles, and serves any number of loops and processes.
    """
    from ._pooled import PooledTransport

    return PooledTransport(ca_file, proxy)


def fast_transport(
    *, ca_file: str | os.PathLike[str] | None = None, proxy: str | None = None
) -> httpx.AsyncBaseTransport:
    """A transport on aiohttp, which needs the `fast` extra. It takes less CPU than the default.

    It has the same settings and behaviour as `pooled_transport()`, but respx can't intercept it.
    """
    try:
        from ._fast import FastTransport
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"fast_transport() needs {error.name}; run: pip install 'stackllm[fast]'",
            name=error.name,
        ) from None

    return FastTransport(ca_file, proxy)
