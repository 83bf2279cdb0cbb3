"""Pydantic classes of every ordinary shape, as each vendor's native output gets them."""

import copy
import datetime
import decimal
import enum
import json
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, create_model

from stackllm import Anthropic, Gemini, OpenAI, Schema, StructuredOutputError
from tests.providers import wires as w


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]


class Tree(BaseModel):
    children: list["Tree"]


class Keywords(BaseModel):
    """Its fields are named like keywords of JSON Schema."""

    properties: int
    default: str
    pattern: str


CAT = {"kind": "cat", "lives": 1}
# A field's type, a value of it, and the vendors that can't enforce it.
SHAPES = {
    "nested": (list[Cat], [CAT], ()),
    "optional": (Annotated[Cat | None, Field(default=None)], None, ()),
    "union": (int | str | list[int], "x", ()),
    "tagged union": (Annotated[Cat | Dog, Field(discriminator="kind")], CAT, ()),
    "enum": (Annotated[Colour, Field(default=Colour.RED, description="Paint")], "blue", ()),
    "literals": (Literal[1, "a"], 1, (OpenAI,)),
    "true": (Literal[True], True, ()),
    "bounded number": (Annotated[float, Field(gt=0, le=1, multiple_of=0.5)], 0.5, ()),
    "bounded string": (Annotated[str, Field(min_length=2, pattern="^(?:a|b)+$")], "ab", ()),
    "bounded list": (Annotated[list[int], Field(min_length=2, max_length=3)], [1, 2], ()),
    "set": (set[int], [1], ()),
    "date": (datetime.date, "2026-01-02", ()),
    "uuid": (uuid.UUID, str(uuid.UUID(int=1)), ()),
    "decimal": (decimal.Decimal, "1.5", ()),
    "keywords": (Keywords, {"properties": 1, "default": "", "pattern": ""}, ()),
    "tuple": (tuple[int, str], [1, "a"], (Anthropic, OpenAI)),
    "map": (dict[str, Cat], {"tom": CAT}, (Anthropic, OpenAI)),
    "map by enum": (dict[Colour, int], {"red": 1}, w.VENDORS),
    "anything": (Any, [1], (Anthropic, OpenAI)),
    "recursion": (Tree, {"children": [{"children": []}]}, (Anthropic, Gemini)),
}
REFUSED = {
    Anthropic: {"oneOf", "minimum", "maximum", "exclusiveMinimum", "multipleOf", "minLength"}
    | {"maxItems", "uniqueItems", "discriminator"},
    OpenAI: {"oneOf", "allOf", "default", "uniqueItems", "discriminator"},
    Gemini: {"const", "pattern", "allOf", "minLength", "default", "discriminator"},
}


def enforced_schema(vendor, body):
    if vendor is Anthropic:
        return body["output_config"]["format"]["schema"] if "output_config" in body else None
    if vendor is Gemini:
        return body["generationConfig"].get("responseJsonSchema")
    described = body["response_format"]["json_schema"]
    return described["schema"] if described["strict"] else None


def nodes(schema):
    yield schema
    children = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    children += [*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items")]
    for child in filter(None, children):
        yield from nodes(child)


@w.each_vendor
@pytest.mark.parametrize(("shape", "value", "unenforced"), SHAPES.values(), ids=list(SHAPES))
async def test_a_class_is_fitted_to_the_vendor_or_asked_for_whole(vendor, shape, value, unenforced):
    cls = create_model("Answer", value=shape)
    answer = {"value": value}
    server = w.Server(w.says(vendor, json.dumps(answer)))
    response = await w.client_for(vendor, server).complete("Hi", response_schema=cls)
    assert response.parsed == cls.model_validate(answer)

    schema = enforced_schema(vendor, server.body)
    assert (schema is None) == (vendor in unenforced)
    if schema is None:
        assert response.output_strategy == ("native" if vendor is OpenAI else "prompt")
        return
    jsonschema.validate(answer, schema)
    for node in nodes(schema):
        assert not node.keys() & REFUSED[vendor]
        assert "$ref" not in node or len(node) == 1
        assert not {"anyOf", "type"} <= node.keys()
        assert "(?!" not in node.get("pattern", "")
        if node.get("type") == "object" and vendor is not Gemini:
            assert node["additionalProperties"] is False
        if node.get("type") == "object" and vendor is OpenAI:
            assert node["required"] == list(node["properties"])


@w.each_vendor
async def test_a_bound_that_leaves_the_wire_is_described_and_still_enforced(vendor):
    cls = create_model(
        "Answer", codes=Annotated[list[Annotated[str, Field(max_length=2)]], Field(max_length=1)]
    )
    server = w.Server(w.says(vendor, '{"codes": ["abc"]}'), w.says(vendor, '{"codes": ["a", "b"]}'))
    for _ in range(2):
        with pytest.raises(StructuredOutputError, match="at most"):
            await w.client_for(vendor, server).complete("Hi", response_schema=cls)
    codes = enforced_schema(vendor, server.body)["properties"]["codes"]
    assert codes["items"] == {"type": "string", "description": "At most 2 characters."}
    assert ("maxItems" in codes) == (vendor is not Anthropic)


@w.each_vendor
async def test_an_enum_value_in_the_wrong_case_is_caught(vendor):
    client = w.client_for(vendor, w.Server(w.says(vendor, '{"colour": "Red"}')))
    with pytest.raises(StructuredOutputError):
        await client.complete("Hi", response_schema=create_model("Answer", colour=Colour))


def test_a_default_that_strict_mode_cannot_take_is_described():
    lives = OpenAI("m").adapt_schema(Schema(Cat).json())["properties"]["lives"]
    assert lives["description"] == "Defaults to 9."


@w.each_vendor
def test_adapting_keeps_the_order_of_properties_and_leaves_the_original_alone(vendor):
    schema = Schema(Keywords).json()
    before = copy.deepcopy(schema)
    assert list(vendor("m").adapt_schema(schema)["properties"]) == list(Keywords.model_fields)
    assert schema == before


@pytest.mark.parametrize(
    "value",
    [
        {"$ref": "#"},
        {"type": "array", "items": {"$ref": "#/properties/value/items"}},
        {"type": "string", "anyOf": [{"const": "a"}]},
        {"type": "string", "$ref": "#/$defs/text"},
        {"enum": [{"a": 1}]},
        {"type": "object"},
        True,
    ],
)
def test_a_schema_that_anthropic_would_refuse_has_no_native_form(value):
    schema = {
        "type": "object",
        "properties": {"value": value},
        "$defs": {"text": {"type": "string"}},
    }
    assert Anthropic("m").adapt_schema(schema) is None
