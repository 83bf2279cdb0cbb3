"""What the formats' readers share. A reader turns a vendor's message into our plain dicts."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from .._records.blocks import OpaqueBlock
from .._records.errors import InvalidRequestError
from .._records.media import (
    AudioBlock,
    DocumentBlock,
    FileSource,
    ImageBlock,
    InlineSource,
    MediaBlock,
    VideoBlock,
    block_class,
)
from .._records.media_types import HEAD_BYTES, PCM, file_type, kind_of, read_data, type_by_name
from .._records.messages import Message, UserMessage, parse_message
from .._records.record import CacheHint, plain
from .._util.json import Json, loads

Reader = Callable[[Mapping[str, Any]], Iterable[Mapping[str, Any]]]
MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError, InvalidRequestError)
"""A reader may index its input freely. These are what malformed input then causes."""


OURS = "stackllm"
"""Marks the reasoning that we write without a service's signature. It is left out when read."""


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


def read_leniently(
    reader: Reader, turn: Json, where: str, wire_format: str, key: str = "content"
) -> list[Message]:
    """`read_with` for a gateway, where the service judges: a part that we refuse is kept opaque."""
    try:
        return read_with(reader, turn, where)
    except InvalidRequestError:
        if not isinstance(parts := turn.get(key), list):
            raise

    def kept(part: Any, wrap: Callable[[Any], Any]) -> Any:
        if isinstance(part, dict) and part.get("type") == "tool_result":
            if isinstance(inner := part.get("content"), list):
                bare = part | {"content": None}
                blocks = [kept(each, lambda block: bare | {"content": [block]}) for each in inner]
                return part | {"content": blocks}
        elif isinstance(part, dict) and not str(part.get("type", "text")).endswith(("text", "use")):
            try:
                read_with(reader, turn | {key: [wrap(part)]}, where)
            except InvalidRequestError:
                return OpaqueBlock(data=part, wire_format=wire_format)
        return part

    parts = [kept(part, lambda same: same) for part in parts]
    if turn.get("role") in ("system", "developer"):  # ours holds only text
        texts = [part for part in parts if not isinstance(part, OpaqueBlock)]
        rest = [part for part in parts if isinstance(part, OpaqueBlock)]
        first = read_with(reader, turn | {key: texts}, where) if texts else []
        return [*first, UserMessage(content=rest)]
    return read_with(reader, turn | {key: parts}, where)


def value_at(body: Json, path: str) -> Any:
    """The value at a dotted path, or None."""
    first, _, rest = path.partition(".")
    value = body.get(first)
    return (value_at(value, rest) if isinstance(value, dict) else None) if rest else value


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

_OPENAI_ERRORS = {
    401: ("invalid_request_error", "invalid_api_key"),
    402: ("insufficient_quota", "insufficient_quota"),
    404: ("invalid_request_error", "model_not_found"),
    429: ("rate_limit_error", "rate_limit_exceeded"),
}
OPENAI_HINTS = frozenset(
    {"metadata", "user", "safety_identifier", "store", "service_tier", "parallel_tool_calls"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "reasoning", "top_k"}
)


class Declared(NamedTuple):
    """A tool that is in a namespace, or that takes free text. Other formats get a function."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def function_name(self) -> str:
        name = f"{self.namespace.rstrip('_')}__{self.name}" if self.namespace else self.name
        if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name):
            return name
        digest = hashlib.sha256(ascii(name).encode()).hexdigest()[:8]
        return f"_{re.sub(r'[^A-Za-z0-9_-]', '_', name)[-54:]}_{digest}"


def custom_tool(custom: Mapping[str, Any]) -> Json:
    """A `Tool`'s dict for a tool that takes free text, which becomes the argument `input`."""
    form, about = custom.get("format") or {}, "The tool's whole input, as plain text."
    if definition := (grammar := form.get("grammar") or form).get("definition"):
        about += f" It must follow this {grammar.get('syntax')} grammar:\n{definition}"
    argument = {"input": {"type": "string", "description": about}}
    return {
        "name": custom["name"],
        "description": custom.get("description") or "",
        "parameters": {"type": "object", "properties": argument, "required": ["input"]},
    }


def custom_input(arguments: str) -> str:
    """The free text in the JSON arguments of a call to a `custom_tool`."""
    try:
        text = loads(arguments)["input"]
    except (ValueError, KeyError, TypeError):
        return arguments  # the caller judges it
    return text if isinstance(text, str) else arguments


def openai_error(status: int, message: str, overflow: str) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    kind, code = _OPENAI_ERRORS.get(status, (kind, None))
    code = "context_length_exceeded" if message.startswith(overflow) else code
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def openai_models(names: Iterable[str]) -> Json:
    fields = {"object": "model", "created": 0, "owned_by": "stackllm"}
    return {"object": "list", "data": [{"id": name, **fields} for name in names]}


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
    block = None
    if kind in ("file", "input_file", "input_image"):
        block = _openai_file(part.get("file", part), is_image=kind == "input_image")
    elif kind == "input_audio" and part.keys() <= {"type", kind, "cache_control"}:
        data, named = part[kind]["data"], part[kind].get("format")
        label = PCM if named == "pcm16" else type_by_name(f"audio.{named}") or f"audio/{named}"
        block = AudioBlock(source=InlineSource(base64_data=data), media_type=label)
    elif kind in ("audio_url", "video_url") and list(part[kind]) == ["url"]:
        block = (AudioBlock if kind == "audio_url" else VideoBlock).from_url(part[kind]["url"])
    if block is None:
        return opaque(part, "responses" if kind in ("input_image", "input_file") else "openai")
    return block.replace(cache=hint) if hint else block


def _openai_file(file: Mapping[str, Any], *, is_image: bool) -> MediaBlock | None:
    """None for an id with further fields, which only the caller's own format can keep."""
    data, name = file.get("file_data"), file.get("filename")
    is_link = isinstance(data, str) and data.startswith(("http://", "https://"))  # OpenRouter's
    if url := data if is_link else file.get("file_url"):
        return DocumentBlock.from_url(url, title=name if is_link else None)
    if data:
        content, label = read_data(data)
        found = file_type(content[:HEAD_BYTES], label or type_by_name(name or ""))
        if kind_of(found) != "document":  # as LiteLLM takes any medium
            return block_class(found).from_bytes(content, found)
        return DocumentBlock.from_bytes(content, label or found, title=name)
    if others(file, ("type", "detail") if is_image else ("type",)).keys() != {"file_id"}:
        return None
    source = FileSource(id=file["file_id"], service="openai")
    return (
        ImageBlock(source=source, detail=file.get("detail"))
        if is_image
        else DocumentBlock(source=source)
    )
