"""What the Responses API refuses in a request's fields and items."""

import itertools
import re

from ..._util.json import Json
from .steps import Rejection
from .vendor import RefusedError, is_simulated, reject, seal

_CHAT_ONLY = (
    *("messages", "max_tokens", "max_completion_tokens", "response_format", "reasoning_effort"),
    *("stop", "seed", "n"),
)
_NAME = re.compile(r"[a-zA-Z0-9_-]+")
AFTER_REASONING = "r"
"""Ends the id of an item that follows reasoning, so that the reasoning's absence shows later."""
_NEEDS_REASONING = re.compile(rf"(fc|msg)_\d+_\d+{AFTER_REASONING}")
_MIN_OUTPUT_TOKENS = 16
_MAX_ID = 64


def check(host: str, body: Json) -> None:
    for name in _CHAT_ONLY:
        if name in body:
            reject(f"Unknown parameter: '{name}'.", "unknown_parameter")
    if (body.get("max_output_tokens") or _MIN_OUTPUT_TOKENS) < _MIN_OUTPUT_TOKENS:
        reject(
            f"Invalid 'max_output_tokens': expected a value >= {_MIN_OUTPUT_TOKENS}.",
            "integer_below_min_value",
        )
    items = _items_of(body)
    for position, item in enumerate(items):
        _check_item(f"input[{position}]", item, is_stored=body.get("store", True))
    if host != "api.deepseek.com":  # which keeps no link between an item and its reasoning
        for before, item in itertools.pairwise([{}, *items, {}]):
            _check_neighbours(before, item)
    _check_pairing(items, continues=any(map(body.get, ("previous_response_id", "conversation"))))


def _check_item(where: str, item: Json, *, is_stored: bool) -> None:
    if item["type"] == "message" and not isinstance(item["content"], str):
        kinds = ("output_text", "refusal") if item["role"] == "assistant" else ("input_",)
        for part in item["content"]:
            if not part["type"].startswith(kinds):
                reject(f"Invalid value for '{where}.content': '{part['type']}'.", "invalid_value")
    elif item["type"] == "function_call":
        if not _NAME.fullmatch(item["name"]):
            reject(f"Invalid '{where}.name': expected to match '^{_NAME.pattern}$'.")
        if len(item["call_id"]) > _MAX_ID:
            reject(f"Invalid '{where}.call_id': string too long.", "string_above_max_length")
    elif item["type"] == "reasoning":
        if "summary" not in item:
            reject(f"Missing required parameter: '{where}.summary'.", "missing_required_parameter")
        given = item.get("encrypted_content")
        if given and is_simulated(given) and given != ciphertext(item["id"]):
            problem = f"The encrypted content for item {item['id']} could not be verified."
            reject(problem, "invalid_encrypted_content")
        if not (given or is_stored):
            problem = "not found. Items are not persisted when `store` is set to false."
            raise RefusedError(Rejection(404, f"Item with id '{item['id']}' {problem}"))


def _check_neighbours(before: Json, item: Json) -> None:
    if before.get("type") == "reasoning":
        if not item.get("id"):
            reject(
                f"Item '{before['id']}' of type 'reasoning' was provided without its required "
                "following item."
            )
    elif _NEEDS_REASONING.fullmatch(item.get("id") or ""):
        reject(
            f"Item '{item['id']}' of type '{item['type']}' was provided without its required "
            "'reasoning' item."
        )


def _check_pairing(items: list[Json], *, continues: bool) -> None:
    """With `continues`, a result may answer a call in the turns that the service has stored."""
    waiting, others = [], set()
    may_be_stored = continues or any(item["type"] == "item_reference" for item in items)
    for item in items:
        if item["type"] == "function_call":
            waiting.append(item["call_id"])
        elif item["type"] != "function_call_output":
            others.add(item.get("call_id"))
        elif item["call_id"] not in others:  # a function's output may answer any kind of call
            if item["call_id"] in waiting:
                waiting.remove(item["call_id"])
            elif not may_be_stored:
                reject(
                    f"No tool call found for function call output with call_id {item['call_id']}."
                )
    if waiting:
        reject(f"No tool output found for function call {waiting[0]}.")


def ciphertext(item_id: str) -> str:
    return "gAAAAA" + seal("reasoning", item_id)


def _items_of(body: Json) -> list[Json]:
    """The input as items that each have a type."""
    given = body["input"]
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return [{"type": "message", **item} for item in items]


def as_chat(body: Json) -> Json:
    """The request's settings as Chat Completions spells them, with a stand-in message."""
    chat: Json = {name: body[name] for name in ("model", "stream", "temperature") if name in body}
    chat["messages"] = [{"role": "user", "content": "Hi"}]
    added = (item["tools"] for item in _items_of(body) if item["type"] == "additional_tools")
    if tools := [*(body.get("tools") or ()), *itertools.chain(*added)]:
        chat["tools"] = [_nested(tool) for tool in tools]
    if choice := body.get("tool_choice"):
        chat["tool_choice"] = _nested(choice) if isinstance(choice, dict) else choice
    text_format = (body.get("text") or {}).get("format") or {}
    if text_format.get("type") == "json_schema":
        chat["response_format"] = {"type": "json_schema", "json_schema": text_format}
    return chat


def _nested(wire: Json) -> Json:
    if wire["type"] != "function":
        return wire
    return {"type": "function", "function": {k: v for k, v in wire.items() if k != "type"}}
