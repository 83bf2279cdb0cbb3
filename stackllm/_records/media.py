"""Images and documents. Nothing is fetched or re-encoded."""

import base64
import io
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from .errors import InvalidRequestError
from .record import CacheHint, Record

PDF = "application/pdf"
IMAGE_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".heic": "image/heic",
    ".heif": "image/heif",
}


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
    detail: Literal["auto", "low", "high"] | None = None
    """A hint, which only OpenAI takes."""
    cache: CacheHint = False
    extras: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _inline_has_a_type(self) -> Self:
        if self.source.type == "inline" and not self.media_type:
            raise ValueError("an inline image needs a media_type, such as 'image/png'")
        return self

    @classmethod
    def from_url(cls, url: str, **fields: Any) -> Self:
        return cls(source=UrlSource(url=url), **fields)

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str, **fields: Any) -> Self:
        return cls(source=_inline(data), media_type=media_type, **fields)

    @classmethod
    def from_path(
        cls, path: str | os.PathLike[str], media_type: str | None = None, **fields: Any
    ) -> Self:
        """Read an image file. Its extension gives the media type unless you do."""
        media_type = media_type or IMAGE_TYPES.get(Path(path).suffix.lower())
        if media_type is None:
            raise InvalidRequestError(
                f"{path} doesn't end in {', '.join(IMAGE_TYPES)}; convert it, or pass media_type="
            )
        return cls.from_bytes(_read(path), media_type, **fields)


class DocumentBlock(Record):
    """A PDF, inline or by URL, or a plain text."""

    type: Literal["document"] = "document"
    source: Annotated[UrlSource | InlineSource | TextSource, Field(discriminator="type")]
    title: str | None = None
    citations: bool = False
    """Asks the model to cite the document. Anthropic only."""
    cache: CacheHint = False
    extras: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def from_url(cls, url: str, **fields: Any) -> Self:
        return cls(source=UrlSource(url=url), **fields)

    @classmethod
    def from_text(cls, text: str, **fields: Any) -> Self:
        return cls(source=TextSource(text=text), **fields)

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str = PDF, **fields: Any) -> Self:
        """A PDF, or UTF-8 text if `media_type` is one of `text/*`."""
        name = fields.get("title") or "the document"
        if media_type == PDF:
            return cls(source=_inline(data), **fields)
        if not media_type.startswith("text/"):
            raise InvalidRequestError(f"{name} is {media_type}, but must be a PDF or text")
        try:
            return cls.from_text(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read(), **fields)
        except UnicodeDecodeError as error:
            raise InvalidRequestError(
                f"{name} isn't UTF-8 text (see byte {error.start}); save it as UTF-8 or as a PDF"
            ) from None

    @classmethod
    def from_path(
        cls, path: str | os.PathLike[str], media_type: str | None = None, **fields: Any
    ) -> Self:
        """Read a `.pdf` file, or any other as UTF-8 text. Its name is the default title."""
        file = Path(path)
        media_type = media_type or (PDF if file.suffix.lower() == ".pdf" else "text/plain")
        return cls.from_bytes(_read(file), media_type, **{"title": file.name, **fields})


def _inline(data: bytes) -> InlineSource:
    return InlineSource(base64_data=base64.b64encode(data).decode())


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InvalidRequestError(f"can't read {path}: {error.strerror}") from error
    if not data:
        raise InvalidRequestError(f"{path} is empty")
    return data
