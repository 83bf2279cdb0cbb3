"""The vendors' own SDKs as clients: they parse the simulator's bytes independently of us."""

import contextlib
import json

import anthropic
import httpx2
import openai
import pytest
from google import genai

from stackllm.testing import ScriptError, Simulator, call, fail, refuse, say, serve, think
from tests.testing.vendors import both_modes

KEY = "dummy-key"
NOWHERE = "http://127.0.0.1:9"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
HELLO = {"role": "user", "content": "Weather?"}
CALLS = think("Two.") + say("Looking.") + call("weather", city="Paris") + call("weather")
DONE = say("It is 18.").with_usage(100, 20, cache_read=30)


@contextlib.contextmanager
def served(sdk, *steps):
    simulator = Simulator(*steps)
    with serve(simulator) as url:
        if sdk is anthropic:
            client = anthropic.Anthropic(
                base_url=url, api_key=KEY, _strict_response_validation=True
            )
        elif sdk is openai:
            client = openai.OpenAI(
                base_url=f"{url}/v1", api_key=KEY, _strict_response_validation=True
            )
        else:
            client = genai.Client(vertexai=False, api_key=KEY, http_options={"base_url": url})
        with client:
            yield client, simulator


def claude(client, streamed, messages=(HELLO,), **options):
    options = {"model": "claude-opus-5-6", "max_tokens": 100, "messages": messages, **options}
    if not streamed:
        return client.messages.create(**options)
    with client.messages.stream(**options) as stream:
        return stream.get_final_message()


def gpt(client, streamed, messages=(HELLO,), **options):
    options = {"model": "gpt-5", "messages": messages, **options}
    if not streamed:
        return client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as s:
        return s.get_final_completion()


def gemini(chat, streamed, message="Weather?"):
    return list(chat.send_message_stream(message)) if streamed else [chat.send_message(message)]


@both_modes
class TestAnthropic:
    def test_tool_loop(self, streamed):
        tools = [{"name": "weather", "input_schema": CITY}]
        with served(anthropic, fail(529), CALLS, DONE) as (client, simulator):
            first = claude(client, streamed, tools=tools)
            results = [
                {"type": "tool_result", "tool_use_id": block.id, "content": "18"}
                for block in first.content[2:]
            ]
            turns = [
                {"role": "assistant", "content": first.content},
                {"role": "user", "content": results},
            ]
            second = claude(client, streamed, [HELLO, *turns], tools=tools)
        thought, text, paris, bare = first.content
        assert (thought.thinking, text.text, first.stop_reason) == ("Two.", "Looking.", "tool_use")
        assert (paris.input, bare.input) == ({"city": "Paris"}, {})
        assert (second.content[0].text, second.stop_reason) == ("It is 18.", "end_turn")
        usage = second.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens) == (70, 30)
        assert usage.output_tokens == 20
        assert [result.text for result in simulator.calls[-1].tool_results] == ["18", "18"]

    def test_stop_reasons(self, streamed):
        with served(anthropic, say("a").truncated(), refuse(), say("a").paused()) as (client, _):
            reasons = [claude(client, streamed).stop_reason for _ in range(3)]
        assert reasons == ["max_tokens", "refusal", "pause_turn"]

    def test_errors(self, streamed):
        stray = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "x"}]}
        with served(anthropic, fail(401), say("a b").failing(400, "Broke.")) as (client, _):
            with pytest.raises(anthropic.BadRequestError, match="unexpected `tool_use_id`"):
                claude(client, streamed, [stray])
            with pytest.raises(anthropic.AuthenticationError):
                claude(client, streamed)
            with pytest.raises(anthropic.APIStatusError, match="Broke"):
                claude(client, streamed)


@both_modes
class TestOpenAI:
    def test_tool_loop(self, streamed):
        tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
        with served(openai, fail(500), CALLS, DONE) as (client, simulator):
            (first,) = gpt(client, streamed, tools=tools).choices
            calls = first.message.tool_calls
            results = [{"role": "tool", "tool_call_id": c.id, "content": "18"} for c in calls]
            second = gpt(client, streamed, [HELLO, first.message, *results], tools=tools)
        assert (first.message.content, first.finish_reason) == ("Looking.", "tool_calls")
        assert [json.loads(c.function.arguments) for c in calls] == [{"city": "Paris"}, {}]
        assert second.choices[0].message.content == "It is 18."
        assert second.usage.total_tokens == 120
        assert second.usage.prompt_tokens_details.cached_tokens == 30
        assert [result.text for result in simulator.calls[-1].tool_results] == ["18", "18"]

    def test_refusal(self, streamed):
        with served(openai, refuse("No way.")) as (client, _):
            assert gpt(client, streamed).choices[0].message.refusal == "No way."

    def test_errors(self, streamed):
        with served(openai, fail(401), say("a b").failing(400, "Broke.")) as (client, _):
            with pytest.raises(openai.BadRequestError, match="preceding message"):
                gpt(client, streamed, [{"role": "tool", "tool_call_id": "x", "content": ""}])
            with pytest.raises(openai.AuthenticationError):
                gpt(client, streamed)
            with pytest.raises(openai.APIError, match="Broke"):
                gpt(client, streamed)


