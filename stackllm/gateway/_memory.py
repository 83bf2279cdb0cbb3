"""What the gateway keeps between a tenant's calls: whole turns, and the ids that replies named."""

import asyncio
import hashlib
import json
import logging
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from stackllm_middleware.stores import Store

from .._chain import Handler
from .._records.blocks import ToolCall
from .._records.errors import InvalidRequestError, StackLLMError, StoreUnavailableError
from .._records.messages import AssistantMessage, Message
from .._records.request import Request
from .._records.response import Response
from .._records.storage import dump_messages, load_messages
from ..formats._inward import Asked, Reference
from ..formats._mapping.runs import runs_of
from ._call import Call

TURN_SECONDS = 24 * 3600
REFERENCE_SECONDS = 30 * 24 * 3600
MAX_TURN_BYTES = 4 * 1024 * 1024

_TURNS_PROBED = 3
_AT_ONCE = 32
_NOTHING_HIDDEN = b"-"
_SEE_CONVERSATION = b">"
"""Stored under a turn's own key, if the turn is stored under its conversation's key."""
_THINK_TAGS = re.compile(r"\s*<think>.*?</think>", re.DOTALL)
_ID_WORDS = re.compile(r"functions?|tool|call", re.IGNORECASE)
_RANDOM_RUN = re.compile(r"(?!\d{8})[A-Za-z0-9]{8}")
_canonical = json.JSONEncoder(sort_keys=True, default=str).encode
_log = logging.getLogger("stackllm.gateway")


