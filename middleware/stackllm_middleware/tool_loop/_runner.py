"""Answering one turn's tool calls: check, approve, run, and keep every result."""

import asyncio
import inspect
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, TypeVar

from stackllm import (
    Defer,
    Deny,
    FunctionTool,
    Message,
    Request,
    ToolCall,
    ToolError,
    ToolMessage,
    ToolResult,
    run_in_thread,
)

from ._results import error_result, result_of

Verdict = bool | Deny | Defer
Approval = Callable[[ToolCall, Request], Verdict | Awaitable[Verdict]]
OnError = Callable[[ToolCall, BaseException], str | Awaitable[str]]
_Plan = Callable[[], Any] | ToolMessage | Defer
"""The bound function to run, the result of a call that won't run, or a deferral."""

_log = logging.getLogger("stackllm")


@dataclass(frozen=True)
class Runner:
    """A loop's tools and settings, for one call of the client."""

    tools: Mapping[str, FunctionTool]
    approve: Approval | None
    on_error: OnError | None
    max_parallel: int

    async def answer(
        self,
        calls: Sequence[ToolCall],
        request: Request,
        done: list[Message],
        *,
        resuming: bool = False,
    ) -> list[ToolCall]:
        """Append the calls' results to `done`, in order, and return the calls that were deferred.

        After an exception every call has a result, so that the history can be sent again.
        """
        results: dict[str, ToolMessage] = {}
        try:
            plans = [await self._plan(call, request, resuming) for call in calls]
            due = [(c, p) for c, p in zip(calls, plans, strict=True) if not isinstance(p, Defer)]
            await self._run_all(due, request, results)
        except BaseException:
            # A resume that failed before any result leaves its calls deferred, for another try.
            if results or not resuming:
                for call in calls:
                    results.setdefault(call.id, error_result(call, "The call was interrupted."))
            raise
        finally:
            done += [results[call.id] for call in calls if call.id in results]
        return [call for call in calls if call.id not in results]

    async def _plan(self, call: ToolCall, request: Request, resuming: bool) -> _Plan:
        function = await self._bind(call, request, resuming)
        if isinstance(function, ToolMessage):
            return function
        verdict: Verdict = Defer() if resuming else True
        if self.approve is not None:
            verdict = as_verdict(await isolated(invoke(partial(self.approve, call, request))))
        if resuming and isinstance(verdict, Defer):
            verdict = request.approvals[call.digest]
        if isinstance(verdict, Defer):
            with request.observer.tool_span(call, not_run="deferred"):
                return verdict
        if verdict:
            return function
        why = f" {verdict.reason}" if isinstance(verdict, Deny) else ""
        return _not_run(call, request, "denied", f"The call wasn't run: it was not approved.{why}")

    async def _bind(
        self, call: ToolCall, request: Request, resuming: bool
    ) -> Callable[[], Any] | ToolMessage:
        """The function with its arguments bound, or the result that says why it can't be run."""
        tool = self.tools.get(call.name)
        refuse = partial(_not_run, call, request, "invalid" if tool else "unknown_tool")
        if call.problem or call.arguments is None:
            return refuse(f"The call wasn't run: {call.problem or 'it was cut off'}")
        if request.tool_choice == "none" and not resuming:  # some servers ignore the choice
            return refuse("The call wasn't run: answer without using tools.")
        if tool is None:
            return refuse(f"There is no such tool; the tools are {list(self.tools)}")
        try:
            return tool.bind(call.arguments, request, call)
        except Exception as error:  # the tool's own validators may raise anything
            reason = f"The call wasn't run: its arguments are wrong: {error}"
            if not isinstance(error, ValueError):
                reason = await self._explain(call, error, reason)
            return refuse(reason)

    async def _run_all(
        self,
        plans: Sequence[tuple[ToolCall, Callable[[], Any] | ToolMessage]],
        request: Request,
        results: dict[str, ToolMessage],
    ) -> None:
        """Fill in `results`, and emit them in order. The first exception cancels the rest."""
        slots = asyncio.Semaphore(self.max_parallel)
        failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()

        async def settle(call: ToolCall, plan: Callable[[], Any] | ToolMessage) -> None:
            if isinstance(plan, ToolMessage):
                results[call.id] = plan
                return
            async with slots:
                if failure.done():
                    return
                results[call.id] = error_result(call, "The call was interrupted, and may have run.")
                try:
                    results[call.id] = await self._run(call, plan, request)
                except BaseException as error:
                    if not failure.done():
                        failure.set_result(error)

        tasks = [asyncio.create_task(settle(call, plan)) for call, plan in plans]
        try:
            for (call, _), task in zip(plans, tasks, strict=True):
                # Awaiting the task itself would let a tool swallow our cancellation.
                either: list[asyncio.Future[Any]] = [task, failure]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if failure.done():
                    raise failure.result()
                if request.on_event:
                    await request.on_event(ToolResult(call, results[call.id]))
        finally:
            if running := [task for task in tasks if task.cancel()]:
                await asyncio.wait(running)

    async def _run(
        self, call: ToolCall, function: Callable[[], Any], request: Request
    ) -> ToolMessage:
        try:
            with request.observer.tool_span(call) as record:
                result = result_of(call, await invoke(function))
                record(result)
                return result
        except (Exception, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise  # the call was cancelled; any other CancelledError is the tool's own crash
            default = f"{type(error).__name__}: {error}"
            return error_result(call, await self._explain(call, error, default))

    async def _explain(self, call: ToolCall, error: BaseException, default: str) -> str:
        """Log a tool's crash, and return what the model is told about it."""
        if isinstance(error, ToolError):
            return str(error)
        _log.error("tool %r failed in call %r", call.name, call.id, exc_info=error)
        if self.on_error is None:
            return default
        text = await isolated(invoke(partial(self.on_error, call, error)))
        if not isinstance(text, str):
            raise TypeError(
                "ToolLoop's on_error must return the text for the model, or raise; "
                f"it returned {type(text).__name__}"
            )
        return text


def _not_run(call: ToolCall, request: Request, outcome: str, reason: str) -> ToolMessage:
    result = error_result(call, reason)
    with request.observer.tool_span(call, not_run=outcome) as record:
        record(result)
    return result


_T = TypeVar("_T")


async def invoke(function: Callable[[], Any]) -> Any:
    """Await an async function, or run a plain one in a thread. A generator becomes a list."""
    if inspect.iscoroutinefunction(function):
        return await function()
    # Not a daemon, so that the end of the process doesn't stop a tool half way.
    result = await run_in_thread(_exhaust, function, daemon=False)
    if isinstance(result, AsyncIterator):
        return [item async for item in result]
    return await result if inspect.isawaitable(result) else result


async def isolated(callback: Awaitable[_T]) -> _T:
    """Await a callback whose exception will end the loop.

    If that exception comes from a model call of the callback's own, its `new_messages` belong to
    another conversation, and must not be appended to this one.
    """
    try:
        return await callback
    except BaseException as error:
        if isinstance(vars(error).get("new_messages"), tuple):
            del vars(error)["new_messages"]
        raise


def _exhaust(function: Callable[[], Any]) -> Any:
    """Call `function`. A generator is read in this thread too, since its body may block."""
    result = function()
    return list(result) if isinstance(result, Iterator) else result


def as_verdict(answer: object) -> Verdict:
    """What `approve` returned, as a verdict. Raises TypeError unless its truth is its meaning.

    Most objects are truthy even when they say no: "Too risky", `(False, "why")`, `Decision.DENY`,
    `Review(approved=False)`, or `Deny` without its brackets.
    """
    if isinstance(answer, Deny | Defer):
        return answer
    is_condition = hasattr(answer, "__bool__") or isinstance(answer, re.Match | Set)
    if not is_condition or isinstance(answer, Enum | type):
        raise TypeError(
            "ToolLoop's approve must return True, False, Deny('why') or Defer(), "
            f"not {type(answer).__name__}; nothing was run"
        )
    return bool(answer)
