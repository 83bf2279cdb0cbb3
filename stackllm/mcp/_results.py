"""Turning an MCP tool's result into blocks."""

from typing import Any

from mcp import types
from pydantic_core import from_json, to_json

from .._records.blocks import TextBlock
from .._records.errors import ToolError
from .._records.media import PDF, DocumentBlock, ImageBlock, InlineSource
from ..providers import Capabilities

Block = TextBlock | ImageBlock | DocumentBlock

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def content_of(result: types.CallToolResult, takes: Capabilities) -> str | list[Block]:
    """The result as text or blocks. For `isError` it raises `ToolError`, with the server's text."""
    parts = [_part(item, takes) for item in result.content]
    if (value := result.structured_content) is not None:
        # The SDK wraps any value that isn't an object, and repeats it as text for older clients.
        value = value["result"] if isinstance(value, dict) and list(value) == ["result"] else value
        copies = [result.structured_content, value, *(value if isinstance(value, list) else ())]
        parts = [part for part in parts if not (isinstance(part, str) and _is_among(part, copies))]
        parts.append(value if isinstance(value, str) else to_json(value).decode())
    texts = [part for part in parts if isinstance(part, str)]
    if result.is_error:
        raise ToolError("\n".join(texts) or "The tool failed, and gave no reason.")
    if len(texts) == len(parts):
        return "\n".join(texts)
    return [TextBlock(text=part) if isinstance(part, str) else part for part in parts]


def _part(item: types.ContentBlock, takes: Capabilities) -> str | Block:
    if isinstance(item, types.TextContent):
        return item.text
    if isinstance(item, types.ImageContent | types.AudioContent):
        return _media(item.data, item.mime_type, takes)
    if isinstance(item, types.ResourceLink):
        return " ".join(filter(None, [f"[resource {item.name}: {item.uri}]", item.description]))
    if isinstance(item.resource, types.TextResourceContents):
        return item.resource.text
    return _media(item.resource.blob, item.resource.mime_type, takes)


def _media(data: str, media_type: str | None, takes: Capabilities) -> str | Block:
    """A block, or a note in place of media that the model can't take and the service refuses."""
    if data and media_type in _IMAGE_TYPES and takes.images:
        return ImageBlock(source=InlineSource(base64_data=data), media_type=media_type)
    if data and media_type == PDF and takes.documents:
        return DocumentBlock(source=InlineSource(base64_data=data))
    return f"[{media_type or 'binary'} content, which can't be shown to this model]"


def _is_among(text: str, values: list[Any]) -> bool:
    try:
        return text in values or from_json(text) in values
    except ValueError:
        return False
