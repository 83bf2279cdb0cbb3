"""Answering one turn's tool calls: check, approve, run, and keep every result."""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from pydantic import Field

from stackllm import (
    Defer,
    Deny,
    Event,
    Finish,
    FunctionTool,
    Request,
    StackLLMError,
    Tap,
    ToolCall,
    ToolError,
    ToolMessage,
    ToolResult,
    run_in_thread,
)

from ._results import error_result, result_of

Verdict = bool | Deny | Defer | None
Approval = Callable[[ToolCall, Request], Verdict | Awaitable[Verdict]]
OnError = Callable[[ToolCall, BaseException], str | Awaitable[str]]

_T = TypeVar("_T")
_MAY_HAVE_RUN = "The call was interrupted, and may have run."
_log = logging.getLogger("stackllm")


class _Ready(NamedTuple):
    """A call that can be run."""

    tool: FunctionTool
    function: Callable[[], Any]
    arguments: dict[str, Any]


class _ConvertedCall(ToolCall):
    """A call as `approve` sees it: with the values that the tool will get, and its own digest."""

    written: ToolCall = Field(exclude=True, repr=False)

    @property
    def digest(self) -> str:
        return self.written.digest


class _ToolTimeoutError(TimeoutError):
    for_model = "The call timed out, and may have run."


@dataclass(frozen=True)
class Policy:
    """How calls are approved and run, for one call of the client."""

    approve: Approval | None
    on_error: OnError | None
    max_parallel: int
    refused: list[tuple[ToolCall, Verdict]] = field(default_factory=list)
    """The calls that a person has refused, which the model may not simply make again."""


