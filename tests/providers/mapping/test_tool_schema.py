"""Tool schemas as other programs write them, against each strict simulator."""

import copy
import json

import jsonschema
import pytest

from stackllm import (
    Anthropic,
    Bedrock,
    Client,
    Converse,
    Gemini,
    InvalidRequestError,
    OpenAI,
    Request,
    Tool,
    ToolMessage,
    UserMessage,
)
from stackllm.testing import Simulator, call
from tests.providers import wires as w

TEXT = {"type": "string"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object"}


def action(kind, **members):
    properties = {"kind": {"const": kind}, **members}
    about = f"About {kind}."
    return {
        "type": "object",
        "description": about,
        "properties": properties,
        "required": [*properties],
    }


# A schema, and arguments that it accepts.
SCHEMAS = {
    "empty": ({}, {}),
    "no properties": ({"type": "object"}, {"x": 1}),
    "no type": ({"properties": {"a": TEXT}}, {"a": "x"}),
    "no items": ({"type": "object", "properties": {"a": {"type": ["array", "null"]}}}, {"a": [1]}),
    "either field": (
        {
            "type": "object",
            "properties": {"sku": TEXT, "ean": TEXT},
            "anyOf": [{"required": ["sku"]}, {"required": ["ean"]}],
        },
        {"ean": "1"},
    ),
    "tagged union": (
        {
            "oneOf": [{"$ref": "#/$defs/Move"}, action("say", words=TEXT), {"type": "null"}],
            "$defs": {"Move": action("move", to=TEXT) | {"additionalProperties": False}},
        },
        {"kind": "say", "words": "Hi"},
    ),
    "intersection": (
        {"allOf": [action("say"), {"properties": {"kind": TEXT, "n": {"type": "integer"}}}]},
        {"kind": "say", "n": 1},
    ),
    "recursive root": (
        {
            "$ref": "#/definitions/Node",
            "definitions": {"Node": action("node") | {"additionalProperties": {"$ref": "#"}}},
        },
        {"kind": "node", "next": {"kind": "node"}},
    ),
    "references by position": (
        {"anyOf": [action("a", x=TEXT), action("b", y={"$ref": "#/anyOf/0/properties/x"})]},
        {"kind": "b", "y": "Hi"},
    ),
    "draft 7 tuple": (
        DRAFT_7 | {"properties": {"at": {"type": "array", "items": [TEXT, {"type": "integer"}]}}},
        {"at": ["x", 1]},
    ),
    "draft 4 bound": (
        {
            "$schema": "http://json-schema.org/draft-04/schema#",
            "type": "object",
            "properties": {"n": {"type": "number", "minimum": 0, "exclusiveMinimum": True}},
        },
        {"n": 0.5},
    ),
    "nulls": (
        {"type": "object", "properties": {"a": TEXT | {"enum": None}}, "required": None},
        {"a": "x"},
    ),
    "empty map as a list": ({"type": ["object", "null"], "properties": []}, {}),
    "draft 3": (
        {"properties": {"a": {"type": "any", "required": True}, "b": TEXT | {"required": False}}},
        {"a": 1},
    ),
    "capitals": ({"type": "OBJECT", "properties": {"a": {"type": "STRING"}}}, {"a": "x"}),
    "repeats": ({"properties": {"a": TEXT | {"examples": "x"}}, "required": ["a", "a"]}, {"a": ""}),
    "pasted model": (
        {"properties": {"a": {"$defs": {"B": TEXT}, "properties": {"b": {"$ref": "#/$defs/B"}}}}},
        {"a": {"b": "x"}},
    ),
    "not": ({"type": "object", "not": {"required": ["a", "b"]}}, {"a": 1}),
}


async def sent_schema(vendor, schema, **fields):
    simulator = Simulator("Hi.")
    host = {"host": Bedrock(region="us-east-1")} if vendor is Converse else {}
    client = Client(vendor("m", api_key=w.KEY, transport=simulator, **host))
    await client.complete("Hi", [Tool(name="act", parameters=schema, **fields)], max_tokens=99)
    return simulator.calls[0].tools[0].parameters


@w.each_format
@pytest.mark.parametrize("name", SCHEMAS)
async def test_the_service_takes_it_and_it_accepts_what_the_original_does(vendor, name):
    schema, arguments = SCHEMAS[name]
    given = copy.deepcopy(schema)
    sent = await sent_schema(vendor, given)
    assert given == schema
    assert sent["type"] == "object"
    assert not sent.keys() & {"anyOf", "oneOf", "allOf", "$ref"}
    jsonschema.Draft202012Validator.check_schema(sent)
    jsonschema.Draft202012Validator(sent).validate(arguments)
    Tool(name="act", parameters=given).check(arguments)


@pytest.mark.parametrize(
    ("name", "arguments", "problem"),
    [("draft 3", {"b": "x"}, "'a' is a required"), ("pasted model", {"a": {"b": 1}}, "'string'")],
)
def test_a_corrected_schema_keeps_its_rules(name, arguments, problem):
    with pytest.raises(ValueError, match=problem):
        Tool(name="act", parameters=SCHEMAS[name][0]).check(arguments)


def test_a_definition_that_two_pasted_models_give_differently_is_not_guessed():
    models = [{"$defs": {"B": each}, "$ref": "#/$defs/B"} for each in (TEXT, {"type": "integer"})]
    with pytest.raises(InvalidRequestError, match="isn't in the schema itself"):
        Tool(name="act", parameters={"properties": {"a": {"anyOf": models}}}).check({})


def test_a_service_that_takes_any_valid_schema_gets_the_corrections_alone():
    provider = OpenAI("m", base_url="https://api.groq.com/openai/v1", api_key=w.KEY)
    schema = {"type": "object", "required": None, "anyOf": [{"required": ["a"]}]}
    body = provider.encode(Request(provider, "Hi", [Tool(name="act", parameters=schema)])).json()
    sent = body["tools"][0]["function"]["parameters"]
    assert sent == {"type": "object", "anyOf": [{"required": ["a"]}]}


async def test_a_union_keeps_its_properties_its_descriptions_and_its_rule():
    sent = await sent_schema(Anthropic, SCHEMAS["tagged union"][0])
    assert sent["properties"] == {
        "kind": {"anyOf": [{"const": "move"}, {"const": "say"}]},
        "to": TEXT,
        "words": TEXT,
    }
    assert sent["required"] == ["kind"]
    assert all(words in sent["description"] for words in ("exactly one", "About move", "About say"))


@w.each_format
async def test_a_schema_that_the_service_takes_keeps_its_bytes(vendor):
    schema = DRAFT_7 | {"properties": {"z": {"anyOf": [TEXT]}, "items": TEXT, "not": TEXT}}
    assert json.dumps(await sent_schema(vendor, schema)) == json.dumps(schema)


async def test_only_gemini_needs_a_reference_to_a_property_moved():
    schema = {"type": "object", "properties": {"a": TEXT, "b": {"$ref": "#/properties/a"}}}
    assert await sent_schema(OpenAI, schema) == schema
    sent = await sent_schema(Gemini, schema)
    assert (sent["properties"]["b"], sent["$defs"]) == (
        {"$ref": "#/$defs/Shared1"},
        {"Shared1": TEXT},
    )


async def test_claude_sees_aliases_for_the_parameter_names_that_it_refuses():
    properties = {"$top": TEXT, "_top": TEXT, "page[size]": {"$ref": "#/properties/$top"}}
    tool = Tool(
        name="find", parameters={"type": "object", "properties": properties, "required": ["$top"]}
    )
    written = {"_top_2": "a", "_top": "b", "page_size_": "c"}
    simulator = Simulator(call("find", **written), "Found.")
    client = Client(Anthropic("claude-opus-4-6", api_key=w.KEY, transport=simulator))
    history = [UserMessage(content="Find.")]
    response = await client.complete(history, [tool], max_tokens=99)
    [made] = response.tool_calls
    assert made.arguments == {"$top": "a", "_top": "b", "page[size]": "c"}

    history += [response.message, ToolMessage(tool_call_id=made.id, content="One.")]
    await client.complete(history, [tool], max_tokens=99)
    sent = simulator.calls[1]
    assert sent.messages[1].tool_calls[0].arguments == written
    assert sent.tools[0].parameters["required"] == ["_top_2"]
    jsonschema.validate(written, sent.tools[0].parameters)


@pytest.mark.parametrize("vendor", [Anthropic, OpenAI])
async def test_a_strict_tool_is_closed_or_else_refused_by_name(vendor):
    strict = {"extras": {"strict": True}}
    assert await sent_schema(vendor, w.CITY, **strict) == w.CITY | {"additionalProperties": False}
    with pytest.raises(InvalidRequestError, match="'act' is marked strict"):
        await sent_schema(vendor, {"type": "object", "additionalProperties": TEXT}, **strict)
