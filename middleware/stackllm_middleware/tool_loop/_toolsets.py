"""Collecting a loop's tools, from functions and from toolsets such as MCP servers."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from stackllm import FunctionTool, InvalidRequestError, Tool


@runtime_checkable
class Toolset(Protocol):
    """Tools that are known only at run time. `stackllm.mcp.MCPServer` is one."""

    async def get_tools(self) -> Sequence[FunctionTool]:
        """The tools to offer. It is asked once at the start of each call."""

    async def aclose(self) -> None:
        """Release any connection. The client calls this when it closes."""


def as_tool(tool: Callable[..., Any] | FunctionTool | Toolset) -> FunctionTool | Toolset:
    if isinstance(tool, FunctionTool | Toolset):
        return tool
    if not callable(tool):
        raise TypeError(
            f"ToolLoop runs functions, not a {type(tool).__name__}; "
            "pass other tools to the call, as tools="
        )
    return Tool.from_function(tool)


async def collect(sources: Sequence[FunctionTool | Toolset]) -> dict[str, FunctionTool]:
    """Every tool by name, in the order given. Toolsets are asked concurrently."""
    listings = await asyncio.gather(*map(_tools_of, sources), return_exceptions=True)
    tools: dict[str, FunctionTool] = {}
    owners: dict[str, str] = {}
    for source, listing in zip(sources, listings, strict=True):
        if isinstance(listing, BaseException):
            raise listing
        owner = "a function" if isinstance(source, FunctionTool) else repr(source)
        for tool in listing:
            if tool.name in tools:
                raise InvalidRequestError(
                    f"ToolLoop has two tools named {tool.name!r}, from {owners[tool.name]} and "
                    f"from {owner}; give a server prefix=, or leave one tool out with only="
                )
            tools[tool.name], owners[tool.name] = tool, owner
    return tools


async def _tools_of(source: FunctionTool | Toolset) -> Sequence[FunctionTool]:
    return [source] if isinstance(source, FunctionTool) else await source.get_tools()