class Runner:
    """Answers the calls of one turn."""

    def __init__(
        self,
        calls: Sequence[ToolCall],
        tools: Mapping[str, FunctionTool],
        request: Request,
        policy: Policy,
        *,
        resuming: bool,
    ) -> None:
        self._calls, self._tools, self._policy, self._resuming = calls, tools, policy, resuming
        self._sink = Tap(request.on_event)
        self._loop = asyncio.get_running_loop()
        self._request = request.replace(on_event=self._emit) if request.on_event else request
        self._has_stray_thread = False
        """A plain function has timed out, and may still be running."""
        self._results: dict[str, ToolMessage] = {}
        self._finishes: dict[str, Finish] = {}
        self.deferred: list[ToolCall] = []

    @property
    def results(self) -> list[ToolMessage]:
        """The results so far, in the calls' order."""
        return [self._results[call.id] for call in self._calls if call.id in self._results]

    def results_if_killed(self) -> Iterator[ToolMessage]:
        """The results to save now: they stay true whenever the process dies."""
        for call in self._calls:
            if call not in self.deferred:
                yield self._results.get(call.id) or error_result(call, _MAY_HAVE_RUN)

    @property
    def finish(self) -> Finish | None:
        """The first `Finish` that a tool returned, in the calls' order."""
        return next((self._finishes[c.id] for c in self._calls if c.id in self._finishes), None)

    async def run(self, save: Callable[[], Awaitable[None]]) -> None:
        """Answer or defer every call, and await `save()` whenever there is something new to save.

        After an exception every call has a result, so that the history can be sent again.
        """
        try:
            if not self._resuming:
                await save()  # the turn is paid for, and `approve` may wait long for a person
            plans = [(call, await self._plan(call)) for call in self._calls]
            self.deferred = [call for call, plan in plans if isinstance(plan, Defer)]
            if self._resuming or self.deferred:
                await save()
            if due := [(call, plan) for call, plan in plans if not isinstance(plan, Defer)]:
                await self._run_all(due, save)
        except BaseException:
            # A resume that failed before any result leaves its calls deferred, for another try.
            if self._results or not self._resuming:
                for call in self._calls:
                    interrupted = error_result(call, "The call was interrupted.")
                    self._results.setdefault(call.id, interrupted)
            raise

    async def _emit(self, event: Event) -> None:
        if asyncio.get_running_loop() is self._loop:
            await self._sink(event)
        else:  # a plain tool is using a SyncClient, whose call runs on another loop
            sent = asyncio.run_coroutine_threadsafe(self._sink(event), self._loop)
            await asyncio.wrap_future(sent)

    async def _plan(self, call: ToolCall) -> _Ready | ToolMessage | Defer:
        ready = await self._bind(call)
        if isinstance(ready, ToolMessage):
            return ready
        verdict = await self._verdict(call, ready.arguments)
        if isinstance(verdict, Defer):
            with self._request.observer.tool_span(call, not_run="deferred"):
                return verdict
        if verdict:
            return ready
        why = f" {verdict.reason}" if isinstance(verdict, Deny) else ""
        return self._not_run(call, "denied", f"The call wasn't run: it was not approved.{why}")

    async def _verdict(self, call: ToolCall, arguments: dict[str, Any]) -> Verdict:
        """Both `approve` and the person can refuse a call, and neither can overrule the other."""
        policy = self._policy
        seen = _as_converted(call, arguments)
        if self._resuming and not (decision := self._request.approvals[call.digest]):
            policy.refused.append((seen, decision))
            return decision
        verdict: Verdict = True
        if policy.approve is not None:
            verdict = _checked(await isolated(invoke(partial(policy.approve, seen, self._request))))
        if self._resuming:
            return True if isinstance(verdict, Defer) else verdict
        for refused, refusal in policy.refused if verdict else ():
            if (refused.name, refused.arguments) == (seen.name, seen.arguments):
                return refusal
        return verdict

    async def _bind(self, call: ToolCall) -> _Ready | ToolMessage:
        """The function with its arguments bound, or the result that says why it can't be run."""
        tool = self._tools.get(call.name)
        refuse = partial(self._not_run, call, "invalid" if tool else "unknown_tool")
        if call.problem or call.arguments is None:
            return refuse(f"The call wasn't run: {call.problem or 'it was cut off'}")
        # Some servers ignore the choice.
        if self._request.tool_choice == "none" and not self._resuming:
            return refuse("The call wasn't run: answer without using tools.")
        if tool is None:
            return refuse(f"There is no such tool; the tools are {list(self._tools)}")
        try:
            bound = tool.bind(call.arguments, self._request.for_tool(call), call)
        except ValueError as error:
            return refuse(f"The call wasn't run: its arguments are wrong: {error}")
        except Exception as error:  # the tool's own validators may raise anything
            default = f"The call wasn't run: checking its arguments raised {type(error).__name__}."
            return refuse(await self._explain(call, error, default))
        return _Ready(tool, bound, bound.arguments)

    async def _run_all(
        self,
        plans: Sequence[tuple[ToolCall, _Ready | ToolMessage]],
        save: Callable[[], Awaitable[None]],
    ) -> None:
        """Fill in the results, and emit them in order. The first exception cancels the rest."""
        slots = asyncio.Semaphore(self._policy.max_parallel)
        failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()

        async def settle(
            call: ToolCall, plan: _Ready | ToolMessage, after: list[asyncio.Task[None]]
        ) -> None:
            if after:
                await asyncio.wait(after)
                if self._has_stray_thread and isinstance(plan, _Ready):
                    plan = error_result(call, "The call wasn't run: an earlier one is still going.")
            try:
                if isinstance(plan, ToolMessage):
                    self._results[call.id] = plan
                else:
                    async with slots:
                        if failure.done():
                            return
                        self._results[call.id] = error_result(call, _MAY_HAVE_RUN)
                        self._results[call.id] = await self._run(call, plan)
                await save()
            except BaseException as error:
                if not failure.done():
                    failure.set_result(error)

        tasks: list[asyncio.Task[None]] = []
        last_sequential: list[asyncio.Task[None]] = []
        for call, plan in plans:
            is_sequential = isinstance(plan, _Ready) and plan.tool.sequential
            after = tasks.copy() if is_sequential else last_sequential
            tasks.append(asyncio.create_task(settle(call, plan, after)))
            if is_sequential:
                last_sequential = tasks[-1:]
        try:
            for (call, _), task in zip(plans, tasks, strict=True):
                # Awaiting the task itself would let a tool swallow our cancellation.
                either: list[asyncio.Future[Any]] = [task, failure]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if failure.done():
                    raise failure.result()
                await self._sink(ToolResult(call, self._results[call.id]))
        finally:
            if running := [task for task in tasks if task.cancel()]:
                await asyncio.wait(running)

    async def _run(self, call: ToolCall, ready: _Ready) -> ToolMessage:
        try:
            with self._request.observer.tool_span(call) as record:
                value = await _within_timeout(ready)
                told = value.value if isinstance(value, Finish) else value
                result = result_of(call, told, self._request)
                if isinstance(value, Finish):
                    self._finishes[call.id] = value
                record(result)
                return result
        except (Exception, asyncio.CancelledError, SystemExit) as error:
            in_thread = not inspect.iscoroutinefunction(ready.function)
            if isinstance(error, SystemExit) and not in_thread:
                raise  # it may be a signal handler's; a thread's is the tool's, as from argparse
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise  # the call was cancelled; any other CancelledError is the tool's own crash
            if self._sink.failed:
                _disown_turns(error)
                raise
            if fatal := _fatal_in(error):
                _disown_turns(fatal)
                raise fatal  # noqa: B904  (it keeps its own cause)
            if isinstance(error, _ToolTimeoutError):
                self._has_stray_thread |= in_thread
            # An exception's message may hold a secret, such as a connection string.
            default = (
                getattr(error, "for_model", None) or f"The tool raised {type(error).__name__}."
            )
            return error_result(call, await self._explain(call, error, default))

    async def _explain(self, call: ToolCall, error: BaseException, default: str) -> str:
        """Log a tool's crash, and return what the model is told about it."""
        if isinstance(error, ToolError):
            return str(error)
        _log.error("tool %r failed in call %r", call.name, call.id, exc_info=error)
        if self._policy.on_error is None:
            return default
        text = await isolated(invoke(partial(self._policy.on_error, call, error)))
        if not isinstance(text, str):
            raise TypeError(
                "ToolLoop's on_error must return the text for the model, or raise; "
                f"it returned {type(text).__name__}"
            )
        return text

    def _not_run(self, call: ToolCall, outcome: str, reason: str) -> ToolMessage:
        result = error_result(call, reason)
        with self._request.observer.tool_span(call, not_run=outcome) as record:
            record(result)
        return result


