from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from stackllm import FunctionTool, Handler, Request, Response, keep_progress

from .._shared.settings import require_callable, require_positive
from ._loop import Loop
from ._runner import Approval, OnError, Runner
from ._toolsets import Toolset, as_tool, collect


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
