from collections.abc import Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass

from stackllm import FunctionTool, Handler, Request, Response

from .._shared.settings import require_callable, require_positive
from ._loop import Loop
from ._runner import Approval, OnError, Policy
from ._saver import OnTurn
from ._tools import Offer, ToolLike, Toolset, ToolsFor, as_source

__all__ = ["ToolLoop", "Toolset"]

_CALLBACKS = {
    "approve": "lambda call, request: ...",
    "on_error": "lambda call, error: ...",
    "tools_for": "lambda request: [...]",
    "on_turn": "lambda new_messages, request: ...",
}


@dataclass(init=False)
class ToolLoop:
    """Offers `tools` to the model, runs the calls that it makes, and asks again until it answers.

    Deferred calls, and calls to tools that the caller declared, go back to the caller. It sits
    outside `Fallback`, `Reask` and `Retry`, so that they repeat one turn and never a tool.

    Besides functions and MCP servers, `tools` takes any `Toolset`. Under `tool_choice="none"`
    nothing runs, even if the server ignores the setting.

    Each callback may be plain or async:

    - `approve(call, request)` is asked about each of a turn's calls. Then those that it approved
      run, up to `max_parallel` at once.
    - `on_error(call, error)` returns what the model is told about a crash.
    - `tools_for(request)` returns more tools, before each turn.
    - `on_turn(new_messages, request)` is awaited after each model turn and each tool result, with
      the call's own request and all its new messages. A call that hasn't ended has a result that
      says so, so the call can be resumed from any of these. A call that fails or is cancelled saves
      its last state too. A child call isn't given to a function that saves its parent.
    """

    tools: tuple[FunctionTool | Toolset, ...]
    max_turns: int
    approve: Approval | None
    max_parallel: int = 32
    on_error: OnError | None = None
    tools_for: ToolsFor | None = None
    on_turn: OnTurn | None = None

    place = "ToolLoop"

    def __init__(
        self,
        tools: Iterable[ToolLike] = (),
        max_turns: int = 10,
        *,
        approve: Approval | None = None,
        max_parallel: int = 32,
        on_error: OnError | None = None,
        tools_for: ToolsFor | None = None,
        on_turn: OnTurn | None = None,
    ) -> None:
        self.tools = tuple(map(as_source, tools))
        self.max_turns, self.max_parallel = max_turns, max_parallel
        self.approve, self.on_error = approve, on_error
        self.tools_for, self.on_turn = tools_for, on_turn
        require_positive(self, "max_turns", "max_parallel")
        for name, example in _CALLBACKS.items():
            if getattr(self, name) is not None:
                require_callable(self, name, example)
        names = [tool.name for tool in self.tools if isinstance(tool, FunctionTool)]
        if len(set(names)) < len(names):
            raise ValueError(f"ToolLoop's tools must differ in name: {names}")

    @property
    def max_calls(self) -> int:
        return self.max_turns

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        offer = Offer(self.tools, self.tools_for)
        policy = Policy(self.approve, self.on_error, self.max_parallel)
        return await Loop(request, call_next, offer, policy, self.on_turn).run(self.max_turns)

    async def aclose(self) -> None:
        async with AsyncExitStack() as closing:
            for source in self.tools:
                if not isinstance(source, FunctionTool):
                    closing.push_async_callback(source.aclose)
