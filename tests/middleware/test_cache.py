import asyncio
import json
import math
import pickle

import pytest
from pydantic import BaseModel, field_validator

from stackllm import (
    Client,
    Gemini,
    InvalidToolCallError,
    OpenAI,
    Request,
    StackLLMError,
    StructuredOutputError,
    Tokens,
    Tool,
    UnavailableError,
)
from stackllm.middleware import Budget, Cache, MemoryStore, RateLimit, Timeout, default_layers
from stackllm.testing import FakeClock, Simulator, answer, call, fail, forever, refuse, say, think
from tests.calls import forever_pending, text_of
from tests.middleware.stores.support import Gate, claude, client_with, tenant

pytest_plugins = ["tests.middleware.stores.fixtures"]

WEATHER = Tool(
    name="weather",
    description="The weather in a city.",
    parameters={"type": "object", "properties": {"city": {"type": "string"}}},
)
# Frozen: entries like this are in users' stores. A new format gets a new sample beside it.
VERSION_1 = b"""{"format":"stackllm.cache","version":1,"stored":1767225600.0,"response":{
"message":{"role":"assistant","content":[{"type":"thinking","text":"Hm.","signature":"c2ln"},
{"type":"text","text":"Looking."},
{"type":"tool_use","id":"toolu_1","name":"weather","arguments":{"city":"Paris"}}],
"origin":"anthropic"},"finish_reason":"tool_calls",
"usage":{"prompt_tokens":30,"completion_tokens":10,"total_tokens":40},"raw":{"id":"msg_1"},
"provider":"anthropic","model":"claude-opus-4-6","id":"msg_1","request_id":"req_1"}}"""


class City(BaseModel):
    name: str


class Planted(MemoryStore):
    """Has `entry` under every key, until something is put."""

    def __init__(self, entry):
        super().__init__()
        self.entry = entry

    async def get(self, key, now):
        return await super().get(key, now) or self.entry


@pytest.mark.parametrize("provider", [claude(None), OpenAI("gpt-5"), Gemini("gemini-3")], ids=repr)
@pytest.mark.parametrize("first_streamed", [False, True])
async def test_a_hit_is_the_same_reply_streamed_or_not(any_store, provider, first_streamed):
    simulator = Simulator(think("Hm.") + say("Looking \u2028it up.") + call("weather", city="Köln"))
    provider = provider.replace(api_key="k", transport=simulator)
    client = Client(provider, layers=default_layers().add(Cache(store=any_store)))
    first = await client.complete("Hi", [WEATHER], on_event=id if first_streamed else None)
    events = []
    hits = [await client.complete("Hi", [WEATHER], on_event=s) for s in (None, events.append)]
    assert not first.cached
    assert hits == [first.replace(cached=True, tokens=Tokens(0, 0), headers={})] * 2
    assert "".join(event.text for event in events if event.type == "text_delta") == first.text
    assert [e.call for e in events if e.type == "tool_call_end"] == list(first.tool_calls)


async def test_any_difference_in_what_is_sent_or_by_whom_is_a_miss():
    client = client_with(Simulator(forever("Hi.")), Cache(key=tenant))
    base = {"messages": "Hi", "context": {"tenant": "a"}}
    for change in (
        {},
        {"messages": "Hello"},
        {"temperature": 0.5},
        {"tools": [WEATHER]},
        {"headers": {"anthropic-beta": "x"}},
        {"provider": client.provider.replace(model="claude-haiku-4-5")},
        {"provider": client.provider.replace(api_key="another-key")},
        {"context": {"tenant": "b"}},
    ):
        cached = [(await client.complete(**base | change)).cached for _ in range(2)]
        assert cached == [False, True]


async def test_a_call_with_no_key_goes_uncached():
    client = client_with(Simulator("One.", "Two."), Cache(key=tenant))
    assert [(await client.complete("Hi")).text for _ in range(2)] == ["One.", "Two."]


