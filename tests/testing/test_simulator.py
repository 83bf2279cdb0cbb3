import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import respx
from pydantic import BaseModel

from stackllm import (
    Anthropic,
    AuthenticationError,
    BillingError,
    ContextOverflowError,
    DocumentBlock,
    Gemini,
    ImageBlock,
    IncompleteStreamError,
    InvalidModelError,
    InvalidRequestError,
    NamedTool,
    OpenAI,
    RateLimitError,
    StructuredOutputError,
    SyncClient,
    Tokens,
    Tool,
    UnavailableError,
)
from stackllm.middleware import Fallback, Retry, StructuredOutput, ToolLoop, default_layers
from stackllm.testing import (
    FakeClock,
    ScriptError,
    Simulator,
    answer,
    call,
    disconnect,
    fail,
    forever,
    refuse,
    say,
    stall,
    think,
)
from tests.testing.vendors import (
    MODELS,
    ask,
    both_modes,
    client_for,
    every_vendor,
    post,
    weather,
)

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


class City(BaseModel):
    name: str
    people: int


def no_retry():
    return default_layers().without(Retry)


@every_vendor
@both_modes
class TestOneScriptServesEveryVendor:
    async def test_tool_loop_after_an_outage(self, vendor, streamed):
        simulator = Simulator(fail(529), call("weather", city="Paris"), say("It is 18."))
        client = client_for(vendor, simulator, default_layers().add(ToolLoop([weather])))
        response = await ask(client, streamed, "Weather in Paris?")
        assert response.text == "It is 18."
        assert len(simulator.requests) == simulator.call_count == 3
        last = simulator.calls[-1]
        assert (last.vendor, last.model) == (client.provider.wire_format, MODELS[vendor])
        assert (last.text, last.stream, last.max_tokens) == ("Weather in Paris?", streamed, 100)
        assert [message.role for message in last.messages] == ["user", "assistant", "tool"]
        (made,), (result,) = last.messages[1].tool_calls, last.tool_results
        assert (made.name, made.arguments) == ("weather", {"city": "Paris"})
        assert (result.tool_call_id, result.content) == (made.id, "18 in Paris")
        assert last.tools[0].parameters == Tool.from_function(weather).parameters

    async def test_thinking_and_parallel_calls_go_back_unrefused(self, vendor, streamed):
        turn = think("Two cities.") + call("weather", city="Oslo") + call("weather", city=5)
        simulator = Simulator(turn, think("Done.") + say("Mild."), say("Bye."))
        client = client_for(vendor, simulator, default_layers().add(ToolLoop([weather])))
        response = await ask(client, streamed)
        assert (response.reasoning, response.text) == ("Done.", "Mild.")
        assert [result.is_error for result in simulator.calls[1].tool_results] == [False, True]
        hello, thanks = ({"role": "user", "content": text} for text in ("Hello?", "Thanks."))
        assert (await ask(client, streamed, [hello, *response.new_messages, thanks])).text == "Bye."

    @pytest.mark.parametrize("text", ["", " a  b\n", "é 日本\u2028x 🎉\r\n", "data: [DONE]"])
    async def test_text_arrives_intact(self, vendor, streamed, text):
        assert (await ask(client_for(vendor, Simulator(text)), streamed)).text == text

    @pytest.mark.parametrize(
        "arguments", [{}, {"name": "x", "tool": 1, "given": [None], "a-b": {}}]
    )
    async def test_arguments_may_have_any_name(self, vendor, streamed, arguments):
        client = client_for(vendor, Simulator(call("t", **arguments) + call("t", arguments)))
        response = await ask(client, streamed, tools=[Tool(name="t")])
        assert [made.arguments for made in response.tool_calls] == [arguments, arguments]
        assert response.finish_reason == "tool_calls"

    async def test_refusal(self, vendor, streamed):
        response = await ask(client_for(vendor, Simulator(refuse("No."))), streamed)
        assert (response.finish_reason, response.text) == ("content_filter", "No.")

    async def test_truncated_text(self, vendor, streamed):
        response = await ask(client_for(vendor, Simulator(say("Once up").truncated())), streamed)
        assert (response.finish_reason, response.text) == ("length", "Once up")

    async def test_truncated_call_has_no_arguments(self, vendor, streamed):
        client = client_for(vendor, Simulator(call("weather", city="Paris").truncated()))
        response = await ask(client, streamed, tools=[weather])
        assert response.finish_reason == "length"
        assert [c.arguments for c in response.tool_calls] == ([] if vendor is Gemini else [None])

    async def test_truncated_answer_does_not_parse(self, vendor, streamed):
        client = client_for(vendor, Simulator(answer({"name": "Rome", "people": 3}).truncated()))
        with pytest.raises(StructuredOutputError, match="cut off"):
            await ask(client, streamed, response_schema=City)

    async def test_chosen_usage_is_what_the_response_reports(self, vendor, streamed):
        written = 0 if vendor is Gemini else 7
        step = say("Hi.").with_usage(100, 20, cache_read=30, cache_write=written, reasoning=5)
        response = await ask(client_for(vendor, Simulator(step)), streamed)
        assert response.tokens == Tokens(100, 20, 30, written, 5)

    async def test_usage_is_estimated_from_length(self, vendor, streamed):
        response = await ask(client_for(vendor, Simulator("y" * 40)), streamed, "x" * 400)
        assert response.tokens == Tokens(100, 10)

    async def test_chosen_headers(self, vendor, streamed):
        simulator = Simulator(say("Hi.").with_headers({"X-Left": "3"}))
        assert (await ask(client_for(vendor, simulator), streamed)).headers["x-left"] == "3"

    @pytest.mark.parametrize(
        ("step", "kind"),
        [
            (fail(400), InvalidRequestError),
            (fail(401), AuthenticationError),
            (fail(404), InvalidModelError),
            (fail(429), RateLimitError),
            (fail(529), UnavailableError),
            (fail(BillingError), BillingError),
            (fail(ContextOverflowError), ContextOverflowError),
            (disconnect(), UnavailableError),
            (say("a b").failing(429), RateLimitError),
            (say("a b").failing(BillingError), BillingError),
        ],
    )
    async def test_failures_become_their_errors(self, vendor, streamed, step, kind):
        with pytest.raises(kind) as raised:
            await ask(client_for(vendor, Simulator(step), no_retry()), streamed)
        assert type(raised.value) is kind

    @pytest.mark.parametrize(
        "step",
        [
            fail(429),
            fail(500),
            disconnect(),
            stall(),
            say("a").cut(after=0),
            call("weather").cut(after=0, cleanly=True),
            say("a").stalled(after=0),
            say("a").failing(after=0),
        ],
    )
    async def test_a_failure_causes_no_wait(self, vendor, streamed, step):
        clock = FakeClock()
        layers = default_layers().replace(Retry(clock=clock))
        client = client_for(vendor, Simulator(step, "Hi.", clock=FakeClock()), layers)
        assert (await ask(client, streamed)).text == "Hi."
        assert clock.monotonic() == 0

    @pytest.mark.parametrize(
        ("step", "waited"),
        [
            (fail(503, retry_after=2.5), 2.5),
            (fail(503, retry_after=None), 7),
            (disconnect(retry_after=None), 7),
        ],
    )
    async def test_a_wait_can_be_asked_for(self, vendor, streamed, step, waited):
        clock = FakeClock()
        layers = default_layers().replace(Retry(clock=clock, backoff=lambda attempt: 7))
        await ask(client_for(vendor, Simulator(step, "Hi."), layers), streamed)
        assert clock.sleeps == [waited]


