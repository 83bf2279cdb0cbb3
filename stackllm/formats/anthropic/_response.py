"""A Messages body as our response."""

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
from ..._records.wire import dumps
from ..._util.json import Json
from .._mapping.claude import OUTPUT_TOOL, is_coerced
from .._mapping.parameter_names import ParameterAliases
from .._mapping.reading import (
    MALFORMED_CALL,
    CallIds,
    counter,
    label,
    listed,
    objects_in,
    read_arguments,
    unknown_fields,
)
from ._content import container_extras

_PAUSES = ("pause_turn", "compaction")
_FINISH_REASONS: dict[str | None, FinishReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    **dict.fromkeys(_PAUSES, "stop"),
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
    "refusal": "content_filter",
    # Gateways that translate from Chat Completions may pass its reasons through.
    "stop": "stop",
    "length": "length",
    "tool_calls": "tool_calls",
    "content_filter": "content_filter",
}
NATURAL_ENDS = ("tool_use", "end_turn", "stop", "tool_calls", *_PAUSES)
"""The stop reasons that mean that the model itself ended its last block."""

_IN_TOP_LEVEL_COUNTS = ("message", "fallback_message")
"""Any other kind of iteration, such as a compaction or an advisor's run, is billed on top."""


def decode(request: Request, body: Json) -> Response:
    content, stop = listed(body, "content"), body.get("stop_reason")
    finish = _FINISH_REASONS.get(stop, "error")
    ids = CallIds(request)
    blocks: list[AssistantBlock] = []
    for wire in content:
        if wire["type"] == "tool_use":
            cut_off = _is_cut_off(wire, stop, is_last=wire is content[-1])
            fields = read_arguments(request, wire.get("input"), cut_off=cut_off)
            blocks.append(decode_call(wire, id=ids.take(wire.get("id"), body.get("id")), **fields))
        else:
            blocks.append(decode_block(wire))
    if is_coerced(request) and (answer := _coerced_answer(content, blocks)) is not None:
        thinking = [b for b in blocks if b.type not in ("text", "tool_use")]
        blocks = [*thinking, TextBlock(text=answer)]
        finish = "stop" if finish == "tool_calls" else finish
    if called := {block.name for block in blocks if block.type == "tool_use"}:
        blocks = ParameterAliases(request, only=called).removed_from(blocks)
    usage, tokens = read_usage(body.get("usage"))
    return Response(
        message=AssistantMessage(
            content=blocks, origin=request.provider.origin, extras=container_extras(body)
        ),
        finish_reason=finish,
        usage=usage,
        tokens=tokens,
        paused=stop in _PAUSES,
        problem=MALFORMED_CALL if called and stop == "schema_enforcement_failed" else None,
        model=label(body.get("model")),
        id=label(body.get("id")),
    )


def decode_block(wire: Json) -> AssistantBlock:
    """Any block of an assistant turn but a tool call."""
    match wire["type"]:
        case "text":
            if not isinstance(wire.get("citations"), list | None):
                raise TypeError("a text block's citations aren't a list")
            return TextBlock(text=wire["text"], extras=unknown_fields(wire, ("type", "text")))
        case "thinking":
            extras = unknown_fields(wire, ("type", "thinking", "signature"))
            text = wire.get("thinking") or ""
            return ThinkingBlock(text=text, signature=wire.get("signature"), extras=extras)
        case "redacted_thinking":
            extras = unknown_fields(wire, ("type", "data"))
            return RedactedThinkingBlock(data=wire["data"], extras=extras)
    return OpaqueBlock(data=wire, wire_format="anthropic")


def decode_call(wire: Json, **fields: object) -> ToolCall:
    extras = unknown_fields(wire, ("type", "id", "name", "input"))
    return ToolCall.parse({"name": wire["name"], "extras": extras, **fields}, "tool_use")


def _is_cut_off(call: Json, stop: str | None, *, is_last: bool) -> bool:
    # For an input that didn't end or didn't parse, the assembler gives the text that arrived.
    given = call.get("input")
    if given == "" or stop == "schema_enforcement_failed":
        return True
    # A server may add the closing braces to a call that it cuts, so a last call that parses may
    # still be incomplete.
    return stop not in NATURAL_ENDS and (is_last or isinstance(given, str))


def _coerced_answer(content: list[Json], blocks: list[AssistantBlock]) -> str | None:
    for wire, block in zip(content, blocks, strict=True):
        if block.type == "tool_use" and block.name == OUTPUT_TOOL:
            if block.arguments is not None:
                return dumps(block.arguments, "input").decode()
            # A cut-off input must not be read as the answer, even if the server closed its JSON.
            return wire["input"] if isinstance(wire.get("input"), str) else ""
    return None


def read_usage(usage: object) -> tuple[Usage, Tokens]:
    fresh, output = counter(usage, "input_tokens"), counter(usage, "output_tokens")
    total = None if fresh is None or output is None else fresh + output
    tokens = _tokens(usage)
    for iteration in objects_in(usage, "iterations"):
        if iteration.get("type") not in _IN_TOP_LEVEL_COUNTS:
            tokens += _tokens(iteration).as_part(label(iteration.get("model")))
    return Usage(prompt_tokens=fresh, completion_tokens=output, total_tokens=total), tokens


def _tokens(usage: object) -> Tokens:
    fresh = counter(usage, "input_tokens")
    read = counter(usage, "cache_read_input_tokens") or 0
    written = counter(usage, "cache_creation_input_tokens") or 0
    return Tokens(
        input=None if fresh is None else fresh + read + written,
        output=counter(usage, "output_tokens"),
        cache_read=read,
        cache_write=written,
        reasoning=counter(usage, "output_tokens_details", "thinking_tokens") or 0,
        cache_write_1h=counter(usage, "cache_creation", "ephemeral_1h_input_tokens") or 0,
        web_searches=counter(usage, "server_tool_use", "web_search_requests") or 0,
    )
