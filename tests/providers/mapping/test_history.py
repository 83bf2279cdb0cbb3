"""Conversations that move between vendors."""

import itertools
import json
import re

import pytest

import stackllm as s
from stackllm import Anthropic, Gemini, OpenAI
from tests.providers import wires as w

ASK = s.UserMessage(content="Hi")
OSLO = {"city": "Oslo"}
# Everything marked PRIVATE is for the vendor that wrote it alone.
TURNS = {
    Anthropic: w.message(
        w.thinking("PRIVATE", "PRIVATE"),
        {"type": "redacted_thinking", "data": "PRIVATE"},
        w.text("Let me", citations=[{"encrypted_index": "PRIVATE"}]),
        {"type": "web_search_tool_result", "content": "PRIVATE"},
        w.text(" "),
        w.text("look."),
        w.tool_use("toolu_" + "x" * 50, "weather", OSLO, caller={"type": "PRIVATE"}),
        w.tool_use("toolu_2", "clean", {}),
        stop="tool_use",
    ),
    OpenAI: w.completion(
        "Let me look.",
        reasoning_content="PRIVATE",
        extra_content={"signature": "PRIVATE"},
        tool_calls=[
            w.function("functions.weather:0", "weather", json.dumps(OSLO), extra_content="PRIVATE"),
            w.function("", "clean", ""),
        ],
    ),
    Gemini: w.generated(
        {"text": "PRIVATE", "thought": True},
        {"text": "Let me look.", "thoughtSignature": "PRIVATE"},
        {"executableCode": {"code": "PRIVATE"}},
        w.function_call("weather", OSLO, "PRIVATE"),
        w.function_call("clean"),
        {"text": "", "thoughtSignature": "PRIVATE"},
    ),
}


def tool_turn(vendor, body):
    """The text, calls and results of a body's last tool turn. Calls are (id, name, arguments)."""
    if vendor is Anthropic:
        (said, *calls), results = (turn["content"] for turn in body["messages"][-2:])
        calls = [(c["id"], c["name"], c["input"]) for c in calls]
        return said["text"], calls, [(r["tool_use_id"], r["content"]) for r in results]
    if vendor is OpenAI:
        turn, *results = body["messages"][-3:]
        calls = [(c["id"], *c["function"].values()) for c in turn["tool_calls"]]
        calls = [(id, name, json.loads(arguments)) for id, name, arguments in calls]
        return turn["content"], calls, [(r["tool_call_id"], r["content"]) for r in results]
    (said, *calls), results = (turn["parts"] for turn in body["contents"][-2:])
    assert calls[0]["thoughtSignature"]
    calls = [(c.get("id"), c["name"], c["args"]) for c in (p["functionCall"] for p in calls)]
    results = [part["functionResponse"] for part in results]
    return said["text"], calls, [(r.get("id"), r["response"]["result"]) for r in results]


def answered(turn):
    return [turn, *(s.ToolMessage(tool_call_id=c.id, content=c.name) for c in turn.tool_calls)]


def exchange(*ids, origin=None):
    calls = [s.ToolCall(id=id, name="clean") for id in ids]
    return answered(s.AssistantMessage(content="Go.", tool_calls=calls, origin=origin))


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(w.VENDORS, 2)))
async def test_a_tool_turn_crosses_to_another_vendor_and_comes_home_whole(source, target):
    history = [ASK, *answered((await w.received(source, TURNS[source])).message)]
    at_home = await w.sent(source, history)
    history = s.load_messages(s.dump_messages(history))

    options = {"send_reasoning": True} if target is OpenAI else {}
    body = await w.sent(target, history, options=options)
    assert "PRIVATE" not in str(body)
    said, calls, results = tool_turn(target, body)
    assert said == "Let me look."
    assert [call[1:] for call in calls] == [("weather", OSLO), ("clean", {})]
    assert results == [call[:2] for call in calls]
    valid = {Anthropic: r"[\w-]+", OpenAI: r".{1,40}", Gemini: r".+"}[target]
    assert all(re.fullmatch(valid, str(call[0])) for call in calls)

    assert "PRIVATE" in str(at_home)
    assert await w.sent(source, history) == at_home


@w.each_vendor
async def test_a_provider_of_another_name_is_another_vendor(vendor):
    history = [ASK, *answered((await w.received(vendor, TURNS[vendor])).message)]
    assert "PRIVATE" not in str(await w.sent(vendor, history, options={"name": "gateway"}))


@w.each_vendor
async def test_a_turn_of_nothing_but_foreign_thinking_is_left_out(vendor):
    turn = s.AssistantMessage(content=[s.ThinkingBlock(text="Hm", signature="s")], origin="other")
    assert await w.sent(vendor, [ASK, turn, ASK]) == await w.sent(vendor, [ASK, ASK])


@pytest.mark.parametrize("vendor", [OpenAI, Gemini])
async def test_only_its_own_provider_can_resume_a_paused_turn(vendor):
    paused = await w.received(Anthropic, w.message(w.text("So far"), stop="pause_turn"))
    assert "own paused turn" in str(await w.refused(vendor, [ASK, paused.message]))


@w.each_vendor
async def test_repeated_ids_are_made_unique_and_stay_put_as_the_conversation_grows(vendor):
    history, ids, sent = [ASK], [], []
    for _ in range(4):
        history += exchange("call:0", "b")
        body = await w.sent(vendor, history)
        turns = body.get("messages") or body["contents"]
        assert turns[: len(sent)] == sent
        _, calls, results = tool_turn(vendor, body)
        assert [call[0] for call in calls] == [result[0] for result in results]
        ids, sent = ids + [call[0] for call in calls], turns
    assert len(set(ids)) == 8


@pytest.mark.parametrize(("vendor", "odd"), [(Anthropic, "functions.x:0"), (OpenAI, "x" * 99)])
async def test_a_compatible_server_gets_its_odd_ids_back_but_the_vendor_never_does(vendor, odd):
    history = [ASK, *exchange(odd, origin=vendor.__name__.lower())]
    assert odd in str(await w.sent(vendor, history))
    assert odd not in str(await w.sent(vendor, history, options={"base_url": None}))


async def test_mistral_gets_ids_of_nine_letters_and_digits():
    history = [ASK, *exchange("toolu_1", "abcDEF123", origin="anthropic")]
    _, calls, _ = tool_turn(OpenAI, await w.sent(OpenAI, history, options={"model": "devstral-2"}))
    assert re.fullmatch(r"[A-Za-z0-9]{9}", calls[0][0])
    assert calls[1][0] == "abcDEF123"


@w.each_vendor
async def test_every_call_gets_a_result_when_one_had_bad_arguments(vendor):
    calls = [w.function("a", "weather", '{"city": Oslo}'), w.function("b", "clean", "{}")]
    client = w.client_for(OpenAI, w.Server(w.completion("Go.", tool_calls=calls)))
    with pytest.raises(s.InvalidToolCallError) as caught:
        await client.complete("Hi", [w.WEATHER, w.CLEAN])
    body = await w.sent(vendor, [ASK, *answered(caught.value.response.message)])
    assert tool_turn(vendor, body)[2] == [("a", "weather"), ("b", "clean")]
