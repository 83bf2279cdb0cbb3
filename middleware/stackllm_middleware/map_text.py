"""A helper for layers that rewrite the model's text, in its events and its response alike."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stackllm import (
    Event,
    Handler,
    Message,
    ProviderError,
    Request,
    Response,
    Schema,
    Sink,
    StackLLMError,
    StructuredOutputError,
    TextDelta,
)

from .structured_output import parse_output

Rewrite = Callable[[str], str]


async def map_text(
    request: Request, call_next: Handler, rewrite: Rewrite, *, boundaries: str = "\n"
) -> Response:
    """Call `call_next`, and pass all visible text through `rewrite` on its way out.

    A delta can end in the middle of whatever `rewrite` looks for, so text is held back until one of
    the characters in `boundaries`, and `rewrite` gets the same segments whether or not the call is
    streamed. Thinking and tool calls are left alone. If the text changes, `raw` is emptied, and
    `parsed` is made anew.
    """
    segment = re.compile(f"[^{re.escape(boundaries)}]+") if boundaries else re.compile(r"(?s).+")

    def by_segment(text: str) -> str:
        return segment.sub(lambda match: rewrite(match[0]), text)

    held = _HeldText(request.on_event, by_segment, boundaries) if request.on_event else None
    try:
        response = await call_next(request.replace(on_event=held))
    except StackLLMError as error:
        _rewrite_error(error, by_segment)
        raise
    if held:
        await held.flush()
    mapped = _rewritten(response, by_segment)
    if (
        mapped.parsed is not response.parsed
        and request.response_schema
        and response.output_strategy
    ):
        schema = Schema(request.response_schema, limits=request.provider.limits)
        return parse_output(schema, response.output_strategy, mapped)
    return mapped


class _HeldText:
    def __init__(self, sink: Sink, rewrite: Rewrite, boundaries: str) -> None:
        self._sink, self._rewrite, self._boundaries = sink, rewrite, boundaries
        self._pieces: list[str] = []
        self._index = 0

    async def __call__(self, event: Event) -> None:
        if event.type != "text_delta":
            if event.type != "thinking_delta":  # which some servers interleave with the text
                await self.flush()
            if event.type == "turn_end" or event.type == "turn_discarded":
                event = replace(event, response=_rewritten(event.response, self._rewrite))
            if event.type == "turn_discarded":
                event = replace(event, reason=self._rewrite(event.reason))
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
    message = _rewritten_turn(response.message, rewrite)
    outdated: dict[str, Any] = {} if message == response.message else {"raw": {}, "parsed": None}
    earlier = [_rewritten_turn(turn, rewrite) for turn in response.earlier_messages]
    return response.replace(message=message, earlier_messages=earlier, **outdated)


def _rewritten_turn(message: Message, rewrite: Rewrite) -> Message:
    if message.role != "assistant":
        return message
    blocks = [b.replace(text=rewrite(b.text)) if b.type == "text" else b for b in message.blocks]
    return message.replace(content=blocks)


def _rewrite_error(error: StackLLMError, rewrite: Rewrite) -> None:
    error.new_messages = tuple(_rewritten_turn(turn, rewrite) for turn in error.new_messages)
    if error.response is not None:
        error.response = _rewritten(error.response, rewrite)
        if isinstance(error, ProviderError) and not error.response.raw:
            error.raw = None
    if isinstance(error, StructuredOutputError):  # its message, and its cause's, quote the answer
        error.output_content, error.error_message = (
            error.response.text,
            rewrite(error.error_message),
        )
        error.args, error.__cause__, error.__context__ = (rewrite(str(error)),), None, None
