from collections.abc import Callable
from dataclasses import dataclass

from stackllm import (
    Handler,
    Message,
    Request,
    Response,
    StructuredOutputError,
    Tap,
    Tokens,
    TurnDiscarded,
    UserMessage,
    keep_progress,
)

from ._shared.settings import require_callable, require_positive


def ask_for_valid_json(error: StructuredOutputError) -> str:
    return f"That answer is invalid: {error.error_message}\nReply with the corrected JSON only."


@dataclass(frozen=True)
class Reask:
    """Shows the model its invalid structured answer, with your correction, and asks again.

    `max_attempts` includes the first. It sits outside `StructuredOutput`, whose error it acts on.
    """

    build_correction: Callable[[StructuredOutputError], str] = ask_for_valid_json
    max_attempts: int = 2

    place = "Reask"

    def __post_init__(self) -> None:
        require_positive(self, "max_attempts")
        require_callable(self, "build_correction", "lambda error: ...")

    @property
    def max_calls(self) -> int:
        return self.max_attempts

    async def __call__(self, request: Request, call_next: Handler) -> Response:
        detour: list[Message] = []
        spent, sink = Tokens(), Tap(request.on_event)
        try:
            while True:
                asked = (
                    request.replace(messages=[*request.messages, *detour]) if detour else request
                )
                try:
                    response = await call_next(sink.on(asked))
                    return _after(response, detour, spent) if detour else response
                except StructuredOutputError as error:
                    attempts = len(detour) // 2 + 1
                    if attempts >= self.max_attempts or sink.failed:
                        raise
                    correction = UserMessage(content=self.build_correction(error))
                    detour += [error.response.message, correction]
                    spent += error.total_tokens
                    request.observer.note("reask", attempt=attempts)
                    if request.on_event:
                        await request.on_event(TurnDiscarded(error.response, error.error_message))
        except BaseException as error:
            keep_progress(error, tokens=spent)
            raise


def _after(response: Response, detour: list[Message], spent: Tokens) -> Response:
    # The failed answers are no use to the history, unless the good one has thinking: a vendor may
    # bind that to every message before it, and refuse the next call if any is missing.
    bound = any(
        block.type in ("thinking", "redacted_thinking") for block in response.message.blocks
    )
    return response.replace(
        earlier_messages=[*(detour if bound else ()), *response.earlier_messages],
        earlier_tokens=spent + response.earlier_tokens,
    )
