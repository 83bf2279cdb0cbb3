"""`stream.new_messages`, and events as a web page gets them."""

import asyncio
import json
from contextlib import suppress

import anyio
import pytest

from stackllm import (
    AuthenticationError,
    Client,
    InvalidToolCallError,
    OpenAI,
    StructuredOutputError,
    SyncClient,
    UserMessage,
)
from stackllm.middleware import Cost, Price, Reask, ToolLoop
from stackllm.testing import Simulator, call, fail, say, think
from tests.calls import (
    ask,
    client_for,
    each_mode,
    each_vendor,
    forever_pending,
    schema_of,
    stack_with,
)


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
        first = next(stream.text())
    assert roles(stream.new_messages) == ["assistant", "tool", "assistant"]
    assert stream.new_messages[-1].text.startswith(first)


@each_vendor
async def test_a_stream_that_was_left_keeps_its_text_and_its_cost(vendor):
    model = Simulator(say("Once upon a time.").stalled(), "Sure.")
    client = client_for(model, Cost({"test-model": Price(input=1, output=1)}), vendor=vendor)
    async with client.stream("Hi") as stream:
        first = await anext(stream.text())
    (kept,) = stream.new_messages
    assert kept.text.startswith(first)
    assert stream.total_cost > 0
    again = [UserMessage(content="Hi"), kept, UserMessage(content="Shorter.")]
    assert (await client.complete(again)).text == "Sure."


@each_mode
async def test_a_veto_outside_the_loop_leaves_the_tools_that_ran_and_no_text(streamed):
    while_judging = []

    async def guard(request, call_next):
        await call_next(request)
        while_judging.extend(stream.new_messages)
        raise PermissionError("vetoed")

    model = Simulator(say("A secret.") + call("refund"), "Another secret.")
    layers = stack_with(ToolLoop([refund])).add(guard, at="call")
    client = Client(OpenAI("m", transport=model), layers=layers)
    stream = client.stream("Hi")

    async def read():
        async with stream:
            await stream.response()

    with pytest.raises(PermissionError) as caught:
        await (read() if streamed else client.complete("Hi"))
    kept = stream.new_messages if streamed else caught.value.new_messages
    assert [(m.role, m.text) for m in kept] == [("assistant", ""), ("tool", "refunded")]
    assert caught.value.total_tokens.total > 0
    assert "Another secret." not in [message.text for message in while_judging]


@pytest.mark.parametrize("layers", [[], [ToolLoop([refund])]], ids=["alone", "in a loop"])
def test_under_reask_text_is_only_the_answer_that_was_kept(layers):
    def text(*steps):
        client = client_for(Simulator(*steps), Reask(), *layers, kind=SyncClient)
        pieces = []
        stream = client.stream("Hi", response_schema=schema_of(a="string"))
        with stream, suppress(StructuredOutputError):
            for piece in stream.text():
                pieces.append(piece)
        return "".join(pieces)

    assert text("Oops.", '{"a": "b"}') == '{"a": "b"}'
    assert text("Oops.", "Oops again.") == ""


async def test_plain_chat_flows_at_once_under_reask_and_is_then_never_discarded():
    model = Simulator(say("Once upon a time.").stalled(), say("Let me see.") + call("search"))
    client = client_for(model, Reask())
    async with client.stream("Hi") as stream:
        assert await anext(stream.text())
    with pytest.raises(InvalidToolCallError):
        await ask(client, streamed=True)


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
