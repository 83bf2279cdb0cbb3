"""What the Messages API refuses."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import httpx

from ...._util.json import Json
from ..vendor import Route, reject, schema_nodes
from . import _signing
from ._reading import blocks_of

_FIELDS = {
    *("model", "messages", "max_tokens", "system", "stream", "tools", "tool_choice", "thinking"),
    *("temperature", "top_p", "top_k", "stop_sequences", "output_config", "cache_control"),
    *("metadata", "container", "diagnostics", "inference_geo", "service_tier", "speed"),
    *("user_profile_id", "workspace_id"),
}
_VERSIONS = ("2023-06-01", "2026-10-21")
_IDENTIFIER = re.compile(r"[a-zA-Z0-9_-]+")
_THINKING = ("thinking", "redacted_thinking")
_RELEASE = re.compile(r"claude-(?:opus|sonnet|haiku|fable|mythos)-(\d+)(?:-(\d)\b)?")
_UNSUPPORTED_KEYWORDS = {
    *("oneOf", "not", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "maxItems", "uniqueItems"),
}


@dataclass(frozen=True)
class _Block:
    position: int
    where: str
    wire: Json


@dataclass(frozen=True)
class _Turn:
    """A run of messages with one role, which the service merges."""

    role: str
    position: int
    blocks: list[_Block]

    def values(self, kind: str, field: str) -> list[str]:
        return [block.wire[field] for block in self.blocks if block.wire["type"] == kind]


def check(route: Route, headers: httpx.Headers, body: Json) -> None:
    _check_fields(route, headers, body)
    _check_tools(body)
    _check_thinking_settings(body)
    _check_schema(body)
    turns = list(_turns(body["messages"]))
    for turn in turns:
        _check_blocks(turn)
        _check_signatures(body, turn)
    _check_pairing(turns)
    _check_last_turns(body, turns)


def _check_fields(route: Route, headers: httpx.Headers, body: Json) -> None:
    version = headers.get("anthropic-version")
    if version is None:
        reject("anthropic-version: header is required")
    if version not in _VERSIONS:
        reject(f'anthropic-version: "{version}" is not a valid version')
    for name in ("model", "messages", *(["max_tokens"] if route.action == "generate" else [])):
        if body.get(name) is None:
            reject(f"{name}: Field required")
    if type(body.get("max_tokens", 1)) is not int:
        reject("max_tokens: Input should be a valid integer")
    if not body["messages"]:
        reject("messages: at least one message is required")
    for name in body:
        if name not in _FIELDS and "anthropic-beta" not in headers:  # a beta may add any field
            reject(f"{name}: Extra inputs are not permitted")
        if name in ("temperature", "top_p", "top_k") and version != "2023-06-01":
            reject(f"{name}: is not supported in API version {version}")
    if not 0 <= body.get("temperature", 0) <= 1:
        reject("temperature: range: 0..1")


def _check_tools(body: Json) -> None:
    names = [tool["name"] for tool in body.get("tools", ()) if "name" in tool]
    if len(set(names)) < len(names):
        reject("tools: Tool names must be unique.")
    for position, name in enumerate(names):
        if not _IDENTIFIER.fullmatch(name) or len(name) > 128:
            reject(f"tools.{position}.name: String should match pattern '^[a-zA-Z0-9_-]{{1,128}}$'")
    choice = body.get("tool_choice") or {}
    if choice.get("type") == "tool" and choice["name"] not in names:
        reject(f"Tool '{choice['name']}' not found in provided tools")


def _check_thinking_settings(body: Json) -> None:
    thinking = body.get("thinking") or {}
    if thinking.get("type") != "enabled":
        return
    if thinking["budget_tokens"] < 1024:
        reject("thinking.enabled.budget_tokens: Input should be greater than or equal to 1024")
    if (body.get("tool_choice") or {}).get("type") in ("any", "tool"):
        reject("Thinking may not be enabled when tool_choice forces tool use.")


def _check_schema(body: Json) -> None:
    where = "output_config.format.schema"
    for node in schema_nodes(((body.get("output_config") or {}).get("format") or {}).get("schema")):
        if node.get("type") == "object" and node.get("additionalProperties") is not False:
            reject(f"{where}: For 'object' type, 'additionalProperties' must be set to false")
        if refused := sorted(node.keys() & _UNSUPPORTED_KEYWORDS):
            reject(f"{where}: property '{refused[0]}' is not allowed")
        if node.get("minItems", 0) > 1:
            reject(f"{where}: 'minItems' values other than 0 or 1 are not allowed")


def _turns(messages: list[Json]) -> Iterator[_Turn]:
    for position, message in enumerate(messages):
        if message["role"] not in ("user", "assistant", *(["system"] if position else [])):
            reject(f"messages.{position}.role: Input should be 'user' or 'assistant'")
        is_prefill = position == len(messages) - 1 and message["role"] == "assistant"
        if not message["content"] and not is_prefill:
            reject(f"messages.{position}: all messages must have non-empty content")
    for role, run in itertools.groupby(enumerate(messages), lambda entry: entry[1]["role"]):
        entries = list(run)
        blocks = [
            _Block(position, f"messages.{position}.content.{index}", wire)
            for position, message in entries
            for index, wire in enumerate(blocks_of(message["content"] or []))
        ]
        yield _Turn(role, entries[0][0], blocks)


def _check_blocks(turn: _Turn) -> None:
    for block in turn.blocks:
        wire = block.wire
        if wire["type"] == "text" and not wire["text"].strip():
            reject(f"{block.where}: text content blocks must contain non-whitespace text")
        if wire["type"] == "tool_use" and not _IDENTIFIER.fullmatch(wire["id"]):
            reject(f"{block.where}.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'")
        if wire["type"] == "tool_use" and not isinstance(wire["input"], dict):
            reject(f"{block.where}.tool_use.input: Input should be a valid dictionary")
        if wire["type"] == "tool_result" and wire.get("is_error") and not wire.get("content"):
            reject(f"{block.where}.tool_result: content cannot be empty if `is_error` is true")


def _check_signatures(body: Json, turn: _Turn) -> None:
    binding = (body.get("thinking") or {}).get("block_binding") or {}
    binds = _release(body) >= (5, 6) and binding.get("prefix_mismatch_behavior") != "drop_block"
    for block in turn.blocks:
        wire = block.wire
        if wire["type"] == "redacted_thinking" and not _signing.is_genuine_data(wire["data"]):
            reject(f"{block.where}: Invalid `data` in `redacted_thinking` block")
        if wire["type"] != "thinking":
            continue
        if "signature" not in wire:
            reject(f"{block.where}.thinking.signature: Field required")
        if not _signing.is_genuine(wire["thinking"], wire["signature"] or ""):
            reject(f"{block.where}: Invalid `signature` in `thinking` block")
        if binds and not _signing.is_bound_to(wire["signature"], body, block.position):
            reject(f"{block.where}: this `thinking` block is bound to a different conversation")


def _check_pairing(turns: list[_Turn]) -> None:
    ids = [call_id for turn in turns for call_id in turn.values("tool_use", "id")]
    if len(set(ids)) < len(ids):
        reject("messages: `tool_use` ids must be unique")
    nothing = _Turn("user", 0, [])
    for before, turn in itertools.pairwise([nothing, *turns, nothing]):
        waiting = before.values("tool_use", "id")
        results = turn.values("tool_result", "tool_use_id")
        if strays := [result for result in results if result not in waiting]:
            reject(
                f"messages.{turn.position}: unexpected `tool_use_id` found in `tool_result` "
                f"blocks: {', '.join(strays)}. Each `tool_result` block must have a "
                "corresponding `tool_use` block in the previous message."
            )
        if len(set(results)) < len(results):
            reject(f"messages.{turn.position}: each tool_use must have a single result")
        # Results count only at the start of their turn.
        leading = [block.wire.get("tool_use_id") for block in turn.blocks[: len(results)]]
        if unanswered := [call_id for call_id in waiting if call_id not in leading]:
            reject(
                f"messages.{before.position}: `tool_use` ids were found without `tool_result` "
                f"blocks immediately after: {', '.join(unanswered)}. Each `tool_use` block must "
                "have a corresponding `tool_result` block in the next message."
            )


def _check_last_turns(body: Json, turns: list[_Turn]) -> None:
    latest = next((turn for turn in reversed(turns) if turn.role == "assistant"), None)
    if latest is None:
        return
    thoughts = sum(block.wire["type"] in _THINKING for block in latest.blocks)
    for call_id in latest.values("tool_use", "id"):
        if thoughts < _signing.thoughts_behind(call_id, body["model"]):
            reject(
                f"messages.{latest.position}: `thinking` or `redacted_thinking` blocks in the "
                "latest assistant message cannot be modified. These blocks must remain as they "
                "were in the original response."
            )
    is_prefill = latest is turns[-1] and not latest.values("server_tool_use", "id")
    if is_prefill and _release(body) >= (4, 6):
        reject(
            "This model does not support assistant message prefill. "
            "The conversation must end with a user message."
        )


def _release(body: Json) -> tuple[int, int]:
    """The model's version. A name that isn't Claude's has none of the later restrictions."""
    found = _RELEASE.search(body["model"])
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)
