"""Showing a request, and estimating its cost, without sending it."""

from contextlib import suppress
from typing import Any

from stackllm_middleware._accounting.estimate import USUAL_OUTPUT, estimate_tokens

from .._chain import Handler
from .._client.client import Client
from .._records.messages import AssistantMessage
from .._records.request import Request
from .._records.response import Response
from .._records.tokens import Tokens
from ..middleware import Cost
from ._terminal import write, write_json, write_json_text


class _NotSent(Exception):
    pass


async def encoded(client: Client, **call: Any) -> Request:
    """The request that `client` would send for this call, with its `wire` set."""
    seen: list[Request] = []

    async def stop(request: Request, call_next: Handler) -> Response:
        seen.append(request)
        raise _NotSent

    with suppress(_NotSent):
        layers = client.layers.add(stop, at="wire")
        await Client(client.provider, layers=layers, config=client.config).complete(**call)
    return seen[0]


def show(request: Request, *, as_json: bool = False) -> None:
    wire = request.wire
    assert wire is not None
    url = request.provider.base_url + wire.path
    if as_json:
        write_json({"url": url, "headers": dict(wire.headers), "body": wire.json()})
    else:
        headers = "".join(f"{name}: {value}\n" for name, value in wire.headers.items())
        write(f"POST {url}\n{headers}\n")
        write_json_text(wire.body.decode())


async def estimate(request: Request, pricing: Cost) -> Tokens:
    """The request's tokens and their cost, if the reply were as long as it may be."""
    guess = estimate_tokens(request)
    tokens = Tokens(guess.input, guess.output or USUAL_OUTPUT)

    async def longest_reply(request: Request) -> Response:
        return Response(message=AssistantMessage(), tokens=tokens)

    return (await pricing(request, longest_reply)).tokens
