"""Telling a model that it botched a tool call, on behalf of `ToolLoop` and `Reask`."""

from collections.abc import Sequence

from stackllm import (
    AssistantMessage,
    InvalidToolCallError,
    MalformedToolCallError,
    Message,
    Request,
    Response,
    StructuredOutputError,
    UserMessage,
)

from .call_markup import is_call_markup

ModelMistake = InvalidToolCallError | MalformedToolCallError | StructuredOutputError

_OPENING = "Your last reply couldn't be used: "
INVALID_ANSWER = "That answer is invalid: "
"""How `Reask`'s default correction begins."""
_WRITTEN_AS_TEXT = (
    "It has a tool call written as text, so nothing was run. Make the call through the tool "
    "interface, or answer without any tool markup."
)


def problem_of(response: Response, request: Request) -> str | None:
    """What to tell the model, if the turn is a botched call that no `ToolCall` represents."""
    if response.problem:
        return response.problem
    is_plain_answer = response.finish_reason == "stop" and not (
        response.paused or response.parsed is not None or response.message.tool_calls
    )
    if is_plain_answer and request.tools:
        names = [tool.name for tool in request.tools]
        return _WRITTEN_AS_TEXT if is_call_markup(response.text, names) else None
    return None


def refused_turn(error: ModelMistake) -> Response:
    """The model's turn that caused `error`. It is empty if the service didn't return one."""
    if not isinstance(error, MalformedToolCallError):
        return error.response
    turn = error.response or Response(message=AssistantMessage())
    return turn.replace(finish_reason="error", problem=turn.problem or str(error))


def correction(response: Response, problem: str) -> list[Message]:
    """The messages that show the model its botched turn, and say what was wrong with it."""
    turn = response.message
    if turn.tool_calls:  # none of them ran, and a call can't be sent back without a result
        turn = AssistantMessage(content=turn.text)
    readable = problem.encode(errors="backslashreplace").decode()
    told = UserMessage(content=_OPENING + readable)
    return [turn, told] if turn.text.strip() else [told]


def is_correction(message: Message) -> bool:
    """Whether `ToolLoop` or `Reask` wrote this user message, and not the user."""
    openings = (_OPENING, INVALID_ANSWER)
    return isinstance(message.content, str) and message.content.startswith(openings)


def after_corrections(response: Response, corrections: Sequence[Message]) -> Response:
    """`response`, with `corrections` added to its `new_messages` if the response has thinking.

    A vendor may bind thinking to every earlier message, and refuse the next call if one is missing.
    Without thinking they are left out, since they would teach the model to repeat its mistake.
    """
    kinds = ("thinking", "redacted_thinking")
    if corrections and any(block.type in kinds for block in response.message.blocks):
        return response.replace(earlier_messages=[*corrections, *response.earlier_messages])
    return response
