"""Running an `httpx.Auth` for one attempt, as an httpx client would, and noting what it adds."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import httpx

from ..._records.errors import AuthenticationError, ProviderError
from .secrets import AUTH_STEP, SECRET_PARAMETERS, SECRETS

if TYPE_CHECKING:
    from .exchange import Exchange

_MAX_STEPS = 20  # httpx's own limit
_NEVER_SECRET = re.compile(
    r"host|accept.*|content-.*|user-agent|connection|(.*-)?date|x-goog-user-project"
)


async def send_with_auth(
    exchange: Exchange, auth: httpx.Auth, request: httpx.Request, kept: Mapping[str, str]
) -> None:
    """Send each request that `auth` yields. The last reply stays open on `exchange`.

    `kept` are the call's own credentials, which win over what `auth` puts in the same headers.
    """
    # `auth` changes the request in place, so what it looked like is noted first.
    url, headers, timeout = request.url, dict(request.headers), request.extensions["timeout"]
    response: httpx.Response | None = None
    async with contextlib.aclosing(auth.async_auth_flow(request)) as flow:
        for _ in range(_MAX_STEPS):
            try:
                step = await flow.asend(response)  # type: ignore[arg-type]
                await step.aread()
            except StopAsyncIteration:
                if response is not None:
                    return
                failure: ProviderError = AuthenticationError("auth ended without a request")
            except Exception as error:
                exchange.secrets.add(_added_headers(request, headers))
                failure = exchange.credential_failure(error)
            else:
                parameters = _added_parameters(step, url)
                exchange.secrets.add([*_added_headers(step, headers), *parameters.values()])
                is_ours = step is request or (step.url.netloc, step.url.path) == (
                    url.netloc,
                    url.path,
                )
                if is_ours:
                    step.headers.update(kept)
                step.extensions.setdefault("timeout", timeout)
                step.extensions |= {
                    SECRETS: exchange.secrets,
                    SECRET_PARAMETERS: tuple(parameters),
                    AUTH_STEP: not is_ours,
                }
                await exchange.aclose()
                await exchange.send(step)
                # Our own reply is left unread unless `auth` wants it, so that it still streams.
                whole = auth.requires_response_body or not is_ours or exchange.status != 200
                response = await exchange.as_httpx(step, whole=whole)
                continue
            raise failure  # outside the handler, so that no unscrubbed context goes with it
    raise AuthenticationError(f"auth sent {_MAX_STEPS} requests without finishing")


def _added_headers(request: httpx.Request, before: Mapping[str, str]) -> list[str]:
    return [
        value
        for name, value in request.headers.multi_items()
        if before.get(name) != value and not _NEVER_SECRET.fullmatch(name)
    ]


def _added_parameters(request: httpx.Request, before: httpx.URL) -> dict[str, str]:
    if request.url.query == before.query:
        return {}
    return dict(set(request.url.params.multi_items()) - set(before.params.multi_items()))
