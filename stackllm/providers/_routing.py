"""What a request sheds and gains when it moves to another provider."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._records.config import RuntimeConfig
from .._records.errors import InvalidRequestError
from .._records.messages import Message
from .._records.tools import ServerTool, Tool
from .._records.wire import parse_headers
from .._util.json import Json
from ..formats._settings import (
    holds_credential,
    is_account_header,
    safeguards_in,
    stored_context_in,
    tool_lists_in,
    unmatched_safeguards,
)

if TYPE_CHECKING:
    from .._records.protocols import ProviderLike
    from .._records.request import Request
    from . import Provider


def for_provider(request: Request, new: Provider, given: RuntimeConfig) -> dict[str, Any]:
    """The fields of `request` that change when `new` takes it over.

    `given` is the call's config as it was before the provider's was put under it.
    """
    old = request.provider
    same_format = new.wire_format == old.wire_format
    declared = _own(request.config.declared(), old.config.declared(), given.declared())
    extras = _own(request.config.extras, old.config.extras, given.extras)
    headers = dict(request.headers)
    _check_can_take(request, new, extras)
    if not same_format:
        extras, headers = {}, {}
    elif new.base_url != old.base_url:
        extras = {k: v for k, v in extras.items() if not holds_credential(k, v)}
        headers = {k: v for k, v in headers.items() if not is_account_header(k)}
    own = RuntimeConfig(**declared, extras=extras)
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


def extras_left_behind(extras: Json, old: Provider, new: Provider) -> Json:
    """Those of a client's extras that don't go with a call that names the provider `new`."""
    if new.wire_format != old.wire_format:
        return extras
    if new.base_url == old.base_url:
        return {}
    unknown = [] if _is_same_service(old, new) else safeguards_in(extras)
    return {k: v for k, v in extras.items() if k in unknown or holds_credential(k, v)}


def check_safeguards(dropped: Json, provider: Provider, request: Request) -> None:
    """Raise if a call to `provider` has lost a guardrail or a data-residency setting."""
    own = {**request.config.extras, **provider._endpoint.headers, **request.headers}
    if lost := unmatched_safeguards(dropped, own):
        raise InvalidRequestError(
            f"{provider!r} is another service, so it can't honour the client's {', '.join(lost)}; "
            "give it such a setting in its own config or headers, or call it from another client"
        )


def _check_can_take(request: Request, new: Provider, extras: Json) -> None:
    """Raise if the call would lose a setting without which its answer isn't the one asked for."""
    old = request.provider
    same_format = new.wire_format == old.wire_format
    if same_format and new.base_url == old.base_url:
        return
    lost = stored_context_in(extras)
    lost += [k for k in tool_lists_in(extras) if not same_format or holds_credential(k, extras[k])]
    if not (same_format and _is_same_service(old, new)):
        # A backup that is configured with the same setting is taken to understand it.
        known = {*new.config.extras, *new._endpoint.headers} if same_format else set()
        lost += [k for k in safeguards_in({**extras, **request.headers}) if k not in known]
    for tool in request.tools:
        if isinstance(tool, ServerTool) and holds_credential("", tool.definition):
            lost.append(f"tool {tool.name!r}, which holds a credential")
    if lost:
        raise InvalidRequestError(
            f"{new!r} can't take over this call from {old!r}, because of its {', '.join(lost)}"
        )


def _is_same_service(one: ProviderLike, other: ProviderLike) -> bool:
    """Whether two addresses are, for example, one cloud's regions."""
    # Bedrock's guardrails aren't applied at its Mantle endpoint.
    same_api = ("bedrock-mantle" in one.base_url) == ("bedrock-mantle" in other.base_url)
    return same_api and one.host.name is not None and one.host.name == other.host.name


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
