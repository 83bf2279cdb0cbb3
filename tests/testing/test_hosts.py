"""Our own providers on each cloud, against the simulator. None has a credential or a region."""

import pytest

import stackllm as s
from stackllm.middleware import Fallback, Retry, ToolLoop, default_layers
from stackllm.testing import Simulator, answer, call, fail, refuse, say, think
from tests.testing.vendors import ask, both_modes, weather

CLAUDE = "us.anthropic.claude-opus-5-6"
PROVIDERS = {
    "converse claude": lambda: s.Converse(CLAUDE),
    "converse nova": lambda: s.Converse("us.amazon.nova-pro-v1:0"),
    "converse arn": lambda: s.Converse(
        "arn:aws:bedrock:us-east-1:1:application-inference-profile/x"
    ),
    "bedrock claude": lambda: s.Anthropic(CLAUDE, host=s.Bedrock()),
    "bedrock responses": lambda: s.OpenAIResponses("openai.gpt-5.5", host=s.Bedrock()),
    "vertex claude": lambda: s.Anthropic("claude-opus-5-6", host=s.Vertex()),
    "vertex gemini": lambda: s.Gemini("gemini-3-pro", host=s.Vertex()),
    "azure claude": lambda: s.Anthropic("claude-opus-5-6", host=s.Azure()),
    "azure chat": lambda: s.OpenAI("prod", host=s.Azure()),
    "azure dated": lambda: s.OpenAI("prod", host=s.Azure(api_version="2024-10-21")),
    "azure responses": lambda: s.OpenAIResponses("prod", host=s.Azure()),
}
every_host = pytest.mark.parametrize("name", PROVIDERS)
LOOP = (think("Hm.") + say("Looking.") + call("weather", city="Oslo"), "It is 18.")


def client_on(name, *layers):
    stack = default_layers()
    for layer in layers:
        stack = stack.add(layer)
    return s.Client(PROVIDERS[name](), layers=stack, config={"max_tokens": 100})


@every_host
@both_modes
async def test_a_tool_loop_with_a_retry(name, streamed):
    with Simulator(fail(429), *LOOP).patch() as simulator:
        response = await ask(client_on(name, ToolLoop([weather])), streamed)
    assert (response.text, simulator.calls[-1].tool_results[0].text) == ("It is 18.", "18 in Oslo")


@every_host
async def test_probes_take_no_step_and_endings_keep_their_meaning(name):
    cut = call("weather", city="Oslo").truncated()
    with Simulator(refuse(), cut, answer([1])).patch():
        client = client_on(name)
        await client.ready()
        assert (await ask(client, True)).finish_reason == "content_filter"
        assert (await ask(client, True, tools=[weather])).finish_reason == "length"
        assert (await ask(client, True, response_schema=list[int])).parsed == [1]


@pytest.mark.parametrize("name", ["converse nova", "bedrock claude", "azure responses"])
@pytest.mark.parametrize(
    ("step", "error"),
    [
        (fail(401), s.AuthenticationError),
        (fail(404), s.InvalidModelError),
        (fail(s.BillingError), s.BillingError),
        (fail(s.ContextOverflowError), s.ContextOverflowError),
        (say("One two.").failing(429), s.RateLimitError),
        (say("One two.").failing(), s.UnavailableError),
        (say("One two.").cut(), s.IncompleteStreamError),
        (say("One two.").cut(cleanly=True), s.IncompleteStreamError),
    ],
)
async def test_faults(name, step, error):
    with Simulator(step).patch(), pytest.raises(error):
        await ask(client_on(name), True)


@pytest.mark.parametrize("name", [name for name in PROVIDERS if name.startswith(("conv", "vert"))])
async def test_count_tokens(name):
    with Simulator().patch():
        assert await PROVIDERS[name]().count_tokens("Twelve chars") == 3


@pytest.mark.parametrize(
    ("first", "second", "crosses"),
    [
        ("converse claude", "vertex claude", True),
        ("bedrock claude", "converse claude", True),
        ("converse claude", "converse nova", False),
        ("azure responses", "bedrock responses", False),
    ],
)
async def test_reasoning_follows_a_failover_only_where_it_is_valid(first, second, crosses):
    layers = default_layers().replace(Retry(max_attempts=1)).add(ToolLoop([weather]))
    with Simulator(LOOP[0], fail(503), LOOP[1]).patch() as simulator:
        layers = layers.add(Fallback(PROVIDERS[second]()))
        client = s.Client(PROVIDERS[first](), layers=layers)
        assert (await client.complete("Oslo?", max_tokens=100)).text == "It is 18."
    assert (simulator.calls[-1].messages[1].blocks[0].type == "thinking") == crosses
