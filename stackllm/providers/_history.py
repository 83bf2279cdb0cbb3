"""A conversation, made fit for one provider: nothing of another vendor's leaks into it."""

import hashlib
import re

from .._blocks import TextBlock, ToolCall
from .._json import dumps
from .._media import DocumentBlock
from .._messages import AssistantBlock, AssistantMessage, Message, SystemMessage
from .._request import Request

_DIRECTIVE = (
    "Answer with one JSON object that matches the JSON Schema below, and with nothing else: "
    "no explanation and no code fence.\n"
)


def history(request: Request, valid_id: re.Pattern[str] | None = None) -> list[Message]:
    """The messages to encode.

    Other providers' turns keep only their text and calls. A call id that doesn't match `valid_id`,
    or that repeats, is replaced in the call and its result alike, always by the same value, so that
    the prompt cache holds. Under the prompt strategy, the schema joins the system prompt.
    """
    name = request.provider.name
    messages: list[Message] = []
    seen: set[str] = set()
    renamed: dict[str, str] = {}
    for message in request.messages:
        if message.role == "assistant":
            if message.origin is not None and message.origin != name:
                message = _portable(message)
            renamed = {}
            for call in message.tool_calls:
                refused = valid_id and message.origin != name and not valid_id.fullmatch(call.id)
                if refused or call.id in seen:
                    renamed[call.id] = _new_id(call.id, seen)
                seen.add(renamed.get(call.id, call.id))
            if renamed:
                calls = [_renamed(block, renamed) for block in message.blocks]
                message = message.replace(content=calls)
        elif renamed and message.role == "tool" and message.tool_call_id in renamed:
            message = message.replace(tool_call_id=renamed[message.tool_call_id])
        messages.append(message)
    if request.output and request.output.strategy == "prompt":
        _add_to_system(messages, _DIRECTIVE + dumps(request.output.schema, "schema").decode())
    return messages


def _portable(turn: AssistantMessage) -> AssistantMessage:
    blocks: list[AssistantBlock] = []
    for block in turn.blocks:
        if block.type == "text" and block.text:
            previous = blocks[-1] if blocks else None
            # Vendors split text at citations and signatures. Apart, a blank piece would be lost.
            if previous and previous.type == "text" and not previous.cache:
                blocks[-1] = TextBlock(text=previous.text + block.text, cache=block.cache)
            else:
                blocks.append(TextBlock(text=block.text, cache=block.cache))
        elif block.type == "tool_use":
            signed = block.signature is not None or block.extras
            blocks.append(block.replace(signature=None, extras={}) if signed else block)
    return AssistantMessage(content=blocks, origin=turn.origin, cache=turn.cache)


def _new_id(old: str, taken: set[str]) -> str:
    # Counting from the ids before it keeps the result the same as the conversation grows.
    new = f"call_{hashlib.sha256(old.encode(errors='replace')).hexdigest()[:24]}"
    return f"{new}_{len(taken)}" if new in taken else new


def _renamed(block: AssistantBlock, ids: dict[str, str]) -> AssistantBlock:
    if isinstance(block, ToolCall) and block.id in ids:
        return block.replace(id=ids[block.id])
    return block


def _add_to_system(messages: list[Message], text: str) -> None:
    # Many chat templates take one system message only, so join the opening one if there is one.
    opening = next(i for i, message in enumerate(messages) if message.role != "system")
    if opening:
        last = messages[opening - 1]
        messages[opening - 1] = last.replace(content=f"{last.text}\n\n{text}")
    else:
        messages.insert(0, SystemMessage(content=text))


def titled_text(document: DocumentBlock) -> str:
    """A text document, for vendors that take one only as ordinary text."""
    assert document.source.type == "text"
    return f"{document.title}\n\n{document.source.text}" if document.title else document.source.text
