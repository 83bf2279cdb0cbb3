import pytest

import stackllm as s
from stackllm import OpenAIResponses
from tests.providers import wires as w

ASK = s.UserMessage(content="Hi")
HOSTED = {"base_url": "https://api.openai.com/v1"}
THOUGHT = w.reasoning_item("rs_1", "SEALED", "One.", "Two.")


async def sent_back(*items):
    turn = (await w.received(OpenAIResponses, w.responded(*items))).message
    results = [s.ToolMessage(tool_call_id=call.id, content="done") for call in turn.tool_calls]
    history = s.load_messages(s.dump_messages([ASK, turn, *results, ASK]))
    return (await w.sent(OpenAIResponses, history))["input"][1 : -1 - len(results)]


async def test_a_request_is_stateless_and_its_tools_are_not_made_strict():
    history = [s.SystemMessage(content="Be brief."), ASK]
    body = await w.sent(OpenAIResponses, history, tools=[w.WEATHER], reasoning="high")
    tool = {"name": "weather", "description": w.WEATHER.description, "parameters": w.CITY}
    assert body == {
        "model": "m",
        "instructions": "Be brief.",
        "input": [{"type": "message", "role": "user", "content": "Hi"}],
        "tools": [{"type": "function", **tool, "strict": False}],
        "max_output_tokens": 100,
        "reasoning": {"effort": "high", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
    }


async def test_extras_add_to_include_and_override_the_defaults():
    extras = {
        "include": ["file_search_call.results"],
        "reasoning": {"summary": None},
        "store": True,
    }
    body = await w.sent(OpenAIResponses, reasoning="low", config={"extras": extras})
    assert body["include"] == ["reasoning.encrypted_content", "file_search_call.results"]
    assert (body["reasoning"], body["store"]) == ({"effort": "low", "summary": None}, True)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"seed": 1}, "seed"),
        ({"stop_sequences": ["x"]}, "stop_sequences"),
        ({"reasoning": 2000}, "budget_tokens"),
        ({"max_tokens": 5, "options": HOSTED}, "16"),
    ],
)
async def test_what_the_format_lacks_is_refused_by_name(arguments, named):
    assert named in str(await w.refused(OpenAIResponses, **arguments))


async def test_a_late_system_message_stays_in_place_only_on_openai():
    history = [s.SystemMessage(content="A"), ASK, s.SystemMessage(content="B"), ASK]
    hosted = await w.sent(OpenAIResponses, history, options=HOSTED)
    assert (hosted["instructions"], hosted["input"][1]["role"]) == ("A", "system")
    assert (await w.sent(OpenAIResponses, history))["instructions"] == "A\n\nB"


async def test_a_foreign_turn_puts_its_text_first_and_a_result_keeps_its_media():
    turn = s.AssistantMessage(content=[s.ToolCall(id="c", name="f"), "Wait."], origin="other")
    image = s.ImageBlock.from_url("https://example.com/a.png")
    result = s.ToolMessage(tool_call_id="c", content=[image], is_error=True)
    _, text, call, output = (await w.sent(OpenAIResponses, [ASK, turn, result]))["input"]
    assert (text["content"], call["call_id"]) == ("Wait.", "c")
    assert [part["type"] for part in output["output"]] == ["input_text", "input_image"]


async def test_an_opaque_item_in_a_user_message_is_sent_as_an_item():
    approval = {"type": "mcp_approval_response", "approval_request_id": "a", "approve": True}
    body = await w.sent(OpenAIResponses, [s.UserMessage(content=[s.OpaqueBlock(data=approval)])])
    assert body["input"] == [approval]


async def test_items_go_back_whole_and_in_order():
    items = [
        THOUGHT,
        w.message_item("msg_1", "Looking.", phase="commentary"),
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {}},
        w.message_item("msg_2", "Found", " it.", phase="final_answer"),
    ]
    call = w.call_item("c", "weather", "{}", namespace="tools")
    *others, sent_call = await sent_back(*items, call)
    assert others == items
    assert sent_call | {"status": "completed"} == call


async def test_reasoning_that_the_service_would_refuse_is_dropped():
    assert await sent_back(THOUGHT) == []
    bare = w.reasoning_item("rs_1", None)
    [message] = await sent_back(bare, w.message_item("msg_1", "Yes."))
    assert message == {"type": "message", "role": "assistant", "content": "Yes."}


