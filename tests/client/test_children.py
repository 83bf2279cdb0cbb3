"""Sub-agents: `as_tool()` and `parent=`."""

import asyncio
import json
import pickle
import threading

import pytest

from stackllm import (
    Anthropic,
    AuthenticationError,
    BudgetExceededError,
    Client,
    Defer,
    Finish,
    InvalidRequestError,
    Request,
    SyncClient,
    ToolLoopError,
)
from stackllm.middleware import Budget, Cost, Price, Timeout, ToolLoop
from stackllm.testing import Simulator, answer, call, fail, forever, say
from tests.calls import ask, client_for, each_mode, forever_pending, stack_with, text_of

COST = Cost({"test-model": Price(input=1_000_000, output=1_000_000)})  # a dollar a token


def using(step, tokens):
    return (say(step) if isinstance(step, str) else step).with_usage(tokens - 1, 1)


async def ls() -> str:
    return "a.py"


def parent_of(tool, *layers, kind=Client):
    model = Simulator(using(call("research", task="Why?"), 10), using("Done.", 20))
    return client_for(model, ToolLoop([tool]), COST, *layers, kind=kind)


def researcher(*steps, layers=(), tools=(ls,), kind=Client):
    return client_for(Simulator(*steps), ToolLoop(tools), COST, *layers, kind=kind)


@each_mode
async def test_a_child_has_its_parents_context_and_deadline_and_counts_in_its_totals(streamed):
    seen = []

    async def spy(request, call_next):
        seen.append((dict(request.context), request.deadline, request.messages[0].text))
        return await call_next(request)

    child = researcher(using(call("ls"), 100), using("Because.", 200), layers=[spy])
    tool = child.as_tool("research", "Look it up.", system="Be exact.", context={"depth": 1})
    response = await ask(parent_of(tool, Timeout(60), spy), streamed, context={"tenant": "a"})
    assert [message.text for message in response.new_messages] == ["", "Because.", "Done."]
    assert (response.total_tokens.total, response.total_cost, response.cost) == (330, 330, 20)
    assert seen[1] == ({"tenant": "a", "depth": 1}, seen[0][1], "Be exact.")
    assert seen[0][1] is not None


@pytest.mark.parametrize("kind", [Client, SyncClient])
async def test_a_childs_events_arrive_wrapped_and_stay_out_of_the_history(kind):
    child = researcher(using(call("ls"), 100), using("Because.", 200), kind=kind)

    def research(task: str, request: Request):
        if kind is SyncClient:
            return child.complete(task, parent=request).text
        return child.complete(task, parent=request)

    async with parent_of(research).stream("Hi") as stream:
        events = [event async for event in stream]
    wrapped = [event for event in events if event.type == "tool_event"]
    assert {event.call.name for event in wrapped} == {"research"}
    assert "".join(e.event.text for e in wrapped if e.event.type == "text_delta") == "Because."
    assert json.dumps(wrapped[-1].to_dict()["event"]["type"]) == '"turn_end"'
    assert "".join(event.text for event in events if event.type == "text_delta") == "Done."
    assert (len(stream.new_messages), stream.total_cost) == (3, 330)


async def test_a_child_that_fails_is_a_failed_tool_and_still_counts():
    tool = researcher(using(call("ls"), 100), fail(401)).as_tool("research", "Look it up.")
    response = await parent_of(tool).complete("Hi")
    assert (response.new_messages[1].is_error, response.total_cost) == (True, 130)


@pytest.mark.parametrize("groups", [0, 1, 2])
async def test_a_childs_spent_budget_ends_the_parent(groups):
    child = researcher(using(call("ls"), 900), "Never.", layers=[Budget(tokens=1000)])

    async def consult(task, request, groups):
        if not groups:
            return await child.complete(task, parent=request)
        async with asyncio.TaskGroup() as group:
            return await group.create_task(consult(task, request, groups - 1))

    async def research(task: str, request: Request):
        return await consult(task, request, groups)

    with pytest.raises(BudgetExceededError) as caught:
        await parent_of(research).complete("Hi")
    turn, result = caught.value.new_messages
    assert (turn.tool_calls[0].name, result.is_error) == ("research", True)
    assert caught.value.total_cost == 910


