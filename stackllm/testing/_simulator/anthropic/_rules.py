"""What the Messages API refuses in a request's fields and messages."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import httpx

from ...._util.json import Json
from ..vendor import Route, reject
from . import _signing
from ._reading import blocks_of
from ._settings_rules import binds_thinking, check_settings, release

_FIELDS = {
    *("model", "messages", "max_tokens", "system", "stream", "tools", "tool_choice", "thinking"),
    *("temperature", "top_p", "top_k", "stop_sequences", "output_config", "cache_control"),
    *("metadata", "container", "diagnostics", "inference_geo", "service_tier", "speed"),
    *("user_profile_id", "workspace_id"),
}
_VERSIONS = ("2023-06-01", "2026-10-21")
_IDENTIFIER = re.compile(r"[a-zA-Z0-9_-]+")
_THINKING = ("thinking", "redacted_thinking")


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
    check_settings(headers, body)
    turns = list(_turns(body["messages"]))
    for turn in turns:
        _check_blocks(turn, is_claude=release(body) > (0, 0))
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


def _check_blocks(turn: _Turn, is_claude: bool) -> None:
    for block in turn.blocks:
        wire = block.wire
        if wire["type"] == "text" and not wire["text"].strip():
            reject(f"{block.where}: text content blocks must contain non-whitespace text")
        if wire["type"] == "tool_use" and not _IDENTIFIER.fullmatch(wire["id"]):
            reject(f"{block.where}.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'")
        if wire["type"] == "tool_use" and not _IDENTIFIER.fullmatch(wire["name"]):
            reject(f"{block.where}.tool_use.name: String should match pattern '^[a-zA-Z0-9_-]+$'")
        if wire["type"] == "tool_use" and not isinstance(wire["input"], dict):
            reject(f"{block.where}.tool_use.input: Input should be a valid dictionary")
        if wire["type"] == "tool_result" and wire.get("is_error") and not wire.get("content"):
            reject(f"{block.where}.tool_result: content cannot be empty if `is_error` is true")
        if wire["type"] == "tool_result" and wire.get("is_error") and is_claude:
            kinds = {part["type"] for part in blocks_of(wire["content"])}
            if kinds != {"text"}:
                reject(f"{block.where}: all content must be type `text` if `is_error` is true")


def _check_signatures(body: Json, turn: _Turn) -> None:
    binding = (body.get("thinking") or {}).get("block_binding") or {}
    binds = binds_thinking(body) and binding.get("prefix_mismatch_behavior") != "drop_block"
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
    thinks = (body.get("thinking") or {}).get("type") != "disabled"
    for call_id in latest.values("tool_use", "id") if thinks else ():
        if thoughts < _signing.thoughts_behind(call_id, body["model"]):
            reject(
                f"messages.{latest.position}: `thinking` or `redacted_thinking` blocks in the "
                "latest assistant message cannot be modified. These blocks must remain as they "
                "were in the original response."
            )
    callers = [block.wire.get("caller") or {} for block in latest.blocks]
    if any("code_execution" in c.get("type", "") for c in callers) and not body.get("container"):
        reject(
            "container_id is required when there are pending tool uses generated by code execution "
            "with tools."
        )
    if latest is not turns[-1]:
        return
    kinds = [block.wire["type"] for block in latest.blocks]
    if kinds[-1:] == ["text"] and latest.blocks[-1].wire["text"][-1].isspace():
        reject("messages: final assistant content cannot end with trailing whitespace")
    is_paused = "server_tool_use" in kinds or "compaction" in kinds
    if not is_paused and release(body) >= (4, 6):
        reject(
            "This model does not support assistant message prefill. "
            "The conversation must end with a user message."
        )
