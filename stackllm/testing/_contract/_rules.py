"""The rules, each a function that raises `BrokenRuleError`."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from typing import Any

from ..._chain import Layer
from ..._records.errors import StackLLMError
from ..._records.events import Event
from ..._records.request import Request
from ..._records.response import Response
from .._simulator.received import ReceivedCall
from .._simulator.steps import Step, call, fail, say, think
from ._rig import ANSWER, TOOL, BrokenRuleError, RecordingSink, Rig, contents

Rule = Callable[[Rig], Coroutine[Any, Any, None]]

# A layer that leaks one permit on each failure hangs only when it has leaked them all.
_FAILURES = 20
_CALLERS = 6


class _ForeignError(Exception):
    """Raised by the caller's own code."""


async def _response(rig: Rig) -> None:
    layer = rig.layer()
    for _ in range(2):
        await rig.send(layer, rig.request())


async def _context(rig: Rig) -> None:
    await rig.send(rig.layer(), rig.request())
    for name, key in (("context", "contract"), ("headers", "x-contract")):
        _require(
            all(key in getattr(request, name) for request in rig.received),
            f"the caller's {name} didn't reach the inner layers; use request.replace(), "
            f"and add to request.{name} in place of replacing it",
        )


async def _streaming(rig: Rig) -> None:
    turn = think("Hm.") + say(ANSWER) + call(TOOL, topic="tides")
    for step in (say(ANSWER), turn):
        recorded = RecordingSink()
        rig.script[:] = [step]
        buffered = await rig.send(rig.layer(), rig.request(topic="tides"))
        rig.script[:] = [step]
        streamed = await rig.send(rig.layer(), rig.request(recorded, topic="tides"))
        _require(
            streamed.text == buffered.text,
            f"a streamed call returned {streamed.text!r}, but a buffered one {buffered.text!r}",
        )
        if not rig.received:
            continue  # the layer answered by itself, and the client replays such a response
        _require(
            recorded.text == streamed.text,
            f"the sink got the text {recorded.text!r}, but the response has {streamed.text!r}; "
            "keep request.on_event, and change its events as you change the response",
        )
        ended = [event.call.id for event in recorded.events if event.type == "tool_call_end"]
        _require(
            ended == [made.id for made in streamed.tool_calls],
            "the sink didn't get one tool_call_end for each call; pass on events of every type",
        )


async def _liveness(rig: Rig) -> None:
    live = []

    async def sink(event: Event) -> None:
        live.append(rig.in_flight > 0)

    rig.script[:] = [say(ANSWER * 20).delayed(between=1)]
    await rig.send(rig.layer(), rig.request(sink))
    _require(
        any(live) or not rig.received,
        "no event reached the sink until the reply was over; pass events on as they come",
    )


async def _no_repeat(rig: Rig) -> None:
    recorded = RecordingSink()
    rig.script[:] = [say(ANSWER).failing(529, after=8)]
    outcome = await rig.outcome(rig.layer(), rig.request(recorded))
    _require(
        not isinstance(outcome, Response) or len(rig.received) < 2 or recorded.text == outcome.text,
        f"it called again after the sink had seen output, which then got {recorded.text!r}; "
        "wrap the sink in a Tap, and call again only while `emitted` is false",
    )


async def _errors(rig: Rig) -> None:
    layer = rig.layer()
    for _ in range(_FAILURES):
        rig.doing = "a call that fails (does it retry for ever, or keep a lock after an error?)"
        rig.script[:] = [fail(400)] * _FAILURES
        outcome = await rig.outcome(layer, rig.request())
        if rig.received:
            _require(isinstance(outcome, Exception), "it hid a provider's error behind a response")
            _require(
                isinstance(outcome, StackLLMError)
                or isinstance(getattr(outcome, "__cause__", None), StackLLMError),
                f"a provider's error came out as {outcome!r}; re-raise it, or raise `from` it",
            )
    rig.script.clear()
    await rig.send(layer, rig.request())
    await _foreign_errors(rig)