async def test_a_parent_that_is_left_counts_what_its_child_had_used():
    async def hang():
        await forever_pending()

    tool = researcher(using(call("hang"), 100), tools=[hang]).as_tool("research", "Look it up.")
    async with parent_of(tool).stream("Hi") as stream:
        async for event in stream:
            if event.type == "tool_event" and event.event.type == "turn_end":
                break
    assert [message.role for message in stream.new_messages] == ["assistant", "tool"]
    assert stream.total_cost == 110


async def test_a_child_in_a_tools_thread_ends_with_its_parent():
    began, ended = threading.Event(), threading.Event()

    async def hang():
        began.set()
        try:
            await forever_pending()
        finally:
            ended.set()

    child = researcher(call("hang"), tools=[hang], kind=SyncClient)

    def research(task: str, request: Request):
        return child.complete(task, parent=request).text

    async with parent_of(research).stream("Hi"):
        assert await asyncio.to_thread(began.wait, 10)
    assert await asyncio.to_thread(ended.wait, 10)


@pytest.mark.parametrize("place", ["thread", "task"])
async def test_a_child_that_outlives_its_tool_ends_with_its_parent_and_counts(place):
    began, errors = threading.Event(), []

    async def hang():
        began.set()
        await forever_pending()

    child = researcher(using(call("hang"), 100), tools=[hang])

    async def consult(request):
        try:
            await child.complete("Why?", parent=request)
        except RuntimeError as error:
            errors.append(str(error))

    async def research(task: str, request: Request):
        work = consult(request)
        work = asyncio.to_thread(asyncio.run, work) if place == "thread" else work
        strays.append(asyncio.create_task(work))
        return await asyncio.to_thread(began.wait, 10)

    strays = []
    assert (await parent_of(research).complete("Hi")).total_cost == 130
    await strays[0]
    assert errors == ["the call was cancelled, because its parent has ended"]


@pytest.mark.parametrize("last", [using("Safe.", 200), fail(401)], ids=["answers", "fails"])
async def test_a_layers_child_counts_once_and_streams_nowhere(last):
    judge, events = researcher(using(call("ls"), 100), last), []

    async def guard(request, call_next):
        await judge.complete("Is it safe?", parent=request)
        return await call_next(request)

    client = client_for(Simulator(using("Done.", 20)), guard, COST)
    running = client.complete("Hi", on_event=events.append)
    (outcome,) = await asyncio.gather(running, return_exceptions=True)
    failed = isinstance(outcome, AuthenticationError)
    assert outcome.total_cost == (100 if failed else 320)
    assert text_of(events) == ("" if failed else "Done.")


@pytest.mark.parametrize(
    ("step", "options", "told"),
    [
        (answer([1, 2]), {"response_schema": list[int]}, "[1,2]"),
        (say("Bec").truncated(), {}, "The agent didn't finish: its reply ended with 'length'."),
        (call("ls"), {}, "The agent didn't finish: it isn't allowed to run ['ls'] by itself."),
    ],
)
def test_the_tool_returns_the_childs_answer_or_says_that_there_is_none(step, options, told):
    loop = ToolLoop([ls], approve=lambda made, request: Defer())
    tool = client_for(Simulator(step), loop, kind=SyncClient).as_tool("research", "", **options)
    assert parent_of(tool, kind=SyncClient).complete("Hi").new_messages[1].text == told


async def test_a_sinks_exception_isnt_taken_for_the_childs_crash():
    def sink(event):
        if event.type == "tool_event":
            raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        await parent_of(researcher("Because.").as_tool("research", "")).complete(
            "Hi", on_event=sink
        )


def test_a_sub_agent_pickles_and_refuses_an_unknown_option():
    child = Client(Anthropic("m", api_key="k"))
    parent = Client(child.provider, layers=stack_with(ToolLoop([child.as_tool("research", "")])))
    assert pickle.loads(pickle.dumps(parent)).explain() == parent.explain()
    with pytest.raises(InvalidRequestError, match="use system="):
        child.as_tool("research", "", instructions="Be exact.")


def delegating(tool, times, *layers):
    steps = [using(call("research", task=f"Why {number}?"), 10) for number in range(times)]
    return client_for(Simulator(*steps, using("Done.", 20)), ToolLoop([tool]), *layers)


