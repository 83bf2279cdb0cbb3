import pytest

from stackllm import (
    AssistantMessage,
    DocumentBlock,
    ImageBlock,
    InvalidRequestError,
    OpenAI,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UnsupportedContentBlockError,
    UserMessage,
)
from tests.providers import wires as w

ASK = UserMessage(content="Hi")
CALLS = AssistantMessage(tool_calls=[ToolCall(id="a", name="weather", arguments={"city": "Ås"})])
RESULT = ToolMessage(tool_call_id="a", content="3")
PNG = ImageBlock.from_bytes(b"abc", "image/png")


async def test_a_tool_conversation():
    history = [SystemMessage(content="Rules"), ASK, CALLS, RESULT]
    choice = {"type": "tool", "name": "weather"}
    described = {"name": "weather", "description": w.WEATHER.description, "parameters": w.CITY}
    assert await w.sent(OpenAI, history, tools=[w.WEATHER], tool_choice=choice) == {
        "model": "m",
        "messages": [
            {"role": "system", "content": "Rules"},
            {"role": "user", "content": "Hi"},
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [w.function("a", "weather", '{"city":"Ås"}')],
            },
            {"role": "tool", "content": "3", "tool_call_id": "a"},
        ],
        "tools": [{"type": "function", "function": described}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "max_tokens": 100,
    }


@pytest.mark.parametrize("choice", ["auto", "required", "none"])
async def test_tool_choices_keep_their_names(choice):
    assert (await w.sent(OpenAI, tools=[w.WEATHER], tool_choice=choice))["tool_choice"] == choice


async def test_only_what_was_set_is_sent():
    assert list(await w.sent(OpenAI, options={"config": None})) == ["model", "messages"]
    config = {
        "temperature": 0,
        "seed": 0,
        "top_p": 1,
        "frequency_penalty": 0,
        "presence_penalty": 1,
    }
    body = await w.sent(OpenAI, config=config, stop_sequences=["X"], reasoning="none")
    assert body.items() >= (config | {"stop": ["X"], "reasoning_effort": "none"}).items()


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"base_url": None}, "max_completion_tokens"),
        ({"base_url": "https://eu.api.openai.com/v1"}, "max_completion_tokens"),
        ({"base_url": "https://acme.openai.azure.com/openai/v1"}, "max_completion_tokens"),
        ({"base_url": "https://api.openai.com.example/v1"}, "max_tokens"),
        ({"max_tokens_field": "max_completion_tokens"}, "max_completion_tokens"),
        ({"base_url": None, "max_tokens_field": "max_tokens"}, "max_tokens"),
    ],
)
async def test_the_name_of_max_tokens_follows_the_host(options, field):
    assert list(await w.sent(OpenAI, options=options)) == ["model", "messages", field]


@pytest.mark.parametrize("option", ["max_tokens_field", "send_reasoning"])
def test_a_mistyped_option_is_refused(option):
    with pytest.raises(InvalidRequestError, match=option):
        OpenAI("m", **{option: "content"})


async def test_a_lone_stop_string_merges():
    body = await w.sent(OpenAI, config={"stop": "Y"}, stop_sequences=["X"])
    assert body["stop"] == ["X", "Y"]


async def test_a_stream_asks_for_usage():
    body = await w.sent(OpenAI, on_event=[].append)
    assert (body["stream"], body["stream_options"]) == (True, {"include_usage": True})


async def test_images_and_documents():
    content = [
        PNG,
        ImageBlock.from_url("https://example.com/a.png", detail="low"),
        DocumentBlock.from_bytes(b"%PDF-1", title="Report"),
        DocumentBlock.from_text("Body", title="Notes"),
    ]
    pdf = {"filename": "Report.pdf", "file_data": "data:application/pdf;base64,JVBERi0x"}
    assert (await w.sent(OpenAI, [UserMessage(content=content)]))["messages"][0]["content"] == [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,YWJj"}},
        {"type": "image_url", "image_url": {"url": "https://example.com/a.png", "detail": "low"}},
        {"type": "file", "file": pdf},
        {"type": "text", "text": "Notes\n\nBody"},
    ]


