"""The turns of one call: ask the model, answer its tool calls, and ask again."""

from collections.abc import Collection, Sequence

from stackllm import (
    Handler,
    InvalidRequestError,
    InvalidToolCallError,
    MalformedToolCallError,
    Message,
    Request,
    Response,
    StructuredOutputError,
    Tap,
    Tokens,
    ToolCall,
    ToolLoopError,
    TurnDiscarded,
    TurnEnd,
    replay,
)

from .._shared.correction import after_corrections, correction, declares, problem_of, refused_turn
from ._runner import Runner, isolated


class Loop:
    """The state of one call."""

    def __init__(self, request: Request, call_next: Handler, runner: Runner) -> None:
        self.done: list[Message] = []
        """The finished turns and their results."""
        self.spent = Tokens()
        """The tokens of every turn so far."""
        self._original, self._call_next, self._runner = request, call_next, runner
        self._request = request.replace(tools=[*request.tools, *runner.tools.values()])
        if sink := request.on_event:
            self._request = self._request.replace(on_event=lambda event: isolated(sink(event)))
        self._corrections: list[Message] = []
        """The botched turns since the last good one, and what the model was told about them."""

    async def run(self, max_turns: int) -> Response:
        if resumed := calls_to_resume(self._original, self._runner.tools):
            await self._runner.answer(resumed, self._request, self.done, resuming=True)
            self._advance(keep_choice=False)
        for turns_left in reversed(range(max_turns)):
            spent_before = self.spent
            response = await self._ask()
            calls = self._calls_to_answer(response)
            hands_back = not response.problem and len(calls) < len(response.tool_calls)
            goes_on = not hands_back and bool(calls or response.paused or response.problem)
            if _is_cut_off(response) or (goes_on and not turns_left):
                break
            if response.problem:
                self._corrections += correction(response, response.problem)
                self._advance(keep_choice=True)
                continue
            position = len(self.done) + len(response.earlier_messages)
            self.done += response.new_messages
            deferred = await self._runner.answer(calls, self._request, self.done) if calls else []
            if deferred or not goes_on:
                return response.replace(
                    earlier_messages=self.done[:position],
                    earlier_tokens=spent_before + response.earlier_tokens,
                    tool_results=self.done[position + 1 :],
                    deferred=[*response.deferred, *deferred],
                )
            self._advance(keep_choice=False)
        error = ToolLoopError(_why_stuck(response, max_turns), response=response)
        error.total_tokens = Tokens()  # `self.spent` already counts this turn
        raise error

    async def _ask(self) -> Response:
        """One model turn. If the model botched a call, the response has `problem` set."""
        request, sink = self._request, Tap(self._request.on_event)
        try:
            response = await self._call_next(sink.on(request))
        except (InvalidToolCallError, MalformedToolCallError, StructuredOutputError) as error:
            response = refused_turn(error)
            is_bad_answer = not (response.tool_calls or problem_of(response, request))
            if sink.failed or is_bad_answer:
                raise
            self.spent += error.total_tokens
        else:
            self.spent += response.total_tokens
        # Approvals reach the first turn, for an inner ToolLoop, and must not apply to later ones.
        if request.approvals:
            self._request = request.replace(approvals=None)
        if problem := problem_of(response, request):
            response = response.replace(problem=problem)
            request.observer.note("malformed_tool_call")
            await sink(TurnDiscarded(response, problem))
            return response
        response, self._corrections = after_corrections(response, self._corrections), []
        await replay(response, None if sink.emitted else request.on_event)
        await sink(TurnEnd(response))
        return response

    def _calls_to_answer(self, response: Response) -> list[ToolCall]:
        """The calls that this loop runs or refuses. The rest go back to the caller."""
        finish = response.finish_reason
        if finish != "tool_calls" and (finish != "stop" or response.paused):
            return []
        return [
            call
            for call in response.tool_calls
            if call not in response.deferred  # by an inner ToolLoop
            and (
                call.problem
                or call.name in self._runner.tools
                or not declares(self._original, call)
            )
        ]

    def _advance(self, *, keep_choice: bool) -> None:
        """Make the next turn's request."""
        request = self._request
        # A forced tool_choice ends once a call is made. Otherwise the model could never answer.
        keep_choice = keep_choice or request.tool_choice in ("auto", "none")
        messages = (*self._original.messages, *self.done, *self._corrections)
        choice = request.tool_choice if keep_choice else None
        self._request = request.replace(messages=messages, tool_choice=choice)


def _is_cut_off(response: Response) -> bool:
    return response.finish_reason == "length" and bool(response.tool_calls)


def _why_stuck(response: Response, max_turns: int) -> str:
    if _is_cut_off(response):
        name = response.tool_calls[-1].name
        return f"the call to {name!r} was cut off, so nothing was run; raise max_tokens"
    botched = f"; it had botched its last call: {response.problem!r}" if response.problem else ""
    return f"the model was still working after max_turns={max_turns}{botched}"


def calls_to_resume(request: Request, own_tools: Collection[str]) -> list[ToolCall]:
    """This loop's unanswered calls in the history's last turn.

    Raises unless `request.approvals` decides every unanswered call, and names no other turn's.
    """
    calls, answered = _last_turn(request.messages)
    unanswered = [call for call in calls if call.id not in answered]
    if not unanswered and not request.approvals:
        return []
    digests = {call.digest for call in calls}
    for key in request.approvals:
        if key not in digests:
            raise InvalidRequestError(
                f"approvals has the key {key!r}, which is the digest of no call in the history's "
                "last turn; the call has changed, or the conversation has moved on since"
            )
    for call in unanswered:
        described = f"the history's last turn makes tool call {call.id!r} to {call.name!r}"
        if call.name not in own_tools and declares(request, call):
            raise InvalidRequestError(
                f"{described}, which has no result; that tool is the caller's, so follow the turn "
                "with a ToolMessage for it"
            )
        if call.digest not in request.approvals:
            raise InvalidRequestError(
                f"{described}, which has no result; decide it with approvals={{call.digest: True}} "
                "or False, or follow the turn with a ToolMessage for it"
            )
    # Any other call may be an inner ToolLoop's. If it isn't, Validate refuses the request.
    return [call for call in unanswered if call.name in own_tools]


def _last_turn(messages: Sequence[Message]) -> tuple[Sequence[ToolCall], set[str]]:
    """The last turn's calls, and the ids that have a result. A user's reply ends that turn."""
    answered: set[str] = set()
    for message in reversed(messages):
        if message.role == "assistant":
            return message.tool_calls, answered
        if message.role == "user":
            break
        if message.role == "tool":
            answered.add(message.tool_call_id)
    return (), answered
