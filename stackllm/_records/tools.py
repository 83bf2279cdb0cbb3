"""Declaring tools."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from pydantic import BaseModel, Field

from . import dict_reader
from .errors import InvalidRequestError
from .limits import Limits
from .record import CacheHint, Record, plain
from .schema import Schema, tool_schema
from .signature import Bound, SchemaSignature, Signature

if TYPE_CHECKING:
    from . import keywords
    from .blocks import ToolCall
    from .request import Request


class Tool(Record):
    """A tool that the model may call."""

    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})
    """A JSON Schema for an object. Its key order is kept, because order steers generation."""
    cache: CacheHint = False
    extras: dict[str, Any] = Field(default_factory=dict)
    """Further fields of the vendor's tool definition, such as `strict`, which Gemini refuses."""

    if TYPE_CHECKING:

        def replace(self, **changes: Unpack[keywords.Tool]) -> Self: ...

    @staticmethod
    def from_function(function: Callable[..., Any], **fields: Any) -> FunctionTool:
        """Types become the schema and the docstring the descriptions, unless `fields` differ.

        `*args` becomes an array, and `**kwargs` takes further properties. What `functools.partial`
        binds is hidden from the model. Reading a signature takes time, so keep the tool if you call
        often. `fields` may also set `timeout` and `sequential`: see `FunctionTool`.
        """
        signature = Signature(function)
        derived: dict[str, Any] = {
            "name": signature.name,
            "description": signature.description,
            "parameters": signature.schema,
        }
        return FunctionTool(**derived | fields, signature=signature)

    @staticmethod
    def from_schema(
        function: Callable[..., Any],
        *,
        name: str,
        description: str = "",
        parameters: Mapping[str, Any],
        **fields: Any,
    ) -> FunctionTool:
        """A tool with a ready-made JSON Schema. It is run as `function(**arguments)`."""
        if not callable(function):
            raise InvalidRequestError(
                f"Tool.from_schema takes the function first, not a {type(function).__name__}"
            )
        fields |= {"name": name, "description": description, "parameters": parameters}
        tool = FunctionTool(**fields, signature=None)
        return tool.replace(signature=SchemaSignature(function, tool.parameters))

    @staticmethod
    def from_model(model: type[Any], **fields: Any) -> Tool:
        """A tool whose arguments are the fields of a pydantic model, dataclass or TypedDict."""
        schema = Schema(model, model.__name__).json()
        if schema.get("type") != "object":
            raise InvalidRequestError(f"can't make a tool of {model.__name__}: it has no fields")
        schema.pop("title", None)
        description = schema.pop("description", "")
        derived = {"name": model.__name__, "description": description, "parameters": schema}
        return Tool(**derived | fields)

    def check(self, arguments: dict[str, Any] | None, limits: Limits | None = None) -> None:
        """Raise a ValueError that says what is wrong with a call's arguments, if anything is."""
        tool_schema(self.parameters, "parameters", limits).check(arguments)


class FunctionTool(Tool):
    """A tool that knows its function. Made by `Tool.from_function` or `Tool.from_schema`."""

    signature: Any = Field(exclude=True, repr=False)
    timeout: float | None = Field(default=None, gt=0, exclude=True)
    """Seconds after which `ToolLoop` fails the call. A plain function's thread runs on."""
    sequential: bool = Field(default=False, exclude=True)
    """Run it alone: after the turn's earlier calls have ended, and before its later ones start."""
    annotations: dict[str, Any] = Field(default_factory=dict, exclude=True)
    """What an MCP server says of the tool, such as `readOnlyHint`. It isn't sent to the model."""

    if TYPE_CHECKING:

        def replace(self, **changes: Unpack[keywords.FunctionTool]) -> Self: ...

    @property
    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = self.signature.function
        return function

    def check(self, arguments: dict[str, Any] | None, limits: Limits | None = None) -> None:
        """Also accepts what `bind` converts for the function, such as "3" for an int.

        A schema that replaces the function's own is a further rule, and is enforced in full.
        """
        try:
            super().check(arguments, limits)
        except ValueError:
            if self.parameters != self.signature.schema or not self.signature.converts(arguments):
                raise

    def bind(
        self, arguments: dict[str, Any], request: Request, call: ToolCall | None = None
    ) -> Bound:
        """The function with a call's arguments converted to its types, ready to run.

        Its `arguments` are the converted values, by name. A parameter annotated `Request` gets
        `request`, and one annotated `ToolCall` gets `call`. Raises ValueError for bad arguments.
        """
        bound: Bound = self.signature.bind(arguments, {"request": request, "call": call})
        return bound


class ServerTool(Record):
    """A tool that the vendor defines, such as web search. `definition` is sent as given."""

    definition: dict[str, Any]
    wire_format: str = "anthropic"

    @property
    def name(self) -> str:
        named = self.definition.get("name") or self.definition.get("type")
        return str(named or next(iter(self.definition), ""))


class NamedTool(Record):
    """The tool choice that forces one tool."""

    type: Literal["tool"] = "tool"
    name: str


ToolChoice = Literal["auto", "required", "none"] | NamedTool
Tools = Iterable[Tool | ServerTool | Mapping[str, Any] | BaseModel | Callable[..., Any]]
"""What a call takes: tools, functions, classes, or dicts in our format or a vendor's."""


def parse_tools(
    tools: Tools | None, wire_format: str | None = None
) -> tuple[Tool | ServerTool, ...]:
    if tools is None:
        return ()
    if type(tools) is not list and (
        isinstance(tools, str | Mapping | Record) or not isinstance(tools, Iterable)
    ):
        raise InvalidRequestError(f"tools must be a list, not {type(tools).__name__}")
    return tuple(
        [
            t if type(t) is Tool else _parse(t, f"tools[{i}]", wire_format)
            for i, t in enumerate(tools)
        ]
    )


def _parse(tool: object, where: str, wire_format: str | None) -> Tool | ServerTool:
    if isinstance(tool, Tool | ServerTool):
        return tool
    if inspect.isclass(tool):
        return Tool.from_model(tool)
    if callable(tool):
        return Tool.from_function(tool)
    if not isinstance(tool := plain(tool), Mapping):
        return Tool.parse(tool, where)
    try:
        fields = dict_reader.load().read_tool(tool, wire_format)
    except (ValueError, AttributeError) as error:
        raise InvalidRequestError(f"{where}: {error}") from None
    return (ServerTool if "definition" in fields else Tool).parse(fields, where)


def parse_tool_choice(choice: object) -> ToolChoice | None:
    if choice is not None and isinstance(given := plain(choice), Mapping):
        try:
            choice = dict_reader.load().read_tool_choice(given)
        except ValueError as error:
            raise InvalidRequestError(f"tool_choice: {error}") from None
    if choice is None or choice in ("auto", "required", "none"):
        return choice
    if isinstance(choice, str):
        raise InvalidRequestError(
            f"tool_choice is {choice!r}; use 'auto', 'required', 'none' or "
            "{'type': 'tool', 'name': ...}"
        )
    return NamedTool.parse(choice, "tool_choice")
