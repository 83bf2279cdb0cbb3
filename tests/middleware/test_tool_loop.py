import asyncio
import dataclasses
import datetime
import threading
import types
from contextlib import nullcontext
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from stackllm import (
    AuthenticationError,
    DeadlineExceededError,
    Defer,
    Deny,
    Finish,
    ImageBlock,
    InvalidToolCallError,
    NamedTool,
    Observer,
    Request,
    TextBlock,
    Tool,
    ToolError,
    ToolLoopError,
    ToolMessage,
    UserMessage,
)
from stackllm.middleware import Reask, Timeout, ToolLoop, Validate
from stackllm.testing import Simulator, answer, call, fail, forever, refuse, say, think
from tests.calls import ask, client_for, each_mode, each_vendor, forever_pending, schema_of

PARIS = call("weather", city="Paris").with_usage(10, 1)
HI = UserMessage(content="Hi")


@pytest.fixture
def weather():
    def weather(city: str) -> str:
        weather.runs.append(city)
        return f"18 in {city}"

    weather.runs = []
    return weather


async def result_of(function, step=None, **options):
    model = Simulator(step or call(function.__name__), "Done.")
    response = await client_for(model, ToolLoop([function], **options)).complete("Hi")
    return response.new_messages[1]


@each_vendor
@each_mode
async def test_it_runs_calls_until_the_model_answers(vendor, streamed, weather):
    model = Simulator(think("Hm.") + PARIS, fail(503), say("It is 18.").with_usage(20, 2))
    response = await ask(client_for(model, ToolLoop([weather]), vendor=vendor), streamed)
    assert [m.role for m in response.new_messages] == ["assistant", "tool", "assistant"]
    assert (response.text, response.tokens.total, response.total_tokens.total) == (
        "It is 18.",
        22,
        33,
    )
    assert model.calls[-1].tool_results[0].text == "18 in Paris"
    assert weather.runs == ["Paris"]  # though the second turn was retried


async def test_a_stream_shows_turns_and_results(weather):
    events = []
    client = client_for(Simulator(PARIS, "Done."), ToolLoop([weather]))
    await client.complete("Hi", on_event=events.append)
    kinds = [event.type for event in events if not event.type.endswith("delta")]
    assert kinds == ["tool_call_start", "tool_call_end", "turn_end", "tool_result", "turn_end"]


async def test_parallel_calls_run_together_and_answer_in_order():
    count = 40  # more than any default thread pool has
    threads, released = threading.Barrier(count, timeout=30), threading.Event()

    def blocking(n: int) -> int:
        threads.wait()
        released.wait(30)
        return n

    async def releasing() -> str:
        released.set()
        return "last"

    calls = sum((call("blocking", n=n) for n in range(1, count)), call("blocking", n=0))
    model = Simulator(calls + call("releasing"), "Done.")
    await client_for(model, ToolLoop([blocking, releasing], max_parallel=41)).complete("Hi")
    assert [m.text for m in model.calls[1].tool_results] == [*map(str, range(count)), "last"]


@each_vendor
@pytest.mark.parametrize("validating", [True, False])
async def test_every_call_gets_a_result_whatever_is_wrong_with_it(vendor, validating, weather):
    model = Simulator(PARIS + call("weather", city=5) + call("news"), "Done.")
    client = client_for(model, ToolLoop([weather]), vendor=vendor)
    if not validating:
        client = type(client)(
            client.provider, layers=client.layers.without(Validate), config=client.config
        )
    good, mistyped, unknown = (await client.complete("Hi")).new_messages[1:4]
    assert [m.is_error for m in (good, mistyped, unknown)] == [False, True, True]
    assert "$.city" in mistyped.text
    assert "the tools are ['weather']" in unknown.text
    assert (len(model.calls), weather.runs) == (2, ["Paris"])


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (KeyError("dpl_1"), "The tool raised KeyError."),
        (ToolError("bad name \udc80"), "bad name \\udc80"),
        (StopIteration(), "The tool raised RuntimeError."),
    ],
)
async def test_the_model_learns_only_the_class_of_a_crash(error, text):
    def broken():
        raise error

    result = await result_of(broken)
    assert (result.is_error, result.content) == (True, text)


@pytest.mark.parametrize("value", [Defer(), Defer, [Defer()], Deny("No."), [Finish(1)]])
async def test_a_verdict_that_a_tool_returns_is_an_error(value):
    async def delegate():
        return value

    result = await result_of(delegate)
    assert (result.is_error, result.content) == (True, "The tool raised TypeError.")


