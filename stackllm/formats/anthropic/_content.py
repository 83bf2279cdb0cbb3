"""Our messages as the Messages API's turns and blocks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from ..._records.blocks import ThinkingBlock
from ..._records.media import DocumentBlock, MediaBlock
from ..._records.messages import AssistantBlock, AssistantMessage, Message, ToolMessage, UserBlock
from ..._records.record import CacheHint
from ..._util.json import Json
from .._mapping.extras import merge_extras
from .._mapping.reading import label
from .._mapping.runs import runs_of
from .._mapping.serialised_turns import MixedTurns, serialised_turns

_UNCACHEABLE = ("thinking", "redacted_thinking")


def encode_system(messages: Sequence[Message]) -> str | list[Json]:
    system = [message for message in messages if message.role == "system"]
    if any(message.cache for message in system):  # only a block can carry a hint
        return [with_cache({"type": "text", "text": m.content}, m.cache) for m in system]
    return "\n\n".join([message.content for message in system])


def encode_turns(messages: Sequence[Message], *, hosted: bool) -> list[Json]:
    turns = _turns(messages, hosted)
    if turns and turns[-1]["role"] == "assistant":
        _trim_end(turns[-1])
    return turns


def encode_turns_reusing(messages: Sequence[Message], *, hosted: bool) -> Sequence[Json | bytes]:
    """`encode_turns`, with a long history's earlier turns as they were serialised before."""
    *earlier, last = runs_of(messages)
    if not earlier or not (ending := encode_turns(last.messages, hosted=hosted)):
        return encode_turns(messages, hosted=hosted)
    turns = MixedTurns()
    for run in earlier:
        data = serialised_turns(run, (_turns, hosted), partial(_unhinted, run.messages, hosted))
        turns += [data] if data else _turns(run.messages, hosted)
    turns += ending
    return turns


def _turns(messages: Sequence[Message], hosted: bool) -> list[Json]:
    turns: list[Json] = []
    results: list[Json] | None = None
    for message in messages:
        if message.role == "tool":
            if results is None:  # consecutive results share one user turn
                turns.append({"role": "user", "content": (results := [])})
            results.append(_result(message))
        elif (role := message.role) != "system":
            results = None
            if content := _content(message, hosted):  # the service refuses its own empty turns
                turns.append({"role": role, "content": content})
    return turns


def _unhinted(messages: Sequence[Message], hosted: bool) -> list[Json] | None:
    """The turns, unless they have a cache hint, which must stay in view to be counted."""
    turns = _turns(messages, hosted)
    return None if cache_hints(turn["content"] for turn in turns) else turns


def cache_hints(contents: Iterable[object]) -> list[Any]:
    """The `cache_control` of each block in `contents`, of which only the lists have blocks."""
    return [
        block["cache_control"]
        for blocks in contents
        if type(blocks) is list
        for block in blocks
        if "cache_control" in block
    ]


def cache_control(hint: CacheHint) -> Json:
    return {"type": "ephemeral"} if hint is True else {"type": "ephemeral", "ttl": hint}


def with_cache(wire: Json, hint: CacheHint) -> Json:
    return {**wire, "cache_control": cache_control(hint)} if hint else wire


def _trim_end(turn: Json) -> None:
    """The service refuses to continue a turn that ends in white space."""
    content = turn["content"]
    if isinstance(content, str):
        turn["content"] = content.rstrip()
    elif content[-1].get("type") == "text":
        content[-1] = content[-1] | {"text": content[-1]["text"].rstrip()}


def _content(message: Message, hosted: bool) -> str | list[Json]:
    content, hint = message.content, message.cache
    if isinstance(content, str):
        if not hint:
            return "" if content.isspace() else content
        content = message.blocks
    blocks = _blocks(content, message, hosted)
    if hint:
        cacheable = [i for i, block in enumerate(blocks) if block.get("type") not in _UNCACHEABLE]
        for index in cacheable[-1:]:
            blocks[index] = with_cache(blocks[index], hint)
    return blocks


