"""Our messages as Converse's turns, which must alternate and start with the user's."""

from collections.abc import Iterator, Sequence

from ..._records.blocks import TextBlock
from ..._records.messages import Message, UserMessage
from ..._records.wire import dumps
from ..._util.json import Json
from ._content import BlockEncoder
from ._families import Family

_OPENING = "(The conversation begins.)"
_ACKNOWLEDGEMENT = "I have the tool results."
_BESIDE_DOCUMENT = "See the attached document."


def encode_system(messages: Sequence[Message], encoder: BlockEncoder) -> list[Json]:
    system = [message for message in messages if message.role == "system"]
    return [b for m in system for b in ({"text": m.text}, *encoder.cache_point(m.cache))]


def encode_turns(messages: Sequence[Message], encoder: BlockEncoder, family: Family) -> list[Json]:
    turns: list[Json] = []
    for message in messages:
        if message.role == "system":
            continue
        if message.role == "assistant":
            role, content = "assistant", encoder.assistant(message.blocks)
        elif message.role == "tool":
            role, content = "user", encoder.result(message)
        else:
            role, content = "user", encoder.user(message.blocks)
            if _ends_with_results(turns) and not _fits_beside_results(content, family):
                # Bedrock would merge two user turns in a row, so a turn must come between them.
                turns.append({"role": "assistant", "content": [{"text": _ACKNOWLEDGEMENT}]})
            if _has(content, "document") and not _has(content, "text"):
                content.insert(0, {"text": _BESIDE_DOCUMENT})  # a document alone is refused
        if not content:
            continue
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += content
        mark_end(turns, encoder.cache_point(message.cache))
    if turns and turns[0]["role"] == "assistant":
        turns.insert(0, {"role": "user", "content": [{"text": _OPENING}]})
    if turns and turns[-1]["role"] == "assistant":
        _trim_end(turns[-1]["content"])
    return turns


def mark_end(turns: list[Json], cache_point: list[Json]) -> None:
    """Add a cache point to the last turn, unless it would follow one, or follow reasoning."""
    if cache_point and turns:
        content = turns[-1]["content"]
        if not content[-1].keys() & {"cachePoint", "reasoningContent"}:
            content += cache_point


def with_calls_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """The history with its calls and results told in words, for a request without tools.

    Converse refuses tool blocks unless tools are declared, and can't forbid a declared tool's use.
    The turns that made calls lose their reasoning, which is signed for the turn as it was.
    """
    for message in messages:
        if message.role == "tool":
            outcome = "failed" if message.is_error else "returned"
            heading = TextBlock(text=f"[Tool call {message.tool_call_id} {outcome}:]")
            yield UserMessage(content=[heading, *message.blocks], cache=message.cache)
        elif message.role == "assistant" and (calls := message.tool_calls):
            told = [
                f"[Tool call {c.id}: {c.name} {dumps(c.arguments or {}, 'arguments').decode()}]"
                for c in calls
            ]
            yield message.replace(content=[message.text, *told])
        else:
            yield message


def _trim_end(content: list[Json]) -> None:
    """Claude refuses to continue a turn that ends in white space."""
    last = -2 if "cachePoint" in content[-1] and len(content) > 1 else -1
    if "text" in content[last]:
        content[last] = {"text": content[last]["text"].rstrip()}


def _ends_with_results(turns: list[Json]) -> bool:
    return bool(turns) and turns[-1]["role"] == "user" and _has(turns[-1]["content"], "toolResult")


def _fits_beside_results(content: list[Json], family: Family) -> bool:
    kinds = {kind for block in content for kind in block} - {"cachePoint"}
    return kinds <= family.beside_results


def _has(content: list[Json], kind: str) -> bool:
    return any(kind in block for block in content)
