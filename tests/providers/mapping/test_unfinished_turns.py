"""Every reply can be appended and sent again. The strict simulator judges the second request."""

import random

import pytest

import stackllm as s
from stackllm import Anthropic, Converse, Gemini, OpenAI, OpenAIResponses
from stackllm.middleware import ToolLoop, default_layers
from stackllm.testing import Simulator, forever
from tests.amounts import amount
from tests.providers import wires as w

MODELS = {
    Anthropic: "claude-opus-5-6",
    Converse: "global.anthropic.claude-sonnet-5",
    OpenAI: "gpt-6-sol",
    OpenAIResponses: "gpt-6-sol",
    Gemini: "gemini-3.8-flash",
}
ASK = s.UserMessage(content="What is the weather?")
CITY = {"city": "Oslo"}


def parts(random, makers, endings):
    """Up to three whole parts, and perhaps one of those that only end a reply."""
    chosen = [random.choice(makers)(str(n)) for n in range(random.randrange(4))]
    return [part for each in (*chosen, random.choice([[], *endings])) for part in each]


def messages_reply(random):
    def search(id):
        return w.tool_use(f"srv{id}", "web_search", {}, type="server_tool_use")

    def failed(id):
        error = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
        return {"type": "web_search_tool_result", "tool_use_id": f"srv{id}", "content": error}

    makers = [
        lambda n: [w.text(random.choice(["", " \n", "So. "]))],
        lambda n: [w.thinking("Hm.", random.choice(["signed", ""]))],
        lambda n: [{"type": "redacted_thinking", "data": "sealed"}],
        lambda n: [w.tool_use(f"call{n}", "weather", CITY)],
        lambda n: [search(n), failed(n)],
    ]
    content = parts(random, makers, [[search("x")], [w.tool_use("cut", "weather", '{"ci')]])
    stops = ["end_turn", "max_tokens", "pause_turn", "refusal", "unheard_of"]
    return w.message(*content, stop=random.choice(stops))


def converse_reply(random):
    def call(id, input):
        return {"toolUse": {"toolUseId": id, "name": "weather", "input": input}}

    makers = [
        lambda n: [{"text": random.choice(["", " \n", "So. "])}],
        lambda n: [w.reasoning_block("Hm.", random.choice(["signed", ""]))],
        lambda n: [{"reasoningContent": {"redactedContent": "c2VhbGVk"}}],
        lambda n: [call(f"call{n}", CITY)],
    ]
    stops = ["end_turn", "max_tokens", "guardrail_intervened", "malformed_tool_use"]
    return w.conversed(*parts(random, makers, [[call("cut", '{"ci')]]), stop=random.choice(stops))


def chat_reply(random):
    makers = [lambda n: [w.function(f"call{n}", "weather", '{"city":"Oslo"}')]]
    calls = parts(random, makers, [[w.function("cut", "weather", '{"ci')]])
    fields = random.choice([{}, {"reasoning_content": "Hm."}, {"refusal": "No."}])
    finish = random.choice(["stop", "length", "content_filter", "error"])
    return w.completion(random.choice([None, "", " ", "So."]), finish, tool_calls=calls, **fields)


def responses_reply(random):
    makers = [
        lambda n: [w.message_item(f"msg_{n}", random.choice(["", "So."]))],
        lambda n: [w.reasoning_item(f"rs_{n}", random.choice(["sealed", None]), "Hm.")],
        lambda n: [w.call_item(f"call{n}", "weather", '{"city":"Oslo"}')],
        lambda n: [{"type": "web_search_call", "id": f"ws_{n}", "status": "failed"}],
        lambda n: [{"type": "image_generation_call", "id": f"ig_{n}", "status": "failed"}],
    ]
    items = parts(random, makers, [[w.call_item("cut", "weather", '{"ci', status="incomplete")]])
    cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    return w.responded(*items, **random.choice([{}, cut]))


def gemini_reply(random):
    makers = [
        lambda n: [{"text": random.choice(["", " ", "So."])}],
        lambda n: [{"text": "Hm.", "thought": True, "thoughtSignature": "c2lnbmVk"}],
        lambda n: [w.function_call("weather", CITY, random.choice(["c2lnbmVk", None]))],
        lambda n: [{"codeExecutionResult": {"outcome": "OUTCOME_FAILED"}}],
    ]
    content = parts(random, makers, [[w.function_call("weather", willContinue=True)]])
    finish = random.choice(["STOP", "MAX_TOKENS", "SAFETY", "MALFORMED_FUNCTION_CALL"])
    paused = {"finish": "CONTINUATION", "continuationToken": "dG9rZW4="}
    return w.generated(*content, **random.choice([{"finish": finish}] * 4 + [paused]))


REPLIES = {
    Anthropic: messages_reply,
    Converse: converse_reply,
    OpenAI: chat_reply,
    OpenAIResponses: responses_reply,
    Gemini: gemini_reply,
}


def on(vendor, transport, layers=()):
    address = {} if vendor is Converse else {"base_url": None}
    return w.client_for(vendor, transport, layers=layers, model=MODELS[vendor], **address)


