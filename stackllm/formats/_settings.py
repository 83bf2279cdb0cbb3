"""The vendor-specific settings that bind a call: to a safeguard, an account, or an action.

Extras, headers and vendors' tools are otherwise opaque to us. These are the ones that decide
whether a call may be repeated, cached or moved to another host.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._records.request import Request
from .._records.tools import ServerTool
from .._util.headers import is_secret_header


def _blocks_content(settings: Any) -> bool:
    return any(v.startswith("BLOCK_") and v != "BLOCK_NONE" for _, v in _strings(settings))


def _restricts_routing(preferences: Any) -> bool:
    return isinstance(preferences, Mapping) and (
        preferences.get("data_collection") == "deny"
        or preferences.get("allow_fallbacks") is False
        or any(map(preferences.get, ("zdr", "only", "ignore")))
    )


_Safeguards = dict[str, Callable[[Any], bool]]
"""A pattern for each name, as `_plain` spells it, and whether a value restricts the call."""

_GUARDRAILS: _Safeguards = {
    r".*guardrail.*": bool,  # Bedrock's extras and headers, Mistral, LiteLLM's proxy
    r"modelarmorconfig": bool,  # Vertex
    r"safetysettings": _blocks_content,  # Gemini
    r"moderation": bool,  # OpenAI
    r"xpolicyid": bool,  # Azure
    r"safeprompt": bool,  # Mistral
    r"xdashscopedatainspection": bool,  # Alibaba
}
_RESIDENCY: _Safeguards = {
    r"storagerouting": bool,  # OpenAI
    r"inferencegeo": lambda geography: geography not in (None, "global"),  # Anthropic
    r"provider": _restricts_routing,  # OpenRouter
}
_SAFEGUARDS = _GUARDRAILS | _RESIDENCY
_STORED_CONTEXT = ("previousresponseid", "conversation", "prompt", "cachedcontent")
_TOOL_LISTS = ("tools", "mcpservers", "datasources")
_ACCOUNT_HEADER = re.compile(
    r"organi[sz]ation|project|workspace|account|tenant|bill|(^|-)(org|team)(-|$)|portkey-config"
)
_CREDENTIAL = re.compile(
    r".*(apikey|accesskey|secret|password|credential|connectionstring).*|.*authorization"
    r"|.*(access|auth|authorization|api|session|bearer|refresh|azuread)token|key|token|auth|cookie"
)
_REMOTE_TOOL = re.compile(r"mcp|connector")


def is_safeguard(name: str) -> bool:
    """Whether an extra or a header of this name is a guardrail or a data-residency setting."""
    return any(re.fullmatch(pattern, _plain(name)) for pattern in _SAFEGUARDS)


def safeguards_in(settings: Mapping[str, Any], kind: _Safeguards = _SAFEGUARDS) -> list[str]:
    """The names of those extras or headers that are safeguards, and whose values restrict."""
    return [
        name
        for name, value in settings.items()
        if any(re.fullmatch(p, _plain(name)) and binds(value) for p, binds in kind.items())
    ]


def unmatched_safeguards(settings: Mapping[str, Any], others: Mapping[str, Any]) -> list[str]:
    """The safeguards in `settings` for which `others` has none of the same kind."""
    lacking = (kind for kind in (_GUARDRAILS, _RESIDENCY) if not safeguards_in(others, kind))
    return [name for kind in lacking for name in safeguards_in(settings, kind)]


def stored_context_in(extras: Mapping[str, Any]) -> list[str]:
    """The names of the extras that refer to a part of the prompt that the service holds."""
    return [name for name, value in extras.items() if value and _plain(name) in _STORED_CONTEXT]


def tool_lists_in(extras: Mapping[str, Any]) -> list[str]:
    """The names of the extras that give the model tools or data sources."""
    return [name for name, value in extras.items() if value and _plain(name) in _TOOL_LISTS]


def is_account_header(name: str) -> bool:
    """Whether a header holds a credential, or names the account that a call is billed to."""
    return is_secret_header(name) or _ACCOUNT_HEADER.search(name) is not None


def holds_credential(name: str, value: Any) -> bool:
    """Whether an extra or a tool's definition is a credential, or has one at any depth."""
    return any(_CREDENTIAL.fullmatch(_plain(key)) for key, _ in _strings(value, name))


def has_side_effects(request: Request) -> bool:
    """Whether the service may change something outside its reply while it answers."""
    extras = request.config.extras
    tools: list[Any] = [tool.definition for tool in request.tools if isinstance(tool, ServerTool)]
    if not (extras or tools):
        return False
    # A stored conversation is appended to, and a named container keeps its files.
    if any(map(extras.get, ("mcp_servers", "conversation", "container"))):
        return True
    if isinstance(extras.get("prompt"), Mapping):  # a stored prompt has tools that we can't see
        return True
    if isinstance(extras.get("tools"), list | tuple):
        tools += extras["tools"]
    return any(isinstance(tool, Mapping) and _acts(tool) for tool in tools)


def _acts(tool: Mapping[str, Any]) -> bool:
    # Gemini's tools have no type, and are named by their keys.
    if _REMOTE_TOOL.search(_plain(str(tool.get("type") or list(tool)))):
        return True
    sandbox = tool.get("container") or tool.get("environment")
    if isinstance(sandbox, Mapping):  # a new sandbox with no network has no effect outside it
        network = dict(_strings(sandbox.get("network_policy"))).get("type", "disabled")
        return "container_id" in sandbox or network != "disabled"
    return tool.get("type") == "code_interpreter" and sandbox not in (None, "auto")


def _plain(name: str) -> str:
    """One spelling for snake case, camel case and headers."""
    return name.lower().replace("_", "").replace("-", "")


def _strings(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Every string in a JSON value, with the key that holds it."""
    pending, seen = [(name, value)], set()
    while pending:
        name, value = pending.pop()
        if isinstance(value, str):
            yield name, value
        elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
            seen.add(id(value))  # the encoder reports a cycle, later
            is_map = isinstance(value, Mapping)
            pending += [(str(k), value[k]) for k in value] if is_map else [(name, v) for v in value]
