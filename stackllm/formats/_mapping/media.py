"""Media, for formats that take it only in certain forms or places."""

import base64
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..._records.blocks import TextBlock
from ..._records.errors import InvalidRequestError
from ..._records.media import DocumentBlock, GeneratedBlock, InlineSource, MediaBlock, block_class
from ..._records.media_types import SUFFIXES, in_mib, kind_of
from ..._records.messages import Message, ToolMessage, UserBlock, UserMessage
from ..._records.request import Request
from ..._util.json import Json
from .rules import inputs_of, refuse_block
from .runs import Run, runs_of

ANY_SOURCE = ("inline", "url", "file")
WEB_IMAGES = r"image/(png|jpeg|gif|webp)"

_BY_SOURCE = {"inline": "as bytes", "url": "by URL", "file": "as an upload"}


@dataclass(frozen=True)
class MediaRules:
    """What a service takes. Text documents aren't listed, since every service reads text."""

    sources: Mapping[str, Sequence[str]]
    """For each kind of block that it takes, the kinds of source."""
    types: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """For a kind that it takes only in some media types, their pattern and their names."""
    max_bytes: int | None = None
    """The largest file that fits in a request."""
    url_start: str = ""
    """What a URL must start with."""
    files: str | None = None
    """The files API whose uploads it reads."""


def check_media(request: Request, rules: MediaRules) -> None:
    """Raise for the first block that the service would refuse."""
    for run in runs_of(request.messages):
        for position, block in run.once(_media_in, partial(_media_in, run)):
            if refusal := _refusal(block, rules):
                refuse_block(request, position, *refusal)


def _media_in(run: Run) -> list[tuple[int, MediaBlock]]:
    return [
        (run.start + offset, block)
        for offset, message in inputs_of(run.messages)
        for block in message.blocks
        if isinstance(block, MediaBlock)
    ]


def _refusal(block: MediaBlock, rules: MediaRules) -> tuple[str, str] | None:
    """What the service can't take about a block, and what to do. None if it takes the block."""
    source, name, sources = block.source, _named(block), rules.sources.get(block.type)
    if source.type == "text":
        return None
    if not sources:
        return name, f"use a model that takes {block.type}"
    if source.type == "file" and source.service != rules.files:
        return f"a file that was uploaded to {source.service}", "send the file itself"
    if source.type not in sources or (
        source.type == "url" and not source.url.startswith(rules.url_start)
    ):
        return f"{name} {_BY_SOURCE[source.type]}", "send the file's bytes"
    # An extension only hints at what a URL serves, so it can rule out only another kind of medium.
    media_type = block.content_type
    is_certain = source.type != "url" or block.media_type or kind_of(media_type) != block.type
    pattern, names = rules.types.get(block.type, ("", ""))
    if media_type and is_certain and not re.match(pattern, media_type):
        return f"{name} of type {media_type}", f"convert it to {names}"
    size, limit = block.size or 0, rules.max_bytes
    if source.type == "inline" and limit and size > limit:
        upload = "upload it, with client.upload(path) or ask --upload"
        fix = upload if "file" in sources else "make it smaller"
        return f"{name} of {in_mib(size)}", f"its limit is {in_mib(limit)}, so {fix}"
    return None


def _named(block: MediaBlock) -> str:
    return {"image": "an image", "audio": "audio"}.get(block.type, f"a {block.type}")


def as_url(block: MediaBlock) -> str:
    """Its address, or its bytes as a `data:` URL."""
    if block.source.type == "url":
        return block.source.url
    assert block.source.type == "inline"
    return f"data:{block.content_type};base64,{block.source.base64_data}"


def suffix_of(block: MediaBlock) -> str:
    """The usual extension of the block's type, or else its subtype."""
    media_type = block.content_type or ""
    subtype = media_type.partition("/")[2].partition(";")[0].lower()
    return SUFFIXES.get(media_type, (subtype,))[0]


def named_file(document: DocumentBlock) -> Json:
    """OpenAI's fields for a document's bytes. It needs a name, whose suffix gives the type."""
    name, suffix = document.title or "document", f".{suffix_of(document)}"
    is_unknown = document.content_type not in SUFFIXES and "." in name
    filename = name if is_unknown or name.lower().endswith(suffix) else name + suffix
    return {"filename": filename, "file_data": as_url(document)}


def generated(data: object, media_type: object, **fields: Any) -> GeneratedBlock | None:
    """The block for base64 in a reply. None if it is no image, audio or video."""
    if not (isinstance(data, str) and isinstance(media_type, str)):
        return None
    try:
        source = InlineSource(base64_data=data)
        block = block_class(media_type)(source=source, media_type=media_type, **fields)
    except InvalidRequestError:
        return None
    return None if block.type == "document" else block


def joined_base64(pieces: Sequence[str]) -> str:
    """Pieces of base64 as one. A piece may have its own padding, which can't stay in the middle."""
    if not any(piece.endswith("=") for piece in pieces[:-1]):
        return "".join(pieces)
    return base64.b64encode(b"".join(map(base64.b64decode, pieces))).decode()


MustMove = Callable[[UserBlock], bool]


def is_media(block: UserBlock) -> bool:
    """Whether a block can't be sent as text."""
    return block.type != "text" and not (block.type == "document" and block.source.type == "text")


def with_media_after_results(
    messages: list[Message], must_move: MustMove = is_media, *, only_failed: bool = False
) -> list[Message]:
    """`messages`, with the media of each run of tool results in one user message after the run.

    A numbered label stands in each block's place, and again before the block, so that the model
    can tell which call returned it. With `only_failed`, results that aren't errors stay whole.
    """
    if not [m for m in messages if m.role == "tool" and type(m.content) is not str]:
        return messages
    rearranged: list[Message] = []
    for _, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        moved: list[UserBlock] = []
        for message in run:
            if message.role == "tool" and (message.is_error or not only_failed):
                message = _without_media(message, must_move, moved)
            rearranged.append(message)
        if moved:
            rearranged.append(UserMessage(content=moved))
    return rearranged


def _without_media(result: ToolMessage, must_move: MustMove, moved: list[UserBlock]) -> ToolMessage:
    """The result with labels in place of its media, which is appended to `moved`."""
    if not any(must_move(block) for block in result.blocks):
        return result
    kept: list[UserBlock] = []
    for block in result.blocks:
        if must_move(block):
            name = f"Attachment {len(moved) // 2 + 1}"  # each has a label and a block
            moved += [TextBlock(text=f"{name}, from the tool results above:"), block]
            kept.append(TextBlock(text=f"[{name} follows in the next message.]"))
        else:
            kept.append(block)
    return result.replace(content=kept)
