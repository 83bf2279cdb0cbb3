"""Lets `CircuitBreaker` tell `Fallback` giving up on a provider from a caller leaving.

To the layers in between, both are a cancellation, but only the first counts against the provider.
"""

import asyncio
from contextvars import ContextVar

patience: ContextVar[asyncio.Timeout | None] = ContextVar("patience", default=None)


def ran_out() -> bool:
    scope = patience.get()
    return scope is not None and scope.expired()
