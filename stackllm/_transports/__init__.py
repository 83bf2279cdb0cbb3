"""The transports that ship with stackllm. Each loads its HTTP engine only when it is made."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import httpx


def pooled_transport(
    *, ca_file: str | os.PathLike[str] | None = None, proxy: str | None = None
) -> httpx.AsyncBaseTransport:
    """The default transport. Make one yourself to share it, or to change these settings.

    `ca_file` is a PEM bundle to trust in place of the usual one, and `proxy` overrides the proxy
    variables. It pickles, and serves any number of event loops and processes.
    """
    from ._pooled import PooledTransport

    return PooledTransport(ca_file, proxy)
