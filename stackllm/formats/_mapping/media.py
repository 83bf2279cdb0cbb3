"""Images and documents, for formats that take them only in certain forms or places."""

import itertools
from collections.abc import Callable

from ..._records.blocks import TextBlock
from ..._records.media import PDF, ImageBlock
from ..._records.messages import Message, ToolMessage, UserBlock, UserMessage
from ..._util.json import Json


def image_url(image: ImageBlock) -> str:
    """Its address, or its bytes as a `data:` URL."""
    source = image.source
    return source.url if source.type == "url" else _data_url(image.media_type, source.base64_data)


def pdf_file(title: str | None, base64_data: str) -> Json:
    """OpenAI's fields for a PDF's bytes. It needs a name, and reads the type from the suffix."""
    name = title or "document"
    filename = name if name.lower().endswith(".pdf") else f"{name}.pdf"
    return {"filename": filename, "file_data": _data_url(PDF, base64_data)}


def _data_url(media_type: str | None, base64_data: str) -> str:
    return f"data:{media_type};base64,{base64_data}"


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