async def test_a_lone_message_reads_as_a_string():
    response = await w.received(OpenAIResponses, w.says(OpenAIResponses, "Yes."))
    assert (response.message.content, response.tokens) == ("Yes.", s.Tokens(10, 5))


async def test_only_the_unfinished_call_of_an_incomplete_reply_is_cut_off():
    calls = w.call_item("a", "f", "{}"), w.call_item("b", "f", "{}", status="incomplete")
    ended = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    response = await w.received(OpenAIResponses, w.responded(*calls, **ended))
    assert (response.finish_reason, w.arguments_of(response)) == ("length", [{}, None])


async def test_a_server_that_calls_a_cut_reply_completed_is_not_believed():
    body = w.responded(w.call_item("a", "f", '{"city":'), usage={"output_tokens": 100})
    del body["incomplete_details"]
    response = await w.received(OpenAIResponses, body)
    assert (response.finish_reason, w.arguments_of(response)) == ("length", [None])


async def test_a_stream_keeps_the_ciphertext_of_the_done_item():
    done = {"type": "response.output_item.done", "output_index": 0, "item": THOUGHT}
    final = w.responded(THOUGHT | {"encrypted_content": "OTHER"}, w.message_item("m", "Yes."))
    end = {"type": "response.completed", "response": final}
    response, events = await w.streamed(OpenAIResponses, w.sse(done, {"type": "keepalive"}, end))
    assert response.message.blocks[0].signature == "SEALED"
    assert [event.text for event in events] == ["One.\n\nTwo.", "Yes."]


@pytest.mark.parametrize(
    "event",
    [
        {"type": "error", "code": "rate_limit_exceeded", "message": "Slow."},
        {"type": "error", "error": {"code": "rate_limit_exceeded", "message": "Slow."}},
        {
            "type": "response.failed",
            "response": {"error": {"code": "rate_limit_exceeded", "message": "Slow."}},
        },
    ],
)
async def test_an_error_in_a_stream_is_classed_by_its_code_and_keeps_the_text(event):
    delta = {"type": "response.output_text.delta", "output_index": 0, "delta": "So"}
    error = await w.failure(OpenAIResponses, w.sse(delta, event), stream=True)
    assert isinstance(error, s.RateLimitError)
    assert "Slow." in str(error)
    assert error.response.text == "So"


async def test_a_strict_tools_objects_are_closed():
    body = await w.sent(OpenAIResponses, tools=[w.WEATHER.replace(extras={"strict": True})])
    assert body["tools"][0]["parameters"] == w.CITY | {"additionalProperties": False}


async def test_a_compatible_server_gets_no_tool_choice_without_tools():
    assert "tool_choice" not in await w.sent(OpenAIResponses, tool_choice="auto")


async def test_items_from_the_sdk_go_back_with_the_ids_that_their_reasoning_needs():
    made = w.call_item("c", "weather", "{}", namespace="tools")
    part = {"type": "output_text", "text": "So.", "annotations": []}
    said = {"type": "message", "id": "msg_1", "role": "assistant", "phase": "commentary"}
    said |= {"status": "completed", "content": [part]}
    result = {"type": "function_call_output", "call_id": "c", "output": "18"}
    history = [ASK, THOUGHT, said, made, result]
    del made["status"]
    assert (await w.sent(OpenAIResponses, history))["input"][1:] == history[1:]
    use = {"type": "tool_use", "id": "c", "name": "weather", "input": {}}
    turn = (await w.sent(s.Anthropic, history))["messages"][1]
    assert turn["content"] == [{"type": "text", "text": "So."}, use]

    history[1] = w.reasoning_item("rs_1", None)  # it was stored, and has only its id
    items = (await w.sent(OpenAIResponses, history))["input"][1:]
    assert [item["type"] for item in items] == ["message", "function_call", "function_call_output"]
    assert not any("id" in item for item in items)


async def test_the_callers_answer_to_a_built_in_tool_may_end_a_history():
    asked = {"type": "mcp_approval_request", "id": "m1", "name": "x", "arguments": "{}"}
    answer = {"type": "mcp_approval_response", "approval_request_id": "m1", "approve": True}
    assert (await w.sent(OpenAIResponses, [ASK, asked, answer]))["input"][1:] == [asked, answer]
