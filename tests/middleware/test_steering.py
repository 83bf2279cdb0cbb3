"""Directing a tool loop while it runs: its tools, messages, end and saves."""

import asyncio
import sys
import threading
from contextlib import suppress

import pytest

from stackllm import (
    AuthenticationError,
    BudgetExceededError,
    Defer,
    Finish,
    InvalidRequestError,
    SyncClient,
    Tool,
    UserMessage,
)
from stackllm.middleware import ToolLoop
from stackllm.testing import Simulator, call, fail, say
from tests.calls import ask, client_for, each_mode, each_vendor, forever_pending

HI = UserMessage(content="Hi")


async def ls() -> str:
    return "a.py"


async def submit(answer: int):
    return Finish({"answer": answer})


def texts(messages):
    return [message.text for message in messages]


def on_call(number, action):
    """A layer that runs `action` during the model's turn of that number."""
    turns = []

    async def layer(request, call_next):
        turns.append(request)
        if len(turns) == number:
            action()
        return await call_next(request)

    return layer


@each_vendor
@pytest.mark.parametrize("first", [call("ls"), say("Done.")], ids=["tools", "answer"])
async def test_a_sent_message_comes_before_the_next_model_turn(vendor, first):
    model = Simulator(first, "With tabs.")
    steer = on_call(1, lambda: stream.send("Use tabs."))
    stream = client_for(model, ToolLoop([ls]), steer, vendor=vendor).stream([HI])
    async with stream:
        events = [event async for event in stream]
    assert model.calls[1].messages[-1].text == "Use tabs."
    assert texts(stream.new_messages)[-2:] == ["Use tabs.", "With tabs."]
    assert stream.new_messages == (await stream.response()).new_messages
    assert [event.message.text for event in events if event.type == "steered"] == ["Use tabs."]


@pytest.mark.parametrize(
    "layers", [[], [ToolLoop([ls], max_turns=1)]], ids=["no loop", "last turn"]
)
async def test_a_message_that_no_turn_takes_is_kept_or_refused(layers):
    steer = on_call(1, lambda: stream.send("Too late."))
    stream = client_for(Simulator("Done."), *layers, steer).stream([HI])
    async with stream:
        assert texts((await stream.response()).new_messages) == ["Done.", "Too late."]
        with pytest.raises(RuntimeError, match="has ended"):
            stream.send("Later still.")
        with pytest.raises(InvalidRequestError, match="empty"):
            stream.send(" ")


async def test_a_message_outlasts_an_error():
    steer = on_call(2, lambda: stream.send("Use tabs."))
    stream = client_for(Simulator(call("ls"), fail(401)), ToolLoop([ls]), steer).stream([HI])
    with pytest.raises(AuthenticationError) as caught:
        async with stream:
            await stream.response()
    assert (
        texts(stream.new_messages) == texts(caught.value.new_messages) == ["", "a.py", "Use tabs."]
    )


@each_vendor
@pytest.mark.parametrize("max_turns", [1, 5])
async def test_stop_ends_the_call_after_this_turns_tools(vendor, max_turns):
    model = Simulator(call("ls"), "Went on.")
    stop = on_call(1, lambda: stream.stop())
    client = client_for(model, ToolLoop([ls], max_turns), stop, vendor=vendor)
    async with (stream := client.stream([HI])):
        response = await stream.response()
    assert (texts(response.new_messages), response.tool_calls) == (["", "a.py"], ())
    assert (await client.complete([HI, *response.new_messages])).text == "Went on."


def test_a_sync_stream_is_steered_and_stopped_from_its_own_thread():
    proceed = threading.Semaphore(0)

    def wait() -> str:
        return str(proceed.acquire(timeout=10))

    model = Simulator(call("wait"), call("wait"))
    with client_for(model, ToolLoop([wait]), kind=SyncClient).stream("Hi") as stream:
        actions = [stream.stop, lambda: stream.send("Use tabs.")]
        for event in stream:
            if event.type == "turn_end":
                actions.pop()()
                proceed.release()
    assert texts(stream.new_messages) == ["", "True", "Use tabs.", "", "True"]