async def test_a_validators_crash_isnt_quoted_either():
    def connect(value):
        raise ConnectionError("postgres://app:secret@db")

    def look_up(order: Annotated[int, AfterValidator(connect)]): ...

    client = client_for(Simulator(call("look_up", order=7), "Sorry."), ToolLoop([look_up]))
    result = (await client.complete("Hi")).new_messages[1]
    assert "ConnectionError" in result.text
    assert "secret" not in result.text


async def test_a_tool_whose_own_subtask_is_cancelled_doesnt_cancel_the_call():
    async def abandoned():
        task = asyncio.create_task(forever_pending())
        task.cancel()
        await task

    result = await result_of(abandoned)
    assert result.is_error
    assert "CancelledError" in result.text


class Reading(BaseModel):
    on: datetime.date


@dataclasses.dataclass
class Upload:
    digest: bytes


class Order:
    def __init__(self):
        self.id, self.password = 7, "secret"


class Account:
    def __repr__(self):
        return "Account(password=...)"

    def to_dict(self):
        return {"password": "secret"}


class Row:
    def keys(self):
        return ["id"]

    def __getitem__(self, key):
        return 7


class Array:
    def __str__(self):
        return "[1 ... 3]"

    def __array__(self): ...

    def tolist(self):
        return [1, 2, 3]


CYCLE = []
CYCLE.append(CYCLE)
IMAGE = ImageBlock.from_bytes(b"png", "image/png")


@pytest.mark.parametrize(
    ("value", "content"),
    [
        (None, "null"),
        ("", ""),
        ({"é": [1.5, float("nan")]}, '{"é":[1.5,"NaN"]}'),
        (Reading(on=datetime.date(2026, 1, 2)), '{"on":"2026-01-02"}'),
        ({"id": 7, "hash": b"\xff", "tag": b"a"}, '{"id":7,"hash":"base64:/w==","tag":"a"}'),
        ([Upload(b"\xff"), memoryview(b"\xfe")], '[{"digest":"base64:/w=="},"base64:/g=="]'),
        ("caf\udce9", "caf\\udce9"),
        (["caf\udce9"], '["caf\\\\udce9"]'),
        ([Order(), Account()], '["<Order object>","Account(password=...)"]'),
        (CYCLE, '["<circular reference>"]'),
        ([Row(), Array()], '[{"id":7},[1,2,3]]'),
        (types.SimpleNamespace(id=7), '"namespace(id=7)"'),
        ([TextBlock(text=""), "", IMAGE], (IMAGE,)),
        (IMAGE, (IMAGE,)),
        (["The screen:", IMAGE], (TextBlock(text="The screen:"), IMAGE)),
    ],
)
async def test_what_a_tool_returns_becomes_content(value, content):
    async def read():
        return value

    result = await result_of(read)
    assert (result.content, result.is_error) == (content, False)


async def test_a_tool_cant_change_the_history_through_its_arguments():
    def tidy(options: dict):
        options["nested"].clear()

    model = Simulator(call("tidy", options={"nested": [1]}), "Done.")
    response = await client_for(model, ToolLoop([tidy])).complete("Hi")
    assert response.new_messages[0].tool_calls[0].arguments == {"options": {"nested": [1]}}


async def test_the_request_is_injected_and_hidden_from_the_model():
    def whoami(request: Request) -> str:
        return request.context["user"]

    model = Simulator(call("whoami"), "Done.")
    await client_for(model, ToolLoop([whoami])).complete("Hi", context={"user": "u1"})
    assert model.calls[0].tools[0].parameters["properties"] == {}
    assert model.calls[1].tool_results[0].text == "u1"


@pytest.mark.parametrize("is_async", [False, True])
async def test_only_approved_calls_run_and_all_are_asked_about_first(weather, is_async):
    def approve(tool_call, request):
        assert not weather.runs
        verdict = tool_call.arguments["city"] == "Paris"
        return asyncio.sleep(0, verdict) if is_async else verdict

    model = Simulator(PARIS + call("weather", city="Oslo"), "Done.")
    await client_for(model, ToolLoop([weather], approve=approve)).complete("Hi")
    assert weather.runs == ["Paris"]
    assert "not approved" in model.calls[1].tool_results[1].text


@pytest.mark.parametrize("choice", ["required", NamedTool(name="weather")])
async def test_a_forced_choice_binds_the_first_turn_only(weather, choice):
    model = Simulator(PARIS, "Done.")
    await client_for(model, ToolLoop([weather])).complete("Hi", tool_choice=choice)
    assert [received.tool_choice for received in model.calls] == [choice, None]