@both_modes
@pytest.mark.parametrize(
    ("vendor", "strategy"),
    [(Anthropic, "tool"), *((v, s) for v in MODELS for s in ("native", "prompt"))],
)
async def test_an_answer_follows_the_output_strategy(vendor, strategy, streamed):
    rome = City(name="Rome", people=3)
    simulator = Simulator(answer(rome))
    client = client_for(vendor, simulator, default_layers().replace(StructuredOutput(strategy)))
    assert (await ask(client, streamed, response_schema=City)).parsed == rome
    assert simulator.calls[0].output_strategy == strategy
    assert list(simulator.calls[0].schema["properties"]) == ["name", "people"]


@every_vendor
class TestStreams:
    async def test_text_comes_a_word_at_a_time(self, vendor):
        events = []
        await ask(client_for(vendor, Simulator("It is 18.")), True, events=events)
        assert [event.text for event in events] == ["It", " is", " 18."]

    @pytest.mark.parametrize("cleanly", [False, True])
    @pytest.mark.parametrize(("after", "text"), [(2, "a b"), (99, "a b c")])
    async def test_a_cut_leaves_the_partial_reply(self, vendor, cleanly, after, text):
        client = client_for(vendor, Simulator(say("a b c").cut(after, cleanly=cleanly)))
        with pytest.raises(IncompleteStreamError) as raised:
            await ask(client, True)
        assert raised.value.response.text == text
        assert (raised.value.__cause__ is None) == cleanly

    async def test_an_error_arrives_under_status_200(self, vendor):
        client = client_for(vendor, Simulator(say("a b c").failing(529, "Busy.", after=2)))
        with pytest.raises(UnavailableError, match="Busy") as raised:
            await ask(client, True)
        assert (raised.value.status, raised.value.response.text) == (200, "a b")

    @pytest.mark.parametrize("step", [say("a b").stalled(), say("a b").delayed(between=31)])
    async def test_silence_lasts_until_the_read_timeout(self, vendor, step):
        clock = FakeClock()
        with pytest.raises(IncompleteStreamError, match="ReadTimeout"):
            await ask(client_for(vendor, Simulator(step, clock=clock), timeout=30), True)
        assert clock.monotonic() == 30

    async def test_delays_come_before_and_between_pieces(self, vendor):
        clock, times = FakeClock(), []
        client = client_for(vendor, Simulator(say("a b c").delayed(5, between=1), clock=clock))
        await client.complete("Hi", on_event=lambda event: times.append(clock.monotonic()))
        assert times == [5, 6, 7]

    async def test_a_stall_without_a_timeout_lasts_until_cancelled(self, vendor):
        clock = FakeClock()
        client = client_for(vendor, Simulator(stall(), clock=clock), timeout=None)
        task = asyncio.create_task(ask(client, True))
        await clock.sleep(10**6)
        assert task.cancel()
        await asyncio.wait([task])


