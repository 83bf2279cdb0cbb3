"""Showing a request, and estimating its cost, without sending it."""

from contextlib import suppress
from typing import Any

from stackllm_middleware._accounting.estimate import estimate_tokens

from .._chain import Handler
from .._client.client import Client
from .._records.messages import AssistantMessage
from .._records.request import Request
from .._records.response import Response
from .._records.tokens import Tokens
from .._stack import place_of
from ..middleware import Budget, Cost
from ._terminal import dollars, write, write_json, write_json_text

_ASK_AGAIN = ("ToolLoop", "Reask", "Compact")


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


class Estimate:
    """The most that some calls can cost. `budget` is a cap that the command adds."""

    def __init__(self, client: Client, *, batch: bool, budget: float | None) -> None:
        layers = client.layers
        self._pricing = next((layer for layer in layers if isinstance(layer, Cost)), None) or Cost()
        budgets = [*layers, Budget(usd=budget)] if budget else layers
        ceilings = [layer.ceiling for layer in budgets if isinstance(layer, Budget)]
        self._ceiling = None if batch else min(ceilings, default=None)
        self._asks_again = any(place_of(layer) in _ASK_AGAIN for layer in layers)
        self._batch, self._budget = batch, budget
        self.calls, self._input, self._is_bounded = 0, 0, True
        self._worst = Tokens()

    async def add(self, request: Request) -> None:
        guess = estimate_tokens(request)
        output, reasoning = guess.output, request.config.reasoning
        if output is None and self._ceiling:
            output = self._ceiling + ((reasoning and reasoning.budget_tokens) or 0)
        self.calls += 1
        self._input += guess.input or 0
        self._is_bounded &= output is not None
        # The input's count is a guess, but no token is shorter than a byte.
        size = len(request.wire.body) if request.wire else 0
        tokens = Tokens(max(guess.input or 0, size), output or 0)

        async def longest_reply(request: Request) -> Response:
            return Response(message=AssistantMessage(), tokens=tokens)

        self._worst += (await self._pricing(request, longest_reply)).tokens

    def __str__(self) -> str:
        inputs, cost = f"about {self._input:,} input tokens", self._worst.cost
        if not self._is_bounded:
            return f"{inputs}. Nothing limits the replies, so give --max-tokens to see the cost"
        outputs = f"the replies use all of {self._worst.output:,} output tokens (see --max-tokens)"
        if cost is None:
            return f"{inputs}, at an unknown price; at worst {outputs}"
        cost /= 2 if self._batch else 1
        turns = " for the first turn of each row" if self._asks_again else ""
        cap = self._budget and f". --budget stops the job at {dollars(self._budget)}"
        return f"{inputs}, and at most {dollars(cost)}{turns}, if {outputs}{cap or ''}"
