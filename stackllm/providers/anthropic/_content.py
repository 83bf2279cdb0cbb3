"""Our messages as the Messages API's turns and blocks."""

from collections.abc import Callable, Sequence
from typing import Any

from ..._blocks import TextBlock, ThinkingBlock, ToolCall
from ..._json import Json
from ..._media import PDF, DocumentBlock, InlineSource, TextSource, UrlSource
from ..._messages import AssistantBlock, Message, ToolMessage, UserBlock
from ..._record import CacheHint
from .._extras import merge_extras

_UNCACHEABLE = ("thinking", "redacted_thinking")


def encode_system(messages: Sequence[Message]) -> str | list[Json]:
    system = [message for message in messages if message.role == "system"]
    if any(message.cache for message in system):  # only a block can carry a hint
        return [with_cache({"type": "text", "text": m.content}, m.cache) for m in system]
    return "\n\n".join([message.content for message in system])


def encode_turns(messages: Sequence[Message], *, hosted: bool) -> list[Json]:
    turns: list[Json] = []
    results: list[Json] | None = None
    for message in messages:
        if message.role == "tool":  # a run of them is one user turn
            if results is None:
                turns.append({"role": "user", "content": (results := [])})
            results.append(_result(message))
        elif message.role != "system":
            results = None
            if content := _content(
                message, hosted
            ):  # the service sends empty turns, but takes none
                turns.append({"role": message.role, "content": content})
    return turns


def cache_control(hint: CacheHint) -> Json:
    return {"type": "ephemeral"} if hint is True else {"type": "ephemeral", "ttl": hint}


def with_cache(wire: Json, hint: CacheHint) -> Json:
    return {**wire, "cache_control": cache_control(hint)} if hint else wire


def _content(message: Message, hosted: bool) -> str | list[Json]:
    if isinstance(message.content, str) and not message.cache:
        return "" if message.content.isspace() else message.content
    # Anthropic refuses unsigned thinking, such as a cut-off turn's. Compatible servers sign none.
    unsigned = not hosted and message.role == "assistant" and message.origin is not None
    blocks = _blocks(message.blocks, unsigned)
    if message.cache:
        cacheable = [i for i, block in enumerate(blocks) if block.get("type") not in _UNCACHEABLE]
        for index in cacheable[-1:]:
            blocks[index] = with_cache(blocks[index], message.cache)
    return blocks


def _result(message: ToolMessage) -> Json:
    content = message.content if isinstance(message.content, str) else _blocks(message.content)
    wire: Json = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": content}
    if message.is_error:
        wire["is_error"] = True
        wire["content"] = content or "Error"  # an error with no content is refused
    if message.extras:
        merge_extras(wire, message.extras, "a tool message's extras")
    return with_cache(wire, message.cache)


def _blocks(blocks: Sequence[UserBlock | AssistantBlock], unsigned: bool = False) -> list[Json]:
    encoded = []
    for block in blocks:
        if block.type == "opaque":
            if block.wire_format in (None, "anthropic"):
                encoded.append(block.data)
            continue
        if block.type == "text" and not block.text.strip():
            continue
        if block.type == "thinking" and not (block.signature or unsigned):
            continue
        wire = _ENCODERS[block.type](block)
        if block.extras:
            merge_extras(wire, block.extras, f"a {block.type} block's extras")
        if block.type != "thinking" and block.type != "redacted_thinking" and block.cache:
            wire = with_cache(wire, block.cache)
        encoded.append(wire)
    return encoded


def _text(block: TextBlock) -> Json:
    return {"type": "text", "text": block.text}


def _call(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments or {}}


def _thinking(block: ThinkingBlock) -> Json:
    signed = {} if block.signature is None else {"signature": block.signature}
    return {"type": "thinking", "thinking": block.text, **signed}


def _document(block: DocumentBlock) -> Json:
    wire: Json = {"type": "document", "source": _source(block.source, PDF)}
    if block.title:
        wire["title"] = block.title
    if block.citations:
        wire["citations"] = {"enabled": True}
    return wire


def _source(source: UrlSource | InlineSource | TextSource, media_type: str | None) -> Json:
    if source.type == "url":
        return {"type": "url", "url": source.url}
    if source.type == "text":
        return {"type": "text", "media_type": "text/plain", "data": source.text}
    return {"type": "base64", "media_type": media_type, "data": source.base64_data}


_ENCODERS: dict[str, Callable[[Any], Json]] = {
    "text": _text,
    "tool_use": _call,
    "thinking": _thinking,
    "redacted_thinking": lambda block: {"type": "redacted_thinking", "data": block.data},
    "image": lambda block: {"type": "image", "source": _source(block.source, block.media_type)},
    "document": _document,
}
