"""Putting the layers' changes into a caller's own body, so that all the rest arrives as it came."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic_core import to_json

from .._records.blocks import ToolCall
from .._records.config import DECLARED, RuntimeConfig
from .._records.messages import Message, UserMessage
from .._records.request import Request
from .._records.tools import ServerTool, Tool
from .._util.json import Json
from ._fields import value_at
from ._mapping.history import history

if TYPE_CHECKING:
    from ._inward import Asked, Source

_ANY_TURN = (UserMessage(content="-"),)
_CONFLICT = object()
TOKEN_LIMITS = frozenset(
    {"max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens"}
    | {"n_predict", "num_predict"}
)
"""Every server's name for the limit on a reply. A compatible server often takes several."""


class Edit(NamedTuple):
    """A request whose messages a layer has changed."""

    asked: Asked
    request: Request
    calls: Mapping[str, ToolCall]
    """The tool calls of the conversation, before and after, by id."""
    stored: Container[object]
    """The ids of the caller's own turns. The service can look those up, if it could before."""


def spliced(asked: Asked, request: Request) -> Json:
    inward = asked.inward
    fields = inward.normalised(asked.body)
    body = dict(fields)
    if inward.model_in_path:
        body.pop("model", None)
    else:
        body["model"] = request.provider.model
        if (streams := request.on_event is not None) != asked.stream:
            body["stream"] = streams
            body.pop("stream_options", None)
    messages = request.messages
    is_new_schema = request.response_schema is not asked.response_schema
    if is_new_schema and request.output and request.output.strategy == "prompt":
        messages = (history(request.replace(messages=_ANY_TURN))[0], *messages)
    if not (asked.verbatim and messages == asked.messages):
        _put_messages(asked, request, messages, body)
    if request.tools != asked.tools:
        _put(body, ["tools"], _tools(asked, request) or None)
        if not request.tools:
            body.pop("tool_choice", None)
    if request.config != asked.config or request.tool_choice != asked.tool_choice or is_new_schema:
        _put_settings(asked, request, body)
    if request.edited or not asked.verbatim:
        inward.mend_reasoning(body, request)
    return asked.body if body == fields else body


def _put_messages(asked: Asked, request: Request, messages: Sequence[Message], body: Json) -> None:
    inward = asked.inward
    if inward.system_key:
        in_place = {id(m) for source in asked.turns for m in source.messages}
        written = {id(source.messages[0]): source.turns[0] for source in asked.system}
        pieces: list[Any] = []
        rest: list[Message] = []
        for message in messages:
            stays = id(message) in in_place or (inward.system_among_turns and rest)
            if message.role != "system" or stays:
                rest.append(message)
            else:
                pieces += [written[id(message)]] if id(message) in written else message.split()
        if pieces != list(written.values()):
            _put(body, [inward.system_key], inward.write_system(asked, pieces) if pieces else None)
        messages = rest
    turns = (m for m in (*asked.messages, *messages) if m.role == "assistant")
    calls = {call.id: call for turn in turns for call in turn.tool_calls}
    ids = (turn.get("id") for source in asked.turns for turn in source.turns)
    edit = Edit(asked, request, calls, {id for id in ids if isinstance(id, str)})
    body[inward.turns_key] = list(_turns(edit, messages))


def _turns(edit: Edit, messages: Sequence[Message]) -> Iterator[Any]:
    """The caller's own turns wherever their messages are still there, and new ones in between."""
    sources = [source for source in edit.asked.turns if source.messages]
    numbers = {id(source.messages[0]): number for number, source in enumerate(sources)}
    new: list[Message] = []
    position = following = 0
    while position < len(messages):
        number = numbers.get(id(messages[position]))
        kept = () if number is None else tuple(sources[number].messages)
        if number is None or tuple(messages[position : position + len(kept)]) != kept:
            new.append(messages[position])
            position += 1
            continue
        if new:
            yield from _edited(edit, new, sources[following:number])
        yield from sources[number].turns
        new, position, following = [], position + len(kept), number + 1
    if new:
        yield from _edited(edit, new, sources[following:])


def _edited(edit: Edit, new: list[Message], gone: list[Source]) -> list[Any]:
    """The turns for `new`, which is taken to be an edit of `gone` as far as their roles match."""
    edits: list[Sequence[Any]] = []
    for source in reversed(gone):
        old = list(source.messages)
        run = new[-len(old) :]
        splits_results = len(new) > len(old) and new[-len(old) - 1].role == run[0].role == "tool"
        if [m.role for m in run] != [m.role for m in old] or (splits_results and len(old) > 1):
            break
        del new[-len(old) :]
        if run == old:
            edits.append(source.turns)
        else:
            before, after = _written(edit, old), _written(edit, run)
            edits.append(_changed(list(source.turns), before, after))
    first = _written(edit, new) if new else []
    return [*first, *itertools.chain.from_iterable(reversed(edits))]


def _written(edit: Edit, run: list[Message]) -> list[Json]:
    """The caller's turns count as the provider's own. Another vendor's lose their signatures."""
    inward, request = edit.asked.inward, edit.request
    wire_format, origin = inward.wire_format, request.provider.origin_for(request)
    prepared: list[Message] = []
    for message in run:
        if message.role == "system":
            prepared += message.split()
        elif message.role != "assistant":
            prepared.append(message)
        elif message.origin == wire_format and message.signer is None:
            prepared.append(message.replace(origin=origin))
        else:
            prepared += history(request.replace(messages=[message], output=None))
    return inward.write_turns(edit, prepared)


