import base64

import pytest

import stackllm as s
from stackllm import Anthropic, Converse
from stackllm.testing import Simulator, call
from tests.providers import wires as w

CLAUDE = "us.anthropic.claude-sonnet-4-6"
NOVA = "us.amazon.nova-pro-v1:0"
LLAMA = "us.meta.llama4-maverick-17b-instruct-v1:0"
ASK = s.UserMessage(content="Hi")
CALLED = [ASK, s.AssistantMessage(tool_calls=[s.ToolCall(id="c", name="weather")])]
RESULT = s.ToolMessage(tool_call_id="c", content="18")
POINT = {"cachePoint": {"type": "default"}}


async def sent(model, messages="Hi", **arguments):
    return await w.sent(Converse, messages, options={"model": model}, **arguments)


async def received(model, *content, stop="end_turn"):
    provider = w.provider_for(Converse, w.Server(w.conversed(*content, stop=stop)), model)
    return await provider(s.Request(provider, "Hi"))


async def test_a_request():
    history = [s.SystemMessage(content="Be brief."), ASK, ASK]
    body = await sent(NOVA, history, tools=[w.WEATHER], tool_choice="required", top_p=0.5)
    spec = {
        "name": "weather",
        "description": w.WEATHER.description,
        "inputSchema": {"json": w.CITY},
    }
    assert body == {
        "system": [{"text": "Be brief."}],
        "messages": [{"role": "user", "content": [{"text": "Hi"}, {"text": "Hi"}]}],
        "inferenceConfig": {"maxTokens": 100, "topP": 0.5},
        "toolConfig": {"tools": [{"toolSpec": spec}], "toolChoice": {"any": {}}},
    }


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        (CLAUDE, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}),
        ("openai.gpt-oss-120b-1:0", {"reasoning_effort": "high"}),
        ("qwen.qwen3-32b-v1:0", {"reasoning_config": "high"}),
    ],
)
async def test_each_family_is_asked_to_reason_in_its_own_terms(model, fields):
    assert (await sent(model, reasoning="high"))["additionalModelRequestFields"] == fields


async def test_an_extra_that_is_not_converses_own_goes_to_the_model():
    body = await sent(CLAUDE, config={"top_k": 5, "serviceTier": {"type": "flex"}})
    assert body["additionalModelRequestFields"] == {"top_k": 5}
    assert body["serviceTier"] == {"type": "flex"}


def test_an_edited_history_asks_claude_to_drop_stale_thinking():
    provider = w.provider_for(Converse, model="us.anthropic.claude-opus-5-6")
    body = provider.encode(s.Request(provider, "Hi").replace(edited=True)).json()
    fields = body["additionalModelRequestFields"]
    assert fields["thinking"]["block_binding"] == {"prefix_mismatch_behavior": "drop_block"}
    assert fields["anthropic_beta"] == ["thinking-binding-controls-2026-08-01"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"seed": 1}, "seed"),
        ({"temperature": 1.5}, "temperature"),
        ({"reasoning": 2000}, "budget_tokens"),
        ({"messages": " "}, "white space"),
        ({"messages": [s.UserMessage(content=[s.ImageBlock.from_url("https://a.b/c")])]}, "URL"),
    ],
)
async def test_what_the_format_lacks_is_refused_by_name(arguments, named):
    assert named in str(await w.refused(Converse, **arguments))


@pytest.mark.parametrize("arguments", [{}, {"tools": [w.WEATHER], "tool_choice": "none"}])
async def test_without_tools_earlier_calls_are_told_as_text(arguments):
    body = await sent(NOVA, [*CALLED, RESULT], **arguments)
    assert "toolConfig" not in body
    assert [[block["text"] for block in turn["content"]] for turn in body["messages"][1:]] == [
        ["[Tool call c: weather {}]"],
        ["[Tool call c returned:]", "18"],
    ]


@pytest.mark.parametrize(("model", "turns"), [(CLAUDE, 3), (LLAMA, 5)])
async def test_text_shares_a_turn_with_results_only_where_it_may(model, turns):
    assert len((await sent(model, [*CALLED, RESULT, ASK], tools=[w.WEATHER]))["messages"]) == turns


async def test_documents_get_valid_distinct_names_and_a_text_beside_them():
    pdf = s.DocumentBlock.from_bytes(b"%PDF-1.7", title="Q3  report.pdf")
    [turn] = (await sent(CLAUDE, [s.UserMessage(content=[pdf, pdf])]))["messages"]
    text, *documents = turn["content"]
    assert text["text"]
    assert [d["document"]["name"] for d in documents] == ["Q3 report pdf", "Q3 report pdf (2)"]


@pytest.mark.parametrize(("model", "points"), [(CLAUDE, [POINT]), (LLAMA, [])])
async def test_a_cache_point_goes_only_to_a_model_that_takes_one(model, points):
    body = await sent(model, [s.UserMessage(content="Hi", cache=True)], prompt_cache=True)
    assert body["messages"][0]["content"] == [{"text": "Hi"}, *points]


