"""Keeping a row's finished tool turns in the checkpoint, so that no tool runs twice."""

from collections.abc import Callable, Sequence

from .._chain import Handler, Layer, compose
from .._records.messages import Message
from .._records.progress import keep_progress
from .._records.request import Request
from .._records.response import Response


def resuming(
    layers: Sequence[Layer], turns: Sequence[Message], save: Callable[[Sequence[Message]], None]
) -> Handler:
    """A chain whose outermost `ToolLoop` goes on from `turns`, and has `save` called with more."""
    start = 0

    async def around_the_loop(request: Request, call_next: Handler) -> Response:
        nonlocal start
        start = len(request.messages)
        if turns:  # the approvals were for a turn that has since been answered
            # As in the loop, a forced tool_choice ends with the first call.
            choice = request.tool_choice if request.tool_choice in ("auto", "none") else None
            history = (*request.messages, *turns)
            request = request.replace(messages=history, approvals=None, tool_choice=choice)
        try:
            response = await call_next(request)
        except BaseException as error:
            keep_progress(error, turns)
            # A tool may have finished since the last model turn began.
            if isinstance(done := getattr(error, "new_messages", ()), tuple):
                keep(done)
            raise
        return response.replace(earlier_messages=(*turns, *response.earlier_messages))

    async def before_each_turn(request: Request, call_next: Handler) -> Response:
        keep(request.messages[start:])
        return await call_next(request)

    def keep(messages: Sequence[Message]) -> None:
        if len(messages) > len(turns):
            save(messages)

    at = next(n for n, layer in enumerate(layers) if getattr(layer, "place", None) == "ToolLoop")
    return compose([*layers[:at], around_the_loop, layers[at], before_each_turn, *layers[at + 1 :]])