@each_mode
@pytest.mark.parametrize("own", [(), (Budget(tokens=10**6),)], ids=["none", "larger"])
async def test_a_parents_budget_caps_its_children_and_theirs(streamed, own):
    model, budget = Simulator(forever(using("Because.", 2000))), Budget(tokens=5000)
    grandchild = client_for(model, *own).as_tool("research", "")
    child = delegating(grandchild, 9).as_tool("research", "")
    with pytest.raises(BudgetExceededError) as caught:
        await ask(delegating(child, 1, budget), streamed)
    assert model.call_count == 3
    assert await budget.spent() == {"tokens": caught.value.total_tokens.total}


@pytest.mark.parametrize("shares", ["layer", "store"])
async def test_a_budget_that_a_child_has_too_is_charged_once(tmp_path, shares):
    budget, twin = (Budget(tokens=5000, store=f"sqlite:///{tmp_path}/b.db") for _ in range(2))
    own = budget if shares == "layer" else twin
    async with (
        client_for(Simulator(using("Because.", 200)), own) as child,
        delegating(child.as_tool("research", ""), 1, budget) as parent,
    ):
        await parent.complete("Hi")
        assert await budget.spent() == {"tokens": 230}


@each_mode
async def test_a_sub_agent_that_calls_itself_is_stopped_eight_deep(streamed):
    model = Simulator(forever(using(call("research", task="Why?"), 10)))
    agent = client_for(model, ToolLoop(tools_for=lambda request: [agent.as_tool("research", "")]))
    with pytest.raises(ToolLoopError, match="nested more than 8 deep") as caught:
        await ask(agent, streamed)
    assert (model.call_count, caught.value.total_tokens.total) == (9, 90)
    assert [message.role for message in caught.value.new_messages] == ["assistant", "tool"]


@pytest.mark.parametrize(
    ("file", "own", "child_spent"),
    [
        ("b.db", {}, 6010),
        ("b.db", {"key": lambda request: "child"}, 6000),
        ("b.db", {"period": 10**10}, 6000),
        ("other.db", {}, 6000),
    ],
)
async def test_a_parents_stored_budget_caps_a_child_that_has_a_larger_one(
    tmp_path, file, own, child_spent
):
    budget = Budget(tokens=5000, store=f"sqlite:///{tmp_path}/b.db")
    larger = Budget(tokens=10**6, store=f"sqlite:///{tmp_path}/{file}", **own)
    model = Simulator(forever(using(call("ls"), 2000)))
    async with (
        client_for(model, ToolLoop([ls]), larger) as child,
        delegating(child.as_tool("research", ""), 1, budget) as parent,
    ):
        with pytest.raises(BudgetExceededError):
            await parent.complete("Hi")
        assert await budget.spent() == {"tokens": 6010}
        assert await larger.spent("child") == {"tokens": child_spent}


async def test_a_child_with_no_cost_layer_is_priced_by_its_parents():
    tool = client_for(Simulator(using("Because.", 200))).as_tool("research", "")
    assert (await parent_of(tool).complete("Hi")).total_cost == 230


@pytest.mark.parametrize(
    ("shape", "told"),
    [
        (lambda good, cut: good, "Because."),
        (lambda good, cut: Finish(good), "Because."),
        (lambda good, cut: {"why": good}, '{"why":"Because."}'),
        (
            lambda good, cut: [good, cut],
            '["Because.","The agent didn\'t finish: its reply ended with \'length\'."]',
        ),
    ],
)
async def test_a_returned_response_gives_the_model_only_its_answer(shape, told):
    child = researcher(say("Because.").with_headers({"org": "secret"}), say("Bec").truncated())

    async def research(task: str, request: Request):
        return shape(*[await child.complete(task, parent=request) for _ in range(2)])

    assert (await parent_of(research).complete("Hi")).new_messages[1].text == told


@pytest.mark.parametrize("is_shared", [True, False])
async def test_a_child_is_saved_only_by_a_function_that_doesnt_save_its_parent(is_shared):
    saved = []

    async def save(new_messages, request):
        saved.append(request.messages[0].text)

    loop = ToolLoop(on_turn=save if is_shared else lambda *arguments: save(*arguments))
    tool = client_for(Simulator("Because."), loop).as_tool("research", "")
    model = Simulator(call("research", task="Why?"), "Done.")
    await client_for(model, ToolLoop([tool], on_turn=save)).complete("Hi")
    assert set(saved) == ({"Hi"} if is_shared else {"Hi", "Why?"})
