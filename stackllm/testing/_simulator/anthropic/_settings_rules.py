"""What the Messages API refuses in a request's tools, thinking, caching and output format."""

import re

import httpx

from ...._util.json import Json
from ..vendor import reject, schema_nodes
from ._reading import blocks_of

_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_PROPERTY_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_RELEASE = re.compile(r"claude-(?:(opus|sonnet|haiku|fable|mythos)-)?(\d+)(?:[-.](\d)\b)?")
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_UNSUPPORTED_KEYWORDS = {
    *("oneOf", "not", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "maxItems", "uniqueItems"),
}


def check_settings(headers: httpx.Headers, body: Json) -> None:
    _check_tools(body)
    _check_thinking(headers.get("anthropic-beta", ""), body)
    _check_output_format(body)
    _check_cache_order(body)
    if release(body) > (0, 0) and not all(map(str.strip, body.get("stop_sequences", ()))):
        reject("stop_sequences: each stop sequence must contain non-whitespace")


def release(body: Json) -> tuple[int, int]:
    """The model's version. (0, 0) for a name that isn't Claude's, which has no model's rules."""
    found = _RELEASE.search(body["model"])
    return (int(found[2]), int(found[3] or 0)) if found else (0, 0)


def binds_thinking(body: Json) -> bool:
    return release(body) >= ((5, 1) if "claude-fable" in body["model"] else (5, 5))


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
            keys = tool["input_schema"].get("properties", ()) if release(body) > (0, 0) else ()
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
    if mode == "adaptive" and (0, 0) < release(body) < (4, 6):
        reject("adaptive thinking is not supported on this model")
    if mode in ("adaptive", "enabled") and release(body) > (0, 0):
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
    limited = release(body) > (0, 0) and "max_tokens" in body and "interleaved" not in betas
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
    parts = [*body.get("tools", ()), *blocks_of(body.get("system", [])), *_blocks(body), body]
    ttls = [part["cache_control"].get("ttl", "5m") for part in parts if part.get("cache_control")]
    if "5m" in ttls and "1h" in ttls[ttls.index("5m") :]:
        reject("a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block.")


def _blocks(body: Json) -> list[Json]:
    return [block for turn in body["messages"] for block in blocks_of(turn["content"] or [])]
