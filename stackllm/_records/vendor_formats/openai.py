"""A message in OpenAI's Chat Completions format, or a Responses item, as our plain dict."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..._util.json import Json, loads
from ..media import DocumentBlock, ImageBlock
from .fields import cache_hint, others, parts_of, plain

_REASONING = ("reasoning_content", "reasoning")
_OWN_FIELDS = {"refusal", "annotations", "audio", "function_call", "reasoning_content", "parsed"}
_OWN_FIELDS |= {"reasoning_details", "extra_content", "provider_specific_fields", "type"}
_OWN_PARTS = {"image_url", "file", "input_audio", "refusal"}
_OWN_PARTS |= {"input_text", "output_text", "input_image", "input_file"}
_READ = ("role", "content", "name", "refusal", "tool_calls", "function_call", *_REASONING)
# Added by SDKs, or sent only in replies.
_NEVER_SENT = ("type", "id", "status", "index", "parsed", "annotations", "provider_specific_fields")


def matches(message: Mapping[str, Any]) -> bool:
    """Whether a message has something that only these formats have."""
    role, calls = message.get("role"), message.get("tool_calls")
    return (
        role in ("developer", "function")
        or (role == "tool" and ("name" in message or message.get("content", "") is None))
        or (
            not _OWN_FIELDS.isdisjoint(message) and "usage" not in message
        )  # Anthropic's has a type
        or (isinstance(calls, list | tuple) and any(map(_is_own_call, calls)))
        or any(
            isinstance(p, Mapping) and str(p.get("type")) in _OWN_PARTS for p in parts_of(message)
        )
    )


def _is_own_call(call: Any) -> bool:
    call = plain(call)
    return isinstance(call, Mapping) and ("function" in call or "custom" in call)


def read(message: Mapping[str, Any], origin: str | None = None) -> Iterator[Json]:
    kind = message.get("type") or "message"
    if kind == "function_call":
        call = _call({"id": message["call_id"], "function": message})
        yield {"role": "assistant", "content": [call], "origin": origin}
    elif kind == "function_call_output":
        content = _content({"content": message["output"]})
        yield {"role": "tool", "tool_call_id": message["call_id"], "content": content}
    elif kind != "message":  # reasoning, or the work of a built-in tool
        block = {"type": "opaque", "data": others(message, ()), "wire_format": "responses"}
        yield {"role": "assistant", "content": [block], "origin": origin}
    elif (role := message["role"]) == "assistant":
        yield _assistant(message, origin)
    elif role in ("tool", "function"):
        call_id = message["tool_call_id"] if role == "tool" else _legacy_id(message["name"])
        yield {"role": "tool", "tool_call_id": call_id, "content": _content(message)}
    else:
        role = "system" if role == "developer" else role
        yield {"role": role, "content": _content(message), "name": message.get("name")}


def is_output_item(message: Mapping[str, Any]) -> bool:
    """Whether it is a Responses item that is only a piece of the model's turn."""
    return "role" not in message and message.get("type") not in (None, "function_call_output")


def _assistant(message: Mapping[str, Any], origin: str | None) -> Json:
    content = _content(message)
    blocks = [*(content if isinstance(content, list) else [content]), message.get("refusal")]
    calls = [_call(plain(call)) for call in message.get("tool_calls") or ()]
    if legacy := plain(message.get("function_call")):
        calls.append(_call({"id": _legacy_id(legacy["name"]), "function": legacy}))
    blocks = [block for block in (*blocks, *calls) if block]
    extras = {k: v for k, v in others(message, (*_READ, *_NEVER_SENT)).items() if v}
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
        return ImageBlock.from_url(image["url"], detail=image.get("detail"), cache=hint)
    if kind in ("file", "input_file"):
        file = part.get("file", part)
        if file.get("file_data"):
            return DocumentBlock.from_bytes(
                file["file_data"], title=file.get("filename"), cache=hint
            )
        if file.get("file_url"):
            return DocumentBlock.from_url(file["file_url"], cache=hint)
    wire_format = "responses" if kind in ("input_image", "input_file") else "openai"
    return {"type": "opaque", "data": dict(part), "wire_format": wire_format}