async def test_a_result_is_text_and_says_when_it_failed():
    result = RESULT.replace(content=["No such", "city."], is_error=True)
    body = await w.sent(OpenAI, [ASK, CALLS, result])
    assert body["messages"][2]["content"] == "Error: No such\n\ncity."


async def test_a_system_message_never_parts_a_call_from_its_result():
    body = await w.sent(
        OpenAI, [ASK, CALLS, SystemMessage(content="Hurry."), RESULT], options={"base_url": None}
    )
    assert [turn["role"] for turn in body["messages"]] == ["user", "assistant", "tool", "system"]


@pytest.mark.parametrize(
    ("history", "words"),
    [
        ([UserMessage(content=[DocumentBlock.from_url("https://example.com")])], "document by URL"),
        ([UserMessage(content=[DocumentBlock.from_text("x", citations=True)])], "citations"),
    ],
)
async def test_content_that_the_format_lacks_is_refused_by_name(history, words):
    error = await w.refused(OpenAI, history)
    assert isinstance(error, UnsupportedContentBlockError)
    assert words in str(error)


async def test_a_reasoning_budget_and_counting_are_refused_by_name():
    assert "budget_tokens" in str(await w.refused(OpenAI, reasoning=1024))
    with pytest.raises(InvalidRequestError, match="no count_tokens"):
        await w.provider_for(OpenAI).count_tokens("Hi")


@pytest.mark.parametrize(
    ("setting", "fields"),
    [
        (False, set()),
        (True, {"reasoning_content", "reasoning_details"}),
        ("reasoning", {"reasoning", "reasoning_details"}),
    ],
)
async def test_reasoning_goes_back_only_when_asked(setting, fields):
    details = [{"type": "reasoning.encrypted", "data": "blob"}]
    reply = w.completion("4", reasoning="2+2", reasoning_details=details, annotations=[{"a": 1}])
    history = [ASK, (await w.received(OpenAI, reply)).message, ASK]
    body = await w.sent(OpenAI, history, options={"send_reasoning": setting})
    assert body["messages"][1].keys() == {"role", "content", *fields}


async def test_a_signature_on_a_call_returns_to_the_server_that_gave_it():
    call = w.function("a", "clean", "{}", extra_content={"google": {"thought_signature": "sig"}})
    turn = (await w.received(OpenAI, w.completion(None, tool_calls=[call]))).message
    assert (await w.sent(OpenAI, [ASK, turn, RESULT]))["messages"][1]["tool_calls"] == [call]
    assert "sig" not in str(await w.sent(OpenAI, [ASK, turn, RESULT], options={"name": "other"}))


@pytest.mark.parametrize(
    ("changes", "strict"),
    [
        ({}, True),
        ({"additionalProperties": True}, False),
        ({"required": []}, False),
        ({"not": {"required": ["x"]}}, False),
        ({"properties": {"city": {"allOf": [{"type": "string"}]}}}, False),
        ({"properties": {"city": {"type": "string", "pattern": "^(?!x)"}}}, False),
        ({"properties": {"city": {"type": "object"}}}, False),
        ({"properties": {"city": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}}, True),
    ],
)
async def test_a_schema_goes_verbatim_and_is_strict_only_if_it_may_be(changes, strict):
    schema = w.CITY | {"title": "A city!", "additionalProperties": False} | changes
    assert (await w.sent(OpenAI, response_schema=schema))["response_format"] == {
        "type": "json_schema",
        "json_schema": {"name": "A_city_", "schema": schema, "strict": strict},
    }


async def test_a_schema_past_the_nesting_limit_is_not_strict():
    schema = {"type": "string"}
    for _ in range(12):
        schema = w.CITY | {"properties": {"city": schema}, "additionalProperties": False}
    body = await w.sent(OpenAI, response_schema=schema)
    assert body["response_format"]["json_schema"]["strict"] is False


async def test_without_native_output_the_schema_is_a_system_directive():
    options = {"capabilities": {"native_structured_output": False}}
    body = await w.sent(OpenAI, response_schema=w.CITY, options=options)
    assert "response_format" not in body
    assert body["messages"][0]["role"] == "system"
    assert '"required":["city"]' in body["messages"][0]["content"]
