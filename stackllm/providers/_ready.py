"""Checking that a provider's model exists and its credential is accepted, at no cost."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._records.errors import InvalidRequestError, ProviderError
from .._records.wire import Wire
from ._encoding import encode_empty_call
from ._http.connection import Connection
from ._http.reply import Reply

if TYPE_CHECKING:
    from ._provider import Provider


async def check_ready(provider: Provider, connection: Connection) -> None:
    async def check(reply: Reply) -> None:
        await reply.value(lambda body: provider.codec.check_probe(provider.model, body))

    endpoint = connection.endpoint
    paths = endpoint.host.probe_paths(provider)
    for path in paths:
        try:
            return await connection.send(provider, Wire(path, endpoint.headers, b""), {}, check)
        except ProviderError as error:
            if error.status != 404 or path == paths[-1]:
                raise
    return await _send_empty_call(provider, connection)


async def _send_empty_call(provider: Provider, connection: Connection) -> None:
    """For a host that lists no models. Being refused only for the missing messages means ready."""
    wire = encode_empty_call(connection.endpoint, provider)
    try:
        await connection.send(provider, wire, {}, lambda reply: reply.value(dict))
    except InvalidRequestError as error:
        if error.status not in (400, 422):
            raise
