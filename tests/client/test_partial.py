import json

import pytest

from stackllm import SyncClient, TextDelta
from stackllm._client.partial_answer import PartialAnswer
from stackllm.middleware import Reask, StructuredOutput, ToolLoop
from stackllm.testing import Simulator, call, say
from tests.calls import client_for, each_vendor, schema_of

ANSWER = {"story": "Once upon a time."}
SCHEMA = schema_of(story="string")


def read(*texts, size=1):
    """The values for these text blocks, cut into deltas of `size` characters."""
    answer = PartialAnswer()
    for index, text in enumerate(texts):
        for start in range(0, len(text), size):
            yield from answer.read(TextDelta(text[start : start + size], index))
    yield from answer.finish()


async def partials(client, schema=SCHEMA):
    async with client.stream("Hi", response_schema=schema) as stream:
        return [value async for value in stream.partial()]


@each_vendor
async def test_the_answer_grows_and_earlier_values_stay_as_they_were(vendor):
    values = await partials(client_for(Simulator(json.dumps(ANSWER)), vendor=vendor))
    stories = [value.get("story", "") for value in values]
    assert len(set(stories)) > 2
    assert all(ANSWER["story"].startswith(story) for story in stories)
    assert values[-1] == ANSWER


@each_vendor
async def test_a_wrapped_answer_comes_bare(vendor):
    client = client_for(Simulator('{"value": ["a b", "c d"]}'), vendor=vendor)
    values = await partials(client, list[str])
    assert ({type(value) for value in values}, values[-1]) == ({list}, ["a b", "c d"])


def test_the_sync_stream_has_it_too():
    model = Simulator(f"```json\n{json.dumps(ANSWER)}\n```")
    client = client_for(model, StructuredOutput("prompt"), kind=SyncClient)
    with client.stream("Hi", response_schema=SCHEMA) as stream:
        assert list(stream.partial())[-1] == stream.response().parsed == ANSWER


async def test_it_starts_over_after_a_tool_turn_and_a_discarded_one():
    def look() -> str:
        return "ok"

    model = Simulator(say('{"story": "Wait') + call("look"), '{"story": 1}', json.dumps(ANSWER))
    values = await partials(client_for(model, ToolLoop([look]), Reask()))
    assert {"story": 1} in values
    assert values[-1] == ANSWER


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    "blocks",
    [
        ['\n {"a": [1]} and {"b": 2}'],
        ['<think>Try {"draft": 0} or ```{"draft": 0}```</think>\n{"a": [1]}'],
        ['Here is {"draft": 0}, mended:\n```JSON\n{"a": [1]}\n```'],
        ['<b>Sure</b> ```{"a": [1]}```'],
        ['[THINK]{"draft": 0}[/THINK]{"a": [1]}'],
        ["I will search.", '{"a": [', "1]}"],
    ],
)
def test_reasoning_prose_and_fences_are_skipped(blocks, size):
    values = list(read(*blocks, size=size))
    assert values[-1] == {"a": [1]}
    assert all(value.keys() <= {"a"} for value in values)


@pytest.mark.parametrize("text", ["12", "<think>3</think> 12", "It is:\n```json\n12\n```\n"])
def test_a_bare_number_comes_once_it_is_whole(text):
    assert list(read(text)) == [12]
    assert list(read("12 monkeys, or 12")) == []


def test_prose_that_begins_like_json_gives_way_to_the_fenced_answer():
    assert list(read('[Note] see\n```json\n{"a": 1}\n```'))[-1] == {"a": 1}
    assert list(read("No JSON here.")) == []


@pytest.mark.parametrize("unit", [[0], "some text "], ids=["list", "string"])
def test_the_work_of_copying_is_linear_in_the_reply(unit):
    def copied(count):
        *earlier, last = read(json.dumps(unit * count), size=16)
        assert last == unit * count
        return sum(map(len, earlier))

    assert copied(16_000) < 5 * copied(4_000)
