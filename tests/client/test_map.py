import asyncio
import contextlib
import itertools
import sqlite3

import pytest

from stackllm import AuthenticationError, InvalidRequestError, SyncClient
from stackllm.testing import Simulator, fail, forever
from tests.calls import client_for, forever_pending
from tests.client.outcomes import collect, each_client


class Echo:
    def __init__(self):
        self.running = self.most = 0

    async def __call__(self, received):
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            if received.text == "hang":
                await forever_pending()
            await asyncio.sleep(0.05 if received.text == "0" else 0.005)
        finally:
            self.running -= 1
        return fail(401) if received.text == "bad" else received.text


@each_client
async def test_results_keep_the_inputs_order_under_the_concurrency(kind):
    echo = Echo()
    client = client_for(Simulator(forever(echo)), kind=kind)
    outcomes = await collect(client.map(map(str, range(40)), concurrency=3))
    assert [outcome.text for outcome in outcomes] == list(map(str, range(40)))
    assert echo.most == 3


@each_client
async def test_a_failure_is_that_items_outcome(kind):
    model, seen = Simulator(forever(Echo())), []
    inputs = [
        "bad",
        None,
        {"messages": "own", "temperature": 1},
        [{"role": "user", "content": "x"}],
    ]
    client = client_for(model, kind=kind)
    outcomes = await collect(client.map(inputs, temperature=0, progress=seen.append))
    assert [type(outcome) for outcome in outcomes[:2]] == [AuthenticationError, InvalidRequestError]
    assert [outcome.text for outcome in outcomes[2:]] == ["own", "x"]
    assert {c.text: c.temperature for c in model.calls} == {"bad": 0, "own": 1, "x": 0}
    assert seen == outcomes


@each_client
async def test_input_is_read_lazily_and_leaving_cancels_the_rest(kind):
    echo, taken = Echo(), itertools.count()
    endless = ("hang" if number else "first" for number in taken)
    client = client_for(Simulator(forever(echo)), kind=kind)
    (first,) = await collect(client.map(endless, concurrency=2), limit=1)
    assert (first.text, echo.running) == ("first", 0)
    assert next(taken) <= 8


@each_client
async def test_a_failing_source_raises_after_what_was_already_asked(kind):
    def source():
        yield from "ab"
        raise OSError("disk")

    outcomes = []
    with pytest.raises(OSError, match="disk"):
        await collect(client_for(Simulator(forever(Echo())), kind=kind).map(source()), outcomes)
    assert [outcome.text for outcome in outcomes] == ["a", "b"]


@each_client
async def test_one_string_is_not_taken_for_its_characters(kind):
    with pytest.raises(TypeError, match=r"complete\(\) takes one"):
        await collect(client_for(Simulator(), kind=kind).map("Hi"))


async def test_a_slow_async_source_doesnt_hold_results_back():
    delivered = asyncio.Event()

    async def source():
        yield "a"
        await delivered.wait()
        yield "b"

    texts = []
    async with asyncio.timeout(10):
        async for outcome in client_for(Simulator(forever(Echo()))).map(source()):
            texts.append(outcome.text)
            delivered.set()
    assert texts == ["a", "b"]


def test_a_database_cursor_is_read_in_its_own_thread_under_a_progress_bar(capsys):
    client = client_for(Simulator(forever(Echo())), kind=SyncClient)
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        rows = (text for (text,) in database.execute("values ('a'), ('b')"))
        assert [outcome.text for outcome in client.map(rows, progress=True)] == ["a", "b"]
    assert "2/" in capsys.readouterr().err


@each_client
async def test_an_inputs_settings_and_context_merge_over_the_shared_ones(kind):
    async def report(request, call_next):
        return (await call_next(request)).replace(metadata=dict(request.context))

    model = Simulator("Hello.")
    item = {"messages": "Hi", "config": {"temperature": 1}, "context": {"row": 1}}
    shared = {"config": {"max_tokens": 7}, "temperature": 0, "context": {"tenant": "a"}}
    (response,) = await collect(client_for(model, report, kind=kind).map([item], **shared))
    assert response.metadata == {"tenant": "a", "row": 1}
    assert (model.calls[0].max_tokens, model.calls[0].temperature) == (7, 1)


@each_client
async def test_an_input_is_copied_when_it_is_read_but_its_context_values_are_not(kind):
    async def report(request, call_next):
        request.context["log"].append(request.context["row"])
        return await call_next(request)

    def reused():
        block, user = {"type": "text"}, {}
        item = {"messages": [{"role": "user", "content": [block]}], "config": {"metadata": user}}
        item["context"] = {"log": log}
        for number in range(10):
            block["text"] = user["user_id"] = item["context"]["row"] = str(number)
            yield item

    model, log, expected = Simulator(forever(Echo())), [], list(map(str, range(10)))
    outcomes = await collect(client_for(model, report, kind=kind).map(reused(), concurrency=1))
    assert [outcome.text for outcome in outcomes] == log == expected
    assert [call.body["metadata"]["user_id"] for call in model.calls] == expected
