"""What the Messages API refuses, and the signatures that it verifies.

Signatures and ids can be verified from their own value, so the simulator keeps no state.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from ..._util.json import Json
from .steps import Thought
from .vendor import SEAL_LENGTH, Route, Turn, is_simulated, reject, schema_nodes, seal

_FIELDS = {
    *("model", "messages", "max_tokens", "system", "stream", "tools", "tool_choice", "thinking"),
    *("temperature", "top_p", "top_k", "stop_sequences", "output_config", "cache_control"),
    *("metadata", "container", "diagnostics", "inference_geo", "service_tier", "speed"),
    *("user_profile_id", "workspace_id"),
}
_VERSIONS = ("2023-06-01", "2026-10-21")
_IDENTIFIER = re.compile(r"[a-zA-Z0-9_-]+")
_THINKING = ("thinking", "redacted_thinking")
_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_PROPERTY_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_RELEASE = re.compile(r"claude-(?:(opus|sonnet|haiku|fable|mythos)-)?(\d+)(?:[-.](\d)\b)?")
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_UNSUPPORTED_KEYWORDS = {
    *("oneOf", "not", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "maxItems", "uniqueItems"),
}
_AFTER_THOUGHTS = re.compile(r"toolu_\d+_\d+_t(\d+)(\w{6})")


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
    _check_settings(headers, body)
    turns = list(_turns(body["messages"]))
    for turn in turns:
        _check_blocks(turn, is_claude=_release(body) > (0, 0))
        _check_signatures(body, turn)
    _check_pairing(turns)
    if _release(body) > (0, 0):
        _check_finished(turns)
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
            for index, wire in enumerate(_blocks_of(message["content"] or []))
        ]
        yield _Turn(role, entries[0][0], blocks)


def _check_blocks(turn: _Turn, is_claude: bool) -> None:
    for block in turn.blocks:
        wire = block.wire
        # Claude may write only whitespace before a call, and the service takes that back.
        is_padding = wire.get("text") and turn.values("tool_use", "id")
        if wire["type"] == "text" and not (wire["text"].strip() or is_padding):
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
            kinds = {part["type"] for part in _blocks_of(wire["content"])}
            if kinds != {"text"}:
                reject(f"{block.where}: all content must be type `text` if `is_error` is true")


def _check_signatures(body: Json, turn: _Turn) -> None:
    binding = (body.get("thinking") or {}).get("block_binding") or {}
    binds = _binds_thinking(body) and binding.get("prefix_mismatch_behavior") != "drop_block"
    for block in turn.blocks:
        wire = block.wire
        if wire["type"] == "redacted_thinking" and not _is_genuine("redacted", wire["data"]):
            reject(f"{block.where}: Invalid `data` in `redacted_thinking` block")
        if wire["type"] != "thinking":
            continue
        if "signature" not in wire:
            reject(f"{block.where}.thinking.signature: Field required")
        if not _is_genuine(wire["thinking"], wire["signature"] or ""):
            reject(f"{block.where}: Invalid `signature` in `thinking` block")
        if binds and not _is_bound_to(wire["signature"], body, block.position):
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


def _check_finished(turns: list[_Turn]) -> None:
    """No turn may end in thinking, and no user's message may follow an unanswered server call."""
    waiting: dict[str, str] = {}
    for turn in turns:
        wires = [block.wire for block in turn.blocks]
        if turn.role == "assistant" and wires and wires[-1]["type"] == "thinking":
            reject(
                f"messages.{turn.position}: The final block in an assistant message cannot be "
                "`thinking`."
            )
        for wire in wires:
            if wire["type"] == "server_tool_use":
                waiting[wire["id"]] = wire["name"]
            waiting.pop(
                wire.get("tool_use_id") or (wire.get("caller") or {}).get("tool_id", ""), ""
            )
        if turn.role == "user" and any(wire["type"] != "tool_result" for wire in wires):
            for call, name in waiting.items():
                reject(
                    f"messages.{turn.position}: `{name}` tool use with id `{call}` was found "
                    f"without a corresponding `{name}_tool_result` block"
                )


def _check_last_turns(body: Json, turns: list[_Turn]) -> None:
    latest = next((turn for turn in reversed(turns) if turn.role == "assistant"), None)
    if latest is None:
        return
    thoughts = sum(block.wire["type"] in _THINKING for block in latest.blocks)
    thinks = (body.get("thinking") or {}).get("type") != "disabled"
    for call_id in latest.values("tool_use", "id") if thinks else ():
        if thoughts < _thoughts_behind(call_id, body["model"]):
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
    if not is_paused and _release(body) >= (4, 6):
        reject(
            "This model does not support assistant message prefill. "
            "The conversation must end with a user message."
        )


