"""A message in OpenAI's Chat Completions format, or a Responses item, as our plain dict."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..._util.json import Json, loads
from ..media import DocumentBlock, ImageBlock
from ..media_types import as_base64, kind_of, sniff_base64
from .anthropic import assistant_block
from .fields import cache_hint, others, parts_of, plain

_REASONING = ("reasoning_content", "reasoning")
_OWN_FIELDS = {"refusal", "annotations", "audio", "function_call", "reasoning_content", "parsed"}
_OWN_FIELDS |= {"reasoning_details", "extra_content", "provider_specific_fields", "type"}
_OWN_FIELDS |= {"thinking_blocks", "cache_control"}  # LiteLLM's
_OWN_PARTS = {"image_url", "file", "input_audio", "refusal"}
_OWN_PARTS |= {"input_text", "output_text", "input_image", "input_file"}
_READ = ("role", "content", "name", "refusal", "tool_calls", "function_call", *_REASONING)
_READ_FROM_LITELLM = ("thinking_blocks", "cache_control")
# Added by SDKs, or sent only in replies.
_NEVER_SENT = ("type", "id", "status", "index", "parsed", "annotations", "provider_specific_fields")
# The Responses items with which the caller answers a built-in tool.
_ANSWERS = ("mcp_approval_response", "computer_call_output", "custom_tool_call_output")


def matches(message: Mapping[str, Any]) -> bool:
    """Whether a message has something that only these formats have."""
    role, calls = message.get("role"), message.get("tool_calls")
    is_anthropics_reply = "usage" in message  # which has a `type` too
    return (
        role in ("developer", "function")
        or (role == "tool" and ("name" in message or message.get("content", "") is None))
        or not (_OWN_FIELDS.isdisjoint(message) or is_anthropics_reply)
        or (isinstance(calls, list | tuple) and any(map(_is_own_call, calls)))
        or any(
            isinstance(p, Mapping) and str(p.get("type")) in _OWN_PARTS for p in parts_of(message)
        )
    )


def _is_own_call(call: Any) -> bool:
    call = plain(call)
    return isinstance(call, Mapping) and ("function" in call or "custom" in call)


def read(message: Mapping[str, Any], origin: str | None = None) -> Iterator[Json]:
    is_item = (message.get("type") or "message") != "message" or _is_output_message(message)
    turn = _item(message, origin) if is_item else _message(message, origin)
    yield turn | {"cache": cache_hint(message)}


def is_output_item(message: Mapping[str, Any]) -> bool:
    """Whether it is a Responses item that is only a piece of the model's turn."""
    return "role" not in message and message.get("type") not in (
        None,
        "function_call_output",
        *_ANSWERS,
    )


def _is_output_message(message: Mapping[str, Any]) -> bool:
    is_typed = (message.get("type"), message.get("role")) == ("message", "assistant")
    return is_typed and bool(message.get("id") or message.get("phase"))


def _item(item: Mapping[str, Any], origin: str | None) -> Json:
    """Items keep their ids, since the service refuses reasoning without the item that it led to."""
    kind = item["type"]
    if kind == "function_call_output":
        content = _content({"content": item["output"]})
        return {"role": "tool", "tool_call_id": item["call_id"], "content": content}
    extras = {name: item[name] for name in ("id", "phase", "namespace", "caller") if item.get(name)}
    if kind == "function_call":
        blocks = [_call({"id": item["call_id"], "function": item}) | {"extras": extras}]
    elif kind == "message":
        parts = parts_of(item) or [{"type": "text", "text": item["content"] or ""}]
        blocks = [_part(part) | {"extras": extras} for part in parts]
    else:  # reasoning, or the work of a built-in tool
        blocks = [{"type": "opaque", "data": others(item, ()), "wire_format": "responses"}]
    if kind in _ANSWERS:
        return {"role": "user", "content": blocks}
    return {"role": "assistant", "content": blocks, "origin": origin, "wire_format": "responses"}


def _message(message: Mapping[str, Any], origin: str | None) -> Json:
    role = message["role"]
    if role == "assistant":
        return _assistant(message, origin)
    if role in ("tool", "function"):
        call_id = message["tool_call_id"] if role == "tool" else _legacy_id(message["name"])
        return {"role": "tool", "tool_call_id": call_id, "content": _content(message)}
    role = "system" if role == "developer" else role
    return {"role": role, "content": _content(message), "name": message.get("name")}


