import asyncio
import time

from .._client.client import Client
from ._options import BaseUrl, ClientName, Model, client_for
from ._terminal import write

_TIMEOUT_SECONDS = 30


def ready(model: Model = None, base_url: BaseUrl = None, client_name: ClientName = None) -> None:
    """Check the address, the key and the model, and a client's backups too.

    It spends no tokens, and exits with 0 only if the model is there.
    """
    client = client_for(model, base_url, client_name)
    provider = client.provider.replace(timeout=_TIMEOUT_SECONDS)
    started = time.perf_counter()
    asyncio.run(_probe(Client(provider, layers=client.layers, config=client.config)))
    seconds = time.perf_counter() - started
    write(f"{client_name or model} is ready at {provider.base_url} ({seconds:.2f} s)\n")


async def _probe(client: Client) -> None:
    async with client:
        await client.ready()
