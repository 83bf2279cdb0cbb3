import pytest

from stackllm import (
    Anthropic,
    InvalidRequestError,
    Request,
    StructuredOutputError,
    SystemMessage,
    UserMessage,
)
from stackllm.middleware import StructuredOutput
from tests.providers import wires as w

OLD = "claude-3-5-haiku-latest"
BUDGET = {"type": "enabled", "budget_tokens": 1024}


@pytest.mark.parametrize(
    ("model", "arguments", "strategies"),
    [
        ("claude-opus-4-6", {}, ["native", "tool", "prompt"]),
        ("claude-opus-4-6", {"config": {"reasoning": "high"}}, ["native", "tool", "prompt"]),
        ("claude-sonnet-4-5-20250929", {}, ["native", "tool", "prompt"]),
        ("a-model-to-come", {}, ["native", "tool", "prompt"]),
        ("claude-opus-5-5", {}, ["native", "prompt"]),
        ("anthropic/claude-sonnet-5.6", {}, ["native", "prompt"]),
        ("claude-fable-5", {}, ["native", "prompt"]),
        ("claude-sonnet-4-20250514", {}, ["tool", "prompt"]),
        (OLD, {}, ["tool", "prompt"]),
        (OLD, {"tools": [w.WEATHER]}, ["prompt"]),
        (OLD, {"config": {"thinking": BUDGET}}, ["prompt"]),
        (OLD, {"config": {"reasoning": 1024}}, ["prompt"]),
    ],
)
def test_strategies(model, arguments, strategies):
    provider = w.provider_for(Anthropic, model=model)
    assert provider.output_strategies(Request(provider, "Hi", **arguments)) == strategies


async def test_the_prompt_strategy_adds_to_the_system_field_only():
    history = [SystemMessage(content="Rules."), UserMessage(content="Where?")]
    server = w.Server(w.message(w.text('{"city": "Oslo"}')))
    response = await w.client_for(Anthropic, server, model=OLD).complete(
        history, config={"thinking": BUDGET}, response_schema=w.CITY
    )
    assert list(server.body) == ["model", "system", "messages", "max_tokens", "thinking"]
    assert server.body["system"].startswith("Rules.\n\n")
    assert '"required":["city"]' in server.body["system"]
    assert history[0].content == "Rules."
    assert (response.parsed, response.output_strategy) == ({"city": "Oslo"}, "prompt")


async def test_coercion_is_refused_where_it_would_hide_the_callers_tools():
    client = w.client_for(Anthropic, layers=[StructuredOutput(strategy="tool")])
    with pytest.raises(InvalidRequestError, match="'tool' output strategy can't be used"):
        await client.complete("Hi", [w.WEATHER], response_schema=w.CITY)


async def test_a_coerced_stream_reads_as_text():
    reply = w.sse(
        w.begin(),
        w.start(0, w.tool_use("a", "structured_output", {})),
        w.input_delta(0, '{"city":'),
        w.input_delta(0, '"Oslo"}'),
        w.stop(0),
        *w.ending("tool_use"),
    )
    events = []
    client = w.client_for(Anthropic, w.Server(reply), model=OLD)
    response = await client.complete("Where?", response_schema=w.CITY, on_event=events.append)
    assert "".join(event.text for event in events) == response.text == '{"city":"Oslo"}'
    assert response.parsed == {"city": "Oslo"}


@pytest.mark.parametrize(
    ("model", "block", "stop", "finish"),
    [
        ("m", w.text('{"city": "Os'), "max_tokens", "length"),
        ("m", w.text("I can't."), "refusal", "content_filter"),
        ("m", w.text('{"city": 5}'), "end_turn", "stop"),
        (OLD, w.tool_use("a", "structured_output", {"city": "Os"}), "max_tokens", "length"),
    ],
)
async def test_an_answer_that_does_not_conform_is_never_coerced(model, block, stop, finish):
    client = w.client_for(Anthropic, w.Server(w.message(block, stop=stop)), model=model)
    with pytest.raises(StructuredOutputError) as caught:
        await client.complete("Where?", response_schema=w.CITY)
    assert caught.value.finish_reason == finish
    assert caught.value.output_content == block.get("text", "")


async def test_a_coerced_answers_schema_is_repaired_like_any_tools():
    schema = w.CITY | {"anyOf": [{"required": ["city"]}, {"required": ["town"]}]}
    body = await w.sent(Anthropic, response_schema=schema, options={"model": OLD})
    assert "anyOf" not in body["tools"][0]["input_schema"]