def _assistant(message: Mapping[str, Any], origin: str | None) -> Json:
    content = _content(message)
    blocks = [*(content if isinstance(content, list) else [content]), message.get("refusal")]
    calls = [_call(plain(call)) for call in message.get("tool_calls") or ()]
    if legacy := plain(message.get("function_call")):
        calls.append(_call({"id": _legacy_id(legacy["name"]), "function": legacy}))
    blocks = [block for block in (*blocks, *calls) if block]
    if thinking := _claudes_thinking(message):
        content = [*thinking, *blocks]
        return {"role": "assistant", "content": content, "origin": origin or "anthropic"}
    unknown = others(message, (*_READ, *_READ_FROM_LITELLM, *_NEVER_SENT))
    extras = {name: value for name, value in unknown.items() if value}
    # With an origin, a vendor's fields reach no other vendor, and an empty reply isn't refused.
    from_vendor = extras or not blocks or any(call.get("extras") for call in calls)
    return {
        "role": "assistant",
        "content": blocks,
        "name": message.get("name"),
        "reasoning": next(filter(None, map(message.get, _REASONING)), None),
        "origin": origin or ("openai" if from_vendor else None),
        "extras": extras,
    }


def _claudes_thinking(message: Mapping[str, Any]) -> list[Json]:
    """LiteLLM's `thinking_blocks`. It puts Gemini's there too, and then lists their signatures."""
    if (message.get("provider_specific_fields") or {}).get("thought_signatures"):
        return []
    blocks = map(plain, message.get("thinking_blocks") or ())
    return [assistant_block(b) for b in blocks if b.get("signature") or b.get("data")]


def _legacy_id(name: str) -> str:
    """The older `function_call` has no id: its result gives the function's name."""
    return f"call_{name}"


def _call(call: Any) -> Json:
    if not isinstance(call, Mapping):
        return dict(call)  # one of our own
    if "custom" in call and "function" not in call:
        raise ValueError("a custom tool's call holds free text, and ours hold JSON arguments")
    function = plain(call["function"])
    arguments, problem = function.get("arguments") or {}, None
    if isinstance(arguments, str):
        try:
            arguments = loads(arguments.strip() or "{}")
        except ValueError:
            arguments = None
    if not isinstance(arguments, Mapping):
        arguments, problem = None, "its arguments aren't a JSON object"
    return {
        "type": "tool_use",
        "id": call["id"],
        "name": function["name"],
        "arguments": arguments,
        "problem": problem,
        "extras": others(call, ("function", *_NEVER_SENT)),
    }


def _content(message: Mapping[str, Any]) -> Any:
    return [_part(part) for part in parts_of(message)] or message.get("content") or ""


def _part(part: Any) -> Any:
    if not isinstance(part, Mapping):
        return part  # a string, or one of our own blocks
    kind, hint = part["type"], cache_hint(part)  # LiteLLM and OpenRouter take Anthropic's hints
    if kind in ("text", "input_text", "output_text", "refusal"):
        text = part["refusal" if kind == "refusal" else "text"]
        return {"type": "text", "text": text, "cache": hint}
    if kind in ("image_url", "input_image") and (image := part.get("image_url")):
        image = {"url": image, "detail": part.get("detail")} if isinstance(image, str) else image
        if image["url"].lower().startswith("data:application/pdf"):  # as LiteLLM takes a PDF
            return DocumentBlock.from_url(image["url"], cache=hint)
        return ImageBlock.from_url(image["url"], detail=image.get("detail"), cache=hint)
    if kind in ("file", "input_file"):
        file = part.get("file", part)
        if data := file.get("file_data"):
            if isinstance(data, str) and kind_of(sniff_base64(as_base64(data)[0])) == "image":
                return ImageBlock.from_bytes(data, cache=hint)
            return DocumentBlock.from_bytes(data, title=file.get("filename"), cache=hint)
        if file.get("file_url"):
            return DocumentBlock.from_url(file["file_url"], cache=hint)
    wire_format = "responses" if kind in ("input_image", "input_file") else "openai"
    return {"type": "opaque", "data": dict(part), "wire_format": wire_format}
