"""Calls made on behalf of another call: `parent=`, and a client as a sub-agent."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .._chain import Layer
from .._records.call_state import CallState
from .._records.errors import InvalidRequestError, ToolLoopError
from .._records.events import Event, Tap, ToolSink
from .._records.request import Request
from .._records.response import Response
from .._records.tokens import Tokens
from .._records.tools import FunctionTool, Tool
from .._stack import Stack, place_of
from .background_loop import UNWIND_SECONDS

_MAX_DEPTH = 8
_TASK = {
    "type": "string",
    "description": "The whole task. The agent that does it sees nothing else of this conversation.",
}


def as_child(request: Request, parent: Request) -> Request:
    """`request` with its parent's context and deadline, and streaming to the parent's tool."""
    if not isinstance(parent, Request):
        raise InvalidRequestError(
            f"parent must be the Request that a tool or a layer got, not {type(parent).__name__}"
        )
    _check_depth(parent.state)
    request.state.parent = parent.state
    request = request.replace(
        context={**parent.context, **request.context}, deadline=parent.deadline
    )
    own, parents = request.on_event, parent.on_event
    if not isinstance(parents, ToolSink):  # a layer's sink takes only its own call's events
        return request

    async def both(event: Event) -> None:
        await parents(event)
        if own:
            await own(event)

    return request.replace(on_event=Tap(both))


def _check_depth(parent: CallState) -> None:
    for _ in range(_MAX_DEPTH):
        if parent.parent is None:
            return
        parent = parent.parent
    error = ToolLoopError(
        f"child calls are nested more than {_MAX_DEPTH} deep, so the call was ended; if a "
        "sub-agent can call itself, use ToolLoop's tools_for to stop offering it that tool"
    )
    error._ends_parent = True  # or the model at each level could try again, multiplying the calls
    raise error


def with_inherited(own: Stack, parents: Sequence[Layer]) -> Stack:
    """A child's layers, with its parent's budgets, and its parent's `Cost` if it has none.

    Otherwise a model could spend past its budget by delegating. `Budget` itself charges a count
    only once, if two budgets keep the same one.
    """
    layers = own
    for budget in _placed(parents, "Budget"):
        if budget not in own:
            layers = layers.add(budget)
    for cost in () if _placed(own, "Cost") else _placed(parents, "Cost"):
        layers = layers.add(cost)
    return layers


def _placed(layers: Sequence[Layer], place: str) -> list[Layer]:
    return [layer for layer in layers if place_of(layer) == place]


async def run_child(call: Awaitable[Response], parent: CallState) -> Response:
    """Await a child call, and add what it uses to its parent's total, however it ends."""
    loop = asyncio.get_running_loop()
    scope = asyncio.timeout(None)
    ended: Future[None] = Future()

    def expire() -> None:
        with suppress(RuntimeError):  # the child has ended meanwhile
            scope.reschedule(0)

    def interrupt() -> Future[None]:
        loop.call_soon_threadsafe(expire)
        return ended

    # Cancelling a tool doesn't reach a child that it runs from a thread, or in a task of its own.
    try:
        async with scope:
            with parent.child(interrupt):
                return await _counted(call, parent)
    except TimeoutError:
        if scope.expired():
            raise RuntimeError("the call was cancelled, because its parent has ended") from None
        raise
    finally:
        ended.set_result(None)


async def _counted(call: Awaitable[Response], parent: CallState) -> Response:
    try:
        response = await call
    except BaseException as error:
        if isinstance(tokens := getattr(error, "total_tokens", None), Tokens):
            parent.add_child_tokens(tokens, error)
        raise
    parent.add_child_tokens(response.total_tokens)
    return response


async def wait_for_children(ending: Sequence[Future[None]]) -> None:
    """Wait for interrupted children to end, so that what they used is in the parent's total."""
    await asyncio.wait([asyncio.wrap_future(each) for each in ending], timeout=UNWIND_SECONDS)


def sub_agent(
    complete: Callable[..., Awaitable[Response]],
    name: str,
    description: str,
    options: dict[str, Any],
) -> FunctionTool:
    schema = {"type": "object", "properties": {"task": _TASK}, "required": ["task"]}
    return Tool.from_schema(
        _SubAgent(complete, options).run,
        name=name,
        description=description,
        parameters=schema | {"additionalProperties": False},
    )


@dataclass(frozen=True, eq=False)
class _SubAgent:
    """A class, and not a closure, so that a client with this tool still pickles."""

    complete: Callable[..., Awaitable[Response]]
    options: dict[str, Any]

    async def run(self, task: str, request: Request) -> Response:
        return await self.complete(task, parent=request, **self.options)
