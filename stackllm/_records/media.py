"""Images, audio, video and documents. Content decides their type. Nothing is fetched."""

import base64
import io
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, Unpack

from pydantic import Field, model_validator

from .errors import InvalidRequestError
from .media_types import (
    HEAD_BYTES,
    PDF,
    SUFFIXES,
    TEXT,
    Data,
    as_base64,
    file_type,
    head_of,
    is_data_url,
    is_pcm,
    kind_of,
    read_data,
    read_file,
    sniff,
    standard_type,
    type_by_name,
)
from .pages import pages_in
from .record import CacheHint, Record

if TYPE_CHECKING:
    from . import keywords

_TEXT_TYPES = re.compile(
    r"text/.+|image/svg\+xml|application/(?:.*\b(?:json|xml|yaml)|x-ndjson|toml|csv|sql|javascript)"
)
_CONTAINERS = re.compile(r"(audio|video)/(mp4|webm|ogg|3gpp|x-matroska)")
"""Formats whose first bytes don't say whether they hold pictures or only sound."""
_YOUTUBE = re.compile(r"https?://(\w+\.)?(youtube\.com|youtu\.be)/")
_MAX_COUNTED = 1024
_counted: dict[tuple[int, str], int | None] = {}
"""Pages by a hash of the content and its type. Every turn of a conversation asks for them again."""


class UrlSource(Record):
    type: Literal["url"] = "url"
    url: str = Field(min_length=1)


class InlineSource(Record):
    type: Literal["inline"] = "inline"
    base64_data: str = Field(min_length=1, repr=False)


class TextSource(Record):
    type: Literal["text"] = "text"
    text: str = Field(min_length=1)


class FileSource(Record):
    """A file that a service keeps. `Client.upload` makes one, or write one for a file you have."""

    type: Literal["file"] = "file"
    id: str = Field(min_length=1)
    """What a request calls the file: its id, or on Gemini its URI."""
    service: str
    """Whose files API holds it: "anthropic", "openai" or "gemini"."""
    account: str | None = None
    """A digest of the account that owns it. With None, the service alone judges who may use it."""
    size: int | None = None
    """In bytes."""


_Source = Annotated[UrlSource | InlineSource | FileSource, Field(discriminator="type")]


