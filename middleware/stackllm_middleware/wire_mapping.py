from dataclasses import dataclass

from stackllm import Handler, Request, Response


@dataclass(frozen=True)
class WireMapping:
    """Encodes the request into `request.wire`, in the provider's own format.

    It sits outside `Cache` and `Retry`, so that they, and your layers in the `wire` slot, work on
    the exact bytes, and a call is encoded once however many attempts it takes.
    """

    place = "WireMapping"

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        if request.wire is None:
            request = request.replace(wire=request.provider.encode(request))
        return await call_next(request)
