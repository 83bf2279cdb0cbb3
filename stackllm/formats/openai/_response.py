"""A Chat Completions body as our response."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from ..._records.blocks import OpaqueBlock, TextBlock, ToolCall
from ..._records.errors import ProviderError
from ..._records.events import TextDelta, ThinkingDelta
from ..._records.media_types import PCM, as_base64, is_data_url, type_by_name
from ..._records.messages import AssistantBlock, AssistantMessage
from ..._records.request import Request
from ..._records.response import FinishReason, Response, Usage
from ..._records.tokens import Tokens
from ..._util.json import Json
from .._billing import member
from .._failure import Failure, failed_base_resp
from .._mapping.media import generated
from .._mapping.reading import (
    GEMINI_BLOCKS,
    MALFORMED_CALL,
    CallIds,
    counter,
    label,
    objects_in,
    read_arguments,
    string,
    unknown_fields,
    whole_object,
)

_FINISH_REASONS: dict[str | None, FinishReason] = {
    "stop": "stop",
    "length": "length",
    "tool_calls": "tool_calls",
    "function_call": "tool_calls",
    "content_filter": "content_filter",
    # Compatible servers' own words for the same. Some never give a reason.
    **dict.fromkeys(("", None, "eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("model_length", "max_tokens", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("tool_use", "tool_call"), "tool_calls"),
    **dict.fromkeys(("sensitive", "refusal", *map(str.lower, GEMINI_BLOCKS)), "content_filter"),
    **dict.fromkeys(("content_filtered", "guardrail_intervened"), "content_filter"),
    "content_filter: prohibited_content": "content_filter",
}
_BOTCHED_CALL = re.compile(r"malformed_(function_call|tool_use)|unexpected_tool_call", re.I)
_MESSAGE_FIELDS = ("role", "content", "refusal", "tool_calls", "reasoning", "reasoning_content")
_CALL_FIELDS = ("id", "type", "function", "index", "custom")
_CACHE_READS = ("prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens")
UNFINISHED = "unfinished"
"""The assembler's mark on the calls of a stream that broke off."""

_OPEN, _CLOSE = "<think>", "</think>"


def decode(request: Request, body: Json, think_tags: bool) -> Response:
    choice = body["choices"][0]
    wire = choice["message"]
    usage, tokens = _usage(body.get("usage"))
    if tokens.input is None:  # where Groq and Moonshot put it in a stream
        tokens = _usage(choice.get("usage") or (body.get("x_groq") or {}).get("usage"))[1]
    finish = finish_reason(choice)
    content = wire.get("content")
    thought, text = split_think_tags(text_in(content)) if think_tags else ("", text_in(content))
    blocks: list[AssistantBlock] = [TextBlock(text=text)] if text else []
    blocks += _opaque_parts(content)
    if refusal := string(wire.get("refusal")):
        blocks.append(TextBlock(text=refusal))
        finish = "content_filter"
    extras = {k: v for k, v in unknown_fields(wire, _MESSAGE_FIELDS).items() if v}
    blocks += _take_media(request, extras)
    if citations := _citations(body, wire):
        extras["citations"] = citations
    calls = _calls_in(wire)
    if finish in ("stop", "tool_calls"):
        finish = "tool_calls" if calls else "stop"
        # Some servers report "tool_calls" even when max_tokens cut the last call off.
        spent = usage.completion_tokens is not None and tokens.output == request.config.max_tokens
        if spent and calls and _is_open(request, calls[-1]):
            finish = "length"
    return Response(
        message=AssistantMessage(
            content=[*blocks, *_calls(request, calls, body.get("id"), finish)],
            reasoning=reasoning_in(wire) + thought or None,
            origin=request.provider.origin,
            extras=extras,
        ),
        finish_reason=finish,
        usage=usage,
        tokens=tokens,
        model=label(body.get("model")),
        id=label(body.get("id")),
        problem=MALFORMED_CALL if _reports_botched_call(choice) else None,
    )


