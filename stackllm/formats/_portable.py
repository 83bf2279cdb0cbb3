"""A caller's request for a provider of another format: hints go, and settings are translated."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from .._records.answer import wrap
from .._records.config import Effort, Reasoning, RuntimeConfig
from .._records.errors import InvalidRequestError
from .._records.messages import Message, UserMessage
from .._records.request import Request
from .._records.tools import NamedTool, Tool
from .._util.json import Json
from ._families import family_of

if TYPE_CHECKING:
    from ._inward import Asked

_OPENAI = ("openai", "responses")
_EFFORT_UP_TO: dict[Effort, int] = {"low": 4096, "medium": 16384}
"""The largest thinking budget that each effort stands for. Any larger one is "high"."""
_CLAUDES_LEAST_BUDGET = 1024
_RESPONSES_LEAST_OUTPUT = 16
_OPENING = UserMessage(content="(The conversation begins.)")
_FIXED_SAMPLING = re.compile(r"gpt-[5-9]|o[1-9]")


def portable(asked: Asked, request: Request) -> Request:
    given, extras = asked.config.extras, request.config.extras
    if stuck := sorted(asked.no_counterpart & extras.keys()):
        raise InvalidRequestError(
            f"{', '.join(stuck)} can't be translated for {request.provider.name}, which has "
            "another API; leave it out of the request, or remove it in a layer"
        )
    own = request.provider.config.extras
    kept = {name: own[name] for name in given.keys() & own.keys()}
    kept |= {k: v for k, v in extras.items() if k not in given or v != given[k]}
    settings = request.config.declared()
    _translate(settings, request, asked.inward.wire_format)
    _check_end(asked, request)
    changes: Json = {}
    schema = asked.response_schema
    if schema is request.response_schema and schema and not asked.wants_object:
        changes["response_schema"] = wrap(schema)  # as it will be sent, for a check made earlier
    if asked.one_call and request.tools and (choice := request.tool_choice) != "none":
        if request.provider.wire_format in _OPENAI:
            kept["parallel_tool_calls"] = False
        elif request.provider.wire_format == "anthropic":  # where it is part of the tool choice
            kind = {"type": "any" if choice == "required" else "auto"}
            named = choice.to_dict() if isinstance(choice, NamedTool) else kind
            kept.setdefault("tool_choice", named | {"disable_parallel_tool_use": True})
            changes["tool_choice"] = None
    if settings != request.config.declared() or kept != extras:
        changes["config"] = RuntimeConfig(**settings, extras=kept)
    if (messages := tuple(_messages(request))) != request.messages:
        changes["messages"] = messages
    if (tools := tuple(_tools(asked, request))) != request.tools:
        changes["tools"] = tools
    return request.replace(**changes) if changes else request


def _translate(settings: Json, request: Request, callers: str) -> None:
    """Move each setting to the nearest that the provider takes, and drop hints that it lacks."""
    wire_format, model = request.provider.wire_format, request.provider.model
    reasoning: Reasoning | None = settings.pop("reasoning", None)
    effort = reasoning.effort if reasoning else None
    budget = reasoning.budget_tokens if reasoning else None
    family, unsupported = family_of(request), []
    if not family.reasons:
        effort = budget = None
    if wire_format in ("anthropic", "converse", "responses"):
        unsupported += ["seed", "frequency_penalty", "presence_penalty"]
    if wire_format in _OPENAI:
        if budget:
            fits = (name for name, most in _EFFORT_UP_TO.items() if budget <= most)
            effort, budget = next(fits, "high"), None
        if _FIXED_SAMPLING.match(model) and effort != "none":
            unsupported += ["temperature", "top_p", "frequency_penalty", "presence_penalty"]
        if wire_format == "responses" and "max_tokens" in settings:
            settings["max_tokens"] = max(settings["max_tokens"], _RESPONSES_LEAST_OUTPUT)
    elif wire_format == "gemini":
        effort = "high" if effort in ("xhigh", "max") else effort
    elif family.is_claude:
        effort = "low" if effort == "minimal" else effort
        if effort != "none" and (budget or not family.takes_effort):
            # A budget is spent out of max_tokens, and rules out a forced call.
            room = settings.get("max_tokens", 1 << 30) - 1
            is_forced = request.tool_choice not in (None, "auto", "none")
            is_bare = is_loop_without_thinking(request.messages, unless_from=callers)
            if room < _CLAUDES_LEAST_BUDGET or is_forced or is_bare:
                effort = budget = None
            elif budget:
                budget = min(max(budget, _CLAUDES_LEAST_BUDGET), room)
        if budget or effort not in (None, "none"):
            unsupported += ["temperature", "top_p"]
        elif "temperature" in settings:  # its range ends at 1, and it excludes top_p
            settings["temperature"] = min(settings["temperature"], 1.0)
            unsupported.append("top_p")
    for name in unsupported:
        settings.pop(name, None)
    if settings.get("stop_sequences") == ():
        del settings["stop_sequences"]
    if effort or budget:
        settings["reasoning"] = Reasoning(effort=effort, budget_tokens=budget)


def is_loop_without_thinking(messages: Sequence[Message], unless_from: str | None = None) -> bool:
    """Whether the tool loop in progress has no thinking, which Claude refuses under a budget.

    The thinking of turns whose origin is `unless_from` won't be sent, and doesn't count.
    """
    loop = takewhile(lambda message: message.role != "user", reversed(messages))
    turns = [message for message in loop if message.role == "assistant"]
    sent = [turn for turn in turns if unless_from is None or turn.origin != unless_from]
    has_thinking = any(block.type.endswith("thinking") for turn in sent for block in turn.blocks)
    return any(turn.tool_calls for turn in turns) and not has_thinking


def _check_end(asked: Asked, request: Request) -> None:
    last = request.messages[-1] if request.messages else None
    if last and last.role == "assistant" and asked.messages and last is asked.messages[-1]:
        raise InvalidRequestError(
            "the last message is the assistant's, but a prefilled reply can't be translated for "
            f"{request.provider.name}; end with a user's message or a tool's result"
        )
    if last and last.role == "user" and all(b.type == "text" and not b.text for b in last.blocks):
        earlier = (m for m in reversed(request.messages[:-1]) if m.role != "system")
        if (before := next(earlier, None)) is None or before.role == "assistant":
            raise InvalidRequestError(
                f"the last message is empty, which {request.provider.name} doesn't take"
            )


def _messages(request: Request) -> Iterator[Message]:
    """The messages without their format's own fields, and without empty text, which most refuse."""
    messages = request.messages
    end = len(messages)
    while end and messages[end - 1].role == "system":
        end -= 1
    if messages and messages[0].role == "assistant":  # a chat window's greeting
        yield _OPENING
    for position, message in enumerate(messages):
        if message.role == "assistant":
            _refuse_compaction(message, position, request)
            yield message  # its origin keeps its fields from other vendors
        elif message.role == "system":
            if message.content.strip():  # not every format lets a conversation end with one
                yield message if position < end else UserMessage(content=message.content)
        else:
            if message.role == "tool" and message.extras:
                message = message.replace(extras={})
            if not isinstance(message.content, str):
                blocks = [_bare(b) for b in message.content if b.type != "text" or b.text]
                if blocks != list(message.content):
                    message = message.replace(content=blocks or "")
            if message.content or message.role == "tool":
                yield message


def _refuse_compaction(turn: Message, position: int, request: Request) -> None:
    for block in () if isinstance(turn.content, str) else turn.content:
        if block.type == "opaque" and block.data.get("type") == "compaction":
            raise InvalidRequestError(
                f"messages[{position}] has a compaction block, which stands for earlier turns "
                f"and which {request.provider.name} can't read"
            )


def _bare(block: Any) -> Any:
    return block.replace(extras={}) if getattr(block, "extras", None) else block


def _tools(asked: Asked, request: Request) -> Iterator[Any]:
    has_strict = asked.inward.wire_format in _OPENAI and request.provider.wire_format in _OPENAI
    callers = {tool.name for tool in asked.tools}
    for tool in request.tools:
        if isinstance(tool, Tool) and tool.name in callers:
            if asked.allowed_tools is not None and tool.name not in asked.allowed_tools:
                continue
            extras = {"strict": True} if has_strict and tool.extras.get("strict") else {}
            if tool.extras != extras:
                tool = tool.replace(extras=extras)
        yield tool
