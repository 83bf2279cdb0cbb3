"""A generateContent body as our response."""

from collections.abc import Iterator

from ..._records.blocks import OpaqueBlock, TextBlock, ThinkingBlock, ToolCall
from ..._records.messages import AssistantBlock, AssistantMessage
from ..._records.request import Request
from ..._records.response import FinishReason, Response, Usage
from ..._records.tokens import Tokens
from ..._util.json import Json
from .._families import family_of
from .._mapping.history import CONTINUATION_TOKEN
from .._mapping.media import generated
from .._mapping.reading import (
    GEMINI_BLOCKS,
    MALFORMED_CALL,
    UNFINISHED_TURN,
    CallIds,
    counter,
    label,
    objects_in,
    read_arguments,
    unknown_fields,
)

_PLAIN_TEXT = frozenset({"text", "thought"})
_FINISH_REASONS: dict[str | None, FinishReason] = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    **dict.fromkeys(GEMINI_BLOCKS, "content_filter"),
}
_PROBLEMS: dict[str | None, str] = {
    "MALFORMED_FUNCTION_CALL": MALFORMED_CALL,
    "UNEXPECTED_TOOL_CALL": (
        "You called a tool that is not available, so nothing was run. Use only declared tools, "
        "or answer without one."
    ),
}


def decode(request: Request, body: Json) -> Response:
    earlier = unfinished_turn(request)
    blocks: list[AssistantBlock] = [  # whether its calls may run now depends on how this reply ends
        b.replace(problem=None) if b.type == "tool_use" and b.problem == UNFINISHED_TURN else b
        for b in (earlier.blocks if earlier else ())
    ]
    finish: FinishReason = "content_filter"
    problem, searches = None, 0
    extras: Json = {}
    if body.get("candidates") or not is_blocked(body):
        candidate = body["candidates"][0]
        reason = candidate.get("finishReason")
        finish = _FINISH_REASONS.get(reason, "error")
        problem = _PROBLEMS.get(reason)
        searches = _billed_searches(candidate, request)
        if reason == "CONTINUATION" and (token := label(candidate.get(CONTINUATION_TOKEN))):
            extras[CONTINUATION_TOKEN] = token
        if citations := list(_citations(candidate)):
            extras["citations"] = citations
        ids = CallIds(request)
        for part in parts_of(candidate):
            if "functionCall" in part:
                call_id = ids.take(part["functionCall"].get("id"), body.get("responseId"))
                blocks.append(_call(request, part, call_id, interrupted=finish != "stop"))
            else:
                blocks.append(_block(part))
        whole = [block.arguments is not None for block in blocks if block.type == "tool_use"]
        if whole and all(whole) and not is_reason(reason):  # some gateways give calls no reason
            finish = "tool_calls"
    usage, tokens = _usage(body.get("usageMetadata"), searches)
    return Response(
        message=AssistantMessage(content=blocks, origin=request.provider.origin, extras=extras),
        finish_reason=finish,
        paused=CONTINUATION_TOKEN in extras,
        usage=usage,
        tokens=tokens,
        model=label(body.get("modelVersion")),
        id=label(body.get("responseId")),
        problem=problem,
    )


def unfinished_turn(request: Request) -> AssistantMessage | None:
    """The turn that the request continues, if Gemini stopped it at its limit for one request."""
    last = request.messages[-1] if request.messages else None
    return last if last and last.role == "assistant" and CONTINUATION_TOKEN in last.extras else None


def is_blocked(body: Json) -> bool:
    return is_reason((body.get("promptFeedback") or {}).get("blockReason"))


def is_reason(value: object) -> bool:
    """Whether a finish or block reason is set. Some gateways send `..._UNSPECIFIED` for none."""
    return bool(value) and not str(value).endswith("_UNSPECIFIED")


def parts_of(candidate: Json) -> list[Json]:
    """A candidate's parts, without the empty text that pads a stream, unless that is signed."""
    parts = []
    for part in (candidate.get("content") or {}).get("parts") or ():
        if None in part.values():  # gateways write every field of a part, with null for the unused
            part = unknown_fields(part, ())
        if part.get("text") or not is_plain_text(part):
            parts.append(part)
    return parts


def is_plain_text(part: Json) -> bool:
    return part.keys() <= _PLAIN_TEXT


def _block(part: Json) -> AssistantBlock:
    if "text" not in part:
        return _media(part) or OpaqueBlock(data=part, wire_format="gemini")
    kind = ThinkingBlock if part.get("thought") else TextBlock
    extras = unknown_fields(part, ("text", "thought", "thoughtSignature"))
    return kind(text=part["text"], signature=part.get("thoughtSignature"), extras=extras)


def _media(part: Json) -> AssistantBlock | None:
    blob = part.get("inlineData")
    if not isinstance(blob, dict) or part.get("thought"):  # a thought's image is only a draft
        return None
    extras = unknown_fields(part, ("inlineData",))  # its signature among them
    if inner := unknown_fields(blob, ("mimeType", "data")):
        extras["inlineData"] = inner
    return generated(blob.get("data"), blob.get("mimeType"), extras=extras)


def _citations(candidate: Json) -> Iterator[Json]:
    """One for each source of each grounded passage, each other source, and each recitation."""
    grounding, recited = candidate.get("groundingMetadata"), candidate.get("citationMetadata")
    sources = dict(enumerate(map(_source, objects_in(grounding, "groundingChunks"))))
    uncited = dict(sources)
    for support in objects_in(grounding, "groundingSupports"):
        for index in support.get("groundingChunkIndices") or ():
            if index in sources:
                uncited.pop(index, None)
                yield sources[index] | {"segment": support.get("segment")}
    yield from uncited.values()
    for name in ("citationSources", "citations"):  # the second is Vertex's
        yield from (_source({"recitation": each}) for each in objects_in(recited, name))


def _source(chunk: Json) -> Json:
    """A grounding chunk has one field, which names its kind: `web`, `maps`, `retrievedContext`."""
    for kind, fields in chunk.items():
        if isinstance(fields, dict):
            return {"type": kind, **fields} | ({"url": fields["uri"]} if "uri" in fields else {})
    return chunk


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


def _billed_searches(candidate: Json, request: Request) -> int:
    """Gemini 3 bills each search query, and earlier models each reply that has any."""
    grounding = candidate.get("groundingMetadata")
    queries = grounding.get("webSearchQueries") if isinstance(grounding, dict) else None
    count = len(queries) if isinstance(queries, list) else 0
    return count if family_of(request).bills_each_search else min(count, 1)


def _usage(usage: object, searches: int) -> tuple[Usage, Tokens]:
    prompt, answer = counter(usage, "promptTokenCount"), counter(usage, "candidatesTokenCount")
    thoughts, read = counter(usage, "thoughtsTokenCount"), counter(usage, "cachedContentTokenCount")
    tool_input = counter(usage, "toolUsePromptTokenCount") or 0
    audio = _of_modality(usage, "promptTokensDetails", "AUDIO")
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
            audio_input=max(0, audio - _of_modality(usage, "cacheTokensDetails", "AUDIO")),
            audio_output=_of_modality(usage, "candidatesTokensDetails", "AUDIO"),
            image_output=_of_modality(usage, "candidatesTokensDetails", "IMAGE"),
            web_searches=searches,
        ),
    )


def _of_modality(usage: object, breakdown: str, modality: str) -> int:
    entries = objects_in(usage, breakdown)
    return sum(counter(e, "tokenCount") or 0 for e in entries if e.get("modality") == modality)
