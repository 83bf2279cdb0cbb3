"""`stream.new_messages`, and events as a web page gets them."""

import asyncio
import json

import anyio
import pytest

from stackllm import AuthenticationError, SyncClient
from stackllm.middleware import Reask, ToolLoop
from stackllm.testing import Simulator, call, fail, say, think
from tests.calls import client_for, each_vendor, forever_pending, schema_of


async def refund() -> str:
    return "refunded"


async def hang() -> str:
    try:
        await forever_pending()
    finally:
        await asyncio.sleep(0)


def roles(messages):
    return [message.role for message in messages]


@each_vendor
async def test_only_whole_turns_are_held_while_the_call_runs(vendor):
    model = Simulator(call("refund"), call("hang"))
    client = client_for(model, ToolLoop([refund, hang]), vendor=vendor)
    async with client.stream("Hi") as stream:
        async for event in stream:
            if event.type == "turn_end" and event.response.tool_calls[0].name == "hang":
                break
        assert roles(stream.new_messages) == ["assistant", "tool"]
    assert roles(stream.new_messages) == ["assistant", "tool"] * 2
    history = [{"role": "user", "content": "Hi"}, *stream.new_messages]
    again = client_for(Simulator("Done."), ToolLoop([refund, hang]), vendor=vendor)
    assert (await again.complete(history)).text == "Done."


async def test_a_tool_that_ran_is_kept_when_every_await_is_cancelled_as_starlette_does():
    model = Simulator(call("refund") + call("hang"))
    stream = client_for(model, ToolLoop([refund, hang])).stream("Hi")
    with anyio.CancelScope() as disconnected:
        try:
            async with stream:
                async for event in stream:
                    if event.type == "tool_result":
                        disconnected.cancel()
        finally:
            saved = stream.new_messages
    assert roles(saved) == ["assistant", "tool", "tool"]
    assert (saved[1].content, saved[2].is_error) == ("refunded", True)


def test_it_holds_the_responses_turns_or_those_before_an_error_or_a_close():
    def turns_with(last):
        client = client_for(Simulator(call("refund"), last), ToolLoop([refund]), kind=SyncClient)
        return client.stream("Hi")

    with turns_with("Done.") as stream:
        assert stream.response().new_messages == stream.new_messages
    with turns_with(fail(401)) as stream, pytest.raises(AuthenticationError):
        list(stream)
    assert roles(stream.new_messages) == ["assistant", "tool"]
    with turns_with(say("It was done.").stalled()) as stream:
        next(stream.text())
    assert roles(stream.new_messages) == ["assistant", "tool"]


async def test_every_event_is_json_and_holds_nothing_of_the_account():
    model = Simulator(think("Hm.") + call("refund"), "Oops.", "{}")
    client = client_for(model, ToolLoop([refund]), Reask())
    async with client.stream("Hi", response_schema=schema_of(a="string")) as stream:
        events = {event.type: event.to_dict() async for event in stream}
    assert json.loads(json.dumps(events)) == events
    assert all(kind == event["type"] for kind, event in events.items())
    assert events["text_delta"] == {"type": "text_delta", "text": "{}", "index": 0}
    assert events["tool_result"]["call"]["name"] == "refund"
    assert events["tool_result"]["result"]["content"] == "refunded"
    assert events["turn_discarded"]["response"]["message"]["content"] == "Oops."
    assert events["turn_end"]["response"].keys() == {"message", "finish_reason", "tokens"}
