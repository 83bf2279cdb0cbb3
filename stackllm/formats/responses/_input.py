"""Our messages as the items of a Responses `input`."""

import itertools
from collections.abc import Container, Iterator, Sequence

from ..._records.blocks import TextBlock, ThinkingBlock, ToolCall
from ..._records.media import DocumentBlock, ImageBlock
from ..._records.messages import (
    AssistantBlock,
    AssistantMessage,
    Message,
    ToolMessage,
    UserBlock,
    UserMessage,
)
from ..._records.wire import dumps
from ..._util.json import Json
from .._mapping.extras import merge_extras
from .._mapping.history import titled_text
from .._mapping.media import as_url, is_media, named_file

_PART_EXTRAS = ("citations", "logprobs", "refusal")
"""The extras of a text block that describe its part. The others belong to its message item."""
_NEEDED_BACK = {"web_search_call": "action", "image_generation_call": "result"}
_IMAGE_CALL_FIELDS = ("type", "id", "status", "result")


def encode_input(messages: Sequence[Message], stored: Container[object] = ()) -> list[Json]:
    """`stored` has the ids of reasoning that the service can look up."""
    items: list[Json] = []
    callers: dict[object, object] = {}
    for message in messages:
        if message.role == "assistant":
            items += (turn := _assistant(message, stored))
            callers = {item.get("call_id"): item["caller"] for item in turn if "caller" in item}
        elif message.role == "tool":
            items.append(result := _result(message))
            caller = callers.get(message.tool_call_id)
            if isinstance(caller, dict) and caller.get("type") != "direct":
                result.setdefault("caller", caller)  # the hosted program that waits for it
        elif isinstance(message.content, str):
            items.append({"type": "message", "role": message.role, "content": message.content})
        elif message.role == "user":
            items += _user(message)
    return items


def _user(message: UserMessage) -> Iterator[Json]:
    """A user's message. An opaque block may be a whole item, such as an MCP approval."""
    for are_items, blocks in itertools.groupby(message.blocks, _is_item):
        parts = [_part(block) for block in blocks]
        yield from parts if are_items else [{"type": "message", "role": "user", "content": parts}]


def _is_item(block: UserBlock) -> bool:
    return block.type == "opaque" and not str(block.data.get("type")).startswith("input_")


def _result(message: ToolMessage) -> Json:
    prefix = "Error: " if message.is_error else ""  # the format has no flag for it
    parts = [_part(block) for block in message.blocks]
    output: str | list[Json]
    if any(map(is_media, message.blocks)):
        output = [{"type": "input_text", "text": prefix}, *parts] if prefix else parts
    else:
        output = prefix + "\n\n".join(part["text"] for part in parts)
    wire = {"type": "function_call_output", "call_id": message.tool_call_id, "output": output}
    return merge_extras(wire, message.extras, "a tool message's extras")


def _part(block: UserBlock) -> Json:
    if block.type == "opaque":
        return block.data
    if block.type == "text":
        wire = {"type": "input_text", "text": block.text}
    elif block.type == "image":
        wire = _image(block)
    else:
        assert block.type == "document"
        wire = _document(block)
    return merge_extras(wire, block.extras, f"a {block.type} block's extras")


def _image(block: ImageBlock) -> Json:
    detail = block.detail or block.extras.get("detail", "auto")
    source = block.source
    image = {"file_id": source.id} if source.type == "file" else {"image_url": as_url(block)}
    return {"type": "input_image", **image, "detail": detail}


def _document(block: DocumentBlock) -> Json:
    source = block.source
    if source.type == "text":
        return {"type": "input_text", "text": titled_text(block)}
    if source.type == "url":
        return {"type": "input_file", "file_url": source.url}
    if source.type == "file":
        return {"type": "input_file", "file_id": source.id}
    return {"type": "input_file", **named_file(block)}