class _Media(Record):
    if TYPE_CHECKING:  # each block declares these as fields, in the order that it stores them

        @property
        def source(self) -> UrlSource | InlineSource | TextSource | FileSource: ...
        @property
        def media_type(self) -> str | None: ...

        def replace(self, **changes: Unpack["keywords.Media"]) -> Self: ...

    @classmethod
    def from_url(cls, url: str, **fields: Any) -> Self:
        """Media that the service fetches. A `data:` URL becomes inline media."""
        return cls(**{"source": UrlSource(url=url), **fields})

    @classmethod
    def from_bytes(cls, data: Data, media_type: str | None = None, **fields: Any) -> Self:
        """From bytes, a binary file or base64. `media_type` counts only for an unknown format."""
        content, label = read_data(data)
        return cls(**{"source": _inline(content), "media_type": media_type or label, **fields})

    @classmethod
    def from_path(
        cls, path: str | os.PathLike[str], media_type: str | None = None, **fields: Any
    ) -> Self:
        """Read a file. Its content gives its type, or else `media_type` or its extension."""
        data, kind = read_file(path), cls.model_fields["type"].default
        label = media_type or type_by_name(path)
        if not (label or sniff(data)):
            endings = [f".{ends[0]}" for known, ends in SUFFIXES.items() if kind_of(known) == kind]
            raise InvalidRequestError(
                f"{path} isn't in a known {kind} format, and doesn't end in "
                f"{', '.join(endings)}; convert it, or pass media_type="
            )
        try:
            return cls.from_bytes(data, label, **fields)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{path}: {error}") from None

    @model_validator(mode="before")
    @classmethod
    def _type_from_content(cls, given: Any) -> Any:
        source = given.get("source") if isinstance(given, Mapping) else None
        if not isinstance(source, Mapping | Record):
            return given
        fields = dict(source)
        text = fields.get("url") if is_data_url(fields.get("url")) else fields.get("base64_data")
        text = text.decode("latin-1") if isinstance(text, bytes) else text
        if not (isinstance(text, str) and text and "type" in fields):
            return given
        data, url_label = as_base64(text)
        label = given.get("media_type") or url_label
        if not isinstance(label, str | None):
            return given
        return {**given, **cls._typed(data, standard_type(label), given)}

    @classmethod
    def _typed(cls, data: str, label: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
        """The `source` and `media_type` of a block that holds base64 `data`."""
        kind, head = cls.model_fields["type"].default, head_of(data)
        found = None if is_pcm(label) else sniff(head)
        if found and kind != "image" and (container := _CONTAINERS.fullmatch(found)):
            found = f"{kind}/{container[2]}"
        if re.match(rb"\s*<(?i:!doctype html|html)", head):  # a download that gave an error page
            found = "text/html"
        if not (media_type := found or label):
            example = next(known for known in SUFFIXES if kind_of(known) == kind)
            raise ValueError(f"an inline {kind} needs a media_type, such as {example!r}")
        if (found or media_type == PDF) and kind_of(media_type) != kind:
            raise ValueError(f"the data is {_wrong_block(media_type)}")
        return {"source": {"type": "inline", "base64_data": data}, "media_type": media_type}

    @property
    def content_type(self) -> str | None:
        """`media_type`, or without one the type that the URL's extension stands for."""
        source = self.source
        return self.media_type or (type_by_name(source.url) if source.type == "url" else None)

    @property
    def size(self) -> int | None:
        """The content's size in bytes, if that is known without fetching it."""
        source = self.source
        if source.type == "inline":
            return len(source.base64_data) * 3 // 4 - source.base64_data[-2:].count("=")
        if source.type == "text":
            return len(source.text.encode(errors="replace"))
        return source.size if source.type == "file" else None

    def to_bytes(self) -> bytes:
        """The content of a block that holds it. Nothing is downloaded."""
        source = self.source
        if source.type == "inline":
            return base64.b64decode(source.base64_data)
        if source.type == "text":
            return source.text.encode()
        raise InvalidRequestError(
            f"the block holds no content, only a reference to a {source.type}"
        )

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the content to `path`, and return that."""
        target = Path(path).expanduser()
        target.write_bytes(self._saved_as(target.suffix.lower()))
        return target

    def _saved_as(self, suffix: str) -> bytes:
        return self.to_bytes()


class ImageBlock(_Media):
    type: Literal["image"] = "image"
    source: _Source
    media_type: str | None = None
    detail: Literal["auto", "low", "high", "original"] | None = None
    """The resolution at which the model should read the image. Only OpenAI takes it."""
    cache: CacheHint = False
    extras: dict[str, Any] = Field(default_factory=dict)


class AudioBlock(_Media):
    """Sound. Bare PCM samples, as models stream them, get a WAV header when saved as `.wav`."""

    type: Literal["audio"] = "audio"
    source: _Source
    media_type: str | None = None
    seconds: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """Its length, for estimates of tokens. Without it, its size is used."""
    transcript: str | None = None
    """What a model said in audio that it generated. Other providers get this in its place."""
    cache: CacheHint = False
    extras: dict[str, Any] = Field(default_factory=dict)

    def _saved_as(self, suffix: str) -> bytes:
        if suffix != ".wav" or not is_pcm(self.media_type):
            return self.to_bytes()
        import wave

        given = dict(re.findall(r"(rate|channels)=(\d+)", str(self.media_type)))
        with wave.open(file := io.BytesIO(), "wb") as sound:
            sound.setnchannels(int(given.get("channels", 1)))
            sound.setframerate(int(given.get("rate", 24_000)))
            sound.setsampwidth(2)
            sound.writeframes(self.to_bytes())
        return file.getvalue()


class VideoBlock(_Media):
    type: Literal["video"] = "video"
    source: _Source
    media_type: str | None = None
    seconds: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """Its length, for estimates of tokens. Without it, its size is used."""
    cache: CacheHint = False
    extras: dict[str, Any] = Field(default_factory=dict)


class DocumentBlock(_Media):
    """A PDF, UTF-8 text, or any other file that a service reads, such as a spreadsheet."""

    type: Literal["document"] = "document"
    source: Annotated[
        UrlSource | InlineSource | TextSource | FileSource, Field(discriminator="type")
    ]
    media_type: str | None = None
    """None for an inline PDF and for text. `content_type` is always set."""
    title: str | None = None
    citations: bool = False
    """Asks the model to cite the document. Claude only."""
    pages: int | None = Field(default=None, gt=0)
    """Its length, for estimates of tokens. `upload` sets it, and for a URL you can."""
    cache: CacheHint = False
    extras: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def from_text(cls, text: str, **fields: Any) -> Self:
        return cls(source=TextSource(text=text), **fields)

    @classmethod
    def from_bytes(cls, data: Data, media_type: str | None = None, **fields: Any) -> Self:
        """From bytes, a binary file or base64. `media_type` counts only for an unknown format."""
        content, label = read_data(data)
        return cls(**_document(content, media_type or label, fields.get("title")), **fields)

    @classmethod
    def from_path(
        cls, path: str | os.PathLike[str], media_type: str | None = None, **fields: Any
    ) -> Self:
        """Read a file, whose content gives its type. Its name is the default title."""
        return cls._from_file(read_file(path), path, media_type, **fields)

    @classmethod
    def _from_file(
        cls, data: bytes, path: str | os.PathLike[str], media_type: str | None, **fields: Any
    ) -> Self:
        fields = {"title": Path(path).name, **fields}
        label = media_type or file_type(data[:HEAD_BYTES], type_by_name(path))
        return cls(**_document(data, label, fields["title"]), **fields)

    @classmethod
    def _typed(cls, data: str, label: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
        found = sniff(head_of(data))
        # Unlabelled data is taken for a PDF, which is how a PDF is stored.
        if found == PDF or (label in (None, PDF) and not found):
            return {"source": {"type": "inline", "base64_data": data}, "media_type": None}
        try:
            return _document(read_data(data)[0], label, given.get("title"))
        except InvalidRequestError as error:
            raise ValueError(str(error)) from None

    @property
    def content_type(self) -> str:
        return TEXT if self.source.type == "text" else super().content_type or PDF

    def count_pages(self) -> int | None:
        """`pages`, or else a rough count from the PDF or the office file that the block holds."""
        if self.pages or self.source.type != "inline":
            return self.pages
        key = hash(self.source.base64_data), self.content_type
        with suppress(KeyError):
            return _counted[key]
        try:
            content = self.to_bytes()
        except ValueError:  # bad base64 is for the service to judge
            return None
        if len(_counted) >= _MAX_COUNTED:
            _counted.clear()
        _counted[key] = pages = pages_in(io.BytesIO(content), self.content_type)
        return pages


MediaBlock = ImageBlock | AudioBlock | VideoBlock | DocumentBlock
GeneratedBlock = ImageBlock | AudioBlock | VideoBlock
"""The media that a model's turn may hold."""

_BLOCKS: dict[str, type[MediaBlock]] = {
    "image": ImageBlock,
    "audio": AudioBlock,
    "video": VideoBlock,
    "document": DocumentBlock,
}


def block_class(media_type: str | None) -> type[MediaBlock]:
    """The block that holds media of this type. Whatever is unknown is a document."""
    return _BLOCKS[kind_of(media_type)]


def url_block(url: str, media_type: str | None = None, **fields: Any) -> MediaBlock:
    """The block for a URL of any medium. With no type and no known extension, it is an image."""
    unless_known = "video/" if _YOUTUBE.match(url) else "image/"
    kind = block_class(media_type or type_by_name(url) or unless_known)
    return kind.from_url(url, media_type=media_type, **fields)


def media_block(item: bytes | os.PathLike[str]) -> MediaBlock:
    """The block for bytes or a `Path` that a message's content holds directly."""
    data = read_data(item)[0] if isinstance(item, bytes) else read_file(item)
    label = None if isinstance(item, bytes) else type_by_name(item)
    media_type = file_type(data[:HEAD_BYTES], label)
    if kind_of(media_type) != "document" or isinstance(item, bytes):
        return block_class(media_type).from_bytes(data, media_type)
    return DocumentBlock._from_file(data, item, None)


def _document(data: bytes, label: str | None, title: str | None) -> dict[str, Any]:
    """The `source` and `media_type` of a document that holds `data`."""
    name, label = title or "the document", standard_type(label)
    media_type = file_type(data[:HEAD_BYTES], label)
    if media_type == TEXT and label and not _TEXT_TYPES.fullmatch(label):
        media_type = label  # a binary format may happen to start as text does
    # Readers allow other bytes before a PDF's header.
    if media_type in (None, TEXT) and b"%PDF-" in data[:1024] and b"%%EOF" in data[-1024:]:
        media_type = PDF
    if media_type and not _TEXT_TYPES.fullmatch(media_type):
        if kind_of(media_type) != "document":
            raise InvalidRequestError(f"{name} is {_wrong_block(media_type)}")
        return {"source": _inline(data), "media_type": None if media_type == PDF else media_type}
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InvalidRequestError(
            f"{name} isn't UTF-8 text (see byte {error.start}), nor in a known format; "
            "save it as UTF-8 or as a PDF, or pass media_type="
        ) from None
    return {"source": TextSource(text=text), "media_type": None}


def _wrong_block(media_type: str) -> str:
    name = block_class(media_type).__name__
    return f"{media_type}; send it as {'an' if name[0] in 'AI' else 'a'} {name}"


def _inline(data: bytes) -> InlineSource:
    return InlineSource(base64_data=base64.b64encode(data).decode())
