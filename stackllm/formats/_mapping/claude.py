"""Claude's own rules, which hold in every wire format and on every host that serves it."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NoReturn

from ..._records.errors import InvalidRequestError
from ..._records.messages import Message
from ..._records.request import Request
from ..._records.response import Strategy
from ..._records.tools import Tool
from ..._util.json import Json
from .._families import family_named, family_of
from .dialect import Dialect, is_plain_pattern
from .history import is_hosted
from .rules import inputs_of

_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_MODES_WITH_BINDING = ("adaptive", "enabled")
_THINKING_BLOCKS = ("thinking", "redacted_thinking")
_MIN_BUDGET = 1024
_MIN_TOP_P = 0.95
_MAX_CACHE_HINTS = 4
# For models that take only a budget: the most tokens that an effort gets, and its largest share
# of `max_tokens`, which must also hold the answer.
_BUDGETS = {
    "low": (2048, 0.25),
    "medium": (8192, 0.5),
    "high": (16384, 0.75),
    "xhigh": (32768, 0.8),
    "max": (63000, 0.9),
}

OUTPUT_TOOL = "structured_output"
"""The synthetic tool whose input is the answer, under the `tool` strategy."""

_FORMATS = {
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "uri", "ipv4", "ipv6", "uuid"),
}

DIALECT = Dialect(
    keywords=frozenset(
        {"type", "properties", "required", "additionalProperties", "items", "const"}
        | {"anyOf", "allOf", "$ref", "$defs", "definitions", "title", "description", "default"}
    ),
    conditions={
        "minItems": lambda count: count in (0, 1),
        "format": lambda name: name in _FORMATS,
        "pattern": is_plain_pattern,
        "enum": lambda values: not any(isinstance(value, dict | list) for value in values),
    },
    recursion=False,
    max_unions=16,
    max_optional=24,
)


def is_claude(request: Request) -> bool:
    """Whether a Messages request goes to Claude, and not to another model behind that format."""
    return is_hosted(request) or family_of(request).is_claude_release


def thinking_fields(request: Request) -> Json:
    """The body's `thinking` and `output_config`, where the request needs them."""
    fields = _reasoning_fields(request)
    if request.edited and thinking_mode(request) == "enabled" and _turn_lost_thinking(request):
        fields.pop("thinking", None)
    if needs_drop_block(request) and "block_binding" not in _extra(request):
        # Models that bind their thinking are adaptive by default, so naming that changes nothing.
        thinking = fields.setdefault("thinking", {"type": thinking_mode(request) or "adaptive"})
        thinking["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}
    return fields


def betas(request: Request) -> list[str]:
    """The betas that `thinking_fields` relies on."""
    return [_BINDING_BETA] if needs_drop_block(request) else []


def thinking_mode(request: Request) -> str | None:
    """The `thinking.type` that the caller's settings ask for, or None for the model's default."""
    reasoning, family = request.config.reasoning, family_of(request)
    if reasoning is None:
        return _extra(request).get("type")
    if reasoning.effort == "none":
        return family.thinking_off
    budget_only = family.is_claude and not family.takes_effort
    return "enabled" if reasoning.budget_tokens or budget_only else "adaptive"


def needs_drop_block(request: Request) -> bool:
    """Whether to ask the service to drop the thinking that an edit to the history invalidated."""
    return _has_stale_thinking(request) and thinking_mode(request) in (None, *_MODES_WITH_BINDING)


def must_strip_thinking(request: Request) -> bool:
    """Whether the codec must drop that thinking itself, in a mode that has no `block_binding`."""
    return _has_stale_thinking(request) and not needs_drop_block(request)


def without_thinking(messages: list[Message]) -> list[Message]:
    return [
        message.replace(content=[b for b in message.blocks if b.type not in _THINKING_BLOCKS])
        if message.role == "assistant"
        else message
        for message in messages
    ]


def _has_stale_thinking(request: Request) -> bool:
    if not request.edited:
        return False
    if (family := family_of(request)).is_claude_release:
        return family.binds_thinking
    # A deployment's name or an ARN may hide a current model. Compatible servers bind nothing.
    blocks = (block for message in request.messages for block in message.blocks)
    return is_hosted(request) and any(b.type in _THINKING_BLOCKS for b in blocks)


def _turn_lost_thinking(request: Request) -> bool:
    """Whether the tool loop in progress has no thinking left, on a model that doesn't bind it.

    With a token budget, Claude thinks only at the start of a loop, and the service refuses a loop
    without that block unless thinking is off. Turning it off until the next user message loses
    nothing, since the model wouldn't think again before then.
    """
    since_user = takewhile(lambda message: message.role != "user", reversed(request.messages))
    kinds = {block.type for message in since_user for block in message.blocks}
    is_bare_loop = "tool_use" in kinds and kinds.isdisjoint(_THINKING_BLOCKS)
    return is_bare_loop and not _has_stale_thinking(request)


def _extra(request: Request) -> Mapping[str, Any]:
    extra = request.config.extras.get("thinking")
    return extra if isinstance(extra, Mapping) else {}


def _reasoning_fields(request: Request) -> Json:
    reasoning = request.config.reasoning
    if reasoning is None:
        return {}
    if reasoning.effort == "minimal":
        raise InvalidRequestError("Claude has no reasoning effort 'minimal'; use 'low'")
    mode = thinking_mode(request)
    if reasoning.effort == "none":
        return {"thinking": {"type": mode}}
    budget = reasoning.budget_tokens
    if mode == "enabled" and budget is None:
        budget = _budget_for(str(reasoning.effort), request.config.max_tokens)
    if family_of(request).is_claude_release:  # other models in this format have no such rules
        _check_sampling(request)
        if budget is not None:
            _check_budget(request, budget)
    if budget is not None:
        return {"thinking": {"type": mode, "budget_tokens": budget}}
    return {"thinking": {"type": mode}, "output_config": {"effort": reasoning.effort}}


def _budget_for(effort: str, max_tokens: int | None) -> int:
    most, share = _BUDGETS[effort]
    return most if max_tokens is None else max(_MIN_BUDGET, min(most, int(max_tokens * share)))


def _check_sampling(request: Request) -> None:
    config = request.config
    if config.temperature not in (None, 1):
        _refuse(f"temperature={config.temperature}", "leave temperature unset")
    if config.top_p is not None and config.top_p < _MIN_TOP_P:
        _refuse(f"a top_p below {_MIN_TOP_P}", "leave top_p unset")
    if config.extras.get("top_k") is not None:
        _refuse("top_k", "leave top_k unset")


def _check_budget(request: Request, budget: int) -> None:
    if budget < _MIN_BUDGET:
        _refuse(f"a budget of {budget} tokens", f"give at least {_MIN_BUDGET}")
    if request.tool_choice not in (None, "auto", "none"):
        _refuse("both a token budget and a forced tool_choice", "use tool_choice='auto'")
    max_tokens = request.config.max_tokens
    # With tools, a beta can spread the budget over several replies. The service checks that case.
    spread = request.tools and request.config.reasoning and request.config.reasoning.budget_tokens
    if max_tokens is not None and budget >= max_tokens and not spread:
        fix = f"raise max_tokens above the thinking budget, {budget}, which it includes"
        _refuse(f"max_tokens={max_tokens}", fix)


def _refuse(setting: str, fix: str) -> NoReturn:
    raise InvalidRequestError(f"Claude doesn't take reasoning with {setting}; {fix}")


def check_settings(request: Request) -> None:
    if not family_of(request).is_claude_release:  # other models in this format have no such rules
        return
    if any(not stop.strip() for stop in request.config.stop_sequences or ()):
        raise InvalidRequestError(
            "stop_sequences has an entry that is only white space, which Claude refuses; remove it"
        )


def check_cache_hints(model: str, hints: Sequence[object], service: str) -> None:
    """`hints` are as on the wire, in the order of tools, system and messages."""
    if len(hints) > _MAX_CACHE_HINTS:
        raise InvalidRequestError(
            f"there are {len(hints)} cache hints, and {service} takes {_MAX_CACHE_HINTS}; "
            "for a growing conversation, use prompt_cache=True in place of a hint on each turn"
        )
    hour_long = [hint.get("ttl") == "1h" for hint in hints if isinstance(hint, dict)]
    if hour_long != sorted(hour_long, reverse=True) and family_named(model).is_claude_release:
        raise InvalidRequestError(
            "a '1h' cache hint comes after a shorter one, which Claude refuses; make the earlier "
            "hints '1h' too (the order is tools, system, messages, prompt_cache)"
        )


def strategies(request: Request) -> list[Strategy]:
    can = request.provider.capabilities
    has_tools = request.tools or request.tool_choice == "none" or "tools" in request.config.extras
    usable: dict[Strategy, bool] = {
        "native": can.native_structured_output and not _asks_for_citations(request),
        "tool": can.forced_tool_choice and not has_tools and thinking_mode(request) != "enabled",
        "prompt": True,
    }
    return [strategy for strategy, works in usable.items() if works]


def is_coerced(request: Request) -> bool:
    """Whether the answer comes as the input of a forced call to `OUTPUT_TOOL`."""
    return request.output is not None and request.output.strategy == "tool"


def output_tool(schema: Json) -> Tool:
    description = "Give your final answer by calling this tool."
    return Tool(name=OUTPUT_TOOL, description=description, parameters=schema)


def _asks_for_citations(request: Request) -> bool:
    """Citations split the text into blocks, so the service refuses them beside native output."""
    for _, message in inputs_of(request.messages):
        for block in message.blocks:
            if block.type == "document" and block.citations:
                return True
            setting = block.data.get("citations") if block.type == "opaque" else None
            if isinstance(setting, dict) and setting.get("enabled"):  # such as a search result's
                return True
    return False
