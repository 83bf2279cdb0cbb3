"""Testing a tool loop with no network. Run it with: pytest examples/test_tool_loop.py"""

import json

import pytest
import respx

from stackllm import Anthropic, Gemini, OpenAI, Provider, SyncClient, ToolLoopError
from stackllm.middleware import ToolLoop, default_layers
from stackllm.testing import Simulator, call, fail, forever, say, think

# The application.

TEMPERATURES = {"Paris": 18, "Oslo": 9}


def weather(city: str) -> str:
    """The temperature in a city, in Celsius."""
    return str(TEMPERATURES[city])


def forecast(provider: Provider, question: str) -> str:
    layers = default_layers().add(ToolLoop([weather], max_turns=4))
    with SyncClient(provider, layers=layers) as client:
        return client.complete(question, max_tokens=1024).text


# Its tests. The `simulator` and `spans` fixtures come with stackllm.


@pytest.mark.parametrize("vendor", [Anthropic, OpenAI, Gemini])
def test_the_result_reaches_the_model_despite_an_outage(vendor):
    simulator = Simulator(fail(529), call("weather", city="Paris"), say("It is 18."))

    assert forecast(vendor("a-model", transport=simulator), "Paris?") == "It is 18."
    assert [result.text for result in simulator.calls[-1].tool_results] == ["18"]


def test_a_failed_call_is_reported_beside_a_good_one(simulator):
    simulator.add(
        think("Two cities.") + call("weather", city="Oslo") + call("weather", city="Atlantis"),
        say("Oslo has 9. I can't find Atlantis."),
    )

    forecast(Anthropic("claude-opus-4-6", transport=simulator), "Oslo and Atlantis?")

    assert [result.is_error for result in simulator.calls[-1].tool_results] == [False, True]


def test_a_model_that_never_stops_calling_is_stopped(simulator):
    simulator.add(forever(call("weather", city="Oslo")))

    with pytest.raises(ToolLoopError):
        forecast(OpenAI("gpt-6-sol", transport=simulator), "Oslo?")

    assert simulator.call_count == 4


def test_the_tool_run_is_traced(simulator, spans):
    simulator.add(call("weather", city="Oslo"), say("It is 9."))

    forecast(OpenAI("gpt-6-sol", transport=simulator), "Oslo?")

    assert "execute_tool weather" in [span.name for span in spans]


@respx.mock
def test_with_respx_and_the_vendors_own_json():
    use = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Paris"}}
    text = {"type": "text", "text": "It is 18."}
    route = respx.post("http://localhost:8080/v1/messages")
    route.side_effect = [
        respx.MockResponse(json={"content": [use], "stop_reason": "tool_use"}),
        respx.MockResponse(json={"content": [text], "stop_reason": "end_turn"}),
    ]

    provider = Anthropic("claude-opus-4-6", base_url="http://localhost:8080", api_key="test")
    assert forecast(provider, "Paris?") == "It is 18."

    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "18"}
    assert json.loads(route.calls.last.request.content)["messages"][-1]["content"] == [result]
