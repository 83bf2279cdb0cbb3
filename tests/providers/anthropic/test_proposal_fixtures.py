"""The eleven conformance fixtures of proposal 0037, written from its text."""

import pytest

from stackllm import (
    Anthropic,
    AssistantMessage,
    ImageBlock,
    InvalidRequestError,
    OpenAI,
    RedactedThinkingBlock,
    SystemMessage,
    TextBlock,
    ThinkingBlock,
    ToolCall,
    ToolMessage,
    UserMessage,
    messages_from_anthropic,
)
from tests.providers import wires as w


async def test_033_anthropic_basic_message_round_trip():
    reply = w.message(w.text("Hello."))
    server = w.Server(reply)
    response = await w.client_for(Anthropic, server).complete(
        [SystemMessage(content="Be brief."), SystemMessage(content="Be kind."), user("Hi")]
    )
    assert (server.requests[0].method, server.requests[0].url.path) == ("POST", "/v1/messages")
    assert server.body == {
        "model": "m",
        "system": "Be brief.\n\nBe kind.",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 100,
    }
    assert (response.message.content, response.finish_reason) == ("Hello.", "stop")
    assert response.usage.to_dict() == {
        "prompt_tokens": 10,
        "completion_tokens": 5,
        "total_tokens": 15,
    }
    assert response.raw == reply


async def test_034_anthropic_tool_call_flow():
    turn = [
        w.text("Checking."),
        w.tool_use("toolu_1", "weather", {"city": "Oslo"}),
        w.tool_use("toolu_2", "weather", {"city": "Rome"}),
    ]
    server = w.Server(w.message(*turn, stop="tool_use"), w.message(w.text("Rome is warmer.")))
    client = w.client_for(Anthropic, server)

    first = await client.complete("Which is warmer?", [w.WEATHER])
    assert server.body["tools"] == [
        {"name": "weather", "description": "The weather in a city.", "input_schema": w.CITY}
    ]
    assert first.finish_reason == "tool_calls"
    assert first.tool_calls == first.message.content[1:]
    assert first.tool_calls[0] == ToolCall(id="toolu_1", name="weather", arguments={"city": "Oslo"})

    history = [
        user("Which is warmer?"),
        first.message,
        ToolMessage(tool_call_id="toolu_1", content="3"),
        ToolMessage(tool_call_id="toolu_2", content="19"),
    ]
    second = await client.complete(history, [w.WEATHER])
    results = [
        {"type": "tool_result", "tool_use_id": "toolu_1", "content": "3"},
        {"type": "tool_result", "tool_use_id": "toolu_2", "content": "19"},
    ]
    assert server.body["messages"][1:] == [
        {"role": "assistant", "content": turn},
        {"role": "user", "content": results},
    ]
    assert messages_from_anthropic(server.body["messages"]) == history
    assert (second.text, second.finish_reason) == ("Rome is warmer.", "stop")


async def test_035_anthropic_image_content_blocks():
    by_url = ImageBlock.from_url("https://example.com/a.png", detail="high")
    inline = ImageBlock.from_bytes(b"abc", "image/png", detail="low")
    body = await w.sent(Anthropic, [user([by_url, "Compare.", inline])])
    assert body["messages"][0]["content"] == [
        {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}},
        {"type": "text", "text": "Compare."},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "YWJj"}},
    ]


@pytest.mark.parametrize(
    ("choice", "wire"),
    [
        (None, "absent"),
        ("auto", {"type": "auto"}),
        ("required", {"type": "any"}),
        ("none", {"type": "none"}),
        ({"type": "tool", "name": "weather"}, {"type": "tool", "name": "weather"}),
    ],
)
async def test_036_anthropic_tool_choice_modes(choice, wire):
    body = await w.sent(Anthropic, tools=[w.WEATHER], tool_choice=choice)
    assert body.get("tool_choice", "absent") == wire


async def test_037_anthropic_runtime_config_mapping():
    config = {"temperature": 0, "top_p": 0.9, "seed": 0, "stop_sequences": ["X"], "max_tokens": 7}
    body = await w.sent(Anthropic, config=config)
    assert body == {"model": "m", "messages": [{"role": "user", "content": "Hi"}], **config}
    for penalty in ("frequency_penalty", "presence_penalty"):
        error = await w.refused(Anthropic, config={penalty: 0.0})
        assert error.category == "provider_invalid_request"
        assert penalty in str(error)


