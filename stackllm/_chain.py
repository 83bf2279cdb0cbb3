"""The chain: a request travels inward through layers to its provider, and a response travels back.

A layer is any async callable of this shape:

    async def audit(request: Request, call_next: Handler) -> Response:
        response = await call_next(request)
        log.info("%s used %s", request.provider.model, response.tokens)
        return response

It may change the request with `replace()`, call `call_next` any number of times, or answer by
itself. A streamed call is the same call with `request.on_event` set, so a layer is written once.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from ._records.request import Request
from ._records.response import Response

Handler = Callable[[Request], Awaitable[Response]]
Layer = Callable[[Request, Handler], Awaitable[Response]]


@dataclass(frozen=True, slots=True)
class Link:
    """A layer and the rest of the chain. It is the `call_next` of the layer before it."""

    layer: Layer
    call_next: Handler

    async def __call__(self, request: Request) -> Response:
        response = await self.layer(request, self.call_next)
        if not isinstance(response, Response):
            raise TypeError(
                f"layer {name_of(self.layer)} returned {type(response).__name__}, not a Response; "
                "end it with `return await call_next(request)` or return the response it got"
            )
        return response


def compose(layers: Sequence[Layer]) -> Handler:
    """Fold layers, outermost first, into one handler that ends at the request's provider."""
    handler: Handler = _send
    for layer in reversed(layers):
        handler = Link(layer, handler)
    return handler


def name_of(layer: object) -> str:
    return getattr(layer, "__name__", type(layer).__name__)


def _send(request: Request) -> Awaitable[Response]:
    # Read from the request, not bound at construction, so that any layer can reroute a call.
    return request.provider(request)
