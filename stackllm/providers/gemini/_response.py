"""A generateContent body as our response."""

from ..._blocks import OpaqueBlock, TextBlock, ThinkingBlock, ToolCall
from ..._json import Json
from ..._messages import AssistantBlock, AssistantMessage
from ..._request import Request
from ..._response import FinishReason, Response, Usage
from ..._tokens import Tokens
from .._reading import counter, label, mint_id, read_arguments, unknown_fields

_FILTERED = (
    *("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR"),
    *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION"),
)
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
        ids: set[str] = set()
        for position, part in enumerate(parts_of(candidate)):
            if "functionCall" in part:
                call_id = id_of(part, ids) or mint_id(request, body.get("responseId"), position)
                ids.add(call_id)
                blocks.append(_call(request, part, call_id))
                finish = "tool_calls"
            else:
                blocks.append(_block(part))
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
    return bool((body.get("promptFeedback") or {}).get("blockReason"))


def parts_of(candidate: Json) -> list[Json]:
    """Its parts, less the empty text that pads a stream. A signed empty part must be kept."""
    parts = (candidate.get("content") or {}).get("parts") or ()
    return [part for part in parts if not is_plain_text(part) or part.get("text")]


def is_plain_text(part: Json) -> bool:
    return part.keys() <= {"text", "thought"}


def id_of(part: Json, taken: set[str]) -> str | None:
    """A call's own id, if it has one that no other call of the turn has."""
    call_id = label(part["functionCall"].get("id"))
    return None if call_id in taken else call_id


def _block(part: Json) -> AssistantBlock:
    if "text" not in part:
        return OpaqueBlock(data=part, wire_format="gemini")
    kind = ThinkingBlock if part.get("thought") else TextBlock
    extras = unknown_fields(part, ("text", "thought", "thoughtSignature"))
    return kind(text=part["text"], signature=part.get("thoughtSignature"), extras=extras)


def _call(request: Request, part: Json, call_id: str) -> ToolCall:
    call = part["functionCall"]
    extras = unknown_fields(part, ("functionCall", "thoughtSignature"))
    if inner := unknown_fields(call, ("id", "name", "args")):
        extras["functionCall"] = inner
    return ToolCall(
        id=call_id,
        name=call["name"],
        signature=part.get("thoughtSignature"),
        extras=extras,
        **read_arguments(request, call.get("args"), cut_off=False),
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
