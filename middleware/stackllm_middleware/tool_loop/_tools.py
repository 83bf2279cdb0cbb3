"""Collecting a loop's tools: from functions, toolsets such as MCP servers, and `tools_for`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

from stackllm import FunctionTool, InvalidRequestError, Request, Tool

from ._runner import invoke, isolated


@runtime_checkable
class Toolset(Protocol):
    """Tools that are known only at run time. `stackllm.mcp.MCPServer` is one."""

    async def get_tools(self) -> Sequence[FunctionTool]:
        """The tools to offer, asked for at the start of each call.

        If the toolset has a `revision` attribute, it is asked again whenever that has changed.
        """

    async def aclose(self) -> None:
        """Release any connection. The client calls this when it closes."""


ToolLike = Callable[..., Any] | FunctionTool | Toolset
ToolsFor = Callable[[Request], Iterable[ToolLike] | Awaitable[Iterable[ToolLike] | None] | None]
Source = FunctionTool | Toolset


def as_source(tool: ToolLike) -> Source:
    if isinstance(tool, FunctionTool | Toolset):
        return tool
    if not callable(tool):
        raise TypeError(
            f"ToolLoop runs functions, not a {type(tool).__name__}; "
            "pass other tools to the call, as tools="
        )
    return Tool.from_function(tool)


class Offer:
    """The tools of one call, turn by turn."""

    def __init__(self, sources: Sequence[Source], tools_for: ToolsFor | None) -> None:
        self._fixed, self._tools_for = sources, tools_for
        self._added: list[tuple[ToolLike, Source]] = []
        self._listings: dict[int, tuple[Toolset, object, Sequence[FunctionTool]]] = {}
        """By a toolset's id: the toolset, its revision when it was asked, and its tools."""

    async def for_turn(self, request: Request) -> dict[str, FunctionTool]:
        """Every tool by name, in the order given. Toolsets are asked concurrently."""
        sources = [*self._fixed, *await self._more(request)]
        if due := [s for s in sources if not isinstance(s, FunctionTool) and self._is_due(s)]:
            for outcome in await asyncio.gather(*map(self._list, due), return_exceptions=True):
                if outcome is not None:
                    raise outcome
        tools: dict[str, FunctionTool] = {}
        owners: dict[str, Source] = {}
        for source in sources:
            for tool in [source] if isinstance(source, FunctionTool) else self._listed(source):
                if tool.name in tools:
                    raise InvalidRequestError(
                        f"ToolLoop has two tools named {tool.name!r}, from "
                        f"{_label(owners[tool.name])} and from {_label(source)}; "
                        "give a server prefix=, or leave one tool out with only="
                    )
                tools[tool.name], owners[tool.name] = tool, source
        return tools

    async def _more(self, request: Request) -> list[Source]:
        if self._tools_for is None:
            return []
        given = await isolated(invoke(partial(self._tools_for, request)))
        if isinstance(given, FunctionTool | str) or not isinstance(given, Iterable | None):
            raise TypeError(
                f"ToolLoop's tools_for must return a list of tools, not {type(given).__name__}"
            )
        # Reading a function's schema takes milliseconds, so the last turn's are used again.
        self._added = [
            (
                tool,
                next((made for old, made in self._added if old == tool), None) or as_source(tool),
            )
            for tool in given or ()
        ]
        return [source for _, source in self._added]

    def _is_due(self, toolset: Toolset) -> bool:
        listing = self._listings.get(id(toolset))
        return listing is None or listing[1] != getattr(toolset, "revision", None)

    async def _list(self, toolset: Toolset) -> None:
        revision = getattr(toolset, "revision", None)
        self._listings[id(toolset)] = toolset, revision, await toolset.get_tools()

    def _listed(self, toolset: Toolset) -> Sequence[FunctionTool]:
        return self._listings[id(toolset)][2]


def _label(source: Source) -> str:
    return "a function" if isinstance(source, FunctionTool) else repr(source)
