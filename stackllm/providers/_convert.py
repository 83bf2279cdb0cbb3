"""Converting a history to and from the formats of the vendors' SDKs."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from pydantic import BaseModel

from .._records.messages import (
    Message,
    Messages,
    UserMessage,
    parse_messages,
)
from .._records.request import Request
from .._util.json import Json, loads, serialise
from ..formats._dicts import read_message, read_messages, read_openai
from ..formats._mapping.rules import inputs_of, refuse_block
from ..formats.anthropic._read import read as read_anthropic
from ._provider import Provider
from .anthropic import Anthropic
from .openai import OpenAI


def messages_from_openai(
    messages: Iterable[Mapping[str, Any] | BaseModel], *, origin: str | None = None
) -> list[Message]:
    """Translate the `messages` of a Chat Completions request, or a Responses request's `input`.

    `origin` names the provider that wrote the assistant turns, so that their reasoning goes back
    to no other.
    """
    return read_messages(messages, partial(read_openai, origin=origin))


def messages_from_anthropic(
    messages: Iterable[Mapping[str, Any] | BaseModel],
    system: str | Sequence[Mapping[str, Any]] | None = None,
    *,
    origin: str | None = "anthropic",
) -> list[Message]:
    """Translate the `messages` and `system` of a Messages request.

    Each `tool_result` becomes a tool message, and the rest of its turn a user message after them.
    `origin` marks the assistant turns, so that their thinking goes to no other provider.
    """
    reader = partial(read_anthropic, origin=origin)
    first = read_message({"role": "system", "content": system}, "system", reader) if system else []
    return [*first, *read_messages(messages, reader)]


def messages_to_openai(messages: Messages) -> list[Json]:
    """The `messages` that `OpenAI` would send. Other vendors' thinking is left out."""
    url = "https://api.openai.com/v1"
    turns: list[Json] = _encode(
        OpenAI("gpt", api_key="unused", base_url=url, origin="openai"), messages
    )["messages"]
    return turns


def messages_to_anthropic(messages: Messages) -> Json:
    """The `messages` and any `system` that `Anthropic` would send, as keyword arguments."""
    url = "https://api.anthropic.com"
    body = _encode(
        Anthropic("claude", api_key="unused", base_url=url, origin="anthropic"), messages
    )
    return {key: body[key] for key in ("system", "messages") if key in body}


def _encode(provider: Provider, messages: Messages) -> Json:
    """A request body for part of a conversation, which need not be ready to send."""
    history = parse_messages(messages)
    # A codec expects something before a tool result.
    padding = [UserMessage(content="-")] if not history or history[0].role == "tool" else []
    request = Request(provider, [*padding, *history], config={"max_tokens": 1})
    for position, message in inputs_of(history):
        for block in message.blocks:
            if block.type == "opaque" and block.wire_format not in (None, provider.wire_format):
                what = f"a block in {block.wire_format}'s format"
                refuse_block(request, position, what, "remove it")
    provider.codec.check(request)
    # Through JSON, so that the caller can change the result without changing the messages.
    body: Json = loads(serialise(provider.codec.encode(request), "messages"))
    del body["messages"][: len(padding)]
    return body