class Turns:
    """One conversation's turns, with what the caller's format has no place for.

    That is signed reasoning, and the turns of our own tool loop. A turn is found again by its text
    and its calls, which are all that a caller is sure to send back. Unless a call has a random id,
    all that came before the turn must match too: many conversations have a "yes" and a "Done."
    Hashing all that is slow, so it is done only if a turn with the same text and calls was stored.
    """

    def __init__(
        self, store: Store, asked: Asked, tenant: str | None, context: Mapping[str, Any]
    ) -> None:
        self._store, self._asked, self._tenant, self._context = store, asked, tenant, context
        self._keeps_ids = asked.inward.wire_format != "gemini"
        self._is_known = False

    async def restored(self) -> tuple[Message, ...]:
        """The caller's messages, with each stored turn in place of the caller's copy of it."""
        messages = self._asked.messages
        positions = [i for i, message in enumerate(messages) if message.role == "assistant"]
        # Once a conversation has a stored turn, all its later ones are stored. So the last few
        # tell whether the others are worth looking up.
        found = await self._load(positions[-_TURNS_PROBED:])
        if not found:
            return messages
        self._is_known = True
        found |= await self._load(positions[:-_TURNS_PROBED])
        result: list[Message] = []
        ids: dict[str, str] = {}
        for position, message in enumerate(messages):
            if message.role == "assistant":
                stored = _parsed(found.get(position, _NOTHING_HIDDEN))
                ids = _stored_ids(message, stored) if stored else {}
                result += _with_cache_hint(stored, message) if stored else [message]
            elif message.role == "tool" and message.tool_call_id in ids:
                result.append(message.replace(tool_call_id=ids[message.tool_call_id]))
            else:
                result.append(message)
        return tuple(result)

    async def keep(self, shown: AssistantMessage, response: Response, *, whole: bool) -> None:
        """Store a reply. `whole` says that its last turn reaches the caller as it came."""
        turns, data = response.new_messages, _NOTHING_HIDDEN
        if len(turns) > 1 or (not whole and _hides_something(response.message)):
            data = dump_messages(turns).encode()
        elif not self._is_known:
            return
        key, now = self._key(shown), time.time()
        kept = data if len(data) <= MAX_TURN_BYTES else _NOTHING_HIDDEN
        entries = {key: kept}
        if not self._unique_ids(shown):
            entries = {self._key_at(len(self._asked.messages), key): kept, key: _SEE_CONVERSATION}
        try:
            for name, value in entries.items():
                await self._store.put(name, value, now + TURN_SECONDS, now)
        except StoreUnavailableError as error:
            _log.warning("a turn's reasoning wasn't stored: %s", error)

    async def _load(self, positions: list[int]) -> dict[int, bytes]:
        keys = {i: self._key(self._asked.messages[i]) for i in positions}
        try:
            found = await self._get(keys)
            marked = [i for i, value in found.items() if value == _SEE_CONVERSATION]
            found |= await self._get({i: self._key_at(i, keys[i]) for i in marked})
        except StoreUnavailableError as error:
            _log.warning("a conversation goes on without its reasoning: %s", error)
            return {}
        return {i: value for i, value in found.items() if value}

    async def _get(self, keys: dict[int, str]) -> dict[int, bytes | None]:
        return dict(zip(keys, await _get_all(self._store, list(keys.values())), strict=True))

    def _unique_ids(self, turn: Message) -> list[str]:
        """The ids of a turn's calls, or none if other conversations may have the same ones."""
        assert turn.role == "assistant"
        is_unique = self._keeps_ids and any(map(_has_random_id, turn.tool_calls))
        return [call.id for call in turn.tool_calls] if is_unique else []

    def _key(self, turn: Message) -> str:
        return _key("turn", self._tenant, self._unique_ids(turn), _digest(turn).hex())

    def _key_at(self, position: int, key: str) -> str:
        """The key for the turn that has `key`, at this position of this conversation."""
        return _key("turn", key, self._prefixes[position].hex())

    @cached_property
    def _prefixes(self) -> list[bytes]:
        """For each position, a digest of who is asking and of the messages before it."""
        # A tool may answer from the context, so two users' equal conversations must stay apart.
        context = {str(k): v for k, v in self._context.items() if isinstance(v, str | int)}
        body, metadata = self._asked.body, self._asked.body.get("metadata")
        user = metadata.get("user_id") if isinstance(metadata, dict) else None
        who = [context, user, body.get("user"), body.get("safety_identifier")]
        running = hashlib.sha256(_canonical(who).encode())
        prefixes = [running.digest()]
        for run in runs_of(self._asked.messages):
            # The reader gives the same records again only if their arguments are unchanged.
            for digest in run.once(_digests, partial(_digests, run.messages)):
                running.update(digest)
                prefixes.append(running.digest())
        return prefixes


def _has_random_id(call: ToolCall) -> bool:
    """False for an id that a server counts out, such as "call_0" or "functions.get_weather:0"."""
    return bool(_RANDOM_RUN.search(_ID_WORDS.sub("_", call.id.replace(call.name, "_"))))


def _digests(messages: Sequence[Message]) -> list[bytes]:
    return [_digest(message) for message in messages]


def _digest(message: Message) -> bytes:
    """Of what a message says. Callers move its cache hints, and may drop its ids and reasoning."""
    parts: list[object]
    if message.role == "assistant":
        parts = [_said(message.text), [(c.name, c.arguments) for c in message.tool_calls]]
    else:
        blocks = () if isinstance(message.content, str) else message.content
        files = [b.to_dict() | {"cache": None} for b in blocks if b.type != "text"]
        parts = [message.text.strip(), message.name if message.role == "user" else None, files]
    return hashlib.sha256(_canonical([message.role, parts]).encode()).digest()


