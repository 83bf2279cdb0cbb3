"""A history in the Messages format, as our messages."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from ..._records.blocks import OpaqueBlock, TextBlock
from ..._records.errors import InvalidRequestError
from ..._records.media import PDF, DocumentBlock, ImageBlock
from ..._records.messages import (
    AssistantBlock,
    AssistantMessage,
    Message,
    SystemMessage,
    ToolMessage,
    UserBlock,
    UserMessage,
)
from ..._records.record import CacheHint
from ..._util.json import Json
from .._mapping.reading import unknown_fields
from ._response import decode_block, decode_call

_Content = str | Sequence[Mapping[str, Any]]
_DOCUMENT_TYPES = {"url": None, "inline": PDF, "text": "text/plain"}


def messages_from_anthropic(
    messages: Iterable[Mapping[str, Any] | BaseModel],
    system: _Content | None = None,
    *,
    origin: str | None = "anthropic",
) -> list[Message]:
    """Translate the `messages` and `system` of a Messages request.

    Each `tool_result` becomes a tool message, and the rest of its turn a user message after them.
    `origin` marks the assistant turns, so that their thinking goes to no other provider.
    """
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise InvalidRequestError(f"messages must be a list, not {type(messages).__name__}")
    turns: list[tuple[str, Any]] = (
        [("system", {"role": "system", "content": system})] if system else []
    )
    result: list[Message] = []
    for where, turn in [*turns, *((f"messages[{i}]", m) for i, m in enumerate(messages))]:
        try:
            wire = _plain(turn)
            result += _messages(wire["role"], wire["content"], origin)
        except KeyError as error:
            raise InvalidRequestError(f"{where} lacks the field {error}") from None
        except (TypeError, ValueError, AttributeError, InvalidRequestError) as error:
            raise InvalidRequestError(f"{where} isn't in the Messages format: {error}") from None
    return result


def _plain(value: Any) -> Any:
    """A history that was built with the vendor's SDK holds that SDK's models among its dicts."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return value


def _messages(role: Any, content: Any, origin: str | None) -> Iterator[Message]:
    plain = isinstance(content, str)
    content = content if plain else [_plain(block) for block in content]
    if role == "assistant":
        blocks = content if plain else [_assistant_block(block) for block in content]
        yield AssistantMessage(content=blocks, origin=origin)
    elif role == "system":
        for block in [{"text": content}] if plain else content:
            yield SystemMessage(content=block["text"], cache=_split_hint(block)[1])
    elif role != "user":
        raise ValueError(f"its role is {role!r}")
    elif plain or not content:
        yield UserMessage(content=content)
    else:
        yield from (_result(block) for block in content if block["type"] == "tool_result")
        if rest := [_user_block(block) for block in content if block["type"] != "tool_result"]:
            yield UserMessage(content=rest)


def _split_hint(block: Mapping[str, Any]) -> tuple[Json, CacheHint]:
    wire = dict(block)
    control = wire.pop("cache_control", None)
    return wire, control.get("ttl", True) if control else False


def _assistant_block(block: Mapping[str, Any]) -> AssistantBlock:
    if block["type"] not in ("text", "tool_use"):
        return decode_block(dict(block))
    wire, hint = _split_hint(block)
    if wire["type"] == "text":
        return decode_block(wire).replace(cache=hint)
    return decode_call(wire, id=wire["id"], arguments=wire["input"], cache=hint)


def _result(block: Mapping[str, Any]) -> ToolMessage:
    wire, hint = _split_hint(block)
    content = wire.get("content") or ""
    return ToolMessage(
        tool_call_id=wire["tool_use_id"],
        content=content if isinstance(content, str) else [_user_block(b) for b in content],
        is_error=wire.get("is_error") or False,
        cache=hint,
        extras=unknown_fields(wire, ("type", "tool_use_id", "content", "is_error")),
    )


def _user_block(block: Mapping[str, Any]) -> UserBlock:
    wire, hint = _split_hint(block)
    if wire["type"] == "text":
        return TextBlock(
            text=wire["text"], cache=hint, extras=unknown_fields(wire, ("type", "text"))
        )
    source = _source(wire["source"]) if wire["type"] in ("image", "document") else None
    if source and wire["type"] == "image":
        return ImageBlock(
            source=source,
            media_type=wire["source"].get("media_type"),
            cache=hint,
            extras=unknown_fields(wire, ("type", "source")),
        )
    if source and wire["source"].get("media_type") == _DOCUMENT_TYPES[source["type"]]:
        return DocumentBlock(
            source=source,
            title=wire.get("title"),
            citations=(wire.get("citations") or {}).get("enabled", False),
            cache=hint,
            extras=unknown_fields(wire, ("type", "source", "title", "citations")),
        )
    return OpaqueBlock(data=dict(block), wire_format="anthropic")


def _source(source: Json) -> Any:
    match source["type"]:
        case "url":
            return {"type": "url", "url": source["url"]}
        case "base64":
            return {"type": "inline", "base64_data": source["data"]}
        case "text":
            return {"type": "text", "text": source["data"]}
    return None  # such as an uploaded file's id
