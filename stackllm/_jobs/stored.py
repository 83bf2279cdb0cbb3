"""A row's id, request and reply, in the forms that a checkpoint stores.

These forms are part of the checkpoint's format. A change to an id's text or a request's digest
makes every unfinished job pay again for all of its rows.
"""

import hashlib
import operator
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any, cast
from uuid import UUID

from pydantic import BaseModel
from pydantic_core import to_json

from .._chain import Layer
from .._records.errors import InvalidRequestError, StructuredOutputError
from .._records.messages import Message, parse_messages
from .._records.request import Request
from .._records.response import Response
from .._records.schema import Schema, with_parsed
from .._records.tools import Tool
from .._records.wire import dumps
from .._util.headers import is_secret_header
from .._util.json import loads
from ..formats._mapping.reading import finish_by_content, objects_in
from ..providers._provider import Provider

UNFINISHED = {
    "error": "the provider ended the reply with an error",
    "content_filter": "the model refused, or its reply was filtered",
}
"""A reply with one of these finish reasons leaves its row unfinished."""
_SCALARS = (str, bytes, int, float, Decimal, UUID, date, time, timedelta, PurePath, type(None))
_MAX_CONTEXT_DEPTH = 32


def encode_id(id: Any) -> str:
    """The id as JSON, so that 1 and "1" differ."""
    try:
        if id is not None and isinstance(id, Hashable):
            return to_json(id, fallback=operator.index).decode()  # numpy's integers aren't ints
    except (TypeError, ValueError):
        pass
    raise InvalidRequestError(
        "a row's id must be the same in every run: a string, a number, a UUID or a tuple of "
        f"those, not {id!r:.80}"
    )


def digest_settings(request: Request, layers: Iterable[Layer]) -> bytes:
    """A digest of what shapes the answer besides the messages.

    The credential and headers are left out, so that a job can go on after they change. The address
    and the context make up the row's `origin`.
    """
    schema, choice = request.response_schema, request.tool_choice
    config = request.config
    settings: dict[str, Any] = {
        "model": request.provider.model,
        "tools": [tool.to_dict() for tool in (*request.tools, *_tools_of(layers))],
        "tool_choice": choice if isinstance(choice, str | None) else choice.to_dict(),
        "config": config.replace(extras=dict(sorted(config.extras.items()))).to_dict(),
        "schema": None if schema is None else _schema_of(request).json(),
    }
    if request.approvals:
        settings["approved"] = sorted(call for call, yes in request.approvals.items() if yes)
    return hashlib.sha256(dumps(settings, "arguments")).digest()


def digest_request(request: Request, settings: bytes) -> str:
    messages = dumps([message.to_dict() for message in request.messages], "messages")
    return hashlib.sha256(settings + messages).hexdigest()


def plain_data(values: Mapping[Any, Any], within: tuple[int, ...] = ()) -> dict[str, str]:
    """Each value that is data, as text that is equal in every run. Other objects are left out."""
    texts = ((_as_text(key, within), _as_text(value, within)) for key, value in values.items())
    return {key: text for key, text in texts if key and text}


def _as_text(value: object, within: tuple[int, ...]) -> str:
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, _SCALARS):
        return ascii(value)
    if id(value) in within or len(within) > _MAX_CONTEXT_DEPTH:
        return ""
    within = (*within, id(value))
    if isinstance(value, BaseModel):
        value = dict(value)
    elif is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in fields(value)}
    if isinstance(value, Mapping):
        return digest_context(plain_data(value, within))
    if isinstance(value, list | tuple | set | frozenset):
        items = [text for item in value if (text := _as_text(item, within))]
        return f"[{','.join(items if isinstance(value, list | tuple) else sorted(items))}]"
    return str(value) if isinstance(value, Number) else ""  # as numpy's are


def digest_context(plain: Mapping[str, str]) -> str:
    return hashlib.sha256(ascii(sorted(plain.items())).encode()).hexdigest()[:32]


def origin(request: Request, context: str) -> str:
    """Where a reply comes from: the provider's address, and the digest of the context."""
    provider = cast(Provider, request.provider)
    simulated = "a simulation of " if provider._connection.is_simulated else ""
    return sys.intern(f"{simulated}{provider.base_url} {context}")


def address_of(origin: str) -> str:
    return origin.rpartition(" ")[0]


def encode_turns(turns: Sequence[Message]) -> str:
    return dumps([turn.to_dict() for turn in turns], "turns").decode()


def decode_turns(stored: str | None) -> tuple[Message, ...]:
    return parse_messages(loads(stored)) if stored else ()


def encode_response(response: Response) -> str:
    """Everything but `parsed`, which may be of any type, and is made again from the text."""
    plain = response.to_dict()
    plain.pop("parsed", None)
    plain["headers"] = {k: v for k, v in response.headers.items() if not is_secret_header(k)}
    return to_json(plain, fallback=repr, inf_nan_mode="strings", bytes_mode="base64").decode()


def decode_response(stored: str, request: Request) -> Response | None:
    """None if the reply is no longer a valid answer, as when its class has gained a validator."""
    try:
        response = _as_stored(stored)
        if request.response_schema is None:
            return response
        if response.output_strategy is None:  # a layer answered by itself, perhaps in prose
            return with_parsed(request, response)
        return _schema_of(request).read(response)
    except (ValueError, StructuredOutputError):
        return None


def is_unfinished(stored: str) -> bool:
    """Whether a reply in a checkpoint of format 1 broke off or was blocked.

    That format's release stored such replies, and read a block by the host's guardrail as "stop".
    """
    from ..formats.openai._response import finish_reason  # late: only an upgrade needs this format

    try:
        response = _as_stored(stored)
    except ValueError:
        return False  # `decode_response` rejects it
    body = response.raw if isinstance(response.raw, dict) else {}
    is_filtered = "content_filter" in map(finish_reason, objects_in(body, "choices")[:1])
    return is_filtered or finish_by_content(response, body) in UNFINISHED


def _as_stored(stored: str) -> Response:
    # A later release may store fields that this one doesn't know.
    known = {k: v for k, v in loads(stored).items() if k in Response.model_fields}
    return Response.model_validate(known)


def _schema_of(request: Request) -> Schema:
    return Schema(request.response_schema, "response_schema", request.provider.limits)


def _tools_of(layers: Iterable[Layer]) -> list[Tool]:
    """The tools that layers such as `ToolLoop` add to every request."""
    lists = (getattr(layer, "tools", None) for layer in layers)
    return [t for ts in lists if isinstance(ts, tuple | list) for t in ts if isinstance(t, Tool)]