@w.each_format
async def test_any_reply_can_be_sent_again_to_its_own_model_and_to_any_other(vendor):
    for seed in range(amount(in_ci=120, otherwise=20)):
        draw = random.Random(seed)
        reply = REPLIES[vendor](draw)
        first = await on(vendor, w.Server(reply)).complete([ASK], tools=[w.WEATHER])
        history = [ASK, *first.new_messages]
        is_finished = first.finish_reason in ("stop", "tool_calls")
        runnable = [c for c in first.tool_calls if c.arguments is not None and not c.problem]
        assert is_finished or not runnable, f"seed {seed}"
        if is_finished or draw.random() < 0.5:  # the calls of an unfinished turn need no results
            history += [s.ToolMessage(tool_call_id=c.id, content="Dry.") for c in first.tool_calls]
        history.append(s.UserMessage(content="Go on."))
        stored = s.load_messages(s.dump_messages(history))
        for target in (vendor, draw.choice(w.FORMATS)):
            simulator = Simulator("Fine.")
            try:
                await on(target, simulator).complete(stored, tools=[w.WEATHER])
            except s.StackLLMError as error:
                pytest.fail(f"seed {seed}: {error}\n{reply}")
            assert simulator.calls[0].messages[-1].text.endswith("Go on.")


@pytest.mark.parametrize("finish", ["MAX_TOKENS", "SAFETY", "OTHER"])
async def test_a_whole_call_of_an_unfinished_turn_goes_back_only_with_a_result(finish):
    server = w.Server(w.generated({"text": "So."}, w.function_call("weather", CITY), finish=finish))
    client = on(Gemini, server)
    turn = (await client.complete([ASK], tools=[w.WEATHER])).message
    (call,) = turn.tool_calls
    assert call.arguments == CITY
    # Stored conversations hold these words.
    assert call.problem == "the reply that made it was cut off or blocked, so make the call again"
    await client.complete([ASK, turn, ASK])
    assert server.body["contents"][1]["parts"] == [{"text": "So."}]
    await client.complete([ASK, turn, s.ToolMessage(tool_call_id=call.id, content="Dry.")])
    assert server.body["contents"][1]["parts"][1]["functionCall"]["args"] == CITY


async def test_a_call_before_geminis_pause_can_run_once_the_turn_has_ended():
    paused = {"finish": "CONTINUATION", "continuationToken": "t1"}
    replies = w.generated(w.function_call("weather", CITY), **paused), w.generated({"text": "So."})
    client = on(Gemini, w.Server(*replies))
    first = await client.complete([ASK], tools=[w.WEATHER])
    assert first.tool_calls[0].problem
    second = await client.complete([ASK, first.message], tools=[w.WEATHER])
    assert (second.finish_reason, second.tool_calls[0].problem) == ("tool_calls", None)


@w.each_format
async def test_audio_that_a_model_cant_look_up_goes_as_its_transcript_or_is_refused(vendor):
    def history(**audio):
        return [ASK, {"role": "assistant", "audio": {"id": "audio_1", **audio}}, ASK]

    simulator = Simulator("Fine.")
    with pytest.raises(s.UnsupportedContentBlockError, match=r"messages\[1\] has only the id"):
        await on(vendor, simulator).complete(history(expires_at=1))
    await on(vendor, simulator).complete(history(expires_at=1, transcript="Dry."))
    assert [call.messages[1].text for call in simulator.calls] == ["Dry."]


async def test_an_audio_id_goes_only_to_the_service_that_holds_the_audio():
    history = [ASK, {"role": "assistant", "audio": {"id": "audio_1"}}, ASK]
    with pytest.raises(s.UnsupportedContentBlockError, match="transcript"):
        await on(Gemini, Simulator()).complete(history)
    server = w.Server(w.says(OpenAI, "Fine."))
    await w.client_for(OpenAI, server, model="gpt-audio", base_url=None).complete(history)
    assert server.body["messages"][1]["audio"] == {"id": "audio_1"}


async def test_a_paused_search_goes_back_to_be_resumed_but_not_before_a_user_message():
    search = w.tool_use("srv1", "web_search", {}, type="server_tool_use")
    server = w.Server(w.message(w.text("Looking."), search, stop="pause_turn"))
    client = on(Anthropic, server)
    turn = (await client.complete([ASK])).message
    await client.complete([ASK, turn])
    assert server.body["messages"][1]["content"] == [w.text("Looking."), search]
    await client.complete([ASK, turn, ASK])
    assert server.body["messages"][1]["content"] in ("Looking.", [w.text("Looking.")])


@pytest.mark.parametrize("failed", ["web_search_call", "image_generation_call"])
async def test_a_built_in_call_that_came_to_nothing_is_left_out_with_its_reasoning(failed):
    item = {"type": failed, "id": "x", "status": "failed"}
    server = w.Server(
        w.responded(w.reasoning_item("rs", "sealed"), item, w.message_item("m", "No."))
    )
    client = on(OpenAIResponses, server)
    await client.complete([ASK, (await client.complete([ASK])).message, ASK])
    assert server.body["input"][1:-1] == [
        {"type": "message", "role": "assistant", "content": "No."}
    ]


@pytest.mark.parametrize("streaming", [False, True])
async def test_gemini_is_continued_by_its_token_and_the_answer_is_whole(streaming):
    def piece(words, token=None):
        more = {"finish": "CONTINUATION", "continuationToken": token} if token else {}
        body = w.generated({"text": words}, **more)
        return w.sse(body) if streaming else body

    server = w.Server(piece("One, ", "t1"), piece("two, ", "t2"), piece("three."))
    client = on(Gemini, server, default_layers().add(ToolLoop([])))
    response = await client.complete([ASK], on_event=(lambda event: None) if streaming else None)
    assert (response.text, response.finish_reason) == ("One, two, three.", "stop")
    assert (server.body["continuationToken"], len(server.body["contents"])) == ("t2", 1)
    for vendor in (Gemini, Anthropic):
        simulator = Simulator(forever("Fine."))
        await on(vendor, simulator).complete([ASK, *response.new_messages, ASK])
        assert [m.text for m in simulator.calls[0].messages[1:-1]] == ["One, two, three."]
