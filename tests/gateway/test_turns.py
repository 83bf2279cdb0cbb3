import json
import re
from decimal import Decimal

import pytest

from stackllm import (
    AssistantMessage,
    Defer,
    Response,
    StoreUnavailableError,
    SystemMessage,
    Tool,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from stackllm.middleware import Cache, Cost, MemoryStore, Reask, ToolLoop, map_text
from stackllm.testing import Simulator, answer, call, say, think
from tests.gateway.callers import (
    FORMATS,
    KEYS,
    Spy,
    caller,
    client,
    each_format,
    each_mode,
    gateway,
    message,
    post,
)

WEATHER = Tool(
    name="weather", parameters={"type": "object", "properties": {"city": {"type": "string"}}}
)
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
ASK = UserMessage(content="Weather?")
THOUGHT = think("Two cities.") + call("weather", city="Oslo") + call("weather", city="Rome")
SIGNED = {
    "anthropic": "signature",
    "gemini": "thoughtSignature",
    "responses": "encrypted_content",
}


def stripped(response):
    """A turn's text and calls, and their results, as a framework sends them back."""
    calls = [c.replace(signature=None, extras={}) for c in response.tool_calls]
    results = [ToolMessage(tool_call_id=c.id, content="18") for c in calls]
    return [AssistantMessage(content=response.text, tool_calls=calls), *results]


def sink(stream):
    return (lambda event: None) if stream else None


def signatures(service, spy):
    """The signatures in the service's first reply."""
    text = spy.replies[0].decode()
    found = [part.split('"')[1] for part in text.split(f'"{SIGNED[service]}":')[1:]]
    return [signature for signature in found if len(signature) > 8]


@pytest.mark.parametrize(("format", "service"), [(f, s) for f in FORMATS for s in SIGNED if f != s])
@each_mode
async def test_signed_reasoning_survives_a_foreign_caller(format, service, stream):
    spy = Spy(Simulator(THOUGHT, think("More.") + call("weather", city="Bern"), "Mild."))
    own, history = caller(format, gateway(service, spy)), [ASK]
    for _ in range(3):
        response = await own.complete(history, [WEATHER], on_event=sink(stream))
        history += stripped(response)
    assert response.text == "Mild."
    for request in spy.requests[1:]:
        assert signatures(service, spy)[-1] in request.content.decode()


async def test_reasoning_content_goes_back_to_a_compatible_service():
    spy = Spy(Simulator(THOUGHT, "Mild."))
    through = gateway("openai", spy, model="deepseek-reasoner", base_url="https://api.deepseek.com")
    own = caller("anthropic", through)
    await own.complete([ASK, *stripped(await own.complete([ASK], [WEATHER]))], [WEATHER])
    assert spy.body["messages"][1]["reasoning_content"] == "Two cities."


async def test_reasoning_that_a_framework_sends_back_as_text_is_restored():
    spy = Spy(Simulator(think("Hm.") + say("Looking.") + call("weather", city="Oslo"), "Mild."))
    own = caller("responses", gateway("anthropic", spy))
    turn, result = stripped(await own.complete([ASK], [WEATHER]))
    tagged = AssistantMessage(content="<think>\nHm.\n</think>Looking.", tool_calls=turn.tool_calls)
    await own.complete([ASK, tagged, result], [WEATHER])
    assert spy.body["messages"][1]["content"] == json.loads(spy.replies[0])["content"]


async def test_a_gemini_caller_may_drop_the_ids():
    spy = Spy(Simulator(THOUGHT, "Mild."))
    through = gateway("anthropic", spy)
    tools = [{"functionDeclarations": [{"name": "weather"}]}]
    await post(through, "gemini", tools=tools)
    calls = [{"functionCall": {"name": "weather", "args": {"city": c}}} for c in ("Oslo", "Rome")]
    results = [{"functionResponse": {"name": "weather", "response": {"output": n}}} for n in "12"]
    turns = [("user", [{"text": "Hi"}]), ("model", calls), ("user", results)]
    contents = [{"role": role, "parts": parts} for role, parts in turns]
    assert (await post(through, "gemini", tools=tools, contents=contents)).status_code == 200
    assert spy.body["messages"][1]["content"] == json.loads(spy.replies[0])["content"]


async def test_signatures_survive_a_stream_that_a_layer_rewrote():
    async def shout(request, call_next):
        return await map_text(request, call_next, str.upper)

    spy = Spy(Simulator(think("Hm.") + say("Looking.") + call("weather", city="Oslo"), "Mild."))
    own = caller("anthropic", gateway("anthropic", spy, shout))
    first = await own.complete([ASK], [WEATHER], on_event=sink(True))
    await own.complete([ASK, first.message, *stripped(first)[1:]], [WEATHER])
    assert spy.body["messages"][1]["content"][0]["signature"] == signatures("anthropic", spy)[-1]


async def test_an_old_turn_is_found_behind_plain_ones():
    spy = Spy(Simulator(THOUGHT, *["Plain."] * 6))
    own, history = caller("openai", gateway("anthropic", spy)), [ASK]
    for number in range(7):
        history += stripped(await own.complete(history, [WEATHER]))
        history += [UserMessage(content=f"And {number}?")] if number else []
    assert signatures("anthropic", spy)[0] in json.dumps(spy.body)


async def test_a_turn_that_the_caller_edited_is_sent_as_edited():
    spy = Spy(Simulator(think("Hm.") + say("Looking.") + call("weather", city="Oslo"), "Mild."))
    own = caller("openai", gateway("anthropic", spy))
    turn, result = stripped(await own.complete([ASK], [WEATHER]))
    edited = AssistantMessage(content="Edited.", tool_calls=turn.tool_calls)
    await own.complete([ASK, edited, result], [WEATHER])
    assert [block["type"] for block in spy.body["messages"][1]["content"]] == ["text", "tool_use"]
    assert spy.body["messages"][1]["content"][0]["text"] == "Edited."


@pytest.mark.parametrize(("key", "is_restored"), [("key-a2", True), ("key-b", False)])
async def test_turns_belong_to_their_tenant(key, is_restored):
    spy = Spy(Simulator(THOUGHT, "Mild."))
    through = gateway("anthropic", spy, keys=KEYS)
    first = await caller("openai", through, "key-a").complete([ASK], [WEATHER])
    await caller("openai", through, key).complete([ASK, *stripped(first)], [WEATHER])
    assert ("Two cities." in json.dumps(spy.body)) == is_restored


def chat(*turns, system="Be kind.", **fields):
    roles = ["user", "assistant"] * len(turns)
    said = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    return {"messages": [{"role": "system", "content": system}, *said], **fields}


def picture(name):
    return [{"type": "image_url", "image_url": {"url": f"https://example.com/{name}.png"}}]


@pytest.mark.parametrize(
    "conversation",
    [
        lambda who, *more: chat(f"I am {who}.", "Shall I?", "yes", *more),
        lambda who, *more: chat(picture(who), "Shall I?", "yes", *more),
        lambda who, *more: chat("yes", *more, system=f"You serve {who}."),
        lambda who, *more: chat("yes", *more, user=who),
        lambda who, *more: chat("yes", *more, key=who),
    ],
    ids=["an earlier message", "a file", "the system prompt", "the end user", "the context"],
)
async def test_equal_turns_of_two_conversations_stay_apart(conversation):
    spy = Spy(Simulator(*(think(f"Secret {n}.") + say("Done.") for n in (1, 2)), "Bye."))
    keys = {who: {"tenant": "a", "user": who} for who in ("bob", "eve", "anyone")}
    through = gateway("anthropic", spy, keys=keys)
    for asked in (["bob"], ["eve"], ["bob", "Done.", "And?"]):
        await post(through, "openai", **{"key": "anyone"} | conversation(*asked))
    assert re.findall(r"Secret \d", json.dumps(spy.body)) == ["Secret 1"]


async def test_equal_turns_of_one_long_conversation_stay_apart():
    spy = Spy(Simulator(*(think(f"Step {n}.") + say("Done.") for n in range(25))))
    through = gateway("anthropic", spy)
    for number in range(25):
        await post(through, "openai", **chat(*["next", "Done."] * number, "next"))
    assert re.findall(r"Step (\d+)", json.dumps(spy.body)) == [str(n) for n in range(24)]


@pytest.mark.parametrize(
    ("id", "is_restored"),
    [
        *((id, False) for id in ("call_0", "functions.weather:0", "toolcall_00000001")),
        *((id, True) for id in ("call_Q2xhdWRlIGlzIGhlcmU9", "a1b2c3d4")),
    ],
)
async def test_only_a_random_id_finds_its_turn_after_the_system_prompt_changes(id, is_restored):
    seen = []

    async def model(request, call_next):
        seen.append(request.messages)
        made = ToolCall(id=id, name="weather", arguments={})
        return Response(message=AssistantMessage(content=[made], reasoning="Secret."))

    through = gateway("openai", Simulator(), model)
    turn = (await post(through, "openai", **chat("Hi"))).json()["choices"][0]["message"]
    later = chat("Hi", system="Another.")
    later["messages"] += [{"role": "assistant", "tool_calls": turn["tool_calls"]}]
    await post(through, "openai", **later)
    assert (seen[1][-1].reasoning == "Secret.") == is_restored


class BrokenStore(MemoryStore):
    async def get(self, *arguments):
        raise StoreUnavailableError("down")

    put = get


@pytest.mark.parametrize("store", [MemoryStore(max_bytes=1), BrokenStore()], ids=["full", "down"])
@pytest.mark.parametrize("service", SIGNED)
async def test_a_conversation_goes_on_when_its_turn_is_lost(service, store):
    own = caller("openai", gateway(service, Simulator(THOUGHT, "Mild."), store=store))
    first = await own.complete([ASK], [WEATHER], reasoning="low")
    second = await own.complete([ASK, *stripped(first)], [WEATHER], reasoning="low")
    assert second.text == "Mild."


def look_up(name: str) -> str:
    """Look something up."""
    return "our secret result"


@each_format
@each_mode
async def test_the_caller_never_sees_a_call_that_we_run(format, stream):
    service = Simulator(say("Looking.") + call("look_up", name="x"), "Found it.")
    wire = Spy(gateway("anthropic", service, ToolLoop([look_up])).transport)
    own = caller(format, wire)
    assert (await own.complete("Hi", on_event=sink(stream))).text == "Found it."
    assert b"look_up" not in wire.replies[0]
    assert b"Looking" not in wire.replies[0]


@each_format
@each_mode
async def test_a_turn_with_our_call_and_the_callers_goes_on_with_both_results(format, stream):
    both = think("Both.") + call("look_up", name="x") + call("weather", city="Oslo")
    service = Simulator(call("look_up", name="first"), both, "Mild.")
    own = caller(format, gateway("anthropic", service, ToolLoop([look_up])))
    first = await own.complete([ASK], [WEATHER], on_event=sink(stream))
    assert [each.name for each in first.tool_calls] == ["weather"]
    await own.complete([ASK, *stripped(first)], [WEATHER])
    results = [m.text for m in service.calls[-1].messages if m.role == "tool"]
    assert results == ["our secret result", "our secret result", "18"]


async def test_a_deferred_call_is_an_error_and_is_not_handed_to_the_caller():
    loop = ToolLoop([look_up], approve=lambda call, request: Defer())
    reply = await post(gateway("openai", Simulator(call("look_up", name="x")), loop), "openai")
    assert "deferred" in message(reply)


async def ask_for_json(through, stream):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    return await post(through, "openai", stream=stream, response_format=schema)


@pytest.mark.parametrize("service", ["openai", "gemini"])
@each_mode
async def test_the_caller_never_sees_a_discarded_turn(service, stream):
    reply = await ask_for_json(
        gateway(service, Simulator("discarded", answer({"n": 77})), Reask()), stream
    )
    assert "discarded" not in reply.text
    assert "77" in reply.text


@pytest.mark.parametrize("layers", [[], [Cache()], [Reask()]], ids=["plain", "cache", "reask"])
@pytest.mark.parametrize("service", ["openai", "gemini"])
@each_mode
async def test_an_invalid_answer_reaches_the_caller_through_the_layers(service, layers, stream):
    async def shout(request, call_next):
        return await map_text(request, call_next, str.upper)

    reply = await ask_for_json(gateway(service, Simulator("no", "no"), shout, *layers), stream)
    assert reply.status_code == 200
    assert '"NO"' in reply.text


@pytest.mark.parametrize("layers", [[], [ToolLoop([look_up])]], ids=["plain", "loop"])
@pytest.mark.parametrize("service", ["openai", "gemini"])
async def test_an_invalid_call_reaches_the_caller_and_is_not_cached(service, layers):
    simulator = Simulator(call("weather", city=5), call("weather", city=6))
    through = gateway(service, simulator, Cache(), *layers)
    tools = [
        {"type": "function", "function": {"name": "weather", "parameters": WEATHER.parameters}}
    ]
    for city in (5, 6):
        turn = (await post(through, "openai", tools=tools)).json()["choices"][0]["message"]
        assert json.loads(turn["tool_calls"][0]["function"]["arguments"]) == {"city": city}


async def test_the_cost_includes_the_calls_of_a_sub_agent():
    child = client(
        "anthropic", Simulator(say("Found.").with_usage(1000, 0)), Cost(), config={"max_tokens": 99}
    )
    steps = [step.with_usage(1000, 0) for step in (call("research", task="x"), say("Done."))]
    loop = ToolLoop([child.as_tool("research", "Look it up.")])
    reply = await post(gateway("anthropic", Simulator(*steps), loop, Cost()), "openai")
    assert Decimal(reply.headers["x-stackllm-cost"]) == Decimal("0.015")


@pytest.mark.parametrize("format", ["anthropic", "openai"])
async def test_a_conversation_goes_on_when_a_layer_edits_what_its_thinking_is_bound_to(format):
    async def tell_the_time(request, call_next):
        clock = SystemMessage(content=f"It is turn {len(request.messages)}.")
        return await call_next(request.replace(messages=[clock, *request.messages]))

    through = gateway(
        "anthropic", Simulator(THOUGHT, "Mild."), tell_the_time, model="claude-opus-5-6"
    )
    own = caller(format, through)
    first = await own.complete([ASK], [WEATHER])
    second = await own.complete([ASK, first.message, *stripped(first)[1:]], [WEATHER])
    assert second.text == "Mild."


async def test_a_conversation_with_no_stored_turn_is_not_hashed(monkeypatch):
    hashed = []
    monkeypatch.setattr("stackllm.gateway._memory._digests", lambda run: hashed.extend(run) or [])
    own = caller("openai", gateway("anthropic", Spy(Simulator("Mild."))))
    response = await own.complete([ASK, AssistantMessage(content="Where?"), ASK])
    assert (response.text, hashed) == ("Mild.", [])
