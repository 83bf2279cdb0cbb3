import asyncio
import time

from .._client.client import Client
from ..providers import Provider
from ._options import BaseUrl, Model, provider_for
from ._terminal import write

_TIMEOUT_SECONDS = 30


def ready(model: Model, base_url: BaseUrl = None) -> None:
    """Check the address, the key and the model.

    It spends no tokens, and exits with 0 only if the model is there.
    """
    provider = provider_for(model, base_url).replace(timeout=_TIMEOUT_SECONDS)
    started = time.perf_counter()
    asyncio.run(_probe(provider))
    write(f"{model} is ready at {provider.base_url} ({time.perf_counter() - started:.2f} s)\n")


async def _probe(provider: Provider) -> None:
    async with Client(provider, layers=[]) as client:
        await client.ready()