async def going_on_without_reasoning(request: Request, call_next: Handler) -> Response:
    """A layer that sends a tool turn again as another model's, if Claude misses its thinking.

    That happens when the store has lost the turn, or the caller has edited it.
    """
    try:
        return await call_next(request)
    except InvalidRequestError as error:
        call, messages = request.received, request.messages
        if not (isinstance(call, Call) and error.status == 400 and "`thinking`" in str(error)):
            raise
        if call.wire_format == request.provider.wire_format and call.asked.verbatim:
            raise  # the caller had the thinking, and is the one to send it back
        last = max((i for i, m in enumerate(messages) if m.role == "assistant"), default=0)
        kinds = {block.type for block in messages[last].blocks}
        if "tool_use" not in kinds or "thinking" in kinds or "redacted_thinking" in kinds:
            raise
    renamed = [*messages[:last], *map(_with_new_ids, messages[last:])]
    return await call_next(request.replace(messages=renamed, edited=True))


def _with_new_ids(message: Message) -> Message:
    def new(id: str) -> str:
        return "call_" + hashlib.sha256(id.encode()).hexdigest()[:24]

    if message.role == "tool":
        return message.replace(tool_call_id=new(message.tool_call_id))
    if message.role != "assistant":
        return message
    blocks = [b.replace(id=new(b.id)) if b.type == "tool_use" else b for b in message.blocks]
    return message.replace(content=blocks)


async def note_references(store: Store, tenant: str, references: Iterable[Reference]) -> None:
    """Record that a tenant's own reply introduced some state at the vendor."""
    now = time.time()
    try:
        for reference in references:
            await store.put(_key("state", tenant, reference.id), b"1", now + REFERENCE_SECONDS, now)
    except StoreUnavailableError as error:
        _log.warning("a reply's ids weren't stored, so a reference to them will fail: %s", error)


async def foreign_references(
    store: Store, tenant: str, references: Sequence[Reference]
) -> list[Reference]:
    """Those of `references` that none of the tenant's replies introduced."""
    known = await _get_all(store, [_key("state", tenant, each.id) for each in references])
    return [each for each, value in zip(references, known, strict=True) if not value]


async def _get_all(store: Store, keys: Sequence[str]) -> list[bytes | None]:
    now = time.time()
    if getattr(store, "in_memory", False):  # there is no round trip to overlap
        return [await store.get(key, now) for key in keys]
    values: list[bytes | None] = []
    for start in range(0, len(keys), _AT_ONCE):
        values += await asyncio.gather(*(store.get(k, now) for k in keys[start : start + _AT_ONCE]))
    return values


def _key(kind: str, *parts: object) -> str:
    return f"gateway:{kind}:{hashlib.sha256(_canonical(parts).encode()).hexdigest()[:32]}"


def _said(text: str) -> str:
    """A turn's text without the reasoning that some frameworks send back in front of it."""
    start = 0
    while tagged := _THINK_TAGS.match(text, start):
        start = tagged.end()
    return text[start:].strip()


def _hides_something(turn: AssistantMessage) -> bool:
    """Whether a turn has more than text and calls."""
    return bool(turn.reasoning or turn.extras) or any(
        (block.type != "text" and block.type != "tool_use") or block.signature or block.extras
        for block in turn.blocks
    )


def _parsed(data: bytes) -> list[Message]:
    try:
        return [] if data == _NOTHING_HIDDEN else list(load_messages(data))
    except StackLLMError:  # written by a later release
        return []


def _stored_ids(shown: AssistantMessage, stored: Sequence[Message]) -> dict[str, str]:
    """The service's id for each of the caller's calls, where the two differ."""
    last = max(i for i, message in enumerate(stored) if message.role == "assistant")
    turn, answered = stored[last], {m.tool_call_id for m in stored[last:] if m.role == "tool"}
    assert turn.role == "assistant"
    own = [call.id for call in turn.tool_calls if call.id not in answered]
    return {call.id: id for call, id in zip(shown.tool_calls, own, strict=False) if call.id != id}


def _with_cache_hint(stored: list[Message], shown: AssistantMessage) -> list[Message]:
    hints = [shown.cache, *(getattr(block, "cache", False) for block in shown.blocks)]
    if hint := next(filter(None, hints), False):
        return [*stored[:-1], stored[-1].replace(cache=hint)]
    return stored