def _changed(written: Any, before: Any, after: Any) -> Any:
    """The caller's `written` value, changed as our own encoding changed from `before` to `after`.

    This keeps the fields that records don't hold. Where the caller put the changed content
    somewhere else than we do, the object around it is replaced, so that none of the old survives.
    """
    merged = _CONFLICT if before == after else _merged(written, before, after)
    return after if merged is _CONFLICT else merged


def _merged(written: Any, before: Any, after: Any) -> Any:
    if before == after:
        return written
    if written == before:
        return after
    kinds = {type(written), type(before), type(after)}
    if kinds == {list} and len(written) == len(before) == len(after):
        items = list(map(_merged, written, before, after))
        return _CONFLICT if _CONFLICT in items else items
    if kinds == {list} and len(written) == len(before):  # parts were added or removed
        originals = dict(zip(map(to_json, before), written, strict=True))
        return [originals.get(to_json(part), part) for part in after]
    if _is_one_part(written, before) and type(after) is str:
        return [written[0] | {"text": after}]
    if kinds != {dict}:
        return _CONFLICT
    merged = dict(written)
    for name in before | after:
        old, new = before.get(name), after.get(name)
        if old != new:
            merged[name] = _merged(written.get(name), old, new)
            if merged[name] is _CONFLICT:
                return after
            if name not in after:
                del merged[name]
    return merged


def _is_one_part(written: Any, text: object) -> bool:
    """Whether the caller wrote, as a list of one part, what we write as a string."""
    part = written[0] if type(written) is list and len(written) == 1 else None
    return type(part) is dict and type(text) is str and part.get("text") == text


def _tools(asked: Asked, request: Request) -> list[Json]:
    def encoded(tool: Tool | ServerTool) -> Json:
        if isinstance(tool, ServerTool):
            return tool.definition
        return asked.inward.encoded_tool(_encode(_blank(request).replace(tools=[tool])))

    pairs = list(zip(asked.tools, asked.definitions, strict=True))
    kept = {id(tool): definition for tool, definition in pairs}
    by_name: dict[str, tuple[object, Json]] = {
        tool.name: (tool, definition) for tool, definition in pairs
    }
    tools = []
    for tool in request.tools:
        old, definition = by_name.get(tool.name, (None, {}))
        if id(tool) in kept:
            definition = kept[id(tool)]
        elif not isinstance(old, Tool):
            definition = encoded(tool)
        elif old != tool:
            definition = _changed(definition, encoded(old), encoded(tool))
        tools.append((tool, definition))
    return asked.inward.write_tools(asked, tools)


def _put_settings(asked: Asked, request: Request, body: Json) -> None:
    inward, old, new = asked.inward, asked.config, request.config
    for name in old.extras.keys() - new.extras.keys():
        _put(body, inward.extra_path(name), None)
    for name, value in new.extras.items():
        if value != old.extras.get(name):
            _put(body, inward.extra_path(name), value)

    stale = [name for name in DECLARED if getattr(old, name) != getattr(new, name)]
    if "max_tokens" in stale and new.max_tokens is not None:
        for name in TOKEN_LIMITS & old.extras.keys() & body.keys():
            body[name] = min(body[name], new.max_tokens)
    to_encode = {}
    for name in stale:
        value = getattr(new, name)
        given = [p for p in inward.settings.get(name, ()) if value_at(body, p) is not None]
        for path in given:
            _put(body, path.split("."), list(value) if isinstance(value, tuple) else value)
        if not given and value is not None:
            to_encode[name] = value
    changes: Json = {}
    if request.tool_choice != asked.tool_choice:
        stale.append("tool_choice")
        changes["tool_choice"] = request.tool_choice
    if request.response_schema is not asked.response_schema:
        stale.append("output")
        changes["output"] = request.output
    for name in stale:
        for path in inward.other_settings.get(name, ()):
            _put(body, path.split("."), None)
    if not (to_encode or changes):
        return

    # The codec knows where this model and host take a setting. A thinking budget needs the limit.
    limit = {} if "max_tokens" in to_encode else {"max_tokens": new.max_tokens}
    tools = request.tools if "tool_choice" in changes else ()
    without = _blank(request).replace(config=limit, tools=tools)
    with_them = without.replace(config=limit | to_encode, **changes)
    request.provider.codec.check(with_them)
    before, after = _encode(without), _encode(with_them)
    for name, value in after.items():
        if name not in (inward.turns_key, inward.system_key) and value != before.get(name):
            body[name] = _overlaid(body.get(name), value)


def _blank(request: Request) -> Request:
    return request.replace(
        messages=_ANY_TURN,
        tools=(),
        tool_choice=None,
        config=RuntimeConfig(),
        response_schema=None,
        edited=False,
    )


def _encode(request: Request) -> Json:
    body: Json = request.provider.codec.encode(request)
    return body


def _overlaid(under: object, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {name: _overlaid(under.get(name), value) for name, value in over.items()}


def _put(body: Json, path: Sequence[str], value: object) -> None:
    """Set a field, or with None remove it. Nested objects are the caller's, so they are copied."""
    name, *rest = path
    if rest:
        inner = dict(body[name]) if isinstance(body.get(name), dict) else {}
        _put(inner, rest, value)
        value = inner or None
    if value is None:
        body.pop(name, None)
    else:
        body[name] = value
