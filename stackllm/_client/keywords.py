"""The advice for a keyword that a call doesn't take, most of all those of other clients."""

from collections.abc import Mapping

from .._records.config import DECLARED
from .._records.errors import InvalidRequestError

ARGUMENTS = (
    *("messages", "tools", "config", "response_schema", "tool_choice", "on_event", "provider"),
    *("headers", "context", "approvals", "parent", "system", "model", "timeout", *DECLARED),
)
_ADD = "add it with layers=default_layers().add(...)"

# The keywords of the OpenAI, Anthropic and Google SDKs, LiteLLM and pydantic-ai, by their fix.
_FIXES = {
    "stream": "stream with `async with client.stream(...) as stream`, or pass on_event=",
    "stream_options": "remove it: a stream always reports its usage, in response.tokens",
    "stop": "use stop_sequences=[...]",
    "max_completion_tokens max_output_tokens max_new_tokens": "use max_tokens=",
    "reasoning_effort": "use reasoning=, such as reasoning='high'",
    "thinking thinking_config": (
        "use reasoning='high', or reasoning=4096 for a budget in tokens; "
        "the vendor's own form goes in config={...}"
    ),
    "response_model output_type output_format text_format response_json_schema": (
        "use response_schema=, and read response.parsed"
    ),
    "instructions system_instruction system_prompt": "use system=",
    "input contents prompt message_history": "pass the text or the history first, as messages",
    "functions": "use tools=",
    "function_call": "use tool_choice=",
    "extra_headers": "use headers=",
    "betas": "use headers={'anthropic-beta': 'one,another'}",
    "extra_body model_settings generation_config": "pass its fields in config={...}",
    "extra_query": "put the query in the provider's base_url",
    "api_key": "give it to the provider, or pass provider=client.provider.replace(api_key=...)",
    "base_url api_base": (
        "give it to the provider, or pass provider=client.provider.replace(base_url=...)"
    ),
    "api_version": "give it to the provider's host, as in Azure(api_version=...)",
    "custom_llm_provider": "use a model string, such as provider='groq:llama-3.3-70b'",
    "request_timeout": "use timeout=",
    "max_retries num_retries retries": (
        "retries are the Retry layer's, whose count includes the first attempt: "
        "layers=default_layers().replace(Retry(max_attempts=...))"
    ),
    "fallbacks context_window_fallback_dict": f"that is the Fallback layer; {_ADD}",
    "caching cache": f"that is the Cache layer; {_ADD}",
    "max_budget": f"that is the Budget layer; {_ADD}",
    "cache_control": "use prompt_cache=True",
    "n candidate_count": "a response holds one answer; for several, use client.map([messages] * n)",
    "mock_response": "give the provider transport=Simulator(...), from stackllm.testing",
    "drop_params": "remove it, and put each setting in the config of the providers that take it",
    "deps": "use context={...}, which layers and tools can read",
}
_FIX_FOR = {name: fix for names, fix in _FIXES.items() for name in names.split()}


def unknown_keyword(name: str, value: object) -> InvalidRequestError:
    fix = _response_format_fix(value) if name == "response_format" else _FIX_FOR.get(name)
    if fix is None:
        from difflib import get_close_matches

        close = get_close_matches(name, ARGUMENTS, n=1, cutoff=0.85)
        fix = f"did you mean {close[0]}=? Otherwise, " if close else ""
        fix += (
            f"the settings are {', '.join(DECLARED)}, "
            f"and a vendor's own field goes in config={{{name!r}: ...}}"
        )
    return InvalidRequestError(f"{name!r} isn't an argument; {fix}")


def _response_format_fix(value: object) -> str:
    kind = value.get("type") if isinstance(value, Mapping) else None
    if kind == "text":
        return "remove it: text is the default"
    if kind == "json_object":
        return (
            "for any JSON object use response_schema={'type': 'object'}, and read response.parsed"
        )
    if kind == "json_schema":
        return (
            "pass the schema itself, response_schema=response_format['json_schema']['schema'], "
            "and read response.parsed"
        )
    return "pass the class or the JSON Schema as response_schema=, and read response.parsed"