async def test_claudes_thinking_continues_through_messages_and_back_but_not_on_nova():
    redacted = {"reasoningContent": {"redactedContent": base64.b64encode(b"HIDDEN").decode()}}
    content = [w.reasoning_block("Hm.", "SIGNED"), redacted, {"text": "Yes."}]
    turn = (await received(CLAUDE, *content)).message
    claude = {"model": "claude-opus-4-6"}
    as_messages = (await w.sent(Anthropic, [ASK, turn, ASK], options=claude))["messages"][1][
        "content"
    ]
    hidden = {"type": "redacted_thinking", "data": "HIDDEN"}
    assert as_messages == [w.thinking("Hm.", "SIGNED"), hidden, w.text("Yes.")]

    client = w.client_for(Anthropic, w.Server(w.message(*as_messages)), **claude)
    turn = (await client.complete("Hi")).message
    assert (await sent(CLAUDE, [ASK, turn, ASK]))["messages"][1]["content"] == content
    assert (await sent(NOVA, [ASK, turn, ASK]))["messages"][1]["content"] == content[2:]


async def test_a_tool_that_nova_ran_is_no_call_and_goes_back():
    used = {"toolUse": {"toolUseId": "s", "name": "code", "input": {}, "type": "server_tool_use"}}
    content = [used, {"toolResult": {"toolUseId": "s", "content": [{"json": {}}]}}, {"text": "7"}]
    response = await received(NOVA, *content)
    assert (response.finish_reason, response.tool_calls) == ("stop", ())
    assert (await sent(NOVA, [ASK, response.message, ASK]))["messages"][1]["content"] == content


async def test_a_botched_call_is_a_problem_and_a_cut_one_has_no_arguments():
    call = {"toolUse": {"toolUseId": "c", "name": "clean", "input": {}}}
    botched = await received(NOVA, call, stop="malformed_tool_use")
    assert (botched.finish_reason, botched.tool_calls) == ("error", ())
    assert "malformed" in botched.problem
    assert w.arguments_of(await received(NOVA, call, stop="max_tokens")) == [None]


async def test_input_tokens_include_the_cache():
    usage = {"inputTokens": 1, "cacheReadInputTokens": 20, "cacheWriteInputTokens": 300}
    usage["cacheDetails"] = [{"ttl": "1h", "inputTokens": 200}, {"ttl": "5m", "inputTokens": 100}]
    tokens = (await w.received(Converse, w.conversed() | {"usage": usage})).tokens
    assert (tokens.input, tokens.cache_read, tokens.cache_write_1h) == (321, 20, 200)


@pytest.mark.parametrize(("model", "kept"), [("moonshot.kimi-k2-thinking", True), (CLAUDE, False)])
async def test_an_id_with_punctuation_is_replaced_only_for_claude(model, kept):
    call = s.ToolCall(id="functions.weather:0", name="weather")
    turn = s.AssistantMessage(tool_calls=[call], origin="other")
    body = await sent(model, [ASK, turn, RESULT.replace(tool_call_id=call.id)], tools=[w.WEATHER])
    assert (body["messages"][1]["content"][0]["toolUse"]["toolUseId"] == call.id) == kept


def simulated(model, *script):
    simulator, host = Simulator(*script), s.Bedrock(region="us-east-1")
    return s.Client(Converse(model, host=host, api_key=w.KEY, transport=simulator)), simulator


@pytest.mark.parametrize(("model", "on_the_wire"), [(CLAUDE, "_top"), (NOVA, "$top")])
async def test_only_claude_sees_aliases_for_parameter_names(model, on_the_wire):
    tools = [s.Tool(name="find", parameters={"properties": {"$top": {}}, "required": ["$top"]})]
    client, simulator = simulated(model, call("find", **{on_the_wire: 3}), "Found.")
    response = await client.complete([ASK], tools)
    [made] = response.tool_calls
    assert made.arguments == {"$top": 3}
    await client.complete([ASK, response.message, RESULT.replace(tool_call_id=made.id)], tools)
    assert simulator.calls[1].messages[1].tool_calls[0].arguments == {on_the_wire: 3}


async def test_claude_gets_a_failed_results_image_after_the_result():
    image = s.ImageBlock.from_bytes(b"\x89PNG\r\n\x1a\n0000")
    history = [*CALLED, RESULT.replace(content=[image], is_error=True)]
    client, _ = simulated(CLAUDE, "I see.")
    assert (await client.complete(history, [w.WEATHER])).text == "I see."
    last = (await sent(CLAUDE, history, tools=[w.WEATHER]))["messages"][-1]["content"]
    assert [next(iter(block)) for block in last] == ["toolResult", "text", "image"]


async def test_a_strict_tools_objects_are_closed():
    body = await sent(CLAUDE, tools=[w.WEATHER.replace(extras={"strict": True})])
    schema = body["toolConfig"]["tools"][0]["toolSpec"]["inputSchema"]["json"]
    assert schema == w.CITY | {"additionalProperties": False}


async def test_a_resumed_turn_loses_its_trailing_white_space():
    turn = (await received(CLAUDE, {"text": "So, "}, stop="max_tokens")).message
    body = await sent(CLAUDE, [ASK, turn.replace(cache=True)])
    assert body["messages"][-1]["content"] == [{"text": "So,"}, POINT]


async def test_what_claude_refuses_is_refused_before_sending():
    with pytest.raises(s.InvalidRequestError, match="only white space"):
        await sent(CLAUDE, stop_sequences=["\n"])
    with pytest.raises(s.InvalidRequestError, match="'1h' cache hint comes after"):
        await sent(CLAUDE, [ASK.replace(cache="1h")], tools=[w.WEATHER.replace(cache=True)])
