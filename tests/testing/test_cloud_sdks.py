"""The SDKs of the Responses API and of the clouds as clients, with made-up credentials."""

import json

import anthropic
import botocore.session
import httpx2
import openai
import pytest
from botocore.exceptions import ClientError, EventStreamError

from stackllm.testing import Simulator, call, fail, forever, say, serve, think
from tests.testing.vendors import both_modes

NOWHERE = "http://127.0.0.1:9"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
HELLO = {"role": "user", "content": "Weather?"}
CALLS = think("One call.") + say("Looking.") + call("weather", city="Paris")
CLAUDE = "us.anthropic.claude-opus-5-6"
ASK = {"role": "user", "content": [{"text": "Weather?"}]}


def http(simulator):
    return {"http_client": httpx2.Client(transport=simulator), "max_retries": 0}


@both_modes
def test_a_tool_loop_through_the_responses_api(streamed):
    simulator = Simulator(CALLS, "It is 18.")
    options = {"api_key": "dummy", "base_url": NOWHERE, "_strict_response_validation": True}
    client = openai.OpenAI(**options, **http(simulator))
    tools = [{"type": "function", "name": "weather", "parameters": CITY, "strict": False}]

    def ask(items):
        options = {"model": "gpt-5", "input": items, "tools": tools, "store": False}
        if not streamed:
            return client.responses.create(**options)
        with client.responses.stream(**options) as stream:
            return stream.get_final_response()

    thought, message, made = ask([HELLO]).output
    assert (thought.summary[0].text, json.loads(made.arguments)) == ("One call.", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "18"}
    for items, problem in (
        ([message, made, result], "required 'reasoning' item"),
        ([thought, HELLO], "required following item"),
        ([thought, message, made], "No tool output found"),
    ):
        with pytest.raises(openai.BadRequestError, match=problem):
            ask([HELLO, *items])
    assert ask([HELLO, thought, message, made, result]).output_text == "It is 18."
    assert simulator.calls[1].tool_results[0].text == "18"


def test_azure_takes_the_deployment_from_the_path_and_needs_a_version():
    simulator = Simulator(forever("Hello."))
    options = {"azure_endpoint": NOWHERE, "api_key": "dummy", "api_version": "2025-04-01-preview"}
    client = openai.AzureOpenAI(**options, **http(simulator))
    reply = client.chat.completions.create(model="prod", messages=[HELLO])
    assert (reply.choices[0].message.content, simulator.calls[0].model) == ("Hello.", "prod")
    assert client.responses.create(model="prod", input="Hi").output_text == "Hello."
    with httpx2.Client(transport=simulator) as raw:
        url = f"{NOWHERE}/openai/deployments/prod/chat/completions"
        assert raw.post(url, json={"messages": [HELLO]}).status_code == 404


CLOUDS = {
    "AnthropicBedrock": {"api_key": "dummy", "aws_region": "us-east-1"},
    "AnthropicBedrockMantle": {"api_key": "dummy", "aws_region": "us-east-1"},
    "AnthropicVertex": {"region": "us-east5", "project_id": "p", "access_token": "dummy"},
    "AnthropicFoundry": {"api_key": "dummy"},
}


@both_modes
@pytest.mark.parametrize("cloud", CLOUDS)
def test_anthropics_cloud_clients(cloud, streamed):
    simulator = Simulator(CALLS)
    client = getattr(anthropic, cloud)(base_url=NOWHERE, **CLOUDS[cloud], **http(simulator))
    options = {"model": CLAUDE, "max_tokens": 100, "messages": [HELLO]}
    if streamed:
        with client.messages.stream(**options) as stream:
            reply = stream.get_final_message()
    else:
        reply = client.messages.create(**options)
    assert [block.type for block in reply.content] == ["thinking", "text", "tool_use"]
    assert (simulator.calls[0].model, simulator.calls[0].stream) == (CLAUDE, streamed)


@pytest.fixture(scope="module")
def bedrock():
    simulator = Simulator()
    keys = {"aws_access_key_id": "AKIDEXAMPLE", "aws_secret_access_key": "dummy"}
    with serve(simulator) as url:
        session = botocore.session.get_session()
        client = session.create_client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)
        yield client, simulator
        client.close()


def test_botocore_runs_a_tool_loop_and_is_held_to_claudes_rules(bedrock):
    client, simulator = bedrock
    simulator.add(CALLS, "It is 18.")
    tools = {"tools": [{"toolSpec": {"name": "weather", "inputSchema": {"json": CITY}}}]}
    options = {"modelId": CLAUDE, "toolConfig": tools}
    turn = client.converse(messages=[ASK], **options)["output"]["message"]
    result = {"toolUseId": turn["content"][2]["toolUse"]["toolUseId"], "content": [{"text": "18"}]}
    results = {"role": "user", "content": [{"toolResult": result}]}
    with pytest.raises(client.exceptions.ValidationException, match="toolConfig"):
        client.converse(modelId=CLAUDE, messages=[ASK, turn, results])
    with pytest.raises(client.exceptions.ValidationException, match="cannot be modified"):
        client.converse(messages=[ASK, turn | {"content": turn["content"][1:]}, results], **options)
    with pytest.raises(client.exceptions.ValidationException, match="signature field"):
        client.converse(messages=[ASK, turn, results], **options | {"modelId": "amazon.nova-pro"})
    events = client.converse_stream(messages=[ASK, turn, results], **options)["stream"]
    deltas = [e["contentBlockDelta"]["delta"]["text"] for e in events if "contentBlockDelta" in e]
    assert "".join(deltas) == "It is 18."


def test_botocore_reads_errors_and_counts(bedrock):
    client, simulator = bedrock
    simulator.add(fail(403), say("One two.").failing(429))
    with pytest.raises(ClientError, match="AccessDeniedException"):
        client.converse(modelId=CLAUDE, messages=[ASK])
    with pytest.raises(EventStreamError, match="throttlingException"):
        list(client.converse_stream(modelId=CLAUDE, messages=[ASK])["stream"])
    body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 1, "messages": [HELLO]}
    for given in ({"converse": {"messages": [ASK]}}, {"invokeModel": {"body": json.dumps(body)}}):
        assert client.count_tokens(modelId=CLAUDE, input=given)["inputTokens"] == 2