def _assistant(turn: AssistantMessage, stored: Container[object]) -> list[Json]:
    items: list[Json] = []
    # The service refuses an item's id unless the reasoning that led to the item is there too.
    with_ids = True
    for _, group in itertools.groupby(_in_order(turn.blocks), _item_key):
        block, *rest = group
        if block.type == "text":
            texts = [block, *(more for more in rest if more.type == "text")]
            follows_reasoning = bool(items) and items[-1].get("type") == "reasoning"
            if follows_reasoning or any(text.text for text in texts):
                items.append(_message(texts, with_ids))
        elif block.type == "tool_use":
            items.append(_call(block, with_ids))
        elif block.type == "thinking":
            items.append(_reasoning(block))
        elif block.type == "opaque" and block.wire_format in (None, "responses"):
            if not _came_to_nothing(block.data):
                items.append(_built_in(block.data))
            elif items and items[-1].get("type") == "reasoning":  # refused without its item
                items.pop()
                with_ids = False
        elif block.type == "image" and block.source.type == "inline":
            call = {**block.extras, "type": "image_generation_call"}
            items.append(_built_in(call | {"result": block.source.base64_data}))
        if block.type != "text" and items and items[-1].get("type") == "reasoning":
            with_ids = _can_go_back(items[-1]) or items[-1].get("id") in stored
            if not with_ids:
                items.pop()
    while items and items[-1].get("type") == "reasoning":  # refused with no item after it
        items.pop()
    return items


def _can_go_back(reasoning: Json) -> bool:
    """Nothing is stored, so the service can't look up reasoning that has only an id."""
    has_body = reasoning.get("encrypted_content") or reasoning.get("content")
    return "summary" in reasoning and bool(has_body)


def _in_order(blocks: Sequence[AssistantBlock]) -> Sequence[AssistantBlock]:
    """Another format's turn puts its text first: DeepSeek takes none between call and result."""
    if all(block.type in ("text", "tool_use") and not block.extras for block in blocks):
        return sorted(blocks, key=lambda block: block.type == "tool_use")
    return blocks


def _item_key(block: AssistantBlock) -> object:
    """Equal for the blocks of one item. Only a message has several."""
    if block.type == "text":
        return block.extras.get("id"), block.extras.get("phase")
    return object()


def _message(blocks: list[TextBlock], with_id: bool) -> Json:
    fields = {k: v for k, v in blocks[0].extras.items() if k not in _PART_EXTRAS}
    wire: Json = {"type": "message", "role": "assistant"}
    if with_id and "id" in fields:
        wire |= {"status": "completed", "content": [_output_part(block) for block in blocks]}
    else:
        fields.pop("id", None)
        wire["content"] = "".join(block.text for block in blocks)
    return merge_extras(wire, fields, "a text block's extras")


def _output_part(block: TextBlock) -> Json:
    if block.extras.get("refusal"):
        return {"type": "refusal", "refusal": block.text}
    # Annotations needn't return, and they may name a container that has expired.
    return {"type": "output_text", "text": block.text, "annotations": []}


def _call(call: ToolCall, with_id: bool) -> Json:
    arguments = dumps(call.arguments or {}, "arguments").decode()
    wire = {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments}
    extras = {k: v for k, v in call.extras.items() if with_id or k != "id"}
    return merge_extras(wire, extras, "a tool call's extras")


def _reasoning(block: ThinkingBlock) -> Json:
    ciphertext = {"encrypted_content": block.signature} if block.signature else {}
    wire = {"type": "reasoning", **ciphertext}
    return merge_extras(wire, block.extras, "a thinking block's extras")


def _came_to_nothing(item: Json) -> bool:
    """Whether a built-in tool's item was cut off, or failed without the field that input needs."""
    status = item.get("status")
    if needed := _NEEDED_BACK.get(str(item.get("type"))):
        return status not in (None, "completed") and not item.get(needed)
    return status == "incomplete" and "call_id" not in item  # the caller answers one that has it


def _built_in(item: Json) -> Json:
    """An item that we don't model, less the fields that only an output may have."""
    if item.get("type") == "image_generation_call":
        return {name: item[name] for name in _IMAGE_CALL_FIELDS if name in item}
    return {name: value for name, value in item.items() if name != "created_by"}
