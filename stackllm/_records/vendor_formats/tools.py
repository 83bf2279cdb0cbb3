"""Tools and tool choices in OpenAI's, Anthropic's and MCP's formats, as our plain dicts."""

from collections.abc import Mapping
from typing import Any

from ..._util.json import Json
from .fields import cache_hint, others, plain

_OPENAI = ("openai", "responses")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def read_tool(tool: Mapping[str, Any], wire_format: str | None) -> Mapping[str, Any]:
    """A `Tool`'s or a `ServerTool`'s dict, for a provider that speaks `wire_format`.

    A vendor's further fields, such as `strict`, are kept for that vendor's format alone.
    """
    kind = tool.get("type")
    if kind == "function":
        function = plain(tool.get("function", tool))
        if not isinstance(function, Mapping):
            raise ValueError(f"its function must be a dict, not {type(function).__name__}")
        return _tool(function, "parameters", wire_format in _OPENAI) | {"cache": cache_hint(tool)}
    # Anthropic takes a definition with "type": "custom" as it is written.
    if "input_schema" in tool and (not kind or (kind == "custom" and wire_format != "anthropic")):
        return _tool(tool, "input_schema", wire_format == "anthropic") | {"cache": cache_hint(tool)}
    if "inputSchema" in tool:
        return _tool(tool, "inputSchema", keep_others=False)
    if "type" not in tool or "definition" in tool:
        return tool
    # Each of Anthropic's own tools has a name, or is a toolset.
    is_anthropics = "toolset" in str(kind) or ("name" in tool and kind != "custom")
    owner = wire_format if wire_format in _OPENAI and not is_anthropics else "anthropic"
    return {"definition": tool, "wire_format": owner}


def _tool(wire: Mapping[str, Any], schema_key: str, keep_others: bool) -> Json:
    fields = {"name": "name", "description": "description", "parameters": schema_key}
    tool = {ours: wire[theirs] for ours, theirs in fields.items() if wire.get(theirs) is not None}
    extras = others(wire, ("type", "cache_control", *fields.values())) if keep_others else {}
    return tool | {"extras": extras}


def read_tool_choice(choice: Mapping[str, Any]) -> object:
    if choice.get("disable_parallel_tool_use"):
        raise ValueError(
            "disable_parallel_tool_use is Anthropic's alone; pass the whole choice as "
            "config={'tool_choice': {...}} instead"
        )
    kind = str(choice.get("type"))
    if kind == "function":
        named = plain(choice.get("function", choice))
        return {"name": named["name"]} if isinstance(named, Mapping) and "name" in named else {}
    if kind == "allowed_tools":
        raise ValueError("allowed_tools isn't supported; pass only the allowed tools as tools=")
    return _CHOICES.get(kind) or others(choice, ("disable_parallel_tool_use",))
