"""What Chat Completions refuses, and what each service that speaks it refuses besides.

Unknown fields pass, since compatible servers have their own. The `Host` header names the service.
"""

import itertools
import re
from collections.abc import Callable

from ..._util.json import Json
from .vendor import reject, schema_nodes

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_MAX_ID = 40
_NOT_AT_ROOT = ("oneOf", "anyOf", "allOf", "enum", "not")
_REASONING_MODEL = re.compile(r"gpt-[5-9]|o\d")
_MISTRAL_ID = re.compile(r"[a-zA-Z0-9]{9}|call_\d+_\d+")  # the second form is the simulator's own
_MISTRAL_ORDER = {("tool", "user"), ("tool", "system"), ("assistant", "system")}


def check(host: str, body: Json) -> None:
    for name in ("model", "messages"):
        if not body.get(name):
            reject(f"Missing required parameter: '{name}'.", "missing_required_parameter")
    if body.get("stream_options") and not body.get("stream"):
        reject("The 'stream_options' parameter is only allowed when 'stream' is enabled.")
    _check_tools(_with_defaults(host, body))
    _check_schema((body.get("response_format") or {}).get("json_schema"))
    # OpenRouter rewrites the request for another vendor's model, so OpenAI's limits don't apply.
    if host != "openrouter.ai" or body["model"].startswith("openai/"):
        _check_limits(body)
    _check_messages(body["messages"])
    _check_service(host, body)


def _with_defaults(host: str, body: Json) -> Json:
    """`body` as a service that is more lenient about `tools` understands it."""
    if host == "router.huggingface.co" and body.get("tools") == []:
        return body | {"tools": None}
    if host == "api.mistral.ai" and body.get("tools"):
        return body | {"tools": [{"type": "function"} | tool for tool in body["tools"]]}
    return body


def _check_limits(body: Json) -> None:
    for function in (tool.get("function") or {} for tool in body.get("tools") or ()):
        if function.get("strict") and "parameters" in function:
            where = f"Invalid schema for function '{function['name']}'"
            _check_strict(where, function["parameters"])
    for position, message in enumerate(body["messages"]):
        if any(len(call["id"]) > _MAX_ID for call in message.get("tool_calls") or ()):
            reject(
                f"Invalid 'messages[{position}].tool_calls': an id is over {_MAX_ID} long.",
                "string_above_max_length",
            )


def _check_tools(body: Json) -> None:
    tools, choice = body.get("tools"), body.get("tool_choice")
    if tools == []:
        reject("Invalid 'tools': empty array. Expected an array with minimum length 1.")
    for name in ("tool_choice", "parallel_tool_calls"):
        if body.get(name) is not None and not tools:
            reject(f"Invalid value for '{name}': it is only allowed when 'tools' are specified.")
    names = [tool["function"]["name"] for tool in tools or () if tool["type"] == "function"]
    for position, name in enumerate(names):
        _check_name(f"tools[{position}].function.name", name)
    for tool in tools or ():
        if tool["type"] == "function" and "parameters" in tool["function"]:
            _check_parameters(tool["function"]["name"], tool["function"]["parameters"])
    forced = choice.get("function") if isinstance(choice, dict) else None
    if forced and forced["name"] not in names:
        reject(f"Invalid value for 'tool_choice': no function named '{forced['name']}' was given.")


def _check_parameters(name: str, schema: Json) -> None:
    where, code = f"Invalid schema for function '{name}'", "invalid_function_parameters"
    if schema and (schema.get("type") != "object" or schema.keys() & _NOT_AT_ROOT):
        refused = "/".join(map(repr, _NOT_AT_ROOT))
        reject(f"{where}: it must have type 'object' and not {refused} at the top level.", code)
    if schema and "properties" not in schema:
        reject(f"{where}: object schema missing properties.", code)
    for node in schema_nodes(schema):
        if node.get("type") == "array" and "items" not in node:
            reject(f"{where}: array schema missing items.", code)
        if isinstance(node.get("items"), list):
            reject(f"{where}: {node['items']} is not of type 'object', 'boolean'.", code)


