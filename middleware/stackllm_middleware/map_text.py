"""A helper for layers that rewrite the model's text, in its events and its response alike."""

import re
from collections.abc import Callable

from stackllm import Event, Handler, Request, Response, Sink, StackLLMError, TextDelta

Rewrite = Callable[[str], str]


async def map_text(
    request: Request, call_next: Handler, rewrite: Rewrite, *, boundaries: str = "\n"
) -> Response:
    """Call `call_next`, and pass all visible text through `rewrite` on its way out.

    A delta can end in the middle of whatever `rewrite` looks for, so text is held back until one of
    the characters in `boundaries`, and `rewrite` gets the same segments whether or not the call is
    streamed. Thinking and tool calls are left alone. If the text changes, `raw` is emptied.
    """
    segment = re.compile(f"[^{re.escape(boundaries)}]+") if boundaries else re.compile(r"(?s).+")

    def by_segment(text: str) -> str:
        return segment.sub(lambda match: rewrite(match[0]), text)

    held = _HeldText(request.on_event, by_segment, boundaries) if request.on_event else None
    try:
        response = await call_next(request.replace(on_event=held))
    except StackLLMError as error:
        if error.response is not None:
            error.response = _rewritten(error.response, by_segment)
            if hasattr(error, "raw") and not error.response.raw:
                error.raw = None
        raise
    if held:
        await held.flush()
    return _rewritten(response, by_segment)


class _HeldText:
    def __init__(self, sink: Sink, rewrite: Rewrite, boundaries: str) -> None:
        self._sink, self._rewrite, self._boundaries = sink, rewrite, boundaries
        self._pieces: list[str] = []
        self._index = 0

    async def __call__(self, event: Event) -> None:
        if event.type != "text_delta":
            if event.type != "thinking_delta":  # which some servers interleave with the text
                await self.flush()
            await self._sink(event)
            return
        if event.index != self._index:
            await self.flush()
            self._index = event.index
        cut = max(map(event.text.rfind, self._boundaries), default=-1) + 1
        if cut:
            self._pieces.append(event.text[:cut])
            await self.flush()
        self._pieces.append(event.text[cut:])

    async def flush(self) -> None:
        text, self._pieces = self._rewrite("".join(self._pieces)), []
        if text:
            await self._sink(TextDelta(text, self._index))


def _rewritten(response: Response, rewrite: Rewrite) -> Response:
    blocks = tuple(
        block.replace(text=rewrite(block.text)) if block.type == "text" else block
        for block in response.message.blocks
    )
    if blocks == response.message.blocks:
        return response
    return response.replace(message=response.message.replace(content=blocks), raw={})