@both_modes
async def test_a_paused_turn_can_be_resumed(streamed):
    client = client_for(Anthropic, Simulator(say("Searching.").paused(), "Found."))
    paused = await ask(client, streamed)
    assert paused.paused
    history = [{"role": "user", "content": "Hello?"}, paused.message]
    assert (await ask(client, streamed, history)).text == "Found."


@pytest.mark.parametrize("vendor", [OpenAI, Gemini])
async def test_only_anthropic_pauses(vendor):
    with pytest.raises(ScriptError, match="has no pause_turn"):
        await ask(client_for(vendor, Simulator(say("a").paused())), False)


@every_vendor
async def test_calls_are_decoded_alike(vendor):
    simulator = Simulator(call("weather", city="Oslo"))
    media = [
        ImageBlock.from_bytes(b"png", "image/png"),
        ImageBlock.from_url("https://example.com/cat"),
    ]
    content = ["Look.", *media, DocumentBlock.from_bytes(b"%PDF-1.7")]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": content}]
    choice = NamedTool(name="weather")
    await client_for(vendor, simulator).complete(
        messages, [weather], tool_choice=choice, temperature=0.5
    )
    (seen,) = simulator.calls
    assert (seen.system, seen.text, seen.temperature) == ("Be brief.", "Look.", 0.5)
    assert (seen.tool_names, seen.tool_choice, seen.schema) == (["weather"], choice, None)
    assert list(seen.messages[1].blocks[1:3]) == media
    assert seen.messages[1].blocks[3].source == content[3].source


