"""Against a real llama.cpp server, whose address is in STACKLLM_LIVE_URL, in its three formats."""

import os

import pytest
from pydantic import BaseModel

from stackllm import (
    Anthropic,
    Client,
    InvalidModelError,
    OpenAI,
    OpenAIResponses,
    Tool,
    ToolMessage,
    UserMessage,
)

URL = os.environ.get("STACKLLM_LIVE_URL", "").rstrip("/")
pytestmark = [
    pytest.mark.skipif(not URL, reason="STACKLLM_LIVE_URL is not set"),
    pytest.mark.timeout(600),
]
each_mode = pytest.mark.parametrize("streamed", [False, True], ids=["buffered", "streamed"])

WEATHER = Tool(
    name="get_weather",
    description="Get the current weather in a city.",
    parameters={
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    },
)
THINKING = {
    "anthropic": {"thinking": {"type": "enabled", "budget_tokens": 3}},
    "openai": {"thinking_budget_tokens": 3},
    "responses": {"thinking_budget_tokens": 3},
}


class Place(BaseModel):
    city: str


@pytest.fixture(params=["anthropic", "openai", "responses"])
async def client(request):
    options = {"api_key": "", "config": {"temperature": 0, "max_tokens": 64}}
    if request.param == "openai":
        provider = OpenAI("smollm2", base_url=f"{URL}/v1", **options)
    elif request.param == "responses":  # this endpoint ignores an output format
        lacks = {"native_structured_output": False}
        provider = OpenAIResponses("smollm2", base_url=f"{URL}/v1", capabilities=lacks, **options)
    else:  # this endpoint ignores both an output format and a forced tool
        lacks = {"native_structured_output": False, "forced_tool_choice": False}
        provider = Anthropic("smollm2", base_url=URL, capabilities=lacks, **options)
    async with Client(provider) as client:
        yield client


async def ask(client, streamed, messages, **arguments):
    if not streamed:
        return await client.complete(messages, **arguments)
    async with client.stream(messages, **arguments) as stream:
        events = [event async for event in stream]
        response = await stream.response()
    assert "".join(e.text for e in events if e.type == "text_delta") == response.text
    assert "".join(e.text for e in events if e.type == "thinking_delta") == response.reasoning
    assert tuple(e.call for e in events if e.type == "tool_call_end") == response.tool_calls
    return response


@each_mode
@pytest.mark.parametrize("thinks", [False, True], ids=["plain", "thinking"])
async def test_a_tool_loop_of_two_turns(client, streamed, thinks):
    forced = {"chat_template_kwargs": {"force_think": True}, **THINKING[client.provider.name]}
    history = [UserMessage(content="What is the weather in Paris?")]

    first = await ask(client, streamed, history, tools=[WEATHER], config=forced if thinks else None)
    [call] = first.tool_calls
    assert (first.finish_reason, call.name) == ("tool_calls", "get_weather")
    assert "Paris" in call.arguments["city"]
    assert bool(first.reasoning) == thinks

    result = ToolMessage(tool_call_id=call.id, content="18 degrees Celsius and sunny")
    # The thinking goes back with its turn. Forced to think again, this model repeats the call.
    second = await ask(client, streamed, [*history, first.message, result], tools=[WEATHER])
    assert "18" in second.text
    assert second.tokens.input > first.tokens.input > 0


@each_mode
async def test_structured_output(client, streamed):
    question = 'Repeat exactly: {"city": "Paris"}'  # all that so small a model can do unaided
    response = await ask(client, streamed, question, response_schema=Place)
    assert "Paris" in response.parsed.city
    assert response.output_strategy == ("native" if client.provider.name == "openai" else "prompt")


@each_mode
async def test_a_call_that_max_tokens_cuts_is_not_runnable(client, streamed):
    question = "What is the weather in Paris?"
    whole = await client.complete(question, [WEATHER])
    cut = await ask(client, streamed, question, tools=[WEATHER], max_tokens=whole.tokens.output - 8)
    assert cut.finish_reason == "length"
    assert [call.arguments for call in cut.tool_calls] == [None]


async def test_ready(client):
    await client.ready()
    with pytest.raises(InvalidModelError, match="smollm2"):
        await client.provider.replace(model="absent").ready()
