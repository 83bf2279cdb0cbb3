import dataclasses
import traceback

import pytest
from pydantic import BaseModel

from stackllm import InvalidRequestError, Limits, Schema
from stackllm._schema.cache import SizedCache


def object_of(**properties):
    return {"type": "object", "properties": properties}


def test_a_changed_dict_is_checked_anew():
    source = object_of(n={"type": "integer"})
    assert Schema(source).parse('{"n": 1}') == {"n": 1}
    source["properties"]["n"]["type"] = "string"
    with pytest.raises(ValueError, match=r"\$\.n: 1 is not of type 'string'"):
        Schema(source).parse('{"n": 1}')


def test_classes_give_instances():
    @dataclasses.dataclass
    class Point:
        x: int

    assert Schema(Point).parse('{"x": 1}') == Point(1)
    with pytest.raises(ValueError, match=r"\$\.x: Field required"):
        Schema(Point).check({})


def test_a_recursive_class_still_has_an_object_at_its_root():
    class Node(BaseModel):
        children: list["Node"]

    schema = Schema(Node).json()
    assert schema["type"] == "object"
    Schema(schema).check({"children": [{"children": []}]})


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"type": "array"}, 'root must have "type": "object"'),
        ({"type": "OBJECT"}, 'lower case; write "object"'),
        (object_of(n={"type": "STRING"}), 'lower case; write "string"'),
        (object_of(n={"pattern": "(a"}), "isn't a regular expression"),
        (object_of(n={"type": "int"}), r"isn't valid JSON Schema at \$\.properties\.n\.type"),
        (object_of(n={"$ref": "#/$defs/gone"}), "isn't in the schema itself"),
        (object_of(n={"$ref": "http://127.0.0.1:9/n.json"}), "never fetched"),
        (object_of(n={"$ref": "file:///n.json"}), "never fetched"),
        (object_of(n={"maximum": float("inf")}), "maximum is infinite"),
        ({"type": "object", "$schema": 7}, r"\$schema must be a string"),
        (Exception, "Unable to generate"),
    ],
)
def test_a_bad_schema_is_refused_with_the_cause(source, cause):
    with pytest.raises(InvalidRequestError, match=f"answer.*{cause}"):
        Schema(source, "answer")


def test_nesting_is_limited_and_the_limit_adjustable():
    schema = object_of()
    for _ in range(35):
        schema = object_of(inner=schema)
    with pytest.raises(InvalidRequestError, match="more than 64 levels deep"):
        Schema(schema)
    assert Schema(schema, limits=Limits(max_schema_depth=80)).parse("{}") == {}
    with pytest.raises(ValueError, match="more than 3 levels deep"):
        Schema(object_of(), limits=Limits(max_json_depth=3)).parse('{"a": [[[1]]]}')


def test_a_schema_that_only_refers_to_itself_doesnt_crash():
    with pytest.raises(ValueError, match="refers to itself"):
        Schema({"type": "object", "$ref": "#"}).check({})


@pytest.mark.parametrize("text", ['{"n": NaN}', '{"n": 1', '{"n": 1} and more', ""])
def test_only_whole_strict_json_parses(text):
    with pytest.raises(ValueError, match="isn't valid JSON"):
        Schema(object_of()).parse(text)


def test_numbers_are_checked_as_they_were_written():
    price = Schema(object_of(n={"multipleOf": 0.01}))
    assert price.parse('{"n": 19.99}') == {"n": 19.99}
    assert price.parse(f'{{"n": {10**400}}}') == {"n": 10**400}
    for text, cause in [("19.995", "not a multiple of 0.01"), ("1e999", r"\$\.n is infinite")]:
        with pytest.raises(ValueError, match=cause):
            price.parse(f'{{"n": {text}}}')


def takes(schema, value):
    try:
        Schema(object_of(v=schema)).check({"v": value})
    except ValueError:
        return False
    return True


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^\p{L}+$"}, "Zoë", "Zoë\n"),
        ({"pattern": r"(?<=\p{Lu})([^\p{L}])\1$"}, "É--", "é--"),
        ({"pattern": r"^([A-Za-z]+ ?)+$"}, "a b", "a" * 500 + "!"),
        ({"pattern": r"^(?!\.)(?=.*\d)(\w+\.?)+$"}, "a.1", "1" * 500 + "!"),
        ({"pattern": r"^[^\W\d]\w{1,3}\d$"}, "Zoë٣", "1oe3"),
        ({"pattern": r"^[^\W\d]\\w\D$"}, "Z\\w!", "Z\\w٣"),
        ({"pattern": r"^(\w+ ?){1,1000}$"}, "a b", "a" * 500 + "!"),  # too large for Unicode's \w
        ({"pattern": r"^[\w-.]+[^]$"}, "a-.\n", "a+b"),
        ({"pattern": r"^(?<x>[a&&b])\k<x>$"}, "&&", "ab"),
        (
            {"patternProperties": {r"^\p{Lu}": True}, "additionalProperties": False},
            {"É": 1},
            {"é": 1},
        ),
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"minimum": 0, "exclusiveMinimum": True}, 0.5, 0),
        ({"items": [{"type": "string"}], "additionalItems": False}, ["a"], ["a", "b"]),
        ({"uniqueItems": True}, [{"a": 1}, {"a": True}], [{"a": 1}, {"a": 1.0}]),
    ],
)
def test_other_generators_forms_are_checked_as_they_mean(schema, good, bad):
    assert takes(schema, good)
    assert not takes(schema, bad)


def test_a_recursive_union_takes_linear_time():
    def branch(op):
        return object_of(args={"items": {"$ref": "#"}}, op={"const": op})

    draft = "http://json-schema.org/draft-07/schema#"
    schema = Schema({"$schema": draft, "type": "object", "oneOf": [*map(branch, "abc")]})
    good, bad = {"op": "a"}, {"op": "z"}
    for _ in range(30):  # 3**30 visits, if each branch checked the children again
        good, bad = {"args": [good], "op": "c"}, {"args": [bad], "op": "c"}
    schema.check(good)
    with pytest.raises(ValueError, match="not valid under any"):
        schema.check(bad)


@pytest.mark.parametrize(
    "source", [dict[str, int], {"type": "object", "additionalProperties": {"type": "integer"}}]
)
def test_a_models_keys_are_escaped_in_an_error_and_its_causes(source):
    with pytest.raises(ValueError, match=r"\\x1b") as caught:
        Schema(source).check({"\x1b[2J\nforged": "no"})
    printed = "".join(traceback.format_exception(caught.value))
    assert "\x1b" not in printed
    assert "\nforged" not in printed


def test_the_cache_keeps_what_is_in_use_within_its_size():
    cache, made = SizedCache(10_000), []
    for key in [k for other in range(20) for k in ("hot", other)] + [0, 19]:
        cache.get(key, lambda key=key: made.append(key) or True, lambda _: 2000)
    assert made == ["hot", *range(20), 0]
