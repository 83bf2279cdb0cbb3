"""A Chat Completions message, as our message's plain dict."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..._records.record import plain
from ..._util.json import Json
from .._fields import cache_hint, function_call, openai_content, others, parts_of

_REASONING = ("reasoning_content", "reasoning")
_OWN_FIELDS = {"refusal", "annotations", "audio", "function_call", "reasoning_content", "parsed"}
_OWN_FIELDS |= {"reasoning_details", "extra_content", "provider_specific_fields", "type"}
_OWN_FIELDS |= {"thinking_blocks", "cache_control"}  # LiteLLM's
_OWN_PARTS = {"image_url", "file", "input_audio", "audio_url", "video_url", "refusal"}
_OWN_PARTS |= {"input_text", "output_text", "input_image", "input_file"}
_READ = ("role", "content", "name", "refusal", "tool_calls", "function_call", *_REASONING)
_READ_FROM_LITELLM = ("thinking_blocks", "cache_control")
# Added by SDKs, or sent only in replies.
_NEVER_SENT = ("type", "id", "status", "index", "parsed", "annotations", "provider_specific_fields")
_KNOWN = frozenset({*_READ, *_READ_FROM_LITELLM, *_NEVER_SENT})


def matches(message: Mapping[str, Any]) -> bool:
    """Whether a message has something that only OpenAI's formats have."""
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
    role = message["role"]
    if "content" not in message and not message.get("tool_calls"):
        _refuse_text_elsewhere(message)
    if role == "assistant":
        turn = _assistant(message, origin)
    elif role in ("tool", "function"):
        call_id = message["tool_call_id"] if role == "tool" else _legacy_id(message["name"])
        turn = {"role": "tool", "tool_call_id": call_id, "content": openai_content(message)}
    else:
        role = "system" if role == "developer" else role
        turn = {"role": role, "content": openai_content(message), "name": message.get("name")}
    if "cache_control" in message:
        turn["cache"] = cache_hint(message)
    yield turn


def _refuse_text_elsewhere(message: Mapping[str, Any]) -> None:
    """Another library's message has its text under a name such as `parts`, and would seem empty."""
    for name, value in others(message, {*_KNOWN, *_OWN_FIELDS, "tool_call_id"}).items():
        if value:
            raise ValueError(f"it has {name!r} and no 'content'")


def _assistant(message: Mapping[str, Any], origin: str | None) -> Json:
    content = openai_content(message)
    blocks = [*(content if isinstance(content, list) else [content]), message.get("refusal")]
    calls = [_call(plain(call)) for call in message.get("tool_calls") or ()]
    if legacy := plain(message.get("function_call")):
        calls.append(function_call(_legacy_id(legacy["name"]), legacy, {}))
    blocks = [block for block in (*blocks, *calls) if block]
    if thinking := _claudes_thinking(message):
        content = [*thinking, *blocks]
        return {"role": "assistant", "content": content, "origin": origin or "anthropic"}
    extras = {name: value for name, value in others(message, _KNOWN).items() if value}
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
    blocks: list[Json] = []
    for block in map(plain, message.get("thinking_blocks") or ()):
        if data := block.get("data"):
            blocks.append({"type": "redacted_thinking", "data": data})
        elif signature := block.get("signature"):
            text = block.get("thinking") or ""
            blocks.append({"type": "thinking", "text": text, "signature": signature})
    return blocks


def _legacy_id(name: str) -> str:
    """The older `function_call` has no id: its result gives the function's name."""
    return f"call_{name}"


def _call(call: Any) -> Json:
    if not isinstance(call, Mapping):
        return dict(call)  # one of our own
    if "custom" in call and "function" not in call:
        raise ValueError("a custom tool's call holds free text, and ours hold JSON arguments")
    extras = others(call, ("function", *_NEVER_SENT))
    return function_call(call["id"], plain(call["function"]), extras)
