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

from ._records.request import Request
from ._records.response import Response

Handler = Callable[[Request], Awaitable[Response]]
Layer = Callable[[Request, Handler], Awaitable[Response]]


def compose(layers: Sequence[Layer]) -> Handler:
    """Fold layers, outermost first, into one handler that ends at the request's provider."""
    handler: Handler = _send
    for layer in reversed(layers):
        handler = _wrap(layer, handler)
    return handler


def name_of(layer: object) -> str:
    return getattr(layer, "__name__", type(layer).__name__)


def _send(request: Request) -> Awaitable[Response]:
    # Read from the request, not bound at construction, so that any layer can reroute a call.
    return request.provider(request)


def _wrap(layer: Layer, call_next: Handler) -> Handler:
    async def handler(request: Request) -> Response:
        response = await layer(request, call_next)
        if not isinstance(response, Response):
            raise TypeError(
                f"layer {name_of(layer)} returned {type(response).__name__}, not a Response; "
                "end it with `return await call_next(request)` or return the response it got"
            )
        return response

    return handler
