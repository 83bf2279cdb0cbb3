import dataclasses
import enum
import json
from typing import Annotated, Literal, NotRequired, TypedDict

import pytest
from pydantic import BaseModel

from stackllm import AssistantMessage, Response, Schema, StructuredOutputError, TextDelta, Tool
from stackllm.middleware import StructuredOutput
from stackllm.testing import Simulator, answer, say
from tests.calls import client_for, text_of


class Cat(BaseModel):
    value: int


class Dog(BaseModel):
    name: Annotated[str, "As on its collar"]


class Colour(enum.Enum):
    RED = "red"


class Node(TypedDict):
    """A tree."""

    label: str
    children: NotRequired[list["Node"]]


@dataclasses.dataclass
class Forest:
    trees: list[Node]


@pytest.mark.parametrize("strategy", ["native", "tool", "prompt"])
@pytest.mark.parametrize(
    ("kind", "plain", "parsed"),
    [
        (list[Cat], [{"value": 1}], [Cat(value=1)]),
        (Cat | Dog, {"value": 1}, Cat(value=1)),
        (Literal["a", '"}'], '"}', '"}'),
        (Colour, "red", Colour.RED),
        (int, 0, 0),
        (Cat | None, None, None),
    ],
)
async def test_any_type_is_wrapped_on_the_wire_alone(strategy, kind, plain, parsed):
    model, events = Simulator(answer(plain)), []
    client = client_for(model, StructuredOutput(strategy))
    response = await client.complete("Hi", response_schema=kind, on_event=events.append)
    assert model.calls[0].schema["type"] == "object"
    assert (response.parsed, response.output_strategy) == (parsed, strategy)
    assert json.loads(text_of(events)) == json.loads(response.text) == plain


@pytest.mark.parametrize("size", [1, 2, 5, 200])
async def test_unwrapping_does_not_depend_on_where_the_deltas_are_cut(size):
    before, value = '<think>{"value": 1}</think>```json\n', r'["\\", "\"}{", {"value": 2}]'
    text, events = f'{before}{{ "value" : {value}}}\n```', []

    async def sink(event):
        events.append(event)

    async with Schema(list).unwrapping(sink) as unwrap:
        for start in range(0, len(text), size):
            await unwrap(TextDelta(text[start : start + size]))
    assert text_of(events) == f"{before}{value}\n```"


def test_a_typing_typed_dict_works_wherever_it_is_nested():
    def plant(tree: Node): ...

    tree = {"label": "a", "children": [{"label": "b"}]}
    assert Schema(Forest).parse(json.dumps({"trees": [tree]})) == Forest([tree])
    assert Schema(Node).json()["required"] == ["label"]
    assert Tool.from_function(plant).parameters["$defs"]["Node"]["description"] == "A tree."
    with pytest.raises(ValueError, match=r"children\[0\]\.label: Field required"):
        Schema(Node).parse('{"label": "a", "children": [{}]}')


def test_a_fields_annotated_text_is_its_description():
    assert Schema(Dog).json()["properties"]["name"]["description"] == "As on its collar"


async def test_a_layer_that_answers_by_itself_still_gives_parsed():
    async def canned(request, call_next):
        return Response(message=AssistantMessage(content=request.messages[-1].text))

    client = client_for(Simulator(), canned)
    assert (await client.complete("[1]", response_schema=list[int])).parsed == [1]
    assert (await client.complete("Sorry.", response_schema=list[int])).parsed is None
    with pytest.raises(StructuredOutputError):
        await client.complete('["x"]', response_schema=list[int])


DRAFT = 'Try:\n```json\n{"name": "draft"}\n```\nNo.'


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (f'<think>{DRAFT}</think>\n{{"name": "Rex"}}', "Rex"),
        (f'{DRAFT}</think>```json\n{{"name": "Rex"}}\n```', "Rex"),
        (f'[THINK]{DRAFT}[/THINK]{{"name": "Rex"}}', "Rex"),
        (f'<think>Not </think> yet. {DRAFT}</think>{{"name": "</think>"}}', "</think>"),
        ('{"name": "<think>"}', "<think>"),
    ],
)
async def test_the_answer_is_what_follows_the_reasoning(text, name):
    response = await client_for(Simulator(say(text))).complete("Hi", response_schema=Dog)
    assert (response.parsed.name, response.text) == (name, text)


@pytest.mark.parametrize(
    "text", [f"<think>{DRAFT}", f"<think>{DRAFT}</think>", f"{DRAFT}</think>No"]
)
async def test_a_draft_alone_is_no_answer(text):
    with pytest.raises(StructuredOutputError):
        await client_for(Simulator(say(text))).complete("Hi", response_schema=Dog)