@each_mode
async def test_finish_ends_the_call_once_the_turns_tools_have_run(streamed):
    model = Simulator(call("submit", answer=42) + call("ls") + call("submit", answer=0))
    response = await ask(client_for(model, ToolLoop([submit, ls])), streamed)
    assert (response.result, response.tool_calls) == ({"answer": 42}, ())
    assert texts(response.new_messages) == ["", '{"answer":42}', "a.py", '{"answer":0}']


async def test_finish_from_an_approved_call_needs_no_model_turn():
    loop = ToolLoop([submit], approve=lambda made, request: Defer())
    client = client_for(Simulator(call("submit", answer=42)), loop)
    first = await client.complete([HI])
    approvals = {first.deferred[0].digest: True}
    second = await client.complete([HI, *first.new_messages], approvals=approvals)
    assert (second.result, texts(second.new_messages)) == ({"answer": 42}, ['{"answer":42}'])


@each_mode
async def test_tools_for_is_asked_before_each_turn(streamed):
    def tools_for(request):
        return [submit] if request.messages[-1].text == "a.py" else None

    model = Simulator(call("ls"), call("ls") + call("ls"), call("submit", answer=1))
    response = await ask(client_for(model, ToolLoop([ls], tools_for=tools_for)), streamed)
    assert [len(received.tools) for received in model.calls] == [1, 2, 2]
    assert response.result == {"answer": 1}


async def test_a_tool_that_is_no_longer_offered_doesnt_run():
    async def tools_for(request):
        return [submit] if len(request.messages) == 1 else []

    model = Simulator(call("ls"), call("submit", answer=1), "Done.")
    response = await client_for(model, ToolLoop([ls], tools_for=tools_for)).complete("Hi")
    assert (response.result, response.new_messages[3].is_error) == (None, True)


@each_vendor
async def test_every_save_can_be_resumed_and_a_quick_tool_is_saved_before_a_slow_one(vendor):
    saves, quick_is_saved = [], asyncio.Event()

    async def slow() -> str:
        await quick_is_saved.wait()
        return "slow"

    async def save(new_messages, request):
        saves.append((*request.messages, *new_messages))
        if "a.py" in texts(new_messages):
            quick_is_saved.set()

    model = Simulator(call("slow") + call("ls"), "Done.")
    loop = ToolLoop([slow, ls], on_turn=save)
    response = await client_for(model, loop, vendor=vendor).complete([HI])
    unknown = "The call was interrupted, and may have run."
    assert [texts(saved[2:]) for saved in saves] == [
        [unknown, unknown],
        [unknown, "a.py"],
        ["slow", "a.py"],
        ["slow", "a.py", "Done."],
    ]
    assert saves[-1] == (HI, *response.new_messages)
    for saved in saves[:-1]:
        await client_for(Simulator("Ok."), ToolLoop([slow, ls]), vendor=vendor).complete(saved)


async def test_a_deferred_call_is_saved_unanswered_and_then_as_begun_before_it_runs():
    saves = []
    loop = ToolLoop([ls], approve=lambda *_: Defer(), on_turn=lambda new, _: saves.append(new))
    client = client_for(Simulator(call("ls"), "Done."), loop)
    first = await client.complete([HI])
    assert saves[-1] == first.new_messages
    saves.clear()
    await client.complete([HI, *first.new_messages], approvals={first.deferred[0].digest: True})
    assert "may have run" in saves[0][0].text


async def test_a_save_that_fails_ends_the_call_and_keeps_the_result():
    def save(new_messages, request):
        if new_messages[-1].text == "a.py":
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full") as caught:
        await client_for(Simulator(call("ls")), ToolLoop([ls], on_turn=save)).complete("Hi")
    assert texts(caught.value.new_messages) == ["", "a.py"]


