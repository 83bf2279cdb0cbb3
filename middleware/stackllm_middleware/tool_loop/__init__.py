import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from stackllm import (
    FunctionTool,
    Handler,
    InvalidRequestError,
    Request,
    Response,
    Tool,
    keep_progress,
)

from .._shared.settings import require_callable, require_positive
from ._loop import Loop
from ._runner import Approval, OnError, Runner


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


@dataclass(init=False)
class ToolLoop:
    """Offers `tools` to the model, runs the calls that it makes, and asks again until it answers.

    `approve(call, request)` is asked about each call before any of the turn's calls run, up to
    `max_parallel` at once. `on_error(call, error)` returns what the model is told about a crash.
    Deferred calls, and calls to tools that the caller declared, go back to the caller. It sits
    outside `Fallback`, `Reask` and `Retry`, so that they repeat one turn and never a tool.
    """

    tools: tuple[FunctionTool | Toolset, ...]
    max_turns: int
    approve: Approval | None
    max_parallel: int = 32
    on_error: OnError | None = None

    place = "ToolLoop"

    def __init__(
        self,
        tools: Iterable[Callable[..., Any] | FunctionTool | Toolset] = (),
        max_turns: int = 10,
        *,
        approve: Approval | None = None,
        max_parallel: int = 32,
        on_error: OnError | None = None,
    ) -> None:
        self.tools = tuple(map(as_tool, tools))
        self.max_turns, self.max_parallel = max_turns, max_parallel
        self.approve, self.on_error = approve, on_error
        require_positive(self, "max_turns", "max_parallel")
        if approve is not None:
            require_callable(self, "approve", "lambda call, request: ...")
        if on_error is not None:
            require_callable(self, "on_error", "lambda call, error: ...")
        functions = [tool for tool in self.tools if isinstance(tool, FunctionTool)]
        self._by_name = {tool.name: tool for tool in functions}
        if len(self._by_name) < len(functions):
            raise ValueError(f"ToolLoop's tools must differ in name: {[t.name for t in functions]}")

    @property
    def max_calls(self) -> int:
        return self.max_turns

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        has_toolsets = len(self._by_name) < len(self.tools)
        tools = await collect(self.tools) if has_toolsets else self._by_name
        runner = Runner(tools, self.approve, self.on_error, self.max_parallel)
        loop = Loop(request, call_next, runner)
        try:
            return await loop.run(self.max_turns)
        except BaseException as error:
            keep_progress(error, loop.done, loop.spent)
            raise

    async def aclose(self) -> None:
        async with AsyncExitStack() as closing:
            for source in self.tools:
                if not isinstance(source, FunctionTool):
                    closing.push_async_callback(source.aclose)