async def test_an_entry_lasts_for_the_shorter_of_the_writers_and_readers_ttl(any_store):
    clock, simulator = FakeClock(), Simulator("One.", "Two.", "Three.")
    short, long, endless = (
        client_with(simulator, Cache(store=any_store, ttl=ttl, clock=clock))
        for ttl in (10, 100, None)
    )
    texts = []
    for pause, client in [(0, long), (99, long), (0, short), (10, endless), (1e8, endless)]:
        clock.advance(pause)
        texts.append((await client.complete("Hi")).text)
    assert texts == ["One.", "One.", "Two.", "Three.", "Three."]


async def test_a_hit_costs_nothing_in_limits_or_budget():
    limit, budget = RateLimit(requests_per_minute=5), Budget(tokens=1000)
    client = client_with(Simulator(say("Hi.").with_usage(30, 10)), Cache(), limit, budget)
    for _ in range(3):
        await client.complete("Hi")
    assert await limit.remaining(client.provider) == {"requests_per_minute": 4}
    assert await budget.remaining() == {"tokens": 960}


@pytest.mark.parametrize(
    "step",
    [
        fail(500),
        say("a b c").cut(),
        say("Cut").truncated(),
        say("Wait").paused(),
        refuse(),
        call("weather", city=7),
        call("no_such_tool"),
    ],
)
async def test_what_isnt_a_whole_accepted_reply_is_never_served_again(step):
    client = client_with(Simulator(step, "Good."), Cache())
    await asyncio.gather(client.complete("Hi", [WEATHER], on_event=id), return_exceptions=True)
    assert (await client.complete("Hi", [WEATHER])).text == "Good."


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("step", "arguments"),
    [
        (call("weather", city=7), {"tools": [WEATHER]}),
        (call("no_such_tool"), {"tools": [WEATHER]}),
        (say("Not JSON."), {"response_schema": City}),
        (answer({"town": "Paris"}), {"response_schema": City}),
    ],
)
async def test_a_reply_that_an_outer_layer_refuses_is_never_written(step, arguments, streamed):
    written = []

    class Recording(MemoryStore):
        async def put(self, key, value, expires, now):
            written.append(key)

    client = client_with(Simulator(step, "Good."), Cache(store=Recording()))
    with pytest.raises((InvalidToolCallError, StructuredOutputError)):
        await client.complete("Hi", on_event=id if streamed else None, **arguments)
    assert written == []
    await client.complete("Hi")
    assert len(written) == 1


async def test_a_reply_is_checked_before_it_is_kept_and_again_on_each_hit():
    banned = set()

    class Allowed(City):
        @field_validator("name")
        @classmethod
        def not_banned(cls, name):
            if name in banned:
                raise ValueError("banned")
            return name

    simulator = Simulator("Not JSON.", answer({"name": "Paris"}), answer({"name": "Rome"}))
    client = client_with(simulator, Cache())
    with pytest.raises(StructuredOutputError):
        await client.complete("Hi", response_schema=Allowed)
    await client.complete("Hi", response_schema=Allowed)
    hit = await client.complete("Hi", response_schema=Allowed)
    assert (hit.cached, hit.parsed) == (True, Allowed(name="Paris"))
    banned.add("Paris")
    assert (await client.complete("Hi", response_schema=Allowed)).parsed.name == "Rome"


async def test_a_hundred_identical_concurrent_calls_make_one_request(any_store):
    simulator = Simulator(say("Once.").delayed(0.05))
    client = client_with(simulator, Cache(store=any_store))
    heard = [[] for _ in range(100)]
    responses = await asyncio.gather(
        *(client.complete("Hi", on_event=heard[n].append if n % 2 else None) for n in range(100))
    )
    assert len(simulator.requests) == 1
    assert [(r.text, r.cached) for r in responses] == [("Once.", n > 0) for n in range(100)]
    assert [[event.text for event in events] for events in heard] == [[], ["Once."]] * 50


async def test_identical_calls_on_other_loops_share_the_request():
    client = client_with(Simulator(say("Once.").delayed(0.2)), Cache())
    threads = (asyncio.to_thread(asyncio.run, client.complete("Hi")) for _ in range(4))
    assert {response.text for response in await asyncio.gather(*threads)} == {"Once."}


