import pytest

from stackllm import InvalidRequestError, InvalidToolCallError, Tool
from stackllm.middleware import Validate
from stackllm.testing import Simulator, call
from tests.calls import ask, client_for, each_mode, each_vendor

WEATHER = Tool(
    name="weather",
    parameters={"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)


async def test_a_bad_request_reaches_no_inner_layer():
    async def inner(request, call_next):
        pytest.fail("the request got through")

    inner.place = "wire"
    with pytest.raises(InvalidRequestError, match="frequency_penalty"):
        await client_for(Simulator(), inner).complete("Hi", frequency_penalty=1)


@each_vendor
@each_mode
async def test_only_the_bad_calls_are_marked(vendor, streamed):
    model = Simulator(call("weather", city="Paris") + call("weather", city=5) + call("news"))
    with pytest.raises(InvalidToolCallError) as caught:
        await ask(client_for(model, vendor=vendor), streamed, tools=[WEATHER])
    good, mistyped, unknown = caught.value.response.tool_calls
    assert good.problem is None
    assert "$.city: 5 is not of type 'string'" in mistyped.problem
    assert "no such tool; the tools are ['weather']" in unknown.problem
    assert caught.value.category == "provider_invalid_response"


async def test_flagging_returns_the_response():
    client = client_for(Simulator(call("weather")), Validate(bad_tool_calls="flag"))
    response = await client.complete("Hi", [WEATHER])
    assert "'city' is a required property" in response.tool_calls[0].problem


@each_mode
async def test_a_cut_off_call_comes_back_unchecked_and_unrunnable(streamed):
    model = Simulator(call("weather", city="Paris").truncated())
    response = await ask(client_for(model), streamed, tools=[WEATHER])
    assert (response.finish_reason, response.tool_calls[0].arguments) == ("length", None)


async def test_a_vendor_defined_tool_has_no_schema_to_break():
    bash = {"type": "bash_20250124", "name": "bash"}
    response = await client_for(Simulator(call("bash", command="ls"))).complete("Hi", [bash])
    assert response.tool_calls[0].problem is None
