import datetime
import enum
import uuid
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from stackllm import NamedTool, OpenAI, Tool
from stackllm.middleware import StructuredOutput, ToolLoop, default_layers
from stackllm.testing import ReceivedCall, Simulator, forever, improvise
from tests.testing.vendors import both_modes, client_for, every_vendor, weather


class Colour(enum.Enum):
    RED = "red"


class Order(BaseModel):
    id: uuid.UUID
    placed: datetime.datetime
    colour: Colour
    kind: Literal["order"]
    code: str = Field(min_length=10)
    initial: str = Field(max_length=1)
    share: float = Field(gt=0, lt=1)
    boxes: int = Field(gt=6, multiple_of=6)
    debt: int = Field(lt=0)
    tags: list[str] = Field(min_length=2)
    point: tuple[int, bool]
    note: str | None


class Tree(BaseModel):
    children: list["Tree"]
    parent: "Tree | None"


def improviser():
    return Simulator(forever(improvise))


@every_vendor
@both_modes
async def test_it_uses_a_tool_once_and_then_answers(vendor, streamed):
    client = client_for(vendor, improviser(), default_layers().add(ToolLoop([weather])))
    response = await client.complete("Hi", on_event=(lambda event: None) if streamed else None)
    assert response.text == "The tool returned: 18 in example"


@every_vendor
async def test_it_finds_the_end_of_a_recursive_schema(vendor):
    response = await client_for(vendor, improviser()).complete("Hi", response_schema=Tree)
    assert response.parsed.children


@every_vendor
async def test_it_keeps_to_the_bounds_that_reach_the_wire(vendor):
    layers = default_layers().replace(StructuredOutput("prompt"))  # which sends a schema whole
    response = await client_for(vendor, improviser(), layers).complete("Hi", response_schema=Order)
    assert (response.parsed.share, response.parsed.boxes, response.parsed.debt) == (0.5, 12, -1)


@pytest.mark.parametrize(
    ("choice", "called"), [("none", []), ("required", ["a"]), (NamedTool(name="b"), ["b"])]
)
async def test_it_obeys_the_tool_choice(choice, called):
    tools = [Tool(name="a"), Tool(name="b")]
    response = await client_for(OpenAI, improviser()).complete("Hi", tools, tool_choice=choice)
    assert [made.name for made in response.tool_calls] == called


async def test_it_follows_a_reference_through_a_list():
    first = {"anyOf": [{"type": "boolean"}, {"type": "null"}]}
    properties = {"a": first, "b": {"$ref": "#/properties/a/anyOf/0"}}
    schema = {"type": "object", "properties": properties, "required": ["a", "b"]}
    step = improvise(ReceivedCall("openai", "m", (), schema=schema))
    response = await client_for(OpenAI, Simulator(step)).complete("Hi")
    assert response.text == '{"a":true,"b":true}'
