"""What the formats' readers share. A reader turns a vendor's message into our plain dicts."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from .._records.errors import InvalidRequestError
from .._records.media import DocumentBlock, ImageBlock
from .._records.media_types import as_base64, kind_of, sniff_base64
from .._records.messages import Message, parse_message
from .._records.record import CacheHint, plain
from .._util.json import Json, loads

Reader = Callable[[Mapping[str, Any]], Iterable[Mapping[str, Any]]]
MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError, InvalidRequestError)
"""A reader may index its input freely. These are what malformed input then causes."""


def unreadable(where: str, error: Exception) -> InvalidRequestError:
    if isinstance(error, KeyError):
        return InvalidRequestError(f"{where} lacks the field {error}")
    return InvalidRequestError(f"{where} can't be read: {error}")


def read_with(reader: Reader, message: Mapping[str, Any], where: str) -> list[Message]:
    try:
        translated = list(reader(message))
    except MALFORMED as error:
        raise unreadable(where, error) from None
    return [parse_message(each, where) for each in translated]


def others(wire: Mapping[str, Any], known: Collection[str]) -> Json:
    """The fields that we don't model. SDKs write None for one that is absent."""
    return {k: v for k, v in wire.items() if k not in known and v is not None}


def cache_hint(wire: Mapping[str, Any]) -> CacheHint:
    control = wire.get("cache_control")
    return (control.get("ttl") or True) if control else False


def parts_of(message: Mapping[str, Any], key: str = "content") -> list[Any]:
    """The items of a message's content, if that is a list."""
    content = message.get(key)
    return [plain(part) for part in content] if isinstance(content, list | tuple) else []


def opaque(data: Mapping[str, Any], wire_format: str) -> Json:
    return {"type": "opaque", "data": dict(data), "wire_format": wire_format}


def function_tool(wire: Mapping[str, Any], schema_key: str, *, keep_others: bool = True) -> Json:
    """A `Tool`'s dict. The vendor's further fields, such as `strict`, become its extras."""
    fields = {"name": "name", "description": "description", "parameters": schema_key}
    tool = {ours: wire[theirs] for ours, theirs in fields.items() if wire.get(theirs) is not None}
    extras = others(wire, ("type", "cache_control", *fields.values())) if keep_others else {}
    return tool | {"extras": extras}


# OpenAI's two formats have the same calls, and nearly the same content parts.


def function_call(call_id: object, function: Mapping[str, Any], extras: Json) -> Json:
    arguments, problem = function.get("arguments") or {}, None
    if isinstance(arguments, str):
        try:
            arguments = loads(arguments.strip() or "{}")
        except ValueError:
            arguments = None
    if not isinstance(arguments, Mapping):
        arguments, problem = None, "its arguments aren't a JSON object"
    return {
        "type": "tool_use",
        "id": call_id,
        "name": function["name"],
        "arguments": arguments,
        "problem": problem,
        "extras": extras,
    }


def openai_content(message: Mapping[str, Any], key: str = "content") -> Any:
    return [openai_part(part) for part in parts_of(message, key)] or message.get(key) or ""


def openai_part(part: Any) -> Any:
    if not isinstance(part, Mapping):
        return part  # a string, or one of our own blocks
    kind, hint = part["type"], cache_hint(part)  # LiteLLM and OpenRouter take Anthropic's hints
    if kind in ("text", "input_text", "output_text", "refusal"):
        text = part["refusal" if kind == "refusal" else "text"]
        return {"type": "text", "text": text, "cache": hint}
    if kind in ("image_url", "input_image") and (image := part.get("image_url")):
        image = {"url": image, "detail": part.get("detail")} if isinstance(image, str) else image
        if image["url"].lower().startswith("data:application/pdf"):  # as LiteLLM takes a PDF
            return DocumentBlock.from_url(image["url"], cache=hint)
        return ImageBlock.from_url(image["url"], detail=image.get("detail"), cache=hint)
    if kind in ("file", "input_file"):
        file = part.get("file", part)
        if data := file.get("file_data"):
            if isinstance(data, str) and kind_of(sniff_base64(as_base64(data)[0])) == "image":
                return ImageBlock.from_bytes(data, cache=hint)
            return DocumentBlock.from_bytes(data, title=file.get("filename"), cache=hint)
        if file.get("file_url"):
            return DocumentBlock.from_url(file["file_url"], cache=hint)
    return opaque(part, "responses" if kind in ("input_image", "input_file") else "openai")
