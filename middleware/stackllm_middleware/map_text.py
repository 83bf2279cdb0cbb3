"""A helper for layers that rewrite the model's text, in its events and its response alike."""

import asyncio
import contextlib
import inspect
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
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
    Tokens,
    keep_progress,
)

from ._shared.partial_result import progress_of
from .structured_output import parse_output

Rewrite = Callable[[str], str | Awaitable[str]]
_TextRewriter = Callable[[str], Awaitable[str]]


async def map_text(
    request: Request, call_next: Handler, rewrite: Rewrite, *, boundaries: str = "\n"
) -> Response:
    """Call `call_next`, and pass all visible text through `rewrite` on its way out.

    A delta can end in the middle of whatever `rewrite` looks for, so text is held back until one of
    the characters in `boundaries`, and `rewrite` gets the same segments whether or not the call is
    streamed. Thinking and tool calls are left alone. If the text changes, `raw` is emptied, and
    `parsed` is made anew. An async `rewrite` is awaited once for each distinct segment.
    """
    by_segment = _by_segment(rewrite, boundaries)
    held = _HeldText(request.on_event, by_segment, boundaries) if request.on_event else None
    try:
        response = await call_next(request.replace(on_event=held))
    except (Exception, asyncio.CancelledError) as error:  # any of them may hold finished turns
        with _keeping_tool_turns(*progress_of(error)):
            await _rewrite_error(error, by_segment)
        raise
    # Unless a loop has handled the last turn's calls, that turn isn't finished.
    is_handled = response.tool_results or response.deferred
    finished = response.new_messages if is_handled else response.earlier_messages
    with _keeping_tool_turns(finished, response.total_tokens):
        if held:
            await held.flush()
        mapped = await _rewritten(response, by_segment)
    if (
        mapped.parsed is not response.parsed
        and request.response_schema
        and response.output_strategy
    ):
        schema = Schema(request.response_schema, limits=request.provider.limits)
        return parse_output(schema, response.output_strategy, mapped)
    return mapped


@contextlib.contextmanager
def _keeping_tool_turns(turns: Sequence[Message], tokens: Tokens) -> Iterator[None]:
    """If rewriting fails, put the tool calls and results on its exception, without any text.

    The caller must learn which tools have run, but must not get text that wasn't rewritten.
    """
    try:
        yield
    except BaseException as error:
        kept: list[Message] = []
        for turn in turns:
            if turn.role == "tool":
                kept.append(turn)
            elif turn.role == "assistant" and turn.tool_calls:
                kept.append(turn.replace(content=[b for b in turn.blocks if b.type != "text"]))
        keep_progress(error, kept, tokens)
        raise


def _by_segment(rewrite: Rewrite, boundaries: str) -> _TextRewriter:
    """A function that applies `rewrite` to each run of text between boundaries."""
    segment = re.compile(f"([^{re.escape(boundaries)}]+)" if boundaries else r"(?s)(.+)")
    # The same text passes as events and again in the response. A remote service would be paid
    # twice for it, and might answer differently.
    awaited: dict[str, str] = {}

    async def rewrite_segment(text: str) -> str:
        if text in awaited:
            return awaited[text]
        result = rewrite(text)
        if inspect.isawaitable(result):
            result = awaited[text] = await result
        return result

    async def rewrite_text(text: str) -> str:
        pieces = segment.split(text)  # the segments are at the odd positions
        pieces[1::2] = [await rewrite_segment(piece) or "" for piece in pieces[1::2]]
        return "".join(pieces)

    return rewrite_text


class _HeldText:
    """A sink that holds text back until a boundary, and passes it on rewritten."""

    def __init__(self, sink: Sink, rewrite: _TextRewriter, boundaries: str) -> None:
        self._sink, self._rewrite, self._boundaries = sink, rewrite, boundaries
        self._pieces: list[str] = []
        self._index = 0

    async def __call__(self, event: Event) -> None:
        if event.type != "text_delta":
            if event.type != "thinking_delta":  # which some servers interleave with the text
                await self.flush()
            if event.type == "turn_end" or event.type == "turn_discarded":
                event = replace(event, response=await _rewritten(event.response, self._rewrite))
            if event.type == "turn_discarded":
                event = replace(event, reason=await self._rewrite(event.reason))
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
        held, self._pieces = "".join(self._pieces), []
        if text := await self._rewrite(held):
            await self._sink(TextDelta(text, self._index))


async def _rewritten(response: Response, rewrite: _TextRewriter) -> Response:
    message = await _rewritten_turn(response.message, rewrite)
    assert message.role == "assistant"
    outdated: dict[str, Any] = {} if message == response.message else {"raw": {}, "parsed": None}
    earlier = [await _rewritten_turn(turn, rewrite) for turn in response.earlier_messages]
    return response.replace(message=message, earlier_messages=earlier, **outdated)


async def _rewritten_turn(message: Message, rewrite: _TextRewriter) -> Message:
    if message.role != "assistant":
        return message
    blocks = [
        block.replace(text=await rewrite(block.text)) if block.type == "text" else block
        for block in message.blocks
    ]
    return message.replace(content=blocks)


async def _rewrite_error(error: BaseException, rewrite: _TextRewriter) -> None:
    turns = getattr(error, "new_messages", None)
    if turns and isinstance(turns, tuple) and isinstance(turns[0], Message):
        rewritten = [await _rewritten_turn(turn, rewrite) for turn in turns]
        vars(error)["new_messages"] = tuple(rewritten)
    if isinstance(error, StackLLMError) and error.response is not None:
        error.response = await _rewritten(error.response, rewrite)
        if isinstance(error, ProviderError) and not error.response.raw:
            error.raw = None
    if isinstance(error, StructuredOutputError):  # its message, and its cause's, quote the answer
        error.output_content = error.response.text
        error.error_message = await rewrite(error.error_message)
        error.args, error.__cause__, error.__context__ = (await rewrite(str(error)),), None, None
