"""A plausible reply to any call."""

import math
from typing import Any

from ..._records.tools import NamedTool, Tool
from ..._schema.repair import resolve
from ..._util.json import Json
from .received import ReceivedCall
from .steps import Step, Value, call, say
from .vendor import to_bytes

_FORMATS = {
    "date-time": "2026-01-01T12:00:00Z",
    "date": "2026-01-01",
    "time": "12:00:00Z",
    "duration": "PT1H",
    "email": "user@example.com",
    "hostname": "example.com",
    "uri": "https://example.com/",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "uuid": "00000000-0000-4000-8000-000000000000",
}
_FILLED_DEPTH = 4
_MAX_DEPTH = 32


def improvise(received: ReceivedCall) -> Step:
    """A step for any call: use a tool once if there is one, then fill in the schema or say a line.

    Made-up values follow types, enums, formats and bounds, but not patterns.
    """
    choice = received.tool_choice
    tools = [tool for tool in received.tools if isinstance(tool, Tool)]
    if isinstance(choice, NamedTool):
        tools = [tool for tool in tools if tool.name == choice.name]
    if tools and choice != "none" and (choice not in (None, "auto") or not received.tool_results):
        return call(tools[0].name, _object(tools[0].parameters))
    if received.schema is not None:
        return Step((Value(to_bytes(_object(received.schema)).decode(), fits_wire_schema=True),))
    if results := received.tool_results:
        return say(f"The tool returned: {results[-1].text[:200]}")
    return say(f"This is a simulated reply to: {received.text[:200]}")


def _object(schema: Json) -> Json:
    value = _example(schema, schema, 0)
    return value if isinstance(value, dict) else {}


def _example(node: Any, root: Json, depth: int) -> Any:
    if not isinstance(node, dict) or depth > _MAX_DEPTH:
        return None
    if "$ref" in node:
        return _example(resolve(root, node["$ref"]), root, depth + 1)
    if "const" in node or node.get("enum"):
        return node["const"] if "const" in node else node["enum"][0]
    # Past some depth, end a recursive schema with null or an empty list.
    minimal = depth > _FILLED_DEPTH
    if branches := node.get("anyOf") or node.get("oneOf") or node.get("allOf"):
        nullable = {"type": "null"} in branches
        return None if minimal and nullable else _example(branches[0], root, depth + 1)
    kind = node.get("type", "object" if "properties" in node else "string")
    match str(kind[0] if isinstance(kind, list) else kind).lower():
        case "object":
            properties = node.get("properties", {})
            return {
                k: _example(properties.get(k), root, depth + 1) for k in node.get("required", ())
            }
        case "array":
            count = max(node.get("minItems", 0), min(not minimal, node.get("maxItems", 1)))
            items = node.get("prefixItems") or [node.get("items")] * count
            return [_example(item, root, depth + 1) for item in items]
        case "string":
            text = "example".ljust(node.get("minLength", 0), "x")[: node.get("maxLength")]
            return _FORMATS.get(node.get("format", ""), text)
        case "integer" | "number":
            return _number(node)
        case "boolean":
            return True
    return None


def _number(node: Json) -> float:
    low = max(node.get("minimum", -math.inf), node.get("exclusiveMinimum", -math.inf))
    high = min(node.get("maximum", math.inf), node.get("exclusiveMaximum", math.inf))
    unit = node.get("multipleOf", 1)
    near = round(min(max(unit, low), high) / unit) * unit
    excluded = (node.get("exclusiveMinimum"), node.get("exclusiveMaximum"))
    fitting = (
        n for n in (near, near + unit, near - unit) if low <= n <= high and n not in excluded
    )
    number: float = next(fitting, (low + high) / 2)
    return number
