"""What each family of models takes. Bedrock gives them one format, but not one set of rules."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from ..._records.request import Request
from ..._util.json import Json

_EVERY_KIND = frozenset({"text", "image", "document"})


def _nova_effort(effort: str) -> Json:
    on = {"type": "enabled", "maxReasoningEffort": effort}
    return {"reasoningConfig": {"type": "disabled"} if effort == "none" else on}


@dataclass(frozen=True)
class Family:
    """The defaults fit a model that we know nothing about."""

    effort: Callable[[str], Json] = lambda effort: {"reasoning_effort": effort}
    """The `additionalModelRequestFields` that ask for a reasoning effort."""
    native_output: bool = True
    takes_signatures: bool = True
    citations: bool = False
    result_status: bool = False
    """A tool result may say that it is an error."""
    cache_points: frozenset[str] = frozenset()
    """Where cache points may stand: `messages` (the system prompt too) and `tools`."""
    long_cache: bool = False
    in_results: frozenset[str] = frozenset({"text"})
    """The kinds of block that a tool result may hold."""
    beside_results: frozenset[str] = _EVERY_KIND
    """The kinds of block that may share a turn with tool results."""


CLAUDE = Family(
    citations=True,
    result_status=True,
    cache_points=frozenset({"messages", "tools"}),
    long_cache=True,
    in_results=_EVERY_KIND,
    beside_results=frozenset({"text", "image"}),
)
_FAMILIES = {
    r"anthropic\.|claude": CLAUDE,
    r"amazon\.nova": Family(
        _nova_effort,
        native_output=False,
        takes_signatures=False,
        result_status=True,
        cache_points=frozenset({"messages"}),
        in_results=frozenset({"text", "image"}),
    ),
    r"meta\.": Family(
        native_output=False,
        takes_signatures=False,
        in_results=_EVERY_KIND,
        beside_results=frozenset(),
    ),
    r"mistral\.(magistral|ministral|voxtral|mistral-large-3)": Family(
        takes_signatures=False, beside_results=frozenset()
    ),
    r"mistral\.": Family(native_output=False, takes_signatures=False, beside_results=frozenset()),
    r"qwen\.": Family(lambda effort: {"reasoning_config": effort}, takes_signatures=False),
    r"openai\.gpt-oss": Family(takes_signatures=False),
    r"openai\.|xai\.": Family(lambda effort: {"reasoning": {"effort": effort}}),
    r"(amazon|ai21|cohere|writer)\.|deepseek\.r1": Family(
        native_output=False, takes_signatures=False
    ),
    # An application inference profile hides its model, so send what the caller asked for.
    r"^arn:": Family(citations=True, cache_points=CLAUDE.cache_points, long_cache=True),
}


@lru_cache(maxsize=256)
def family_named(model: str) -> Family:
    return next((f for pattern, f in _FAMILIES.items() if re.search(pattern, model)), Family())


def family_of(request: Request) -> Family:
    """`origin="anthropic"` tells us that an ARN stands for Claude."""
    provider = request.provider
    hidden_claude = provider.model.startswith("arn:") and provider.origin == "anthropic"
    return CLAUDE if hidden_claude else family_named(provider.model)