async def _foreign_errors(rig: Rig) -> None:
    error = _ForeignError()

    async def explode(_: object) -> Step:
        raise error

    async def sink(event: Event) -> None:
        await explode(event)

    for source, on_event in (("an inner layer", None), ("the caller's sink", sink)):
        rig.received.clear()
        rig.script[:] = [] if on_event else [explode]
        outcome = await rig.outcome(rig.layer(), rig.request(on_event))
        _require(
            not rig.received or (outcome is error and len(rig.received) == 1),
            f"an exception from {source} must come out as it is, with no second call; "
            "catch StackLLMError, not Exception",
        )


async def _cancellation(rig: Rig) -> None:
    layer = rig.layer()
    for _ in range(_FAILURES):
        rig.doing = "a call after a cancelled one (is a lock released in `finally`?)"
        await _cancel_one(rig, layer)
    rig.script.clear()
    await rig.send(layer, rig.request())


async def _cancel_one(rig: Rig, layer: Layer) -> None:
    reached: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    async def hang(_: ReceivedCall) -> Step:
        reached.set_result(None)
        await rig.start(asyncio.Event().wait())  # so that the rig can end it if the layer won't
        return say(ANSWER)

    rig.script[:] = [hang]
    task = rig.start(rig.send(layer, rig.request(RecordingSink())))
    await asyncio.wait([reached, task], return_when=asyncio.FIRST_COMPLETED)
    if not reached.done():
        await task  # the layer answered by itself
        return
    calls, rig.doing = len(rig.received), "a cancelled call"
    task.cancel()
    await asyncio.wait([task])
    _require(len(rig.received) == calls, "it called again after it was cancelled")
    _require(task.cancelled(), "it swallowed or replaced CancelledError; let it through")
    await rig.clock.sleep(1)  # until the loop is idle
    _require(not rig.in_flight, "the inner call went on after the caller had cancelled it")


async def _concurrency(rig: Rig) -> None:
    topics = [f"topic {letter}" for letter in "abcdefgh"[:_CALLERS]]
    delays = itertools.count(10_000, -1)

    def echo(received: ReceivedCall) -> Step:  # the first to ask is the last to finish
        return say(f"{received.text} {ANSWER}").delayed(next(delays) / 100, between=0.01)

    async def observe(layer: Layer, topic: str) -> dict[str, Any]:
        recorded = RecordingSink()
        response = await rig.send(layer, rig.request(recorded, topic))
        notes = {f"metadata[{name!r}]": value for name, value in response.metadata.items()}
        return {"text": response.text, "events": recorded.text, **notes}

    rig.script[:] = [echo] * (3 * _CALLERS * _FAILURES)
    shared = rig.layer()
    together = await asyncio.gather(*[rig.start(observe(shared, topic)) for topic in topics])
    alone = [await observe(rig.layer(), topic) for topic in topics]
    again = [await observe(rig.layer(), topic) for topic in topics]
    for seen, own, repeated in zip(together, alone, again, strict=True):
        for name, value in own.items():
            # Metadata such as a count or a duration may differ. It must not be another call's.
            foreign = name in ("text", "events") or seen.get(name) in [a.get(name) for a in alone]
            _require(
                seen.get(name) == value or repeated.get(name) != value or not foreign,
                f"among concurrent calls, one's {name} was {seen.get(name)!r}, but alone it is "
                f"{value!r}; keep a call's state in local variables, not on the layer",
            )


async def _no_mutation(rig: Rig) -> None:
    for sink in (None, RecordingSink()):
        request = rig.request(sink)
        before = contents(request)
        rig.script[:] = [say(ANSWER) + call(TOOL, topic="tides")]
        await rig.send(rig.layer(), request)
        _require_unchanged(request, before)
    for response, before in rig.returned:
        _require_unchanged(response, before)


def _require_unchanged(record: Request | Response, before: dict[str, Any]) -> None:
    kind = "request" if isinstance(record, Request) else "response"
    for name, value in contents(record).items():
        _require(
            name in before and value == before[name],
            f"it changed {kind}.{name} in place; make a copy with {kind}.replace()",
        )


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise BrokenRuleError(message)


RULES: dict[str, Rule] = {
    "response": _response,
    "context": _context,
    "streaming": _streaming,
    "liveness": _liveness,
    "no-repeat": _no_repeat,
    "errors": _errors,
    "cancellation": _cancellation,
    "concurrency": _concurrency,
    "no-mutation": _no_mutation,
}
