import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from stackllm import (
    FunctionTool,
    Handler,
    InvalidToolCallError,
    Message,
    Request,
    Response,
    Tap,
    Tokens,
    Tool,
    ToolCall,
    ToolLoopError,
    ToolMessage,
    ToolResult,
    TurnEnd,
    keep_progress,
    replay,
)

from .._shared.declared_tools import declares
from .._shared.settings import require_callable, require_positive
from ._runner import invoke, prepare, refusal, run

Approval = Callable[[ToolCall, Request], bool | Awaitable[bool]]


@dataclass(init=False)
class ToolLoop:
    """Offers `tools` to the model, runs the calls that it makes, and asks again until it answers.

    `approve(call, request)` is asked, one call at a time, before a turn's calls run concurrently.
    Calls to tools that the caller declared go back to the caller. It sits outside `Fallback`,
    `Reask` and `Retry`, so that they repeat one turn and never a tool.
    """

    tools: tuple[FunctionTool, ...]
    max_turns: int
    approve: Approval | None

    place = "ToolLoop"

    def __init__(
        self,
        tools: Iterable[Callable[..., Any] | FunctionTool] = (),
        max_turns: int = 10,
        *,
        approve: Approval | None = None,
    ) -> None:
        self.tools = tuple(map(_as_tool, tools))
        self.max_turns, self.approve = max_turns, approve
        require_positive(self, "max_turns")
        if approve is not None:
            require_callable(self, "approve", "lambda call, request: ...")
        self._by_name = {tool.name: tool for tool in self.tools}
        if len(self._by_name) < len(self.tools):
            raise ValueError(
                f"ToolLoop's tools must differ in name: {[t.name for t in self.tools]}"
            )

    @property
    def max_calls(self) -> int:
        return self.max_turns

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        turn = request.replace(tools=[*request.tools, *self.tools])
        done: list[Message] = []
        spent = Tokens()
        try:
            for turns_left in reversed(range(self.max_turns)):
                response = await _ask(turn, call_next)
                whole = response.replace(
                    earlier_messages=[*done, *response.earlier_messages],
                    earlier_tokens=spent + response.earlier_tokens,
                )
                calls = self._calls_to_answer(response, request)
                hands_back = len(calls) < len(response.tool_calls)
                if not calls and (hands_back or not response.paused):
                    return whole
                if not turns_left and not hands_back:
                    break
                done, spent = list(whole.new_messages), whole.total_tokens
                await self._answer(calls, turn, done)
                if hands_back:
                    return whole.replace(tool_results=done[len(whole.earlier_messages) + 1 :])
                # A forced choice binds the first turn only, or the model could never answer.
                choice = turn.tool_choice if turn.tool_choice in ("auto", "none") else None
                turn = turn.replace(messages=[*request.messages, *done], tool_choice=choice)
            raise ToolLoopError(
                f"the model was still working after max_turns={self.max_turns}", response=response
            )
        except BaseException as error:
            keep_progress(error, done, spent)
            raise

    def _calls_to_answer(self, response: Response, request: Request) -> list[ToolCall]:
        calls = response.tool_calls
        if calls and response.finish_reason == "length":
            raise ToolLoopError(
                f"the call to {calls[-1].name!r} was cut off, so nothing was run; raise max_tokens",
                response=response,
            )
        if response.finish_reason != "tool_calls":
            return []
        return [
            c for c in calls if c.problem or c.name in self._by_name or not declares(request, c)
        ]

    async def _answer(self, calls: list[ToolCall], request: Request, done: list[Message]) -> None:
        """Append one result per call to `done`, in the calls' order, even if interrupted."""
        results: dict[str, ToolMessage] = {}

        async def settle(call: ToolCall, plan: Callable[[], Any] | ToolMessage) -> None:
            results[call.id] = (
                plan if isinstance(plan, ToolMessage) else await run(call, plan, request)
            )

        tasks: list[asyncio.Task[None]] = []
        try:
            plans = [(call, await self._plan(call, request)) for call in calls]
            tasks = [asyncio.create_task(settle(call, plan)) for call, plan in plans]
            for call, task in zip(calls, tasks, strict=True):
                await asyncio.wait([task])  # awaiting it would let a tool swallow our cancellation
                task.result()
                if request.on_event:
                    await request.on_event(ToolResult(call, results[call.id]))
        finally:
            unfinished = "The call was interrupted" + (", and may have run." if tasks else ".")
            done += [results.get(call.id) or refusal(call, unfinished) for call in calls]
            if running := [task for task in tasks if task.cancel()]:
                await asyncio.wait(running)

    async def _plan(self, call: ToolCall, request: Request) -> Callable[[], Any] | ToolMessage:
        if call.problem:
            return refusal(call, f"The call wasn't run: {call.problem}")
        if request.tool_choice == "none":  # some servers ignore it
            return refusal(call, "The call wasn't run: answer without using tools.")
        if call.name not in self._by_name:
            return refusal(call, f"There is no such tool; the tools are {list(self._by_name)}")
        plan = prepare(self._by_name[call.name], call, request)
        if self.approve is None or isinstance(plan, ToolMessage):
            return plan
        approved = await invoke(partial(self.approve, call, request))
        return plan if approved else refusal(call, "The call wasn't run: it was not approved.")


def _as_tool(tool: Callable[..., Any] | FunctionTool) -> FunctionTool:
    if isinstance(tool, FunctionTool):
        return tool
    if not callable(tool):
        raise TypeError(
            f"ToolLoop runs functions, not a {type(tool).__name__}; "
            "pass other tools to the call, as tools="
        )
    return Tool.from_function(tool)


async def _ask(request: Request, call_next: Handler) -> Response:
    sink = Tap(request.on_event)
    try:
        response = await call_next(sink.on(request))
    except InvalidToolCallError as error:
        if sink.failed:
            raise
        response = error.response  # the model is told, and usually mends its call
    if request.on_event:
        await replay(response, None if sink.emitted else sink)
        await sink(TurnEnd(response))
    return response