class TestScript:
    async def test_running_out_is_neither_retried_nor_fallen_back_from(self):
        simulator, backup = Simulator("One."), Simulator(forever("Backup."))
        layers = default_layers().add(Fallback(OpenAI("m", transport=backup)))
        client = client_for(Anthropic, simulator, layers)
        await client.complete("First")
        with pytest.raises(ScriptError, match=r"ran out: its 1 step.*user message 'Second'") as e:
            await client.complete("Second")
        assert (len(simulator.requests), backup.requests) == (2, [])
        assert simulator.script_error is e.value

    async def test_functions_see_the_call(self):
        async def later(received):
            return say(received.text[::-1])

        client = client_for(OpenAI, Simulator(lambda received: received.text.upper(), later))
        assert [(await client.complete("abc")).text for _ in range(2)] == ["ABC", "cba"]

    async def test_a_function_that_fails_fails_the_call(self):
        simulator = Simulator(lambda received: 1 / 0, lambda received: None)
        with pytest.raises(ZeroDivisionError):
            await client_for(OpenAI, simulator).complete("Hi")
        with pytest.raises(ScriptError, match="returned NoneType"):
            await client_for(OpenAI, simulator).complete("Hi")

    async def test_a_function_may_raise_a_network_fault(self):
        def time_out(received):
            raise httpx.ConnectTimeout("slow")

        simulator = Simulator(time_out)
        with pytest.raises(UnavailableError, match="ConnectTimeout"):
            await client_for(OpenAI, simulator, no_retry()).complete("Hi")
        assert simulator.script_error is None

    def test_an_async_function_cannot_answer_a_sync_client(self):
        async def later(received):
            return "Hi."

        with pytest.raises(ScriptError, match="sync httpx client"):
            post(Simulator(later), "/chat/completions", CHAT)

    async def test_forever_goes_round(self):
        simulator = Simulator("a").add("b", forever("c", "d"))
        assert simulator.remaining == 2
        client = client_for(Gemini, simulator)
        assert [(await client.complete("Hi")).text for _ in range(5)] == [*"abcdc"]
        assert simulator.remaining == 0

    def test_history_is_bounded_and_threads_lose_no_step(self):
        simulator = Simulator(forever("a"))
        with ThreadPoolExecutor(4) as pool, httpx.Client(transport=simulator) as client:
            replies = pool.map(
                lambda _: client.post("http://127.0.0.1/chat/completions", json=CHAT), range(1100)
            )
            assert len({reply.json()["id"] for reply in replies}) == simulator.call_count == 1100
        assert len(simulator.calls) == len(simulator.requests) == 1000

    async def test_a_pickle_goes_on_from_the_same_step_and_holds_no_key(self):
        steps = forever(fail(BillingError), think("x") + call("t").with_usage(1, 2))
        simulator = Simulator("a", "b", steps, clock=FakeClock())
        await client_for(OpenAI, simulator, api_key="sk-not-for-pickles").complete("Hi")
        data = pickle.dumps(simulator)
        assert b"sk-not-for-pickles" not in data
        assert (await client_for(OpenAI, pickle.loads(data)).complete("Hi")).text == "b"
        assert simulator.remaining == 1

    @pytest.mark.parametrize(
        ("make", "message"),
        [
            (lambda: Simulator(["a"]), "unpack a list"),
            (lambda: Simulator(forever("a"), "b"), "must be the last"),
            (lambda: Simulator(forever("a")).add("b"), "no later step"),
            (forever, "needs a step"),
            (lambda: say(5), "say takes a string"),
            (lambda: say("\ud800"), "lone surrogate"),
            (lambda: call("t", x=float("nan")), "arguments.x is NaN"),
            (lambda: fail(200), "from 400 to 599"),
            (lambda: fail(RateLimitError), "from 400 to 599"),
            (lambda: fail(429, retry_after=-1), "retry_after must be"),
            (lambda: say("a") + fail(500), "step of its own"),
            (lambda: fail(500).cut(), "fails already"),
            (lambda: say("a").cut(-1), "after must be"),
            (lambda: say("a").with_usage(1, cache_read=2), "input includes"),
            (lambda: say("a").with_usage(1, 1, reasoning=2), "output includes"),
            (lambda: say("a").with_usage(-1), "token count"),
        ],
    )
    def test_a_mistake_is_named_where_it_is_written(self, make, message):
        with pytest.raises((TypeError, ValueError, InvalidRequestError), match=message):
            make()

    def test_joining_keeps_the_refinements_of_both_steps(self):
        joined = think("a").delayed(1) + say("b").truncated()
        assert joined == (think("a") + say("b")).delayed(1).truncated()


@every_vendor
class TestProbes:
    async def test_ready_takes_no_step(self, vendor):
        simulator = Simulator("Hi.")
        await client_for(vendor, simulator).ready()
        assert (len(simulator.requests), simulator.calls, simulator.remaining) == (1, [], 1)

    async def test_only_listed_models_exist(self, vendor):
        simulator = Simulator("Hi.", models=["known"])
        await client_for(vendor, simulator, model="known").ready()
        with pytest.raises(InvalidModelError):
            await client_for(vendor, simulator).ready()
        with pytest.raises(InvalidModelError):
            await client_for(vendor, simulator).complete("Hi")
        assert simulator.remaining == 1


@pytest.mark.parametrize("vendor", [Anthropic, Gemini])
async def test_count_tokens_agrees_with_usage(vendor):
    client = client_for(vendor, Simulator("Hi."))
    counted = await client.provider.count_tokens("How warm is it?", [weather])
    assert counted == (await client.complete("How warm is it?", [weather])).tokens.input > 4


def test_sync_client():
    with SyncClient(OpenAI("m", transport=Simulator(fail(500), "Hi."))) as client:
        assert client.complete("Hi").text == "Hi."


def test_sync_transport_waits_on_the_fake_clock():
    clock = FakeClock()
    with pytest.raises(httpx.ReadTimeout):
        post(Simulator(stall(), clock=clock), "/chat/completions", CHAT)
    assert clock.sleeps == [5]


async def test_it_can_stand_behind_respx():
    simulator = Simulator("Hi.")
    with respx.mock:
        respx.route(host="localhost").mock(side_effect=simulator.handle_async_request)
        async with client_for(OpenAI, None, base_url="http://localhost/v1") as client:
            assert (await ask(client, True)).text == "Hi."


@every_vendor
@pytest.mark.parametrize(("kind", "value"), [(list[int], [1, 2]), (int, 7), (str, "x")])
async def test_an_answer_of_any_type_arrives_as_parsed(vendor, kind, value):
    client = client_for(vendor, Simulator(answer(value)))
    assert (await client.complete("Hi", response_schema=kind)).parsed == value