def finish_reason(choice: Json) -> FinishReason:
    reason = choice.get("finish_reason")
    if _reports_botched_call(choice):
        return "error"
    if was_filtered(choice):
        return "content_filter"
    return _FINISH_REASONS.get(reason.lower() if isinstance(reason, str) else reason, "error")


def was_filtered(choice: Json) -> bool:
    """A router gives the model's reason beside its own, and Azure the verdict of each filter."""
    if _FINISH_REASONS.get(str(choice.get("native_finish_reason")).lower()) == "content_filter":
        return True
    results = choice.get("content_filter_results")
    # Older versions of Azure's API give a list, with a verdict for each custom blocklist.
    verdicts = [*results.values()] if isinstance(results, dict) else []
    verdicts += objects_in(results, "custom_blocklists")
    return any(isinstance(verdict, dict) and verdict.get("filtered") for verdict in verdicts)


def _reports_botched_call(choice: Json) -> bool:
    """Gateways give Gemini's or Bedrock's reason inside their own, or in a field beside it."""
    reasons = f"{choice.get('finish_reason')} {choice.get('native_finish_reason')}"
    return _BOTCHED_CALL.search(reasons) is not None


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


def _opaque_parts(content: object) -> Iterator[OpaqueBlock]:
    for part in content if isinstance(content, list) else ():
        if part["type"] not in ("text", "thinking"):
            yield OpaqueBlock(data=part, wire_format="openai")


def _take_media(request: Request, extras: Json) -> list[AssistantBlock]:
    """Blocks for a message's `images` and `audio`, each of which is taken out of `extras`."""
    blocks: list[AssistantBlock] = []
    urls = [member(image, "image_url", "url") for image in objects_in(extras, "images")]
    images = [generated(*as_base64(str(url))) if is_data_url(url) else None for url in urls]
    if images and all(images):
        blocks += filter(None, images)
        del extras["images"]
    if isinstance(audio := extras.get("audio"), dict):
        asked = member(request.config.extras, "audio", "format")
        media_type = PCM if asked == "pcm16" else type_by_name(f"audio.{asked}") or "audio/wav"
        rest, said = unknown_fields(audio, ("data", "transcript")), label(audio.get("transcript"))
        if block := generated(audio.get("data"), media_type, transcript=said, extras=rest):
            blocks.append(block)
            del extras["audio"]
    return blocks


def _citations(body: Json, wire: Json) -> list[Json]:
    """A message's annotations, flat as the Responses API has them, or else Perplexity's sources."""
    annotated = [
        {"type": "url_citation", **each["url_citation"]}
        for each in objects_in(wire, "annotations")
        if isinstance(each.get("url_citation"), dict)
    ]
    urls = body["citations"] if isinstance(body.get("citations"), list) else ()
    linked = [{"url": url} for url in urls if isinstance(url, str)]
    return annotated or objects_in(body, "search_results") or linked


def _calls_in(wire: Json) -> list[Json]:
    legacy = wire.get("function_call")
    return wire.get("tool_calls") or (
        [{"function": legacy}] if legacy and legacy.get("name") else []
    )


def _calls(
    request: Request, calls: list[Json], reply_id: object, finish: FinishReason
) -> Iterator[ToolCall]:
    ids = CallIds(request)
    for call in calls:
        function = call["function"]
        cut_off = bool(call.get(UNFINISHED))
        if finish != "tool_calls":
            # A server may add the closing braces to a call that it cuts, so a last call that
            # parses may still be incomplete.
            may_be_cut = finish != "error" and call is calls[-1]
            cut_off = cut_off or may_be_cut or _is_open(request, call)
        yield ToolCall(
            id=ids.take(call.get("id"), reply_id),
            name=function["name"],
            extras=unknown_fields(call, (*_CALL_FIELDS, UNFINISHED)),
            **read_arguments(request, function.get("arguments"), cut_off=cut_off),
        )


def _is_open(request: Request, call: Json) -> bool:
    """Whether a call's arguments never began, or never reached their closing brace."""
    arguments = call["function"].get("arguments")
    return not isinstance(arguments, dict) and whole_object(request, string(arguments)) is None


