"""A Responses body as our response. Each output item becomes blocks that can be sent back."""

from collections.abc import Iterator
from dataclasses import replace

from ..._records.blocks import OpaqueBlock, TextBlock, ThinkingBlock, ToolCall
from ..._records.errors import ProviderError
from ..._records.messages import AssistantBlock, AssistantMessage
from ..._records.request import Request
from ..._records.response import FinishReason, Response, Usage
from ..._records.tokens import Tokens
from ..._util.json import Json
from .._failure import Failure
from .._mapping.media import generated
from .._mapping.reading import (
    CallIds,
    counter,
    label,
    listed,
    read_arguments,
    string,
    unknown_fields,
    whole_object,
)

PARAGRAPH = "\n\n"
"""Separates the parts of one reasoning item's text."""

_INCOMPLETE_REASONS: dict[str | None, FinishReason] = {
    **dict.fromkeys(("max_output_tokens", "max_tokens", "length"), "length"),
    "content_filter": "content_filter",
}
_OUTPUT_ONLY = ("type", "status", "created_by")


def decode(request: Request, body: Json) -> Response:
    items = listed(body, "output")
    searches = sum(map(_is_search, items))
    usage, tokens = _usage(body.get("usage"), searches)
    finish = _finish_reason(request, body, tokens)
    ids = CallIds(request)
    blocks: list[AssistantBlock] = []
    for item in items:
        if item["type"] == "function_call":
            cut_off = _is_cut_off(request, item, finish, is_last=item is items[-1])
            blocks.append(
                ToolCall(
                    id=ids.take(item.get("call_id"), body.get("id")),
                    name=item["name"],
                    extras=unknown_fields(item, (*_OUTPUT_ONLY, "call_id", "name", "arguments")),
                    **read_arguments(request, item.get("arguments"), cut_off=cut_off),
                )
            )
        elif item["type"] == "message":
            blocks += _message(item, is_alone=len(items) == 1)
        elif item["type"] == "reasoning":
            blocks.append(_reasoning(item))
        else:
            blocks.append(_image(item) or OpaqueBlock(data=item, wire_format="responses"))
    if any(block.type == "text" and block.extras.get("refusal") for block in blocks):
        finish = "content_filter"
    return Response(
        message=AssistantMessage(content=blocks),
        finish_reason=finish,
        usage=usage,
        tokens=tokens,
        model=label(body.get("model")),
        id=label(body.get("id")),
    )


def text_of(part: Json) -> str:
    """The visible text of one part of a message item."""
    return string(part.get("refusal" if part["type"] == "refusal" else "text"))


def reasoning_of(item: Json) -> str:
    """The readable text of a reasoning item: what an open model thought, or OpenAI's summary."""
    parts = [*(item.get("content") or ()), *(item.get("summary") or ())]
    return PARAGRAPH.join(filter(None, (string(part.get("text")) for part in parts)))


def _finish_reason(request: Request, body: Json, tokens: Tokens) -> FinishReason:
    """The format has no finish reason, so infer one from the status. Calls are ignored here."""
    status = body.get("status") or "completed"
    if status == "incomplete":
        reason = (body.get("incomplete_details") or {}).get("reason")
        return _INCOMPLETE_REASONS.get(reason, "error")
    if status != "completed":
        return "error"
    # llama.cpp has no incomplete_details, and says "completed" of a reply that it cut off.
    spent = tokens.output is not None and tokens.output == request.config.max_tokens
    if spent and "incomplete_details" not in body:
        ends_on_a_call = any(_is_whole_call(request, item) for item in body["output"][-1:])
        return "stop" if ends_on_a_call else "length"
    return "stop"


def _is_whole_call(request: Request, item: Json) -> bool:
    if item["type"] != "function_call":
        return False
    given = item.get("arguments")
    return isinstance(given, dict) or whole_object(request, string(given)) is not None


def _is_cut_off(request: Request, call: Json, finish: FinishReason, *, is_last: bool) -> bool:
    status = call.get("status")
    if finish == "stop":
        return status == "incomplete"
    # Without a status, a last call may have been closed by the server that cut it.
    finished = status == "completed" or (status is None and not is_last)
    return not (finished and _is_whole_call(request, call))


def _message(item: Json, *, is_alone: bool) -> Iterator[TextBlock]:
    """One block for each part. They all carry the item's `id` and `phase`, which regroup them."""
    shared = unknown_fields(item, (*_OUTPUT_ONLY, "role", "content"))
    if is_alone:  # no reasoning depends on its id, and without it the content reads as a string
        shared.pop("id", None)
    content = item["content"] or ""
    for part in [{"type": "output_text", "text": content}] if isinstance(content, str) else content:
        extras = dict(shared)
        if part["type"] == "refusal":
            extras["refusal"] = True
        if annotations := part.get("annotations"):
            if not isinstance(annotations, list):
                raise TypeError("a text part's annotations aren't a list")
            extras["citations"] = annotations
        if part.get("logprobs"):
            extras["logprobs"] = part["logprobs"]
        yield TextBlock(text=text_of(part), extras=extras)


def _reasoning(item: Json) -> ThinkingBlock:
    extras = unknown_fields(item, (*_OUTPUT_ONLY, "encrypted_content"))
    return ThinkingBlock(
        text=reasoning_of(item),
        signature=item.get("encrypted_content") or None,
        extras=extras | {"summary": item.get("summary") or []},  # required back, even if empty
    )


def _image(item: Json) -> AssistantBlock | None:
    """The image of an `image_generation_call`. Its extras have the rest, such as the prompt."""
    if item["type"] != "image_generation_call":
        return None
    media_type = f"image/{item.get('output_format') or 'png'}"
    return generated(
        item.get("result"), media_type, extras=unknown_fields(item, ("type", "result"))
    )


def _is_search(item: Json) -> bool:
    """Whether an item is a billed web search. Opening a page that it found is not one."""
    is_web_call = item["type"] == "web_search_call"
    return bool(is_web_call and (item.get("action") or {}).get("type", "search") == "search")


def _usage(usage: object, searches: int) -> tuple[Usage, Tokens]:
    prompt, output = counter(usage, "input_tokens"), counter(usage, "output_tokens")
    read = counter(usage, "input_tokens_details", "cached_tokens")
    written = counter(usage, "input_tokens_details", "cache_write_tokens")
    kept = counter(usage, "input_tokens_details", "cache_write_tokens_details", "ttl_12h_tokens")
    reasoning = counter(usage, "output_tokens_details", "reasoning_tokens")
    return (
        Usage(
            prompt_tokens=prompt,
            completion_tokens=output,
            total_tokens=counter(usage, "total_tokens"),
            cached_tokens=read,
            cache_creation_tokens=written,
        ),
        Tokens(
            prompt,
            output,
            read or 0,
            written or 0,
            reasoning or 0,
            cache_write_12h=kept or 0,
            web_searches=searches,
        ),
    )


def reports_error(payload: Json) -> bool:
    failed = payload.get("type") in ("error", "response.failed")
    return failed or payload.get("status") == "failed" or bool(payload.get("error"))


def error(failure: Failure) -> ProviderError:
    body = failure.body
    if isinstance(body, dict) and body.get("type") == "response.failed":
        body = body.get("response")
    result = replace(failure, body=body).error()
    result.raw = failure.body
    return result