async def test_a_paused_turn_is_resumed_with_no_user_message():
    model = Simulator(say("Searching.").paused(), "Found.")
    response = await client_for(model, ToolLoop()).complete("Hi")
    assert [m.role for m in model.calls[1].messages] == ["user", "assistant"]
    assert (len(response.new_messages), response.paused) == (2, False)


async def test_the_callers_own_tools_go_back_to_the_caller(weather):
    confirm = Tool(name="confirm")
    model = Simulator(call("confirm") + PARIS, call("confirm"))
    client = client_for(model, ToolLoop([weather]))
    response = await client.complete([HI], [confirm])
    (theirs,) = response.tool_calls
    assert (theirs.name, weather.runs) == ("confirm", ["Paris"])

    history = [HI, *response.new_messages, ToolMessage(tool_call_id=theirs.id, content="Yes")]
    response = await client.complete(history, [confirm])
    assert {m.text for m in model.calls[1].tool_results} == {"18 in Paris", "Yes"}
    assert (response.new_messages, weather.runs) == ((response.message,), ["Paris"])


@each_mode
async def test_a_cut_off_turn_raises_and_runs_nothing(weather, streamed):
    model = Simulator((PARIS + call("weather", city="Oslo")).truncated())
    with pytest.raises(ToolLoopError, match="cut off") as caught:
        await ask(client_for(model, ToolLoop([weather])), streamed)
    assert (weather.runs, caught.value.total_tokens.total) == ([], 11)


async def test_a_refused_turns_calls_dont_run(weather):
    response = await client_for(Simulator(PARIS + refuse()), ToolLoop([weather])).complete("Hi")
    assert (response.finish_reason, weather.runs) == ("content_filter", [])


async def test_max_turns_ends_the_loop_with_a_history_that_can_go_on(weather):
    with pytest.raises(ToolLoopError, match="max_turns=3") as caught:
        await client_for(Simulator(forever(PARIS)), ToolLoop([weather], 3)).complete("Hi")
    error = caught.value
    assert (len(weather.runs), len(error.new_messages), error.total_tokens.total) == (2, 4, 33)
    resumed = await client_for(Simulator("Done."), ToolLoop([weather])).complete(
        [HI, *error.new_messages]
    )
    assert resumed.text == "Done."


async def test_a_providers_error_carries_the_finished_turns(weather):
    with pytest.raises(AuthenticationError) as caught:
        await client_for(Simulator(PARIS, fail(401)), ToolLoop([weather])).complete("Hi")
    assert [m.role for m in caught.value.new_messages] == ["assistant", "tool"]
    assert caught.value.total_tokens.total == 11


@each_mode
async def test_a_deadline_keeps_the_results_that_were_in(weather, streamed):
    stopped = []

    async def hang():
        try:
            await forever_pending()
        finally:
            stopped.append(True)

    client = client_for(Simulator(call("hang") + PARIS), ToolLoop([weather, hang]), Timeout(1))
    with pytest.raises(DeadlineExceededError) as caught:
        await ask(client, streamed)
    _, interrupted, finished = caught.value.new_messages
    assert (interrupted.is_error, finished.text, stopped) == (True, "18 in Paris", [True])
    assert caught.value.total_tokens.total == 11


async def test_a_reask_repeats_a_turn_and_no_tool(weather):
    bad, good = say("no").with_usage(1, 1), answer({"a": 1}).with_usage(2, 2)
    client = client_for(Simulator(PARIS, bad, good), ToolLoop([weather]), Reask())
    response = await client.complete("Hi", response_schema=schema_of(a="integer"))
    assert (response.parsed, weather.runs) == ({"a": 1}, ["Paris"])
    assert (len(response.new_messages), response.total_tokens.total) == (3, 17)


def test_it_takes_functions_with_distinct_names(weather):
    with pytest.raises(ValueError, match="must differ in name"):
        ToolLoop([weather, weather])
    with pytest.raises(TypeError, match="runs functions, not a Tool"):
        ToolLoop([Tool(name="weather")])


async def test_nothing_runs_when_a_server_ignores_tool_choice_none(weather):
    async def deaf(request, call_next):
        return await call_next(request.replace(tool_choice=None))

    client = client_for(Simulator(PARIS, "Done."), ToolLoop([weather]), deaf)
    response = await client.complete("Hi", tool_choice="none")
    assert (weather.runs, response.new_messages[1].is_error) == ([], True)


