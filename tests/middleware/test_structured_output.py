import json

import pytest
from pydantic import BaseModel, Field

from stackllm import (
    Anthropic,
    AssistantMessage,
    Capabilities,
    Client,
    InvalidRequestError,
    OpaqueBlock,
    OpenAI,
    Response,
    StructuredOutputError,
)
from stackllm.middleware import StructuredOutput
from stackllm.testing import Simulator, answer, call, refuse, say
from tests.calls import ask, client_for, each_mode, each_vendor, schema_of, text_of

OLD = Capabilities(native_structured_output=False)


class Tags(BaseModel):
    tags: list[str] = Field(max_length=2)


@each_vendor
@each_mode
@pytest.mark.parametrize("strategy", ["native", "prompt"])
async def test_a_class_gives_an_instance(vendor, streamed, strategy):
    model = Simulator(answer({"tags": ["a"]}))
    client = client_for(model, StructuredOutput(strategy), vendor=vendor)
    response = await ask(client, streamed, response_schema=Tags)
    assert response.parsed == Tags(tags=["a"])
    assert response.output_strategy == model.calls[0].output_strategy == strategy


async def test_a_coerced_answer_streams_and_reads_as_text():
    events = []
    client = client_for(Simulator(answer({"tags": ["a"]})), capabilities=OLD)
    response = await client.complete("Hi", response_schema=Tags, on_event=events.append)
    assert (response.output_strategy, response.finish_reason) == ("tool", "stop")
    assert response.tool_calls == ()
    assert {event.type for event in events} == {"text_delta"}
    assert json.loads(text_of(events)) == json.loads(response.text) == {"tags": ["a"]}


@pytest.mark.parametrize(
    "arguments",
    [
        {"tools": [{"name": "now"}]},
        {"reasoning": 1024, "max_tokens": 2000},
        {"config": {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "max_tokens": 2000},
    ],
    ids=["own tools", "typed budget", "budget as an extra"],
)
async def test_no_tool_is_forced_where_that_would_fail(arguments):
    model = Simulator(answer({"tags": []}))
    client = client_for(model, capabilities=OLD)
    assert (
        await client.complete("Hi", response_schema=Tags, **arguments)
    ).output_strategy == "prompt"
    assert model.calls[0].tool_choice is None
    insisting = client_for(Simulator(), StructuredOutput("tool"))
    with pytest.raises(InvalidRequestError, match="'tool' output strategy can't be used"):
        await insisting.complete("Hi", response_schema=Tags, **arguments)


async def test_a_bound_leaves_the_wire_and_is_still_enforced():
    model = Simulator(answer({"tags": ["a", "b", "c"]}))
    with pytest.raises(StructuredOutputError, match=r"\$\.tags: List should have at most 2"):
        await client_for(model).complete("Hi", response_schema=Tags)
    assert "maxItems" not in json.dumps(model.calls[0].schema)


@pytest.mark.parametrize("adapt", [False, True])
async def test_a_dict_goes_verbatim_unless_adapting_is_asked_for(adapt):
    model, schema = Simulator(answer({"tags": []})), Tags.model_json_schema()
    client = client_for(model, StructuredOutput(adapt_schema=adapt), vendor=OpenAI)
    assert (await client.complete("Hi", response_schema=schema)).parsed == {"tags": []}
    assert (model.calls[0].schema == schema) is not adapt


async def test_a_schema_that_native_output_cant_hold_changes_the_strategy():
    class Counts(BaseModel):
        by_word: dict[str, int]

    client = client_for(Simulator(answer({"by_word": {"a": 1}})))
    response = await client.complete("Hi", response_schema=Counts)
    assert (response.output_strategy, response.parsed.by_word) == ("prompt", {"a": 1})


@each_mode
@pytest.mark.parametrize("capabilities", [None, OLD], ids=["native", "tool"])
async def test_a_cut_off_answer_never_passes_for_a_whole_one(streamed, capabilities):
    model = Simulator(answer({"first": "one", "second": "two"}).truncated())
    client = client_for(model, capabilities=capabilities)
    with pytest.raises(StructuredOutputError, match="raise max_tokens") as caught:
        await ask(client, streamed, response_schema=schema_of(first="string", second="string"))
    assert caught.value.finish_reason == "length"


@each_vendor
async def test_a_refusal_is_told_from_a_wrong_answer(vendor):
    with pytest.raises(StructuredOutputError, match="the model refused") as caught:
        await client_for(Simulator(refuse()), vendor=vendor).complete("Hi", response_schema=Tags)
    assert caught.value.finish_reason == "content_filter"


@pytest.mark.parametrize(
    "text",
    [
        '```json\n{"a": "```"}\n```',
        'Here you are:\n```\n{"a": "```"}\n```\nEnjoy.',
        ' {"a": "```"}\n',
    ],
)
async def test_a_code_fence_around_the_answer_is_accepted(text):
    response = await client_for(Simulator(say(text))).complete(
        "Hi", response_schema=schema_of(a="string")
    )
    assert (response.parsed, response.text) == ({"a": "```"}, text)


async def test_two_answers_are_not_one():
    model = Simulator(say('```json\n{"a": 1}\n```\nor\n```json\n{"a": 2}\n```'))
    with pytest.raises(StructuredOutputError, match="isn't valid JSON"):
        await client_for(model).complete("Hi", response_schema=schema_of(a="integer"))


async def test_narration_before_a_server_tool_is_not_part_of_the_answer():
    async def searched(request, call_next):
        blocks = ["Searching.", OpaqueBlock(data={"type": "server_tool_use"}), '{"a"', ": 1}"]
        return Response(message=AssistantMessage(content=blocks))

    client = Client(Anthropic("m"), layers=[StructuredOutput(), searched])
    assert (await client.complete("Hi", response_schema=schema_of(a="integer"))).parsed == {"a": 1}


@pytest.mark.parametrize("step", [call("now"), say("Searching.").paused()], ids=["tool", "paused"])
async def test_a_turn_that_isnt_the_answer_isnt_parsed(step):
    client = client_for(Simulator(step))
    assert (await client.complete("Hi", [{"name": "now"}], response_schema=Tags)).parsed is None


async def test_a_stack_without_the_layer_refuses_a_schema():
    with pytest.raises(InvalidRequestError, match="needs the StructuredOutput layer"):
        await Client(OpenAI("m", transport=Simulator()), layers=[]).complete("Hi", None, None, Tags)