def _check_schema(described: Json | None) -> None:
    if described is None:
        return
    _check_name("response_format.json_schema.name", described["name"])
    if described.get("strict"):
        where = f"Invalid schema for response_format '{described['name']}'"
        _check_strict(where, described["schema"])


def _check_strict(where: str, schema: Json) -> None:
    for node in schema_nodes(schema):
        if node.get("type") == "object" and node.get("additionalProperties") is not False:
            reject(f"{where}: 'additionalProperties' is required to be supplied and to be false.")
        if missing := [k for k in node.get("properties", ()) if k not in node.get("required", ())]:
            reject(f"{where}: 'required' must include every key in properties. Missing {missing}.")
        if refused := sorted(node.keys() & {"allOf", "oneOf", "not", "if"}):
            reject(f"{where}: '{refused[0]}' is not permitted.")


def _check_name(where: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        reject(f"Invalid '{where}': expected to match '^{_NAME.pattern}$'.", "invalid_value")


def _check_messages(messages: list[Json]) -> None:
    waiting: list[str] = []
    for position, message in enumerate(messages):
        if message.get("content") is None and not (
            message.get("tool_calls") or message.get("refusal") or message.get("audio")
        ):
            reject(f"Invalid 'messages[{position}].content': expected a string, got null.")
        if message["role"] != "tool":
            _require_answered(waiting)
            waiting = [call["id"] for call in message.get("tool_calls") or ()]
            for index, call in enumerate(message.get("tool_calls") or ()):
                where = f"messages[{position}].tool_calls[{index}].function.name"
                _check_name(where, call["function"]["name"])
        elif message["tool_call_id"] in waiting:
            parts = message["content"] if isinstance(message["content"], list) else ()
            if any(part["type"] != "text" for part in parts):
                reject(f"Invalid 'messages[{position}]': a 'tool' message can hold only text.")
            waiting.remove(message["tool_call_id"])
        else:
            reject(
                f"Invalid parameter 'messages[{position}]': messages with role 'tool' must be a "
                "response to a preceding message with 'tool_calls'."
            )
    _require_answered(waiting)


def _require_answered(waiting: list[str]) -> None:
    if waiting:
        reject(
            "An assistant message with 'tool_calls' must be followed by tool messages responding "
            "to each 'tool_call_id'. The following tool_call_ids did not have response messages: "
            + ", ".join(waiting)
        )


def _check_service(host: str, body: Json) -> None:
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
    for call in (call for turn in _calling_turns(body) for call in turn["tool_calls"]):
        if not _MISTRAL_ID.fullmatch(call["id"]):
            reject(f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9.")


def _needs_reasoning(body: Json) -> None:
    thinks = (body.get("thinking") or {}).get("type") != "disabled"
    if thinks and not all("reasoning_content" in turn for turn in _calling_turns(body)):
        reject("The `reasoning_content` in the thinking mode must be passed back to the API.")


def _deepseek(body: Json) -> None:
    if _has_schema(body):
        reject("This response_format type is unavailable now")
    _needs_reasoning(body)


def _openrouter(body: Json) -> None:
    is_kept = all(
        any(name.startswith("reasoning") for name in turn) for turn in _calling_turns(body)
    )
    if body["model"].startswith("deepseek/deepseek-v4") and not is_kept:
        _needs_reasoning(body)


def _groq_or_cerebras(body: Json) -> None:
    if _has_schema(body) and body.get("tools"):
        reject("`response_format` cannot be combined with tool calling")
    for position, message in enumerate(body["messages"]):
        if "reasoning_content" in message:
            reject(f"'messages.{position}': property 'reasoning_content' is unsupported")


def _has_schema(body: Json) -> bool:
    return (body.get("response_format") or {}).get("type") == "json_schema"


def _calling_turns(body: Json) -> list[Json]:
    return [message for message in body["messages"] if message.get("tool_calls")]


_SERVICES: dict[str, Callable[[Json], None]] = {
    "api.openai.com": _openai,
    "azure.com": _openai,
    "api.mistral.ai": _mistral,
    "api.deepseek.com": _deepseek,
    "api.moonshot.ai": _needs_reasoning,
    "openrouter.ai": _openrouter,
    "api.groq.com": _groq_or_cerebras,
    "api.cerebras.ai": _groq_or_cerebras,
}