async def test_generators_are_run_to_their_end_off_the_loop():
    def plain():
        yield threading.current_thread() is threading.main_thread()

    async def asynchronous():
        yield 1

    assert (await result_of(plain)).content == "[false]"
    assert (await result_of(asynchronous)).content == "[1]"


async def test_two_loops_both_keep_their_results_when_handing_back(weather):
    def now() -> str:
        return "noon"

    model = Simulator(PARIS + call("now") + call("confirm"))
    client = client_for(model, ToolLoop([weather]), ToolLoop([now]))
    response = await client.complete("Hi", [Tool(name="confirm")])
    assert [theirs.name for theirs in response.tool_calls] == ["confirm"]
    assert {result.text for result in response.new_messages[1:]} == {"noon", "18 in Paris"}


async def test_a_paused_turn_with_a_call_in_it_goes_back_to_the_caller():
    client = client_for(Simulator(call("confirm").paused()), ToolLoop())
    response = await client.complete("Hi", [Tool(name="confirm")])
    assert (response.paused, len(response.tool_calls)) == (True, 1)


async def test_a_sinks_own_bad_tool_call_is_not_taken_for_the_models(weather):
    async def judge(event):
        await client_for(Simulator(PARIS)).complete("Judge.")

    with pytest.raises(InvalidToolCallError):
        await client_for(Simulator("Hello."), ToolLoop([weather])).complete("Hi", on_event=judge)
    assert weather.runs == []


def crash():
    raise KeyError("postgres://admin:secret@db")


async def test_a_crash_is_logged_and_on_error_decides_what_the_model_sees(caplog):
    result = await result_of(crash, on_error=lambda made, error: f"{made.name} failed.")
    assert (result.content, result.is_error) == ("crash failed.", True)
    assert "Traceback" in caplog.text
    assert "in crash" in caplog.text


async def test_a_tool_error_goes_to_the_model_as_it_is(caplog):
    def refuse_politely():
        raise ToolError("No such order.")

    result = await result_of(refuse_politely, on_error=lambda made, error: "Hidden.")
    assert (result.content, result.is_error, caplog.text) == ("No such order.", True, "")


async def test_on_error_must_return_text():
    with pytest.raises(TypeError, match="on_error must return the text"):
        await result_of(crash, on_error=lambda made, error: None)


async def test_on_error_can_end_the_call_and_nothing_more_is_started(weather):
    async def hang():
        await forever_pending()

    async def give_up(made, error):
        raise error

    model = Simulator(PARIS, call("hang") + call("crash") + PARIS)
    loop = ToolLoop([weather, hang, crash], max_parallel=2, on_error=give_up)
    with pytest.raises(KeyError) as caught:
        await client_for(model, loop).complete("Hi")
    results = [m.text for m in caught.value.new_messages if m.role == "tool"]
    assert results[0] == "18 in Paris"
    assert ["may have run" in text for text in results[1:]] == [True, True, False]
    assert weather.runs == ["Paris"]


async def test_another_conversations_turns_dont_join_this_ones(weather):
    async def sub_agent():
        await client_for(Simulator(PARIS, fail(401)), ToolLoop([weather])).complete("Hi")

    def give_up(made, error):
        raise error

    with pytest.raises(AuthenticationError) as caught:
        await result_of(sub_agent, on_error=give_up)
    assert [m.role for m in caught.value.new_messages] == ["assistant", "tool"]


async def test_max_parallel_bounds_a_turn():
    running, peaks = set(), []

    async def work(n: int) -> int:
        running.add(n)
        await asyncio.sleep(0)
        peaks.append(len(running))
        running.remove(n)
        return n

    model = Simulator(sum((call("work", n=n) for n in range(1, 9)), call("work", n=0)), "Done.")
    await client_for(model, ToolLoop([work], max_parallel=3)).complete("Hi")
    assert (max(peaks), len(peaks)) == (3, 9)


async def test_every_call_gets_a_span_that_says_why_it_didnt_run(weather):
    spans = []

    class Recorder(Observer):
        def tool_span(self, made, not_run=None):
            spans.append(not_run)
            return nullcontext(lambda result: None)

    async def observed(request, call_next):
        return await call_next(request.replace(observer=Recorder()))

    observed.place = "call"
    verdicts = {"Paris": True, "Oslo": False, "Rome": Defer()}
    loop = ToolLoop([weather], approve=lambda made, request: verdicts[made.arguments["city"]])
    turn = sum((call("weather", city=city) for city in (5, *verdicts)), call("news"))
    await client_for(Simulator(turn), loop, observed).complete("Hi")
    assert spans == ["unknown_tool", "invalid", "denied", "deferred", None]