def _result(message: ToolMessage) -> Json:
    given = message.content
    content: str | list[Json]
    if isinstance(given, str):
        content = "" if given.isspace() else given  # blank text is refused, and no text isn't
    else:
        content = _blocks(given, message, hosted=True)
    wire: Json = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": content}
    if message.is_error:
        wire["is_error"] = True
        wire["content"] = content or "Error"  # an error with no content is refused
    if message.extras:
        merge_extras(wire, message.extras, "a tool message's extras")
    return with_cache(wire, message.cache) if message.cache else wire


def _blocks(blocks: Sequence[UserBlock | AssistantBlock], of: Message, hosted: bool) -> list[Json]:
    encoded = []
    wire: Json
    for block in blocks:
        # A long history is nearly all text and calls, so those are encoded inline, for speed.
        if block.type == "text":
            if not (text := block.text) or text.isspace():
                continue
            wire, hint = {"type": "text", "text": text}, block.cache
        elif block.type == "tool_use":
            arguments, hint = block.arguments or {}, block.cache
            wire = {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
        elif block.type == "opaque":
            if block.wire_format in (None, "anthropic"):
                encoded.append(block.data)
            continue
        elif block.type == "thinking" and not (block.signature or _takes_unsigned(of, hosted)):
            continue
        else:
            wire, hint = _ENCODERS[block.type](block), getattr(block, "cache", False)
        if block.extras:
            merge_extras(wire, block.extras, f"a {block.type} block's extras")
        encoded.append(with_cache(wire, hint) if hint else wire)
    return encoded


def _takes_unsigned(turn: Message, hosted: bool) -> bool:
    """Whether unsigned thinking may go back. Compatible servers never sign theirs.

    Anthropic leaves it unsigned only in a turn that was cut off, and then refuses it.
    """
    return not hosted and turn.role == "assistant" and turn.origin is not None


def _thinking(block: ThinkingBlock) -> Json:
    signed = {} if block.signature is None else {"signature": block.signature}
    return {"type": "thinking", "thinking": block.text, **signed}


def _document(block: DocumentBlock) -> Json:
    wire: Json = {"type": "document", "source": encode_source(block)}
    if block.title:
        wire["title"] = block.title
    if block.citations:
        wire["citations"] = {"enabled": True}
    return wire


def encode_source(block: MediaBlock) -> Json:
    source = block.source
    if source.type == "file":
        return {"type": "file", "file_id": source.id}
    if source.type == "url":
        return {"type": "url", "url": source.url}
    if source.type == "text":
        return {"type": "text", "media_type": "text/plain", "data": source.text}
    return {"type": "base64", "media_type": block.content_type, "data": source.base64_data}


_ENCODERS: dict[str, Callable[[Any], Json]] = {
    "thinking": _thinking,
    "redacted_thinking": lambda block: {"type": "redacted_thinking", "data": block.data},
    "image": lambda block: {"type": "image", "source": encode_source(block)},
    "document": _document,
}


def container_extras(body: Json) -> Json:
    """The extras of a reply's turn. They hold the id, so that a stored conversation has it too."""
    container = body.get("container")
    container_id = label(container.get("id")) if isinstance(container, dict) else None
    return {"container": container_id} if container_id else {}


def container_field(messages: Sequence[Message], given: object) -> Json:
    """The request's `container` if the latest turn needs one, given the caller's own setting.

    A finished turn's container isn't sent: it may have expired, and the service would refuse it.
    """
    turns = (message for message in reversed(messages) if message.role == "assistant")
    latest = next(turns, None)
    if latest is None or not (latest is messages[-1] or _code_awaits_results(latest)):
        return {}
    # Only the reply that opened the container is sure to name it.
    ids = (turn.extras.get("container") for turn in (latest, *turns))
    container_id = next(filter(None, ids), None)
    if container_id is None:
        return {}
    if isinstance(given, Mapping):  # it lists skills, and may name a container too
        return {"container": {**given, "id": given.get("id") or container_id}}
    return {"container": given or container_id}


def _code_awaits_results(turn: AssistantMessage) -> bool:
    callers = (call.extras.get("caller") for call in turn.tool_calls)
    return any(isinstance(caller, dict) and caller.get("type") != "direct" for caller in callers)