async def test_no_two_callers_share_anything_mutable():
    client = client_with(Simulator(call("weather", city="Paris").delayed(0.01)), Cache())

    async def read_then_spoil():
        response = await client.complete("Hi", [WEATHER])
        seen = (
            response.tool_calls[0].arguments.pop("city"),
            bool(response.raw),
            {**response.metadata},
        )
        response.raw.clear()
        response.metadata["spoiled"] = True
        return seen

    seen = [*await asyncio.gather(*(read_then_spoil() for _ in range(3))), await read_then_spoil()]
    assert seen == [("Paris", True, {})] * 4


async def test_when_the_leader_fails_one_other_takes_over():
    simulator = Simulator(fail(500).delayed(0.01), say("Second.").delayed(0.01))
    client = client_with(simulator, Cache())
    first, *rest = await asyncio.gather(
        *(client.complete("Hi") for _ in range(10)), return_exceptions=True
    )
    assert isinstance(first, UnavailableError)
    assert [response.text for response in rest] == ["Second."] * 9


async def test_however_many_leaders_and_followers_leave_one_request_runs_at_a_time():
    client = client_with(Simulator(forever(gate := Gate())), Cache())
    calls = [asyncio.create_task(client.complete("Hi")) for _ in range(15)]
    for n in range(5):
        await gate.reached_by(n + 1)
        calls.pop(0).cancel()
        calls.pop().cancel()
    await gate.reached_by(6)
    gate.opened.set()
    assert [response.text for response in await asyncio.gather(*calls)] == ["Done."] * 5
    assert gate.arrived == 6


async def test_calls_that_keep_bringing_nothing_to_share_stop_taking_turns():
    clock = FakeClock()
    simulator = Simulator(forever(say("Cut").truncated().delayed(10)), clock=clock)
    client = client_with(simulator, Cache())
    await asyncio.gather(*(client.complete("Hi") for _ in range(50)))
    assert (simulator.call_count, clock.monotonic()) == (50, 40)


async def test_the_same_call_from_the_leaders_own_sink_doesnt_deadlock():
    client, inner = client_with(Simulator("Outer.", "Inner."), Cache()), []

    async def sink(event):
        inner.append((await client.complete("Hi")).text)

    await asyncio.wait_for(client.complete("Hi", on_event=sink), 30)
    assert inner == ["Inner."]


async def test_a_version_1_entry_still_reads():
    client = client_with(Simulator(), Cache(store=Planted(VERSION_1), ttl=None))
    hit = await client.complete("Hi", [WEATHER])
    assert (hit.cached, hit.text, hit.usage.total_tokens) == (True, "Looking.", 40)
    assert (hit.message.blocks[0].signature, hit.message.origin) == ("c2ln", "anthropic")
    assert hit.tool_calls[0].arguments == {"city": "Paris"}


@pytest.mark.parametrize(
    "entry",
    [
        VERSION_1[:-9],
        VERSION_1.replace(b'"version":1', b'"version":2'),
        VERSION_1.replace(b'"stored":1767225600.0', b'"stored":"today"'),
        VERSION_1.replace(b'"message"', b'"massage"'),
        VERSION_1.replace(b'"finish_reason":"tool_calls"', b'"finish_reason":"length"'),
        pickle.dumps({"format": "stackllm.cache"}),
        b"[]",
        b"null",
        b"[" * 100_000,
    ],
    ids=range(9),
)
async def test_a_bad_entry_is_a_miss_and_is_replaced(entry):
    client = client_with(Simulator("Fresh."), Cache(store=Planted(entry), ttl=None))
    responses = [await client.complete("Hi", [WEATHER]) for _ in range(2)]
    assert [(r.text, r.cached) for r in responses] == [("Fresh.", False), ("Fresh.", True)]


async def test_an_entry_is_versioned_json_under_the_requests_fingerprint():
    client = client_with(Simulator("Hello."), Cache(store=(store := MemoryStore()), ttl=None))
    await client.complete("Hi")
    fingerprint = client.provider.fingerprint(Request(client.provider, "Hi"))
    entry = json.loads(await store.get(f"cache:all:{fingerprint}", math.nextafter(math.inf, 0)))
    assert (entry["format"], entry["version"]) == ("stackllm.cache", 1)
    assert entry["response"]["message"]["content"] == "Hello."