def _check_settings(headers: httpx.Headers, body: Json) -> None:
    _check_tools(body)
    _check_thinking(headers.get("anthropic-beta", ""), body)
    _check_output_format(body)
    _check_cache_order(body)
    if _release(body) > (0, 0) and not all(map(str.strip, body.get("stop_sequences", ()))):
        reject("stop_sequences: each stop sequence must contain non-whitespace")


def _release(body: Json) -> tuple[int, int]:
    """The model's version. (0, 0) for a name that isn't Claude's, which has no model's rules."""
    found = _RELEASE.search(body["model"])
    return (int(found[2]), int(found[3] or 0)) if found else (0, 0)


def _binds_thinking(body: Json) -> bool:
    return _release(body) >= ((5, 1) if "claude-fable" in body["model"] else (5, 5))


def _check_tools(body: Json) -> None:
    tools = body.get("tools", ())
    names = [tool["name"] for tool in tools if "name" in tool]
    if len(set(names)) < len(names):
        reject("tools: Tool names must be unique.")
    for position, tool in enumerate(tools):
        if "name" in tool and not _TOOL_NAME.fullmatch(tool["name"]):
            reject(f"tools.{position}.name: String should match pattern '^{_TOOL_NAME.pattern}$'")
        if "input_schema" in tool:
            _check_input_schema(f"tools.{position}.custom.input_schema", tool["input_schema"])
            if tool.get("strict"):
                _check_enforceable(f"tools.{position}.custom", tool["input_schema"])
            keys = tool["input_schema"].get("properties", ()) if _release(body) > (0, 0) else ()
            if not all(map(_PROPERTY_NAME.fullmatch, keys)):
                reject(
                    f"tools.{position}.custom.input_schema.properties: "
                    f"Property keys should match pattern '^{_PROPERTY_NAME.pattern}$'"
                )
    choice = body.get("tool_choice") or {}
    if choice.get("type") == "tool" and choice["name"] not in names:
        reject(f"Tool '{choice['name']}' not found in provided tools")
    if choice.get("type") in ("auto", "any") and not tools:
        reject("tool_choice may only be specified while providing tools")


def _check_input_schema(where: str, schema: Json) -> None:
    if schema.get("type") != "object":
        reject(f"{where}.type: Input should be 'object'")
    if schema.keys() & {"oneOf", "allOf", "anyOf"}:
        reject(f"{where}: input_schema does not support oneOf, allOf, or anyOf at the top level")
    for node in schema_nodes(schema):
        bounds = (node.get("exclusiveMinimum"), node.get("exclusiveMaximum"))
        if isinstance(node.get("items"), list) or any(type(bound) is bool for bound in bounds):
            reject(f"{where}: JSON schema is invalid. It must match JSON Schema draft 2020-12")


def _check_thinking(betas: str, body: Json) -> None:
    thinking = body.get("thinking") or {}
    mode = thinking.get("type")
    if "block_binding" in thinking and (mode == "disabled" or _BINDING_BETA not in betas):
        reject(f"thinking.{mode}.block_binding: Extra inputs are not permitted")
    has_no_off = "claude-sonnet" in body["model"] and _release(body) >= (5, 5)
    if mode == "disabled" and has_no_off:
        reject('"thinking.type.disabled" is not supported for this model. Use "between_tools".')
    if mode == "adaptive" and (0, 0) < _release(body) < (4, 6):
        reject("adaptive thinking is not supported on this model")
    if mode in ("adaptive", "enabled") and _release(body) > (0, 0):
        if body.get("temperature", 1) != 1:
            reject("`temperature` may only be set to 1 when thinking is enabled.")
        if "top_k" in body or body.get("top_p", 1) < 0.95:
            reject("`top_k` must be unset and `top_p` at least 0.95 when thinking is enabled.")
    if mode != "enabled":
        return
    if thinking["budget_tokens"] < 1024:
        reject("thinking.enabled.budget_tokens: Input should be greater than or equal to 1024")
    if (body.get("tool_choice") or {}).get("type") in ("any", "tool"):
        reject("Thinking may not be enabled when tool_choice forces tool use.")
    limited = _release(body) > (0, 0) and "max_tokens" in body and "interleaved" not in betas
    if limited and thinking["budget_tokens"] >= body["max_tokens"]:
        reject("`max_tokens` must be greater than `thinking.budget_tokens`.")


