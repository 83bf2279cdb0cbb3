"""What a request sheds and gains when it moves to another provider."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._util.headers import is_secret_header
from .._util.json import Json
from .config import RuntimeConfig
from .messages import Message
from .tools import Tool
from .wire import parse_headers

if TYPE_CHECKING:
    from ..providers import Provider
    from .request import Request


def for_provider(request: Request, new: Provider, given: RuntimeConfig) -> dict[str, Any]:
    """The fields of `request` that change when `new` takes it over.

    `given` is the call's config as it was before the provider's was put under it.
    """
    old = request.provider
    same_format = new.wire_format == old.wire_format
    declared = _own(request.config.declared(), old.config.declared(), given.declared())
    extras = _own(request.config.extras, old.config.extras, given.extras) if same_format else {}
    own = RuntimeConfig(**declared, extras=extras)
    headers = {
        name: value
        for name, value in request.headers.items()
        if same_format and (new.base_url == old.base_url or not is_secret_header(name))
    }
    changes = {
        "config": new.config.merge(own),
        "headers": parse_headers(headers),
        "_own_config": own,
    }
    if not same_format:
        changes["messages"] = tuple(map(_without_extras, request.messages))
        changes["tools"] = tuple(
            tool.replace(extras={}) if isinstance(tool, Tool) and tool.extras else tool
            for tool in request.tools
        )
    return changes


def _own(settings: Json, defaults: Json, given: Json) -> Json:
    # A provider's setting that a layer has since changed belongs to the call.
    return {
        k: v for k, v in settings.items() if k in given or k not in defaults or v != defaults[k]
    }


def _without_extras(message: Message) -> Message:
    # An assistant's turn is left alone: its origin already keeps its extras from others.
    if message.role == "system" or message.role == "assistant":
        return message
    if message.role == "tool" and message.extras:
        message = message.replace(extras={})
    if isinstance(message.content, str):
        return message
    blocks = [b if b.type == "opaque" else b.replace(extras={}) for b in message.content]
    return message.replace(content=blocks)
