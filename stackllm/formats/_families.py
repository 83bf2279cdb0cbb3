"""What we know of each family of models, as one table that every format and host reads."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from .._records.request import Request

_Version = tuple[int, int]
_TEXT = frozenset({"text"})
_EVERY_KIND = frozenset({"text", "image", "document"})


@dataclass(frozen=True)
class Family:
    """The defaults fit a current model that we know nothing about."""

    maker: str | None = None
    """Only one maker's models can verify each other's signed reasoning."""
    native_output: bool = True
    forced_tools: bool = True
    system_prompt: bool = True
    audio_and_video: bool = True
    """If not, it takes neither."""
    reasons: bool = True
    reasons_unasked: bool = False
    """With no reasoning setting, it may still be billed for reasoning that it doesn't show."""
    takes_effort: bool = True
    """If not, it takes only a budget of tokens for its thinking."""

    # Claude, in the Messages and Converse formats
    is_claude_release: bool = False
    """The name shows which Claude it is, so Claude's limits on settings can be checked."""
    binds_thinking: bool = False
    """It refuses a thinking block after anything before that block has changed."""
    thinking_off: str = "disabled"
    """The `thinking.type` that `reasoning="none"` becomes."""
    automatic_cache: bool = True
    """A `cache_control` at the top of the body marks the end of the prompt."""
    regional_premium: bool = False
    """It costs more at one of Vertex's regions than at the global endpoint."""

    # Gemini's format
    functions_with_others: bool = True
    """A request with functions may also have JSON output or built-in tools."""
    media_in_responses: bool = True
    bills_each_search: bool = True
    """If not, a reply is billed for one search, however many it made."""
    task_as_prefix: bool = False
    """An embedding's task and title are written before its text."""

    # Chat Completions
    quirks: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Quirks`. They apply wherever the host has no rule of its own for the field."""

    # Bedrock
    mantle_path: str = "/v1"
    effort_path: tuple[str, ...] = ("reasoning_effort",)
    """Where a reasoning effort goes in Converse's `additionalModelRequestFields`."""
    effort_has_switch: bool = False
    """A `type` beside the effort turns reasoning on or off."""
    takes_signatures: bool = True
    citations: bool = False
    result_status: bool = False
    """A tool result may say that it is an error."""
    cache_points: frozenset[str] = frozenset()
    """Where cache points may stand: `messages` (the system prompt too) and `tools`."""
    long_cache: bool = False
    in_results: frozenset[str] = _TEXT
    """The kinds of block that a tool result may hold."""
    beside_results: frozenset[str] = _EVERY_KIND
    """The kinds of block that may share a turn with tool results."""
    text_beside_calls: bool = True

    @property
    def is_claude(self) -> bool:
        return self.maker == "anthropic"


class _Row:
    """Sets `facts` for the models whose name, in lower case, holds a match of `pattern`.

    `on` limits the row to a wire format or a host. `since` and `before` limit it to some of
    Claude's releases.
    """

    def __init__(
        self,
        pattern: str,
        on: str | None = None,
        since: _Version | None = None,
        before: _Version | None = None,
        **facts: Any,
    ) -> None:
        self.pattern, self.on, self.facts = pattern, on, facts
        self._since, self._before = since, before

    def covers(self, version: _Version | None) -> bool:
        if version is None:
            return not (self._since or self._before)
        return (self._since or (0, 0)) <= version < (self._before or (100, 0))


_CLAUDE = r"claude|anthropic\."
_FRONTIER = r"claude-(fable|mythos)"
_MISTRAL = r"[sx]tral"  # Mistral, Mixtral, Codestral, Devstral, Pixtral...
_CACHES: dict[str, Any] = {"cache_points": frozenset({"messages", "tools"}), "long_cache": True}
_BASIC: dict[str, Any] = {"native_output": False, "takes_signatures": False}
# A model that thinks between tool calls refuses a conversation that has lost that reasoning.
_KEEPS_REASONING = {"reasoning_field": "reasoning_content", "empty_reasoning": True}

# Every row that matches applies, and a later one overrides an earlier one.
_ROWS = (
    _Row(r"llama", maker="meta"),
    _Row(r"meta\.", "converse", **_BASIC, in_results=_EVERY_KIND, beside_results=frozenset()),
    _Row(r"meta\.llama3", "converse", text_beside_calls=False),
    _Row(r"qwen|qwq", maker="alibaba"),
    _Row(r"qwen\.", "converse", effort_path=("reasoning_config",), takes_signatures=False),
    _Row(r"glm-", maker="zai"),
    _Row(r"minimax", maker="minimax"),
    _Row(r"kimi|moonshot", maker="moonshot"),
    _Row(r"kimi-k(2[.p-](thinking|[5-9]\b)|[3-9])", quirks=_KEEPS_REASONING),
    _Row(r"deepseek", maker="deepseek"),
    _Row(r"deepseek-(reasoner|v3[.p][2-9]|v[4-9])", quirks=_KEEPS_REASONING),
    _Row(r"(amazon|ai21|cohere|writer)\.|deepseek\.r1", "converse", **_BASIC),
    _Row(r"writer\.", "converse", beside_results=frozenset()),
    _Row(
        r"amazon\.nova",
        maker="amazon",
        effort_path=("reasoningConfig", "maxReasoningEffort"),
        effort_has_switch=True,
        result_status=True,
        cache_points=frozenset({"messages"}),
        in_results=frozenset({"text", "image"}),
    ),
    _Row(
        _MISTRAL,
        maker="mistral",
        quirks={
            "call_id": r"[A-Za-z0-9]{9}",
            "system_after": ("system", "user"),
            "user_after_tool": False,
        },
    ),
    _Row(r"mistral\.", "converse", **_BASIC, beside_results=frozenset(), text_beside_calls=False),
    _Row(
        r"mistral\.(magistral|ministral|voxtral|mistral-large-3)",
        "converse",
        native_output=True,
        text_beside_calls=True,
    ),
    _Row(r"grok|xai\.", maker="xai", effort_path=("reasoning", "effort"), mantle_path="/openai/v1"),
    _Row(r"xai\.", "converse", native_output=False),
    _Row(r"gpt-|openai\.|(^|/)o\d\b", maker="openai"),
    _Row(r"^(ft:)?(gpt-[34]|chatgpt-)", reasons=False),
    _Row(r"openai\.(?!gpt-oss)", effort_path=("reasoning", "effort"), mantle_path="/openai/v1"),
    _Row(r"(gpt-[345]|(^|/)o[134]\b)(?!.*(audio|realtime))", audio_and_video=False),
    _Row(r"(^|[/.])o\d\b|gpt-[5-9]|codex", reasons_unasked=True),
    _Row(r"gemini-(?!1\.|2\.0)|grok-(?![12]\b)", reasons_unasked=True),
    _Row(r"gpt-oss", takes_signatures=False),
    _Row(r"gemini|gemma", maker="google"),
    _Row(
        r"gemini-[12]\b",
        takes_effort=False,
        functions_with_others=False,
        media_in_responses=False,
        bills_each_search=False,
    ),
    _Row(r"gemini-embedding-[2-9]", task_as_prefix=True),
    _Row(r"gemma-[1-3]", "gemini", native_output=False, system_prompt=False),
    _Row(r"gemma-[4-9]", mantle_path="/openai/v1"),
    _Row(
        _CLAUDE,
        maker="anthropic",
        audio_and_video=False,
        quirks={"call_id": r"[A-Za-z0-9_-]{1,40}"},
        citations=True,
        result_status=True,
        **_CACHES,
        in_results=_EVERY_KIND,
        beside_results=frozenset({"text", "image"}),
    ),
    _Row(_CLAUDE, since=(1, 0), is_claude_release=True),
    _Row(_CLAUDE, "anthropic", before=(4, 5), native_output=False),
    _Row(_CLAUDE, "converse", before=(4, 5), native_output=False),
    _Row(_CLAUDE, since=(4, 5), regional_premium=True),
    _Row(_CLAUDE, before=(4, 6), takes_effort=False),
    _Row(_CLAUDE, since=(5, 5), forced_tools=False, binds_thinking=True),
    _Row(_CLAUDE, since=(5, 0), reasons_unasked=True),
    _Row(_FRONTIER, forced_tools=False, reasons_unasked=True),
    _Row(_FRONTIER, since=(5, 1), binds_thinking=True),
    _Row(r"claude-sonnet", since=(5, 5), thinking_off="between_tools"),
    _Row(_CLAUDE, "bedrock", automatic_cache=False),
    _Row(_CLAUDE, "bedrock", since=(4, 7), automatic_cache=True, native_output=False),
    # An application inference profile hides its model, so send what the caller asked for.
    _Row(r"^arn:[^.]*$", citations=True, **_CACHES),
)

# Finds the release inside a host's id too: us.anthropic.claude-opus-4-5-20251101-v1:0,
# claude-sonnet-4@20250514, anthropic/claude-3.7-sonnet. A date is not a minor version.
_CLAUDE_RELEASE = re.compile(
    r"claude-(?:(?:opus|sonnet|haiku|fable|mythos|instant)-)?"
    r"(?:v?(?P<major>\d{1,2})(?!\d)(?:[-.](?P<minor>\d{1,2})(?!\d))?|preview)"
)


@lru_cache(maxsize=256)
def family_named(model: str, wire_format: str | None = None, host: str | None = None) -> Family:
    name, version = model.lower(), None
    if found := _CLAUDE_RELEASE.search(name):
        # Mythos Preview has no number. It came between 4.6 and 4.7.
        version = (int(found["major"]), int(found["minor"] or 0)) if found["major"] else (4, 6)
    family = Family()
    for row in _ROWS:
        applies = row.on in (None, wire_format, host) and row.covers(version)
        if applies and re.search(row.pattern, name):
            family = replace(family, **row.facts)
    return family


def family_of(request: Request) -> Family:
    provider = request.provider
    family = family_named(provider.model, provider.wire_format, provider.host.name)
    # `origin="anthropic"` tells us that an ARN stands for Claude.
    if (
        family.maker is None
        and provider.model.startswith("arn:")
        and provider.origin == "anthropic"
    ):
        return family_named("claude", provider.wire_format, provider.host.name)
    return family