def _fatal_in(error: BaseException) -> StackLLMError | None:
    """The error that must end the call, also from inside a `TaskGroup`'s exception group."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_fatal_in, error.exceptions)), None)
    return error if isinstance(error, StackLLMError) and error._ends_parent else None


def _as_converted(call: ToolCall, arguments: dict[str, Any]) -> ToolCall:
    if arguments is call.arguments:
        return call
    fields: dict[str, Any] = {**dict(call), "arguments": arguments}
    return _ConvertedCall(**fields, written=call)


def _checked(answer: object) -> Verdict:
    """What `approve` returned. Truthiness won't do: "Too risky" and a risk of 0.97 are truthy."""
    if not isinstance(answer, Verdict):
        raise TypeError(
            "ToolLoop's approve must return True, False, Deny('why') or Defer(), "
            f"not {type(answer).__name__}; nothing was run"
        )
    return answer


async def _within_timeout(ready: _Ready) -> Any:
    scope = asyncio.timeout(ready.tool.timeout)
    try:
        async with scope:
            return await invoke(ready.function)
    except TimeoutError:
        if not scope.expired():
            raise
    raise _ToolTimeoutError(f"the tool took longer than its {ready.tool.timeout:g} s")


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
    """Await a callback of the user's, whose exception will end the loop."""
    try:
        return await callback
    except BaseException as error:
        _disown_turns(error)
        raise


def _disown_turns(error: BaseException) -> None:
    """Drop the `new_messages` of a callback's own model call, which are another conversation's."""
    if isinstance(vars(error).get("new_messages"), tuple):
        del vars(error)["new_messages"]


def _exhaust(function: Callable[[], Any]) -> Any:
    """Call `function`. A generator is read in this thread too, since its body may block."""
    result = function()
    return list(result) if isinstance(result, Iterator) else result
