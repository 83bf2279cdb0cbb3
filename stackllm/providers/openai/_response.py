"""A Chat Completions body as our response."""

from collections.abc import Iterator

from ..._blocks import OpaqueBlock, TextBlock, ToolCall
from ..._json import Json
from ..._messages import AssistantBlock, AssistantMessage
from ..._request import Request
from ..._response import FinishReason, Response, Usage
from ..._tokens import Tokens
from .._reading import counter, label, mint_id, read_arguments, string, unknown_fields

_FINISH_REASONS: dict[str | None, FinishReason] = {
    "stop": "stop",
    "length": "length",
    "tool_calls": "tool_calls",
    "function_call": "tool_calls",
    "content_filter": "content_filter",
    # Some compatible servers never give a reason.
    "": "stop",
    None: "stop",
}
_MESSAGE_FIELDS = ("role", "content", "refusal", "tool_calls", "reasoning", "reasoning_content")
_CALL_FIELDS = ("id", "type", "function", "index", "custom")
UNFINISHED = "unfinished"
"""The assembler's mark on the calls of a stream that broke off."""


def decode(request: Request, body: Json) -> Response:
    choice = body["choices"][0]
    wire = choice["message"]
    finish = _FINISH_REASONS.get(choice.get("finish_reason"), "error")
    blocks = list(_content(wire.get("content")))
    if refusal := string(wire.get("refusal")):
        blocks.append(TextBlock(text=refusal))
        finish = "content_filter"
    calls = list(_calls(request, body, wire, interrupted=finish in ("length", "content_filter")))
    if finish in ("stop", "tool_calls"):
        finish = "tool_calls" if calls else "stop"
    extras = {k: v for k, v in unknown_fields(wire, _MESSAGE_FIELDS).items() if v}
    usage, tokens = _usage(body.get("usage"))
    return Response(
        message=AssistantMessage(
            content=[*blocks, *calls],
            reasoning=reasoning_in(wire) or None,
            origin=request.provider.name,
            extras=extras,
        ),
        finish_reason=finish,
        usage=usage,
        tokens=tokens,
        model=label(body.get("model")),
        id=label(body.get("id")),
    )


def text_in(content: object) -> str:
    """The visible text of a message's or a delta's content, which may be a list of parts."""
    if not isinstance(content, list):
        return string(content)
    return "".join(string(part["text"]) for part in content if part["type"] == "text")


def reasoning_in(wire: Json) -> str:
    """The reasoning of a message or a delta, from whichever place this server puts it."""
    if text := label(wire.get("reasoning_content")) or label(wire.get("reasoning")):
        return text
    if details := wire.get("reasoning_details"):
        return "".join(string(detail.get("text") or detail.get("summary")) for detail in details)
    parts = wire["content"] if isinstance(wire.get("content"), list) else ()
    return "".join(text_in(part["thinking"]) for part in parts if part["type"] == "thinking")


def _content(content: object) -> Iterator[AssistantBlock]:
    if text := text_in(content):
        yield TextBlock(text=text)
    for part in content if isinstance(content, list) else ():
        if part["type"] not in ("text", "thinking"):
            yield OpaqueBlock(data=part, wire_format="openai")


def _calls(request: Request, body: Json, wire: Json, interrupted: bool) -> Iterator[ToolCall]:
    calls = wire.get("tool_calls") or []
    if not calls and (legacy := wire.get("function_call")) and legacy.get("name"):
        calls = [{"function": legacy}]
    seen = {"", None}
    for position, call in enumerate(calls):
        call_id = call.get("id")
        if call_id in seen:
            call_id = mint_id(request, body.get("id"), position)
        seen.add(call_id)
        function = call["function"]
        cut_off = call.get(UNFINISHED) or (interrupted and position == len(calls) - 1)
        yield ToolCall(
            id=call_id,
            name=function["name"],
            extras=unknown_fields(call, (*_CALL_FIELDS, UNFINISHED)),
            **read_arguments(request, function.get("arguments"), cut_off=bool(cut_off)),
        )


def _usage(usage: object) -> tuple[Usage, Tokens]:
    prompt, completion = counter(usage, "prompt_tokens"), counter(usage, "completion_tokens")
    total = counter(usage, "total_tokens")
    read = counter(usage, "prompt_tokens_details", "cached_tokens")
    written = counter(usage, "prompt_tokens_details", "cache_write_tokens")
    reasoning = counter(usage, "completion_tokens_details", "reasoning_tokens") or 0
    output = completion
    if prompt is not None and completion is not None and total and total > prompt + completion:
        # Some servers count reasoning in the total alone.
        output = total - prompt
        reasoning = max(reasoning, output - completion)
    return (
        Usage(
            prompt_tokens=prompt,
            completion_tokens=completion,
            total_tokens=total,
            cached_tokens=read,
            cache_creation_tokens=written,
        ),
        Tokens(prompt, output, read or 0, written or 0, reasoning),
    )
