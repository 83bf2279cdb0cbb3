from collections.abc import Callable
from dataclasses import dataclass

from stackllm import (
    Handler,
    InvalidToolCallError,
    MalformedToolCallError,
    Message,
    Request,
    Response,
    Schema,
    StructuredOutputError,
    Tap,
    Tokens,
    TurnDiscarded,
    UserMessage,
    keep_progress,
)

from ._shared.correction import (
    INVALID_ANSWER,
    ModelMistake,
    after_corrections,
    correction,
    problem_of,
    refused_turn,
)
from ._shared.settings import require_callable, require_positive

_NO_TOOLS = "It calls a tool, but there are none. Answer directly."


def ask_for_valid_json(error: StructuredOutputError) -> str:
    return f"{INVALID_ANSWER}{error.error_message}\nReply with the corrected JSON only."


@dataclass(frozen=True)
class Reask:
    """Shows the model its invalid structured answer, with your correction, and asks again.

    It does the same for a tool call too malformed to be returned as one. `max_attempts` includes
    the first. It sits outside `StructuredOutput`, whose error it acts on.

    `stream.text()` holds a turn's text until the turn is kept. A call with no schema and no tools
    is plain chat: its text flows at once, and is then never discarded.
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
        corrections: list[Message] = []
        asked, attempt, spent, sink = request, 1, Tokens(), Tap(request.on_event)
        is_chat = request.response_schema is None and not request.tools
        if not is_chat:
            request.state.provisional = True
        try:
            while True:
                try:
                    response = _unless_botched(await call_next(sink.on(asked)), request)
                    break
                except (
                    InvalidToolCallError,
                    MalformedToolCallError,
                    StructuredOutputError,
                ) as error:
                    if attempt >= self.max_attempts or sink.failed:
                        raise
                    turn = refused_turn(error)
                    if is_chat and sink.emitted and turn.text:
                        raise
                    if not (told := self._correct(error, turn, request)):
                        raise
                    spent += error.total_tokens
                reason, messages = told
                corrections += messages
                request.observer.note("reask", attempt=attempt)
                if request.on_event:
                    await sink(TurnDiscarded(turn, reason))
                asked = request.replace(messages=[*request.messages, *corrections])
                attempt += 1
        except BaseException as error:
            keep_progress(error, tokens=spent)
            raise
        if corrections:
            response = response.replace(earlier_tokens=spent + response.earlier_tokens)
        return after_corrections(response, corrections)

    def _correct(
        self, error: ModelMistake, turn: Response, request: Request
    ) -> tuple[str, list[Message]] | None:
        """The reason for discarding `turn`, and the messages that correct the model.

        Returns None for a turn with invalid calls, which `ToolLoop` or the caller must answer.
        """
        problem = problem_of(turn, request)
        if problem and request.response_schema is not None and not request.tools:
            # With no tools on offer, what the service refused was the answer itself.
            schema = Schema(request.response_schema, limits=request.provider.limits).json()
            error = StructuredOutputError(problem, response=turn, response_schema=schema)
            shown = correction(turn, problem)[:-1]
            return problem, [*shown, UserMessage(content=self.build_correction(error))]
        if problem:
            return problem, correction(turn, problem)
        if isinstance(error, StructuredOutputError):
            told = UserMessage(content=self.build_correction(error))
            return error.error_message, [turn.message, told]
        return None if request.tools else (_NO_TOOLS, correction(turn, _NO_TOOLS))


def _unless_botched(response: Response, request: Request) -> Response:
    """Return `response`, or raise if it holds a botched tool call."""
    if problem := problem_of(response, request):
        raise InvalidToolCallError(
            f"the model botched a tool call: {problem!r}",
            response=response.replace(problem=problem),
        )
    return response