def _usage(usage: object) -> tuple[Usage, Tokens]:
    prompt, completion = counter(usage, "prompt_tokens"), counter(usage, "completion_tokens")
    total = counter(usage, "total_tokens")
    read = counter(usage, "prompt_tokens_details", "cached_tokens")
    written = counter(usage, "prompt_tokens_details", "cache_write_tokens")
    kept = counter(usage, "prompt_tokens_details", "cache_write_tokens_details", "ttl_12h_tokens")
    reasoning = counter(usage, "completion_tokens_details", "reasoning_tokens") or 0
    hits = read or next(filter(None, (counter(usage, name) for name in _CACHE_READS)), 0)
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
        Tokens(
            prompt,
            output,
            hits,
            written or 0,
            reasoning,
            cache_write_12h=kept or 0,
            audio_input=counter(usage, "prompt_tokens_details", "audio_tokens") or 0,
            audio_output=counter(usage, "completion_tokens_details", "audio_tokens") or 0,
            image_output=counter(usage, "completion_tokens_details", "image_tokens") or 0,
        ),
    )


def holder(payload: Json) -> Json | None:
    """The object that holds an error sent under status 200: the body, or its first choice."""
    if payload.get("error") or ("base_resp" in payload and failed_base_resp(payload)):
        return payload
    if choices := payload.get("choices"):
        first = choices[0] if type(choices) is list else None
        return first if type(first) is dict and first.get("error") else None
    # vLLM and Mistral put no envelope around an error.
    return payload if payload.get("object") == "error" or _is_bare_error(payload) else None


def error(failure: Failure) -> ProviderError:
    inner = holder(failure.body) if isinstance(failure.body, dict) else None
    result = replace(failure, body=inner or failure.body).error()
    result.raw = failure.body
    return result


def _is_bare_error(payload: Json) -> bool:
    coded = payload.get("code") or payload.get("status_code") or payload.get("type") == "error"
    return bool(payload.get("detail") or (coded and payload.get("message")))


class ThinkTagSplitter:
    """Takes text in pieces that may break anywhere. Tags later in the answer are ordinary text."""

    def __init__(self) -> None:
        self._state: Literal["start", "opened", "thinking", "closed", "answer"] = "start"
        self._held = ""
        """Text that may turn out to be part of a tag, or the white space around one."""

    def feed(self, piece: str) -> Iterator[TextDelta | ThinkingDelta]:
        text, self._held = self._held + piece, ""
        if self._state == "start":
            opening = text.lstrip()
            if opening.startswith(_OPEN):
                self._state, text = "opened", opening.removeprefix(_OPEN)
            elif _OPEN.startswith(opening):
                self._held = text
                return
            else:
                self._state = "answer"
        if self._state == "opened" and (text := text.lstrip()):
            self._state = "thinking"
        if self._state == "thinking":
            inside, closed, text = text.partition(_CLOSE)
            thought = (inside if closed else _without_partial_tag(inside)).rstrip()
            if closed:
                self._state = "closed"
            else:
                self._held = inside[len(thought) :]
            if thought:
                yield ThinkingDelta(thought)
        if self._state == "closed" and (text := text.lstrip()):
            self._state = "answer"
        if text:
            yield TextDelta(text)

    def flush(self) -> Iterator[TextDelta | ThinkingDelta]:
        """What was held back, once the text has ended."""
        held, self._held = self._held, ""
        if held:
            yield TextDelta(held) if self._state == "start" else ThinkingDelta(held)


def split_think_tags(text: str) -> tuple[str, str]:
    """The reasoning and the answer of a whole text. With no closing tag, it is all reasoning."""
    splitter = ThinkTagSplitter()
    pieces = [*splitter.feed(text), *splitter.flush()]
    return (
        "".join(piece.text for piece in pieces if isinstance(piece, ThinkingDelta)),
        "".join(piece.text for piece in pieces if isinstance(piece, TextDelta)),
    )


def _without_partial_tag(text: str) -> str:
    start = text.rfind("<")
    return text[:start] if start >= 0 and _CLOSE.startswith(text[start:]) else text
