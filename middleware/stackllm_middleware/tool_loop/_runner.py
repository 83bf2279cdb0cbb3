"""Running one tool call, so that whatever happens the model gets a result that it can act on."""

import asyncio
import contextvars
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic_core import to_json

from stackllm import (
    DocumentBlock,
    FunctionTool,
    ImageBlock,
    Request,
    TextBlock,
    ToolCall,
    ToolMessage,
)

_BLOCKS = (TextBlock, ImageBlock, DocumentBlock)


def refusal(call: ToolCall, reason: str) -> ToolMessage:
    readable = reason.encode(errors="backslashreplace").decode()
    return ToolMessage(tool_call_id=call.id, content=readable, is_error=True)


def prepare(
    tool: FunctionTool, call: ToolCall, request: Request
) -> Callable[[], Any] | ToolMessage:
    """The function with its arguments bound, or the result that says why they don't fit."""
    try:
        return tool.bind(call.arguments or {}, request)
    except Exception as error:  # a validator of the tool's own may raise anything
        return refusal(call, f"The call wasn't run: its arguments are wrong: {error}")


async def run(call: ToolCall, function: Callable[[], Any], request: Request) -> ToolMessage:
    try:
        with request.observer.tool_span(call) as record:
            result = ToolMessage(tool_call_id=call.id, content=_content(await invoke(function)))
            record(result)
            return result
    except (Exception, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise  # otherwise only something inside the tool was cancelled
        return refusal(call, f"{type(error).__name__}: {error}")


async def invoke(function: Callable[[], Any]) -> Any:
    """Await an async function, and run a plain one where it can't block the event loop."""
    if inspect.iscoroutinefunction(function):
        return await function()
    # A thread of its own: the loop's shared pool is small, and name look-ups queue there too.
    executor = ThreadPoolExecutor(1, "stackllm-tool")
    try:
        running = executor.submit(contextvars.copy_context().run, _in_thread, function)
        result = await asyncio.wrap_future(running)
    finally:
        executor.shutdown(wait=False)
    if isinstance(result, AsyncIterator):
        return [item async for item in result]
    return await result if inspect.isawaitable(result) else result


def _in_thread(function: Callable[[], Any]) -> Any:
    try:
        result = function()
        return list(result) if isinstance(result, Iterator) else result  # a generator's body blocks
    except StopIteration as error:  # a future can't hold one, and would never finish
        raise RuntimeError("the function raised StopIteration") from error


def _content(value: Any) -> Any:
    if isinstance(value, _BLOCKS):
        return [value]
    if isinstance(value, list | tuple) and any(isinstance(item, _BLOCKS) for item in value):
        return [
            item if isinstance(item, _BLOCKS) else _content(item) for item in value if item != ""
        ]
    if isinstance(value, str):
        value.encode()  # a lone surrogate should fail this call, not the next request
        return value
    return to_json(value, fallback=str, inf_nan_mode="strings").decode()
