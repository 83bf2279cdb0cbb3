"""A request's `reasoning`, as the `thinking` and `output_config` fields that Claude takes."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any, NoReturn

from ...._records.errors import InvalidRequestError
from ...._records.messages import Message
from ...._records.request import Request
from ...._util.json import Json
from ..history import is_hosted
from .models import claude_model

_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_MODES_WITH_BINDING = ("adaptive", "enabled")
_THINKING_BLOCKS = ("thinking", "redacted_thinking")
_MIN_BUDGET = 1024
_MIN_TOP_P = 0.95
# For models that take only a budget: the most tokens that an effort gets, and its largest share
# of `max_tokens`, which must also hold the answer.
_BUDGETS = {
    "low": (2048, 0.25),
    "medium": (8192, 0.5),
    "high": (16384, 0.75),
    "xhigh": (32768, 0.8),
    "max": (63000, 0.9),
}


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
    reasoning = request.config.reasoning
    if reasoning is None:
        return _extra(request).get("type")
    if reasoning.effort == "none":
        return "disabled"
    model = claude_model(request.provider.model)
    budget_only = model is not None and not model.has_adaptive_thinking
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
    if model := claude_model(request.provider.model):
        return model.binds_thinking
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
    if mode == "disabled":
        return {"thinking": {"type": mode}}
    budget = reasoning.budget_tokens
    if mode == "enabled" and budget is None:
        budget = _budget_for(str(reasoning.effort), request.config.max_tokens)
    if claude_model(request.provider.model):  # other models behind this format have no such rules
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
