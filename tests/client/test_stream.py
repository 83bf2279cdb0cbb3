import asyncio

import pytest

from stackllm import AuthenticationError, IncompleteStreamError, replay
from stackllm.testing import Simulator, call, fail, say, stall, think
from tests.calls import client_for, each_vendor, text_of

WEATHER = {"name": "weather", "parameters": {"type": "object"}}


def watcher():
    """A layer, and the list in which it records how the call ended."""
    endings = []

    async def watch(request, call_next):
        try:
            return await call_next(request)
        except BaseException as error:
            endings.append(type(error))
            raise

    return watch, endings


@each_vendor
async def test_events_come_in_order_and_a_replay_says_the_same(vendor):
    model = Simulator(think("Let me see.") + say("One moment.") + call("weather", city="Paris"))
    async with client_for(model, vendor=vendor).stream("Hi", [WEATHER]) as stream:
        events = [event async for event in stream]
        response = await stream.response()
    replayed = []
    await replay(response, lambda event: asyncio.sleep(0, replayed.append(event)))
    for seen in (events, replayed):
        assert list(dict.fromkeys(event.type for event in seen)) == [
            "thinking_delta",
            "text_delta",
            "tool_call_start",
            "tool_call_delta",
            "tool_call_end",
        ]
        assert text_of(seen) == "One moment."
        assert seen[-1].call == response.tool_calls[0]


async def test_an_early_error_raises_on_entering():
    with pytest.raises(AuthenticationError):
        await client_for(Simulator(fail(401))).stream("Hi").__aenter__()


async def test_a_late_error_comes_after_the_events_before_it():
    async with client_for(Simulator(say("One two three.").cut(after=2))).stream("Hi") as stream:
        assert text_of([await anext(stream), await anext(stream)]).split() == ["One", "two"]
        with pytest.raises(IncompleteStreamError):
            await anext(stream)


async def test_asking_for_the_response_first_loses_no_event():
    async with client_for(Simulator("One two three.")).stream("Hi") as stream:
        response = await stream.response()
        assert "".join([text async for text in stream.text()]) == response.text


async def test_an_empty_reply_is_an_empty_stream():
    async with client_for(Simulator(say(""))).stream("Hi") as stream:
        assert [event async for event in stream] == []
        assert (await stream.response()).text == ""


async def test_leaving_from_another_task_cancels_the_call_and_waits_for_it():
    watch, endings = watcher()
    stream = client_for(Simulator(say("One two.").stalled()), watch).stream("Hi")
    await asyncio.create_task(stream.__aenter__())
    await asyncio.create_task(stream.__aexit__(None, None, None))
    assert endings == [asyncio.CancelledError]
    with pytest.raises(RuntimeError, match="closed before its end"):
        await stream.response()


async def test_cancelling_while_entering_leaves_no_task():
    watch, endings = watcher()
    before = asyncio.all_tasks()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.05), client_for(Simulator(stall()), watch).stream("Hi"):
            pass
    assert endings == [asyncio.CancelledError]
    assert asyncio.all_tasks() == before


async def test_a_consumer_may_make_calls_of_its_own():
    client = client_for(Simulator("word " * 3000, "Inner."))
    async with client.stream("Hi") as stream:
        await anext(stream)
        assert (await client.complete("And you?")).text == "Inner."
        assert len((await stream.response()).text) == 15000


async def test_a_stream_must_be_entered_once():
    stream = client_for(Simulator("Hello.")).stream("Hi")
    with pytest.raises(RuntimeError, match="enter the stream first"):
        await anext(stream)
    async with stream:
        with pytest.raises(RuntimeError, match="runs once"):
            await stream.__aenter__()