async def test_038_anthropic_max_tokens_required():
    error = await w.refused(Anthropic, options={"config": None})
    assert isinstance(error, InvalidRequestError)
    assert "max_tokens is required" in str(error)
    assert (await w.sent(Anthropic, options={"config": None}, max_tokens=1))["max_tokens"] == 1


@pytest.mark.parametrize(
    ("code", "kind", "words", "category"),
    [
        (401, "authentication_error", "invalid x-api-key", "authentication"),
        (402, "billing_error", "Payment failed.", "authentication"),
        (403, "permission_error", "Not allowed.", "authentication"),
        (404, "not_found_error", "model: claude-nine", "invalid_model"),
        (413, "request_too_large", "Too large.", "invalid_request"),
        (429, "rate_limit_error", "Slow down.", "rate_limit"),
        (500, "api_error", "Oops.", "unavailable"),
        (502, "api_error", "Bad gateway.", "unavailable"),
        (504, "timeout_error", "Timed out.", "unavailable"),
        (529, "overloaded_error", "Overloaded", "unavailable"),
        (400, "invalid_request_error", "Could not process image", "unsupported_content_block"),
        (400, "invalid_request_error", "max_tokens: too large", "invalid_request"),
    ],
)
async def test_039_anthropic_error_mapping(code, kind, words, category):
    body = w.anthropic_error(kind, words)
    error = await w.failure(Anthropic, w.status(code, body))
    assert error.category == f"provider_{category}"
    assert (error.status, error.raw, error.request_id) == (code, body, "req_1")
    assert words in str(error)


async def test_040_anthropic_structured_output_native():
    server = w.Server(w.message(w.text('{"city": "Oslo"}')))
    response = await w.client_for(Anthropic, server).complete("Where?", response_schema=w.CITY)
    assert server.body["output_config"] == {"format": {"type": "json_schema", "schema": w.CITY}}
    assert "anthropic-beta" not in server.requests[0].headers
    assert (response.parsed, response.output_strategy) == ({"city": "Oslo"}, "native")
    assert response.text == '{"city": "Oslo"}'


async def test_041_anthropic_structured_output_fallback():
    call = w.tool_use("toolu_1", "structured_output", {"city": "Oslo"})
    server = w.Server(w.message(call, stop="tool_use"))
    client = w.client_for(Anthropic, server, capabilities={"native_structured_output": False})
    response = await client.complete("Where?", response_schema=w.CITY)
    [tool] = server.body["tools"]
    assert tool["input_schema"] == w.CITY
    assert server.body["tool_choice"] == {"type": "tool", "name": tool["name"]}
    assert "output_config" not in server.body
    assert (response.parsed, response.output_strategy) == ({"city": "Oslo"}, "tool")
    assert (response.finish_reason, response.tool_calls) == ("stop", ())


async def test_042_anthropic_thinking_block_round_trip():
    turn = [
        w.thinking("2+2", "c2ln+/=="),
        {"type": "redacted_thinking", "data": "xyz"},
        w.text("4"),
    ]
    server = w.Server(w.message(*turn), w.message(w.thinking("4+4", "two"), w.text("8")))
    client = w.client_for(Anthropic, server)
    first = await client.complete("Add.")
    assert first.message.content == (
        ThinkingBlock(text="2+2", signature="c2ln+/=="),
        RedactedThinkingBlock(data="xyz"),
        TextBlock(text="4"),
    )
    second = await client.complete([user("Add."), first.message, user("Double it.")])
    assert server.body["messages"][1] == {"role": "assistant", "content": turn}
    assert (second.reasoning, second.text) == ("4+4", "8")


async def test_043_openai_strips_thinking_blocks():
    thought = [ThinkingBlock(text="2+2", signature="sig"), RedactedThinkingBlock(data="xyz")]
    server = w.Server(w.completion("8"))
    response = await w.client_for(OpenAI, server).complete(
        [user("Add."), AssistantMessage(content=[*thought, "4"]), user("Double it.")]
    )
    assert server.body["messages"][1] == {"role": "assistant", "content": "4"}
    assert response.message.content == "8"


def user(content):
    return UserMessage(content=content)
