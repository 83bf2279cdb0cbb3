"""A Converse body as our response. Claude's thinking is held just as the Messages API gives it."""

import base64

from ..._records.blocks import (
    OpaqueBlock,
    RedactedThinkingBlock,
    TextBlock,
    ThinkingBlock,
    ToolCall,
)
from ..._records.messages import AssistantBlock, AssistantMessage
from ..._records.request import Request
from ..._records.response import FinishReason, Response, Usage
from ..._records.tokens import Tokens
from ..._util.json import Json
from .._billing import member
from .._families import family_of
from .._mapping.media import generated
from .._mapping.parameter_names import ParameterAliases
from .._mapping.reading import (
    MALFORMED_CALL,
    CallIds,
    counter,
    listed,
    objects_in,
    read_arguments,
    string,
    unknown_fields,
)

_FINISH_REASONS: dict[str | None, FinishReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "guardrail_intervened": "content_filter",
    "content_filtered": "content_filter",
    "refusal": "content_filter",
}
_BOTCHED = ("malformed_tool_use", "malformed_model_output")


def decode(request: Request, body: Json) -> Response:
    content, stop = listed(body["output"]["message"], "content"), body.get("stopReason")
    finish = _FINISH_REASONS.get(stop, "error")
    ids = CallIds(request)
    blocks: list[AssistantBlock] = []
    for wire in content:
        if not is_client_call(wire):
            blocks.append(_block(wire))
        elif stop not in _BOTCHED:  # a call that the service calls malformed must never run
            call = wire["toolUse"]
            cut_off = _is_cut_off(call, finish, is_last=wire is content[-1])
            blocks.append(
                ToolCall(
                    id=ids.take(call.get("toolUseId"), None),
                    name=call["name"],
                    extras=unknown_fields(call, ("toolUseId", "name", "input", "type")),
                    **read_arguments(request, call.get("input"), cut_off=cut_off),
                )
            )
    if any(block.type == "tool_use" for block in blocks) and family_of(request).is_claude:
        blocks = ParameterAliases(request).removed_from(blocks)
    usage, tokens = _usage(body.get("usage"))
    return Response(
        message=AssistantMessage(content=blocks),
        finish_reason=finish,
        usage=usage,
        tokens=tokens,
        problem=MALFORMED_CALL if stop in _BOTCHED else None,
    )


def is_client_call(block: Json) -> bool:
    """Whether a block is a call for the caller to run. Nova runs its built-in tools itself."""
    return "toolUse" in block and block["toolUse"].get("type") != "server_tool_use"


def _is_cut_off(call: Json, finish: FinishReason, *, is_last: bool) -> bool:
    # The assembler leaves the text of an input that didn't end, or didn't parse, in its place.
    given = call.get("input")
    if finish in ("stop", "tool_calls"):
        return given == ""
    return is_last or isinstance(given, str)  # the service closes the input that it cuts


def _block(wire: Json) -> AssistantBlock:
    if "text" in wire:
        return TextBlock(text=wire["text"])
    if cited := wire.get("citationsContent"):
        text = "".join(string(part.get("text")) for part in cited.get("content") or ())
        return TextBlock(
            text=text, extras={"citations": [*map(_citation, objects_in(cited, "citations"))]}
        )
    reasoning = wire.get("reasoningContent") or {}
    if (thought := reasoning.get("reasoningText")) is not None:
        signature = thought.get("signature") or None
        return ThinkingBlock(text=string(thought.get("text")), signature=signature)
    if (data := _redacted_data(reasoning)) is not None:
        return RedactedThinkingBlock(data=data)
    data, kind = member(wire, "image", "source", "bytes"), member(wire, "image", "format")
    return generated(data, f"image/{kind}") or OpaqueBlock(data=wire, wire_format="converse")


def _citation(wire: Json) -> Json:
    url = member(wire, "location", "web", "url")
    return wire | {"url": url} if url else wire


def _redacted_data(reasoning: Json) -> str | None:
    """Converse wraps Claude's `data` string in base64. None for bytes that aren't such a string."""
    try:
        return base64.b64decode(reasoning["redactedContent"], validate=True).decode()
    except (KeyError, ValueError):
        return None


def _usage(usage: object) -> tuple[Usage, Tokens]:
    fresh, output = counter(usage, "inputTokens"), counter(usage, "outputTokens")
    read, written = counter(usage, "cacheReadInputTokens"), counter(usage, "cacheWriteInputTokens")
    details = objects_in(usage, "cacheDetails")
    for_an_hour = sum(counter(d, "inputTokens") or 0 for d in details if d.get("ttl") == "1h")
    whole_input = None if fresh is None else fresh + (read or 0) + (written or 0)
    return (
        Usage(
            prompt_tokens=fresh,
            completion_tokens=output,
            total_tokens=counter(usage, "totalTokens"),
            cached_tokens=read,
            cache_creation_tokens=written,
        ),
        Tokens(whole_input, output, read or 0, written or 0, cache_write_1h=for_an_hour),
    )