def _check_output_format(body: Json) -> None:
    schema = ((body.get("output_config") or {}).get("format") or {}).get("schema")
    if schema is None:
        return
    _check_enforceable("output_config.format.schema", schema)
    citations = (block.get("citations") for block in _blocks(body))
    if any(isinstance(setting, dict) and setting.get("enabled") for setting in citations):
        reject("Citations cannot be enabled when output format is set.")


def _check_enforceable(where: str, schema: Json) -> None:
    unions = optional = 0
    for node in schema_nodes(schema):
        if node.get("type") == "object" and node.get("additionalProperties") is not False:
            reject(f"{where}: For 'object' type, 'additionalProperties' must be set to false")
        if refused := sorted(node.keys() & _UNSUPPORTED_KEYWORDS):
            reject(f"{where}: property '{refused[0]}' is not allowed")
        if node.get("minItems", 0) > 1:
            reject(f"{where}: 'minItems' values other than 0 or 1 are not allowed")
        for name, member in node.get("properties", {}).items():
            unions += "anyOf" in member or isinstance(member.get("type"), list)
            optional += name not in node.get("required", ())
    if unions > 16:
        reject(f"Schemas contains too many parameters with union types ({unions}; limit: 16).")
    if optional > 24:
        reject(f"Schemas contains too many optional parameters ({optional}; limit: 24).")


def _check_cache_order(body: Json) -> None:
    parts = [*body.get("tools", ()), *_blocks_of(body.get("system", [])), *_blocks(body), body]
    ttls = [part["cache_control"].get("ttl", "5m") for part in parts if part.get("cache_control")]
    if "5m" in ttls and "1h" in ttls[ttls.index("5m") :]:
        reject("a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block.")
    at_the_end = [part.get("cache_control") for part in (*_blocks(body)[-1:], body)]
    if all(at_the_end) and len({(hint or {}).get("ttl", "5m") for hint in at_the_end}) > 1:
        reject("cache_control: the last block has a cache_control with a different ttl.")


def check_on_bedrock(body: Json) -> None:
    """What Bedrock refuses of a request that Anthropic's own API takes."""
    if "cache_control" in body and (0, 0) < _release(body) <= (4, 6):
        reject("cache_control: Extra inputs are not permitted")
    if "format" in (body.get("output_config") or {}) and "claude-fable-5" in body["model"]:
        reject("output_config.format: Extra inputs are not permitted")


def _blocks(body: Json) -> list[Json]:
    return [block for turn in body["messages"] for block in _blocks_of(turn["content"] or [])]


def signature(text: str, body: Json, position: int) -> str:
    """A digest of the conversation before `position`, then a digest of that and the thought."""
    before = _conversation(body, position)
    return before + seal(text, before)


def _is_genuine(text: str, signed: str) -> bool:
    if not is_simulated(signed):
        return bool(signed)
    return signed[SEAL_LENGTH:] == seal(text, signed[:SEAL_LENGTH])


def _is_bound_to(signed: str, body: Json, position: int) -> bool:
    return not is_simulated(signed) or signed[:SEAL_LENGTH] == _conversation(body, position)


def redacted_data(number: int) -> str:
    return seal(number) + seal("redacted", seal(number))


def call_id(turn: Turn, position: int) -> str:
    """An id that encodes the turn's number of thinking blocks, so a missing one is detected."""
    thoughts = sum(isinstance(part, Thought) for part in turn.parts)
    mark = f"_t{thoughts}{seal(turn.call.model)[:6]}" if thoughts else ""
    return f"toolu_{turn.number:06}_{position}{mark}"


def _thoughts_behind(call_id: str, model: str) -> int:
    found = _AFTER_THOUGHTS.fullmatch(call_id)
    return int(found[1]) if found and found[2] == seal(model)[:6] else 0


def _conversation(body: Json, position: int) -> str:
    turns = body["messages"][:position]
    while turns and turns[-1]["role"] == "assistant":  # a paused turn, which this one continues
        turns = turns[:-1]
    contents = [_without_cache_hints(_blocks_of(turn["content"])) for turn in turns]
    system, tools = _blocks_of(body.get("system", [])), body.get("tools", [])
    return seal(_without_cache_hints(system), _without_cache_hints(tools), contents)


def _without_cache_hints(blocks: list[Json]) -> list[Any]:
    """The blocks without their cache hints, which may move between calls and bind nothing."""
    return [{k: v for k, v in block.items() if k != "cache_control"} for block in blocks]


def _blocks_of(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
