"""The turns of one call: ask the model, answer its tool calls, and ask again."""

import asyncio
from collections.abc import Collection, Sequence
from functools import partial

from stackllm import (
    AssistantMessage,
    FunctionTool,
    Handler,
    InvalidRequestError,
    InvalidToolCallError,
    MalformedToolCallError,
    Message,
    Request,
    Response,
    Steered,
    StructuredOutputError,
    Tap,
    Tokens,
    ToolCall,
    ToolLoopError,
    TurnDiscarded,
    TurnEnd,
    keep_progress,
    replay,
)

from .._shared.correction import after_corrections, correction, declares, problem_of, refused_turn
from ._runner import Policy, Runner, isolated
from ._saver import OnTurn, Saver
from ._tools import Offer


class Loop:
    """The state of one call."""

    def __init__(
        self,
        request: Request,
        call_next: Handler,
        offer: Offer,
        policy: Policy,
        on_turn: OnTurn | None,
    ) -> None:
        self._original, self._state, self._call_next = request, request.state, call_next
        self._offer, self._policy, self._saver = offer, policy, Saver(on_turn, request)
        self._request = request
        """The current turn's."""
        if sink := request.on_event:
            self._request = request.replace(on_event=lambda event: isolated(sink(event)))
        self._tools: dict[str, FunctionTool] = {}
        self._history = request.messages
        self._done: list[Message] = []
        """The finished turns and their results."""
        self._joined = 0
        """How many of those are part of `_history` by now."""
        self._corrections: list[Message] = []
        """The botched turns since the last good one, and what the model was told about them."""
        self._earlier, self._latest = Tokens(), Tokens()
        """The latest turn's own tokens, and all others: the earlier turns' and the children's."""

    async def run(self, max_turns: int) -> Response:
        try:
            return await self._run_and_save(max_turns)
        except BaseException as error:
            self._count_children(error)
            keep_progress(error, self._done, self._earlier + self._latest)
            raise
        finally:
            self._state.progress = self._done, self._earlier + self._latest

    async def _run_and_save(self, max_turns: int) -> Response:
        """However the call ends, the last save has its last state."""
        try:
            response = await self._resume() or await self._turns(max_turns)
            await self._save()
        except (Exception, asyncio.CancelledError):
            await self._saver.save_after_failure(self._done)
            raise
        return response

    async def _resume(self) -> Response | None:
        """Answer the calls that `approvals` decides. Returns a response if the call ends there."""
        await self._offer_tools()
        if not (calls := calls_to_resume(self._original, self._tools)):
            return None
        runner = await self._answer(calls, resuming=True)
        if runner.finish or self._state.stopping:
            return Response(
                message=AssistantMessage(),
                finish_reason="tool_calls",
                tool_results=runner.results,
                earlier_tokens=self._earlier,
                result=runner.finish and runner.finish.value,
            )
        # The results go before anything that the user wrote while the calls were waiting.
        end = len(self._history)
        while self._history[end - 1].role == "user":
            end -= 1
        self._history = (*self._history[:end], *self._done, *self._history[end:])
        self._joined = len(self._done)
        await self._advance(keep_choice=False)
        return None

    async def _turns(self, max_turns: int) -> Response:
        if not self._joined and self._state.messages:
            await self._advance(keep_choice=True)
        for turns_left in reversed(range(max_turns)):
            response = await self._ask()
            calls = self._calls_to_answer(response)
            hands_back = not response.problem and len(calls) < len(response.tool_calls)
            is_working = not hands_back and bool(calls or response.paused or response.problem)
            is_stopping = self._state.stopping and not response.problem
            if _is_cut_off(response) or (is_working and not turns_left and not is_stopping):
                break
            if response.problem:
                self._corrections += correction(response, response.problem)
                await self._advance(keep_choice=True, steer=False)
                continue
            position = len(self._done) + len(response.earlier_messages)
            self._done += response.new_messages
            runner = await self._answer(calls, resuming=False)
            is_steered = bool(self._state.messages) and not hands_back and turns_left > 0
            has_ended = runner.deferred or runner.finish or self._state.stopping
            if has_ended or response.result is not None or not (is_working or is_steered):
                return response.replace(
                    earlier_messages=self._done[:position],
                    earlier_tokens=self._earlier,
                    tool_results=self._done[position + 1 :],
                    deferred=[*response.deferred, *runner.deferred],
                    result=runner.finish.value if runner.finish else response.result,
                )
            await self._advance(keep_choice=False, steer=not response.paused)
        error = ToolLoopError(_why_stuck(response, max_turns), response=response)
        error.total_tokens = Tokens()  # `run` adds this turn's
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
            if isinstance(error, InvalidToolCallError):  # this turn may become the response
                self._count(response.earlier_tokens, response.tokens)
            else:
                self._count(error.total_tokens, Tokens())
        else:
            self._count(response.earlier_tokens, response.tokens)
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

    async def _answer(self, calls: Sequence[ToolCall], *, resuming: bool) -> Runner:
        """Run a turn's calls, if it has any, and add their results to the finished turns."""
        runner = Runner(calls, self._tools, self._request, self._policy, resuming=resuming)
        try:
            await runner.run(partial(self._save, runner))
        finally:
            self._done += runner.results
        self._count_children()
        return runner

    async def _save(self, runner: Runner | None = None) -> None:
        await self._saver.save(self._done, runner.results_if_killed() if runner else ())

    def _count(self, earlier: Tokens, latest: Tokens) -> None:
        self._earlier, self._latest = self._earlier + self._latest + earlier, latest

    def _count_children(self, raising: BaseException | None = None) -> None:
        if tokens := self._state.take_child_tokens(raising):
            self._earlier += tokens

    def _calls_to_answer(self, response: Response) -> list[ToolCall]:
        """The calls that this loop runs or refuses. The rest go back to the caller."""
        finish = response.finish_reason
        if finish != "tool_calls" and (finish != "stop" or response.paused):
            return []
        return [
            call
            for call in response.tool_calls
            if call not in response.deferred  # by an inner ToolLoop
            and (call.problem or call.name in self._tools or not declares(self._original, call))
        ]

    async def _advance(self, *, keep_choice: bool, steer: bool = True) -> None:
        """Make the next turn's request. Steering waits for a botched or paused turn to end."""
        if steer:
            await self._take_steering()
        request = self._request
        # A forced tool_choice ends once a call is made. Otherwise the model could never answer.
        keep_choice = keep_choice or request.tool_choice in ("auto", "none")
        self._history += tuple(self._done[self._joined :])
        self._joined = len(self._done)
        messages = self._history + tuple(self._corrections)
        choice = request.tool_choice if keep_choice else None
        self._request = request.replace(messages=messages, tool_choice=choice)
        await self._offer_tools()

    async def _take_steering(self) -> None:
        if messages := self._state.take_messages():
            self._done += messages
            await self._save()
            if sink := self._request.on_event:
                for message in messages:
                    await sink(Steered(message))

    async def _offer_tools(self) -> None:
        self._tools = await self._offer.for_turn(self._request)
        self._request = self._request.replace(tools=[*self._original.tools, *self._tools.values()])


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
    """The last turn's calls, and the ids that have a result.

    A user's reply ends that turn, unless some of its calls are still waiting.
    """
    answered: set[str] = set()
    has_reply = False
    for message in reversed(messages):
        if message.role == "assistant":
            runnable = (c for c in message.tool_calls if c.arguments is not None and not c.problem)
            is_over = has_reply and answered >= {call.id for call in runnable}
            return () if is_over else message.tool_calls, answered
        if message.role == "tool":
            answered.add(message.tool_call_id)
        has_reply = has_reply or message.role == "user"
    return (), answered
