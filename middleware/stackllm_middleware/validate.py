from dataclasses import dataclass
from functools import partial
from typing import Literal

from stackllm import Handler, InvalidToolCallError, Request, Response, Tool, ToolCall

from ._shared.correction import declares
from ._shared.large_checks import run_check


@dataclass(frozen=True)
class Validate:
    """Refuses a bad request before any layer is charged for it, and a reply with a bad tool call.

    It sits inside `Fallback`, because each vendor has rules of its own. With
    `bad_tool_calls="flag"` it returns the response, with `problem` set on the bad calls.
    """

    bad_tool_calls: Literal["raise", "flag"] = "raise"

    place = "Validate"

    def __post_init__(self) -> None:
        if self.bad_tool_calls not in ("raise", "flag"):
            raise ValueError(f"bad_tool_calls is 'raise' or 'flag', not {self.bad_tool_calls!r}")

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        request.validate()
        check = partial(_check, request, {})
        response = await call_next(request.replace(checks=(*request.checks, check)))
        if not response.message.tool_calls:
            return response
        size = sum(len(repr(call.arguments)) for call in response.message.tool_calls)
        try:
            return await run_check(check, response, size)
        except InvalidToolCallError as error:
            if self.bad_tool_calls == "raise":
                raise
            return error.response


def _check(
    request: Request, known: dict[tuple[str, str], str | None], response: Response
) -> Response:
    """`known` keeps each call's verdict, since an inner `Cache` asks about the same reply."""
    calls = response.message.tool_calls
    if not calls or response.finish_reason not in ("tool_calls", "stop"):
        return response  # calls that were cut off come back as they are
    checked = {}
    for call in calls:
        if (key := (call.name, repr(call.arguments))) not in known and not call.problem:
            known[key] = _problem(request, call)
        checked[call.id] = call.problem or known[key]
    bad = [f"{call.name!r}: {checked[call.id]}" for call in calls if checked[call.id]]
    if not bad:
        return response
    blocks = [
        block.replace(problem=checked[block.id]) if block.type == "tool_use" else block
        for block in response.message.blocks
    ]
    raise InvalidToolCallError(
        f"the model made a bad call to {'; and to '.join(bad)}",
        response=response.replace(message=response.message.replace(content=blocks)),
    )


def _problem(request: Request, call: ToolCall) -> str | None:
    tool = next((tool for tool in request.tools if tool.name == call.name), None)
    if isinstance(tool, Tool):
        try:
            tool.check(call.arguments, request.provider.limits)
        except ValueError as error:
            return f"its arguments don't match the tool's schema: {error}"
    elif not declares(request, call):
        return f"there is no such tool; the tools are {[tool.name for tool in request.tools]}"
    return None
