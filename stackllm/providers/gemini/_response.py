"""A generateContent body as our response."""

from ..._records.blocks import OpaqueBlock, TextBlock, ThinkingBlock, ToolCall
from ..._records.messages import AssistantBlock, AssistantMessage
from ..._records.request import Request
from ..._records.response import FinishReason, Response, Usage
from ..._records.tokens import Tokens
from ..._util.json import Json
from .._mapping.reading import CallIds, counter, label, read_arguments, unknown_fields

_FILTERED = (
    *("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR"),
    *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION", "ESCALATION"),
)
_PLAIN_TEXT = frozenset({"text", "thought"})
_FINISH_REASONS: dict[str | None, FinishReason] = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    **dict.fromkeys(_FILTERED, "content_filter"),
}


def decode(request: Request, body: Json) -> Response:
    blocks: list[AssistantBlock] = []
    finish: FinishReason = "content_filter"
    if body.get("candidates") or not is_blocked(body):
        candidate = body["candidates"][0]
        finish = _FINISH_REASONS.get(candidate.get("finishReason"), "error")
        ids = CallIds(request)
        for part in parts_of(candidate):
            if "functionCall" in part:
                call_id = ids.take(part["functionCall"].get("id"), body.get("responseId"))
                blocks.append(_call(request, part, call_id, interrupted=finish != "stop"))
            else:
                blocks.append(_block(part))
        finish = _finish_after_calls(finish, blocks)
    usage, tokens = _usage(body.get("usageMetadata"))
    return Response(
        message=AssistantMessage(content=blocks, origin=request.provider.name),
        finish_reason=finish,
        usage=usage,
        tokens=tokens,
        model=label(body.get("modelVersion")),
        id=label(body.get("responseId")),
    )


def is_blocked(body: Json) -> bool:
    return is_reason((body.get("promptFeedback") or {}).get("blockReason"))


def is_reason(value: object) -> bool:
    """Some gateways spell out the protocol's default in place of leaving the field out."""
    return bool(value) and not str(value).endswith("_UNSPECIFIED")


def parts_of(candidate: Json) -> list[Json]:
    """Its parts, less the empty text that pads a stream. A signed empty part must be kept."""
    parts = []
    for part in (candidate.get("content") or {}).get("parts") or ():
        if None in part.values():  # as gateways write the kinds that a part isn't
            part = unknown_fields(part, ())
        if part.get("text") or not is_plain_text(part):
            parts.append(part)
    return parts


def is_plain_text(part: Json) -> bool:
    return part.keys() <= _PLAIN_TEXT


def _finish_after_calls(finish: FinishReason, blocks: list[AssistantBlock]) -> FinishReason:
    calls = [block for block in blocks if block.type == "tool_use"]
    if any(call.arguments is None and call.problem is None for call in calls):
        return "error" if finish == "stop" else finish
    return "tool_calls" if calls else finish


def _block(part: Json) -> AssistantBlock:
    if "text" not in part:
        return OpaqueBlock(data=part, wire_format="gemini")
    kind = ThinkingBlock if part.get("thought") else TextBlock
    extras = unknown_fields(part, ("text", "thought", "thoughtSignature"))
    return kind(text=part["text"], signature=part.get("thoughtSignature"), extras=extras)


def _call(request: Request, part: Json, call_id: str, *, interrupted: bool) -> ToolCall:
    call = part["functionCall"]
    # Arguments arrive whole or not at all, unless the call says that they come in pieces.
    in_pieces = call.get("willContinue") or call.get("partialArgs")
    cut_off = bool(in_pieces or (interrupted and not call.get("args")))
    extras = unknown_fields(part, ("functionCall", "thoughtSignature"))
    if inner := unknown_fields(call, ("id", "name", "args")):
        extras["functionCall"] = inner
    return ToolCall(
        id=call_id,
        name=call["name"],
        signature=part.get("thoughtSignature"),
        extras=extras,
        **read_arguments(request, call.get("args"), cut_off=cut_off),
    )


def _usage(usage: object) -> tuple[Usage, Tokens]:
    prompt, answer = counter(usage, "promptTokenCount"), counter(usage, "candidatesTokenCount")
    thoughts, read = counter(usage, "thoughtsTokenCount"), counter(usage, "cachedContentTokenCount")
    tool_input = counter(usage, "toolUsePromptTokenCount") or 0
    # Gemini leaves out a counter that is zero.
    reported = prompt is not None or answer is not None
    return (
        Usage(
            prompt_tokens=prompt,
            completion_tokens=answer,
            total_tokens=counter(usage, "totalTokenCount"),
            cached_tokens=read,
        ),
        Tokens(
            input=None if prompt is None else prompt + tool_input,
            output=(answer or 0) + (thoughts or 0) if reported else None,
            cache_read=read or 0,
            reasoning=thoughts or 0,
        ),
    )
