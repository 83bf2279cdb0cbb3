"""Our messages as Gemini's contents and parts."""

import base64
from collections.abc import Iterator, Sequence

from ..._records.blocks import ToolCall
from ..._records.media import MediaBlock
from ..._records.messages import AssistantMessage, Message, ToolMessage, UserBlock, UserMessage
from ..._util.json import Json
from .._mapping.extras import merge_extras
from .._mapping.history import titled_text
from .._mapping.reading import MINTED

# Gemini 3 refuses a turn whose first call is unsigned. Google documents this value for calls that
# it didn't make.
PLACEHOLDER_SIGNATURE = base64.b64encode(b"skip_thought_signature_validator").decode()
_MEDIA_PARTS = ("inlineData", "fileData")


def encode_contents(messages: Sequence[Message]) -> list[Json]:
    results = {m.tool_call_id: m for m in messages if m.role == "tool"}
    contents: list[Json] = []
    for message in messages:
        if message.role == "user":
            contents.append({"role": "user", "parts": input_parts(message)})
        elif message.role == "assistant" and (parts := list(model_parts(message))):
            if message.tool_calls:  # a turn with calls must directly follow a user turn
                while contents and contents[-1]["role"] == "model":
                    parts = contents.pop()["parts"] + parts
                if not contents:
                    contents.append({"role": "user", "parts": [{"text": "Begin."}]})
            contents.append({"role": "model", "parts": parts})
            # Results go in the order of their calls, since calls without ids pair by position.
            if answers := [encode_result(call, results[call.id]) for call in message.tool_calls]:
                contents.append({"role": "user", "parts": answers})
    return contents


def model_parts(message: AssistantMessage) -> Iterator[Json]:
    first_call = True
    for block in message.blocks:
        if block.type == "opaque" and block.wire_format in (None, "gemini"):
            yield block.data
        if isinstance(block, MediaBlock):
            yield _part(block)
            continue
        if block.type == "opaque" or block.type == "redacted_thinking":
            continue
        part: Json
        signature = block.signature
        if block.type == "tool_use":
            part = {"functionCall": {**_reference(block), "args": block.arguments or {}}}
            signature = signature or (PLACEHOLDER_SIGNATURE if first_call else None)
            first_call = False
        elif not (block.text.strip() or signature):
            continue
        else:
            part = {"text": block.text} | ({"thought": True} if block.type == "thinking" else {})
        if signature:
            part["thoughtSignature"] = signature
        yield merge_extras(part, block.extras, "a block's extras", nested=("functionCall",))


def _reference(call: ToolCall) -> Json:
    """The fields that identify a call. An id that we minted is left out: Gemini never saw it."""
    return {"name": call.name} if call.id.startswith(MINTED) else {"name": call.name, "id": call.id}


def encode_result(call: ToolCall, message: ToolMessage) -> Json:
    parts = input_parts(message)
    text = "\n\n".join([part["text"] for part in parts if "text" in part])
    response = {**_reference(call), "response": {"error" if message.is_error else "result": text}}
    if media := [part for part in parts if "text" not in part]:
        response["parts"] = media
    return {"functionResponse": merge_extras(response, message.extras, "a tool message's extras")}


def input_parts(message: UserMessage | ToolMessage) -> list[Json]:
    if isinstance(message.content, str):
        return [{"text": message.content}]
    return [_part(block) for block in message.content]


def _part(block: UserBlock) -> Json:
    if block.type == "opaque":
        return block.data
    part = {"text": block.text} if block.type == "text" else _media(block)
    return merge_extras(part, block.extras, f"a {block.type} block's extras", nested=_MEDIA_PARTS)


def _media(block: MediaBlock) -> Json:
    source, media_type = block.source, block.content_type
    if source.type == "inline":
        return {"inlineData": {"mimeType": media_type, "data": source.base64_data}}
    if source.type == "text":
        assert block.type == "document"
        return {"text": titled_text(block)}
    if source.type == "url" and block.type == "video":
        media_type = media_type or "video/mp4"  # as for YouTube, whose URLs have no extension
    typed = {"mimeType": media_type} if media_type else {}
    return {"fileData": {**typed, "fileUri": source.url if source.type == "url" else source.id}}