async def test_a_tool_that_passes_its_timeout_fails_alone():
    async def hang():
        await forever_pending()

    model = Simulator(call("hang") + call("ls"), "Done.")
    loop = ToolLoop([Tool.from_function(hang, timeout=0.01), ls])
    response = await client_for(model, loop).complete("Hi")
    assert texts(response.new_messages[1:3]) == ["The call timed out, and may have run.", "a.py"]


async def test_a_sequential_tool_runs_alone_and_in_order():
    log = []

    async def work(n: int):
        log.append(n)
        for _ in range(3):
            await asyncio.sleep(0)
        log.append(-n)

    edit = Tool.from_function(work, name="edit", sequential=True)
    turn = call("work", n=1) + call("work", n=2) + call("edit", n=3) + call("edit", n=4)
    model = Simulator(turn + call("work", n=5) + call("work", n=6), "Done.")
    await client_for(model, ToolLoop([work, edit])).complete("Hi")
    assert log == [1, 2, -1, -2, 3, -3, 4, -4, 5, 6, -5, -6]
    assert b"sequential" not in model.requests[0].content


async def test_nothing_overlaps_a_sequential_function_that_outlives_its_timeout():
    release = threading.Event()
    edit = Tool.from_function(lambda: release.wait(10), name="edit", timeout=0.01, sequential=True)
    model = Simulator(call("edit") + call("ls"), "Done.")
    response = await client_for(model, ToolLoop([edit, ls])).complete("Hi")
    release.set()
    assert response.new_messages[2].text == "The call wasn't run: an earlier one is still going."


@pytest.mark.parametrize("end", ["finish", "stop", "leave", "error"])
async def test_a_sent_message_that_no_turn_takes_is_saved(end):
    saves, sent = [], asyncio.Event()

    async def work():
        stream.send("Use tabs.")
        sent.set()
        if end == "stop":
            stream.stop()
        elif end == "leave":
            await forever_pending()
        elif end == "error":
            raise BudgetExceededError("it is spent")
        return Finish() if end == "finish" else "ok"

    loop = ToolLoop([work], on_turn=lambda messages, request: saves.append(messages))
    stream = client_for(Simulator(call("work")), loop).stream("Hi")
    with suppress(BudgetExceededError):
        async with stream:
            await (sent.wait() if end == "leave" else stream.response())
    assert saves[-1] == stream.new_messages
    assert saves[-1][-1].text == "Use tabs."


async def test_leaving_during_a_save_loses_no_finished_result():
    saves, saving = [], asyncio.Event()

    async def save(messages, request):
        if messages[1].text == "a.py":
            saving.set()
            await asyncio.sleep(0.01)
        saves.append(messages)

    model = Simulator(call("ls") + call("ls"))
    async with client_for(model, ToolLoop([ls], on_turn=save)).stream("Hi") as stream:
        await saving.wait()
    assert texts(saves[-1]) == texts(stream.new_messages) == ["", "a.py", "a.py"]


async def test_a_save_that_hangs_doesnt_keep_a_call_from_ending(monkeypatch, caplog):
    monkeypatch.setattr("stackllm_middleware.tool_loop._saver._LAST_SAVE_SECONDS", 0.01)
    loop = ToolLoop([ls], on_turn=lambda messages, request: forever_pending())
    async with client_for(Simulator(call("ls")), loop).stream("Hi") as stream:
        async for event in stream:
            if event.type == "turn_end":
                break
    assert texts(stream.new_messages) == ["", "The call was interrupted."]
    assert "on_turn didn't save the call's last state" in caplog.text
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})


async def test_a_plain_tool_that_exits_fails_alone():
    def lint():
        sys.exit(2)  # as argparse does, at an argument that the model got wrong

    response = await client_for(Simulator(call("lint"), "Done."), ToolLoop([lint])).complete("Hi")
    assert texts(response.new_messages) == ["", "The tool raised SystemExit.", "Done."]
