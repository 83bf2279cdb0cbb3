from dataclasses import dataclass

from stackllm import Handler, InvalidRequestError, Request, Response, Tap, keep_progress


@dataclass(frozen=True)
class WireMapping:
    """Encodes the request into `request.wire`, in the provider's own format.

    It sits outside `Cache` and `Retry`, so that they, and your layers in the `wire` slot, work on
    the exact bytes, and a call is encoded once however many attempts it takes.

    Some models bind their thinking to the tools, the system prompt and the earlier turns, and only
    the service can tell that those have changed. If it refuses the thinking, which costs nothing,
    the request is encoded as `edited` and sent once more.
    """

    place = "WireMapping"

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        if request.wire is not None:
            return await call_next(request)
        if request.state.edited and not request.edited:
            request = request.replace(edited=True)
        wire = request.provider.encode(request)
        if request.edited or len(request.messages) == 1:
            return await call_next(request.replace(wire=wire))
        sink = Tap(request.on_event)
        try:
            return await call_next(sink.on(request).replace(wire=wire))
        except InvalidRequestError as error:
            if sink.emitted or error.status is None or "thinking" not in str(error):
                raise
            request = request.replace(edited=True)
            if (edited := request.provider.encode(request)).body == wire.body:
                raise
            spent = error.total_tokens  # by attempts that failed before the refusal
        request.state.edited = True
        request.observer.note("stale_thinking")
        try:
            response = await call_next(request.replace(wire=edited))
        except BaseException as error:
            keep_progress(error, tokens=spent)
            raise
        return response.replace(earlier_tokens=spent + response.earlier_tokens)
