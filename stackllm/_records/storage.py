"""Conversations as versioned JSON."""

import codecs

from .._util.json import loads
from .errors import InvalidRequestError
from .messages import Message, Messages, parse_messages
from .wire import dumps

FORMAT = "stackllm.messages"
VERSION = 1


def dump_messages(messages: Messages) -> str:
    """JSON from which `load_messages` gives back equal messages."""
    plain = [message.to_dict() for message in parse_messages(messages)]
    stored = {"format": FORMAT, "version": VERSION, "messages": plain}
    return dumps(stored, "conversation").decode()


def load_messages(text: str | bytes) -> list[Message]:
    """Read what `dump_messages` wrote, or a plain JSON list of message dicts."""
    if not isinstance(text, str | bytes | bytearray):
        raise InvalidRequestError(
            f"load_messages takes JSON as text or bytes, not {type(text).__name__}"
        )
    try:
        data = text.encode() if isinstance(text, str) else bytes(text)
        data.decode()  # so that a wrong encoding isn't reported as a syntax error
        stored = loads(data.removeprefix(codecs.BOM_UTF8))
    except UnicodeError as error:
        raise InvalidRequestError(f"the conversation isn't UTF-8 text: {error}") from None
    except ValueError as error:
        raise InvalidRequestError(f"the conversation isn't valid JSON: {error}") from None
    return list(parse_messages(stored if isinstance(stored, list) else _unwrap(stored)))


def _unwrap(stored: object) -> Messages:
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise InvalidRequestError(
            f'a conversation is a JSON list of messages, or an object with "format": "{FORMAT}"'
        )
    version, messages = stored.get("version"), stored.get("messages")
    if type(version) is not int or version < 1:
        raise InvalidRequestError(f"the conversation's format version, {version!r}, isn't valid")
    if version > VERSION:
        raise InvalidRequestError(
            f"the conversation has format version {version}, which is newer than the "
            f"version {VERSION} that this stackllm reads; upgrade stackllm"
        )
    if not isinstance(messages, list):
        raise InvalidRequestError('the conversation has no "messages" list')
    return messages