async def test_a_memory_cache_pickles_empty_and_a_shared_one_stays_shared(unopened_store):
    async with client_with(Simulator(forever("Hi.")), Cache(store=unopened_store)) as client:
        await client.complete("Hi")
        async with pickle.loads(pickle.dumps(client)) as copy:
            cached = (await copy.complete("Hi")).cached
    assert cached is not isinstance(unopened_store, MemoryStore)


async def test_a_request_that_cant_be_encoded_fails_as_it_would_with_no_cache():
    with pytest.raises(StackLLMError, match="max_tokens"):
        await Client(claude(Simulator(), config={}), layers=[Cache()]).complete("Hi")


async def test_a_leaders_stalled_sink_stalls_no_follower():
    simulator, stalled, interrupted = Simulator("One two three."), asyncio.Event(), []
    client = client_with(simulator, Cache())

    async def dead_socket(event):
        stalled.set()
        try:
            await forever_pending()
        finally:
            interrupted.append(event.text)

    leader = asyncio.create_task(client.complete("Hi", on_event=dead_socket))
    await stalled.wait()
    assert (await client.complete("Hi")).text == "One two three."
    leader.cancel()
    await asyncio.wait([leader])
    assert (simulator.call_count, len(interrupted), leader.cancelled()) == (1, 1, True)


@pytest.mark.parametrize("cut", [False, True])
async def test_a_slow_sink_gets_every_event_before_the_call_ends(cut):
    step, clock, events = say("One two three."), FakeClock(), []
    client = client_with(Simulator(step.cut(after=2) if cut else step), Cache())

    async def slow(event):
        await clock.sleep(1)
        events.append(event)

    await asyncio.gather(client.complete("Hi", on_event=slow), return_exceptions=True)
    assert text_of(events).strip() == ("One two" if cut else "One two three.")


async def test_an_exception_from_the_leaders_sink_ends_its_call():
    events = []

    def broken(event):
        events.append(event)
        raise ConnectionResetError

    with pytest.raises(ConnectionResetError):
        await client_with(Simulator("One two three."), Cache()).complete("Hi", on_event=broken)
    assert len(events) == 1


async def test_a_reply_with_a_botched_call_is_never_kept():
    async def botch(request, call_next):
        return (await call_next(request)).replace(problem="That call isn't valid.")

    client = Client(claude(Simulator("One.", "Two.")), layers=[Cache(), botch])
    assert [(await client.complete("Hi")).text for _ in range(2)] == ["One.", "Two."]


async def test_a_tool_call_written_as_text_is_never_kept():
    markup = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
    client = client_with(Simulator(markup, "Noon."), Cache())
    replies = [await client.complete("Time?", [{"name": "clock"}]) for _ in range(3)]
    assert [reply.text for reply in replies] == [markup, "Noon.", "Noon."]


@pytest.mark.parametrize("operation", ["get", "put"])
async def test_a_hung_store_doesnt_take_a_call_past_its_deadline(operation):
    clock = FakeClock()

    async def nearly_out_of_time(request, call_next):
        clock.advance(599.98)
        return await call_next(request)

    hung = type("Hung", (MemoryStore,), {operation: lambda *_: forever_pending()})()
    layers = [Timeout(600, clock), nearly_out_of_time, Cache(store=hung, clock=clock)]
    assert (
        await Client(claude(Simulator("Hello.")), layers=layers).complete("Hi")
    ).text == "Hello."


async def test_a_blocked_reply_that_was_stored_as_a_good_one_is_a_miss():
    store = MemoryStore()
    client = client_with(Simulator("Blocked.", "Fresh."), Cache(store=store, ttl=None))
    await client.complete("Hi")
    name = f"cache:all:{client.provider.fingerprint(Request(client.provider, 'Hi'))}"
    entry = json.loads(await store.get(name, 0))
    entry["response"]["raw"]["amazon-bedrock-guardrailAction"] = "INTERVENED"
    await store.put(name, json.dumps(entry).encode(), math.inf, 0)
    assert (await client.complete("Hi")).text == "Fresh."
