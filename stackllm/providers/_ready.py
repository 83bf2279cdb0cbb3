"""Checking that a provider's model exists and its credential is accepted, at no cost."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from .._records.errors import InvalidRequestError, ProviderError
from .._records.wire import Wire
from ._encoding import encode_empty_call
from ._http.connection import Connection
from ._http.reply import Reply

if TYPE_CHECKING:
    from ._provider import Provider

# The expected refusal names a field of the empty body, and says that it is missing.
_NO_MESSAGES = (
    r"\b(messages|user message|contents?|input|instances?|requests|max_tokens)\b",
    r"requir|missing|at least|empty|not specified|should provide|must (start|contain|be prov)",
)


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
    wire = encode_empty_call(provider)
    try:
        await connection.send(provider, wire, {}, lambda reply: reply.value(dict))
    except InvalidRequestError as error:
        said = str(error).partition(": ")[2].lower()
        if error.status not in (400, 422) or not all(re.search(p, said) for p in _NO_MESSAGES):
            raise
