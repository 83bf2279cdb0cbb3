"""A turn in Anthropic's Messages format, as our messages' plain dicts."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..._records.record import plain
from ..._util.json import Json
from .._fields import cache_hint, opaque, others, parts_of

_OWN_FIELDS = {"cache_control", "input", "thinking", "tool_use_id", "citations", "context"}
_OWN_FIELDS |= {"parsed_output"}
_OWN_TYPES = {"search_result", "container_upload", "compaction", "tool_reference", "tool_result"}


def matches(message: Mapping[str, Any]) -> bool:
    """Whether a message has something that only this format has."""
    is_reply = "usage" in message
    return is_reply or any(isinstance(b, Mapping) and _is_own(b) for b in parts_of(message))


def _is_own(block: Mapping[str, Any]) -> bool:
    kind, source = block.get("type"), block.get("source")
    if isinstance(source, Mapping) and source.get("type") not in ("url", "inline"):
        return "text" not in source and "service" not in source  # fields that only ours have
    if kind == "document" and isinstance(block.get("citations"), bool):
        return False  # ours has a flag where Anthropic's has an object
    return str(kind) in _OWN_TYPES or not _OWN_FIELDS.isdisjoint(block)


def read(message: Mapping[str, Any], origin: str | None = "anthropic") -> Iterator[Json]:
    """Each `tool_result` becomes a tool message, and the rest of its turn a user message."""
    role, content, blocks = message["role"], message["content"], parts_of(message)
    if message.get("tool_calls"):
        raise ValueError("it has tool_calls, which are in OpenAI's format and not Anthropic's")
    if role == "assistant":
        content = [_assistant_block(block) for block in blocks] or content
        yield {"role": role, "content": content, "origin": origin}
    elif role == "system":
        for block in blocks or [{"text": content}]:
            yield {"role": role, "content": block["text"], "cache": cache_hint(block)}
    elif role != "user":
        raise ValueError(f"its role is {role!r}")
    elif not blocks:
        yield {"role": role, "content": content}
    else:
        yield from (_result(block) for block in blocks if _is_result(block))
        if rest := [_user_block(block) for block in blocks if not _is_result(block)]:
            yield {"role": role, "content": rest}


def _is_result(block: Any) -> bool:
    return isinstance(block, Mapping) and block["type"] == "tool_result"


def _assistant_block(block: Any) -> Any:
    if not isinstance(block, Mapping):
        return block  # a string, or one of our own blocks
    match block["type"]:
        case "text":
            return _text(block)
        case "tool_use":
            fields = {"id": block["id"], "name": block["name"], "arguments": block["input"]}
            return _with_rest(block, fields, "id", "name", "input")
        case "thinking":
            fields = {"text": block.get("thinking") or "", "signature": block.get("signature")}
            extras = others(block, ("type", "thinking", "signature"))
            return {"type": "thinking", **fields, "extras": extras}
        case "redacted_thinking":
            extras = others(block, ("type", "data"))
            return {"type": "redacted_thinking", "data": block["data"], "extras": extras}
    return opaque(block, "anthropic")


def _result(block: Mapping[str, Any]) -> Json:
    return {
        "role": "tool",
        "tool_call_id": block["tool_use_id"],
        "content": [_user_block(part) for part in parts_of(block)] or block.get("content") or "",
        "is_error": block.get("is_error") or False,
        "cache": cache_hint(block),
        "extras": others(block, ("type", "tool_use_id", "content", "is_error", "cache_control")),
    }


def _user_block(block: Any) -> Any:
    if not isinstance(block, Mapping):
        return block
    if block["type"] == "text":
        return _text(block)
    if block["type"] not in ("image", "document"):
        return opaque(block, "anthropic")
    given = plain(block["source"])
    source, media_type = _source(given), given.get("media_type")
    if source and block["type"] == "image":
        return _with_rest(block, {"source": source, "media_type": media_type}, "source")
    if source:
        cited = (block.get("citations") or {}).get("enabled", False)
        fields = {"source": source, "title": block.get("title"), "citations": cited}
        typed = {"media_type": media_type} if source["type"] == "inline" else {}
        return _with_rest(block, fields | typed, *fields)
    return opaque(block, "anthropic")


def _text(block: Mapping[str, Any]) -> Json:
    # The SDK's parse() adds parsed_output, which the service refuses.
    return _with_rest(block, {"text": block["text"]}, "text", "parsed_output")


def _with_rest(block: Mapping[str, Any], fields: Json, *read: str) -> Json:
    extras = others(block, ("type", "cache_control", *read))
    return {"type": block["type"], **fields, "cache": cache_hint(block), "extras": extras}


def _source(source: Json) -> Json | None:
    match source["type"]:
        case "url":
            return {"type": "url", "url": source["url"]}
        case "base64":
            return {"type": "inline", "base64_data": source["data"]}
        case "text":
            return {"type": "text", "text": source["data"]}
        case "file":
            return {"type": "file", "id": source["file_id"], "service": "anthropic"}
    return None  # such as a document that is made of blocks
