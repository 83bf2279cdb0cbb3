"""What one service refuses, beyond what Chat Completions does. The `Host` header says which."""

import itertools
import re
from collections.abc import Callable

from ...._util.json import Json
from ..vendor import reject

_REASONING_MODEL = re.compile(r"gpt-[5-9]|o\d")
_MISTRAL_ID = re.compile(r"[a-zA-Z0-9]{9}|call_\d+_\d+")  # the second form is the simulator's own
_MISTRAL_ORDER = {("tool", "user"), ("tool", "system"), ("assistant", "system")}


def check_service(host: str, body: Json) -> None:
    for domain, check in _SERVICES.items():
        if f".{host}".endswith(f".{domain}"):
            check(body)


def _openai(body: Json) -> None:
    if "max_tokens" in body and _REASONING_MODEL.match(body["model"]):
        reject(
            "Unsupported parameter: 'max_tokens' is not supported with this model. "
            "Use 'max_completion_tokens' instead.",
            "unsupported_parameter",
        )


def _mistral(body: Json) -> None:
    if "seed" in body:
        reject("seed: Extra inputs are not permitted", "extra_forbidden")
    for before, role in itertools.pairwise(message["role"] for message in body["messages"]):
        if (before, role) in _MISTRAL_ORDER:
            reject(f"Unexpected role '{role}' after role '{before}'")
    for call in _calls(body):
        if not _MISTRAL_ID.fullmatch(call["id"]):
            reject(f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9.")


def _needs_reasoning(body: Json) -> None:
    thinks = (body.get("thinking") or {}).get("type") != "disabled"
    turns = (message for message in body["messages"] if message.get("tool_calls"))
    if thinks and not all("reasoning_content" in turn for turn in turns):
        reject("The `reasoning_content` in the thinking mode must be passed back to the API.")


def _deepseek(body: Json) -> None:
    if _has_schema(body):
        reject("This response_format type is unavailable now")
    _needs_reasoning(body)


def _groq_or_cerebras(body: Json) -> None:
    if _has_schema(body) and body.get("tools"):
        reject("`response_format` cannot be combined with tool calling")
    for position, message in enumerate(body["messages"]):
        if "reasoning_content" in message:
            reject(f"'messages.{position}': property 'reasoning_content' is unsupported")


def _has_schema(body: Json) -> bool:
    return (body.get("response_format") or {}).get("type") == "json_schema"


def _calls(body: Json) -> list[Json]:
    return [call for message in body["messages"] for call in message.get("tool_calls") or ()]


_SERVICES: dict[str, Callable[[Json], None]] = {
    "api.openai.com": _openai,
    "azure.com": _openai,
    "api.mistral.ai": _mistral,
    "api.deepseek.com": _deepseek,
    "api.moonshot.ai": _needs_reasoning,
    "api.groq.com": _groq_or_cerebras,
    "api.cerebras.ai": _groq_or_cerebras,
}
