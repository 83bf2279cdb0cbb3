"""Images and documents. Their content decides their type, and nothing is fetched or converted."""

import base64
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from .errors import InvalidRequestError
from .media_types import PDF as PDF
from .media_types import (
    Data,
    as_base64,
    is_data_url,
    read_data,
    read_file,
    sniff,
    sniff_base64,
    standard_type,
)
from .record import CacheHint, Record

IMAGE_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".heic": "image/heic",
    ".heif": "image/heif",
}
_TEXT_TYPES = re.compile(
    r"text/.+|application/(?:.*\b(?:json|xml|yaml)|x-ndjson|toml|csv|sql|javascript)"
)


class UrlSource(Record):
    type: Literal["url"] = "url"
    url: str = Field(min_length=1)


class InlineSource(Record):
    type: Literal["inline"] = "inline"
    base64_data: str = Field(min_length=1, repr=False)


class TextSource(Record):
    type: Literal["text"] = "text"
    text: str = Field(min_length=1)


class ImageBlock(Record):
    type: Literal["image"] = "image"
    source: Annotated[UrlSource | InlineSource, Field(discriminator="type")]
    media_type: str | None = None
    detail: Literal["auto", "low", "high", "original"] | None = None
    """The resolution at which the model should read the image. Only OpenAI takes it."""
    cache: CacheHint = False
    extras: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _go_by_content(cls, given: Any) -> Any:
        inline = _inline_data(given)
        if inline is None:
            return given
        data, url_label = inline
        label = given.get("media_type") or url_label
        media_type = sniff_base64(data) or (
            standard_type(label) if isinstance(label, str) else label
        )
        if not media_type:
            raise ValueError("an inline image needs a media_type, such as 'image/png'")
        if media_type in (PDF, "text/html", "application/zip"):
            raise ValueError(
                f"the data is {media_type}, not an image; send a PDF or text as a DocumentBlock"
            )
        return {
            **given,
            "source": {"type": "inline", "base64_data": data},
            "media_type": media_type,
        }

    @classmethod
    def from_url(cls, url: str, **fields: Any) -> Self:
        """An image that the vendor fetches. A `data:` URL becomes an inline image."""
        return cls(source=UrlSource(url=url), **fields)

    @classmethod
    def from_bytes(cls, data: Data, media_type: str | None = None, **fields: Any) -> Self:
        """From bytes, a binary file or base64. `media_type` counts only for an unknown format."""
        content, label = read_data(data)
        return cls(source=_inline(content), media_type=media_type or label, **fields)

    @classmethod
    def from_path(
        cls, path: str | os.PathLike[str], media_type: str | None = None, **fields: Any
    ) -> Self:
        """Read an image file. Its content gives its type, or else `media_type` or its extension."""
        data = read_file(path)
        media_type = sniff(data) or media_type or IMAGE_TYPES.get(Path(path).suffix.lower())
        if media_type is None:
            raise InvalidRequestError(
                f"{path} isn't in a known image format, and doesn't end in "
                f"{', '.join(IMAGE_TYPES)}; convert it, or pass media_type="
            )
        try:
            return cls.from_bytes(data, media_type, **fields)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{path}: {error}") from None


class DocumentBlock(Record):
    """A PDF, inline or by URL, or a plain text."""

    type: Literal["document"] = "document"
    source: Annotated[UrlSource | InlineSource | TextSource, Field(discriminator="type")]
    title: str | None = None
    citations: bool = False
    """Asks the model to cite the document. Anthropic only."""
    cache: CacheHint = False
    extras: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _go_by_content(cls, given: Any) -> Any:
        inline = _inline_data(given)
        if inline is None:
            return given
        data, label = inline
        if (sniff_base64(data) or standard_type(label) or PDF) == PDF:
            return {**given, "source": {"type": "inline", "base64_data": data}}
        try:
            return {
                **given,
                "source": _document_source(read_data(data)[0], label, given.get("title")),
            }
        except InvalidRequestError as error:
            raise ValueError(str(error)) from None

    @classmethod
    def from_url(cls, url: str, **fields: Any) -> Self:
        """A PDF that the vendor fetches. A `data:` URL becomes an inline document."""
        return cls(source=UrlSource(url=url), **fields)

    @classmethod
    def from_text(cls, text: str, **fields: Any) -> Self:
        return cls(source=TextSource(text=text), **fields)

    @classmethod
    def from_bytes(cls, data: Data, media_type: str | None = None, **fields: Any) -> Self:
        """A PDF or UTF-8 text, from bytes, a binary file or base64. Its content says which."""
        content, label = read_data(data)
        source = _document_source(content, media_type or label, fields.get("title"))
        return cls(source=source, **fields)

    @classmethod
    def from_path(
        cls, path: str | os.PathLike[str], media_type: str | None = None, **fields: Any
    ) -> Self:
        """Read a PDF or UTF-8 text, whatever its extension. Its name is the default title."""
        data, file = read_file(path), Path(path)
        fields = {"title": file.name, **fields}
        return cls(source=_document_source(data, media_type, fields["title"]), **fields)


def media_block(item: bytes | os.PathLike[str]) -> ImageBlock | DocumentBlock:
    """The block for bytes or a `Path` that a message's content holds directly."""
    data = item if isinstance(item, bytes) else read_file(item)
    kind = sniff(data) or ""
    if kind.startswith("image/") and kind != "image/svg+xml":
        return ImageBlock.from_bytes(data)
    return DocumentBlock.from_bytes(
        data, title=None if isinstance(item, bytes) else Path(item).name
    )


def _document_source(
    data: bytes, label: str | None, title: str | None
) -> InlineSource | TextSource:
    name, label = title or "the document", standard_type(label)
    kind = sniff(data)
    # Readers allow other bytes before a PDF's header.
    if (kind or label) == PDF or (
        not kind and b"%PDF-" in data[:1024] and b"%%EOF" in data[-1024:]
    ):
        return _inline(data)
    if kind and kind not in ("text/html", "image/svg+xml"):
        fix = "send it as an ImageBlock" if kind.startswith("image/") else "convert it"
        raise InvalidRequestError(f"{name} is {kind}, but must be a PDF or text; {fix}")
    if not kind and label and not _TEXT_TYPES.fullmatch(label):
        raise InvalidRequestError(f"{name} is {label}, but must be a PDF or text")
    try:
        return TextSource(text=io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read())
    except UnicodeDecodeError as error:
        raise InvalidRequestError(
            f"{name} isn't UTF-8 text (see byte {error.start}); save it as UTF-8 or as a PDF"
        ) from None


def _inline_data(given: Any) -> tuple[str, str | None] | None:
    """The base64 in a block's fields, and a `data:` URL's type. None for any other source."""
    source = given.get("source") if isinstance(given, Mapping) else None
    if not isinstance(source, Mapping | Record):
        return None
    fields = dict(source)
    text = fields.get("url") if is_data_url(fields.get("url")) else fields.get("base64_data")
    text = text.decode("latin-1") if isinstance(text, bytes) else text
    return as_base64(text) if isinstance(text, str) and text and "type" in fields else None


def _inline(data: bytes) -> InlineSource:
    return InlineSource(base64_data=base64.b64encode(data).decode())