@both_modes
class TestGemini:
    def test_tool_loop(self, streamed):
        tools = [{"function_declarations": [{"name": "weather", "parameters_json_schema": CITY}]}]
        result = genai.types.Part.from_function_response(name="weather", response={"output": "18"})
        with served(genai, CALLS, DONE) as (client, simulator):
            config = {"tools": tools, "system_instruction": "Be brief.", "max_output_tokens": 9}
            chat = client.chats.create(model="gemini-3-pro", config=config)
            first = gemini(chat, streamed)
            second = gemini(chat, streamed, [result, result])
        calls = [made for chunk in first for made in chunk.function_calls or ()]
        assert [made.args for made in calls] == [{"city": "Paris"}, {}]
        assert "".join(chunk.text or "" for chunk in second) == "It is 18."
        assert second[-1].candidates[0].finish_reason == "STOP"
        assert second[-1].usage_metadata.total_token_count == 120
        last = simulator.calls[-1]
        assert (last.system, last.max_tokens, last.tools[0].parameters) == ("Be brief.", 9, CITY)
        assert [result.text for result in last.tool_results] == ["18", "18"]
        made = [c.id for m in last.messages if m.role == "assistant" for c in m.tool_calls]
        assert [result.tool_call_id for result in last.tool_results] == made

    def test_errors(self, streamed):
        with served(genai, fail(403), say("a b").failing(503, "Broke.")) as (client, _):
            chat = client.chats.create(model="gemini-3-pro")
            with pytest.raises(genai.errors.ClientError, match="PERMISSION_DENIED"):
                gemini(chat, streamed)
            with pytest.raises(genai.errors.ServerError, match="Broke"):
                gemini(chat, streamed)


def test_models_and_counts():
    with served(anthropic) as (client, _):
        assert client.models.retrieve("claude-x").id == "claude-x"
        assert client.messages.count_tokens(model="m", messages=[HELLO]).input_tokens == 2
    with served(openai) as (client, _):
        assert [model.id for model in client.models.list()] == ["simulated"]
    with served(genai) as (client, _):
        assert client.models.get(model="gemini-x").name == "models/gemini-x"
        assert client.models.count_tokens(model="m", contents="Weather?").total_tokens == 2


def test_an_sdk_is_told_to_retry_at_once():
    with served(anthropic, fail(529)) as (client, _), pytest.raises(anthropic.APIError) as raised:
        claude(client.with_options(max_retries=0), False)
    assert raised.value.response.headers["retry-after-ms"] == "1"


@both_modes
@pytest.mark.parametrize(("sdk", "ask"), [(anthropic.Anthropic, claude), (openai.OpenAI, gpt)])
def test_as_a_transport_it_needs_no_socket_and_running_out_is_not_retried(sdk, ask, streamed):
    simulator = Simulator(fail(500), "Hi.")
    with sdk(base_url=NOWHERE, api_key=KEY, http_client=httpx2.Client(transport=simulator)) as c:
        assert "Hi." in ask(c, streamed).to_json()
        with pytest.raises((anthropic.BadRequestError, openai.BadRequestError), match="ran out"):
            ask(c, streamed)
    assert len(simulator.requests) == 3
    assert isinstance(simulator.script_error, ScriptError)


async def test_as_an_async_transport():
    http = httpx2.AsyncClient(transport=Simulator("It is 18."))
    client = anthropic.AsyncAnthropic(base_url=NOWHERE, api_key=KEY, http_client=http)
    async with client, client.messages.stream(model="m", max_tokens=9, messages=[HELLO]) as stream:
        assert [text async for text in stream.text_stream] == ["It", " is", " 18."]


def test_as_the_gemini_sdks_transport():
    options = {"base_url": NOWHERE, "client_args": {"transport": Simulator("Hi.")}}
    with genai.Client(vertexai=False, api_key=KEY, http_options=options) as client:
        assert client.models.generate_content(model="m", contents="Hello").text == "Hi."
