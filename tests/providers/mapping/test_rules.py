"""What every vendor refuses, and what every vendor does alike."""

import asyncio
import copy

import httpx
import pytest

import stackllm as s
from stackllm import Anthropic, Gemini, OpenAI
from tests.providers import wires as w

ASK = {"role": "user", "content": "Hi"}
RULES = {"role": "system", "content": "Rules"}
IMAGE = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}


def calls(*ids, **fields):
    return {"role": "assistant", "tool_calls": [{"id": i, "name": "clean", **fields} for i in ids]}


def result(id):
    return {"role": "tool", "tool_call_id": id, "content": "done"}


def user(*content):
    return {"role": "user", "content": list(content)}


def settings(vendor, body):
    return body["generationConfig"] if vendor is Gemini else body


@w.each_vendor
@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([], "messages is empty"),
        ([calls("a"), result("a")], "messages[0] has role assistant"),
        ([ASK, RULES], "messages[1] has role system"),
        ([ASK, {"role": "assistant", "content": "Prefill"}], "messages[1] has role assistant"),
        ([RULES | {"content": ""}, ASK], "messages[0] is an empty system message"),
        ([RULES | {"content": [IMAGE]}, ASK], "messages[0]: content[0] is of type 'image'"),
        ([ASK | {"content": ""}], "messages[0] is an empty user message"),
        ([user()], "messages[0] is an empty user message"),
        ([user(IMAGE, w.text(""))], "messages[0].content[1] is empty text"),
        ([user({"type": "image"})], "messages[0].content[0].source"),
        ([user({"type": "thinking", "text": "Hm"})], "messages[0].content[0]"),
        ([ASK, {"role": "assistant", "content": [IMAGE]}, ASK], "messages[1].content[0]"),
        ([ASK, {"role": "assistant"}, ASK], "messages[1] is an assistant turn with no content"),
        ([ASK, result("a")], "messages[1] answers tool_call_id 'a'"),
        ([ASK, calls("a"), result("a"), result("a")], "messages[3] answers"),
        ([ASK, calls("a", "b"), result("a")], "call 'b', which has no result"),
        ([ASK, calls("a"), ASK], "call 'a', which has no result"),
        ([ASK, calls("a", "a"), result("a")], "two tool calls with the id 'a'"),
        ([ASK, calls("a", arguments=None), ASK, result("b")], "messages[3] answers"),
        ([ASK | {"content": "a\ud83d"}], "messages[0].content"),
        ([ASK, calls("a", arguments={"s": "\udc00"}), result("a")], "lone surrogate"),
        ([ASK, calls("a", arguments={"n": float("nan")}), result("a")], "arguments.n is NaN"),
    ],
)
async def test_a_bad_conversation_is_refused_by_position(vendor, messages, words):
    error = await w.refused(vendor, messages)
    assert isinstance(error, s.InvalidRequestError)
    assert words in str(error)


@w.each_vendor
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"tools": [w.CLEAN, w.CLEAN]}, "tools[1] repeats the name"),
        ({"tools": [{"name": "get weather"}]}, "tools[0].name"),
        ({"tools": [{"name": "a\n"}]}, "tools[0].name"),
        ({"tools": [{"name": "a", "parameters": {"type": "array"}}]}, "tools[0].parameters"),
        ({"tools": [{"name": "a", "parameters": w.CITY | {"required": 1}}]}, "valid JSON Schema"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": [w.CLEAN], "tool_choice": {"type": "tool", "name": "x"}}, "among the tools"),
        ({"response_schema": {"type": "string"}}, "response_schema"),
        ({"response_schema": w.CITY | {"$ref": f"{w.URL}/schema"}}, "never fetched"),
        ({"tools": [{"name": "a", "parameters": w.CITY | {"$ref": w.URL}}]}, "never fetched"),
        ({"config": {"model": "other"}}, "extras.model contradicts"),
        ({"config": {"stream": True}}, "extras.stream contradicts"),
        ({"config": {"temperature": 0, "extras": {"temperature": 1}}}, "temperature contradicts"),
        ({"config": {"top_k": float("inf")}}, "top_k is infinite"),
        ({"headers": {"x-note": "a\r\nx-evil: 1"}}, "on one line"),
        ({"headers": {"x\r\nevil": "1"}}, "a name may hold only"),
    ],
)
async def test_a_bad_argument_is_refused_by_name(vendor, arguments, words):
    error = await w.refused(vendor, **arguments)
    assert isinstance(error, s.InvalidRequestError)
    assert words in str(error)


@pytest.mark.parametrize(
    ("vendor", "good", "bad"),
    [(Anthropic, "9" * 128, "a.b"), (OpenAI, "9" * 64, "a" * 65), (Gemini, "_a.b:c", "9a")],
)
async def test_each_vendor_has_its_rule_for_tool_names(vendor, good, bad):
    assert good in str(await w.sent(vendor, tools=[{"name": good}]))
    assert bad in str(await w.refused(vendor, tools=[{"name": bad}]))


@pytest.mark.parametrize("vendor", [OpenAI, Gemini])
async def test_another_vendors_server_tool_or_block_is_refused_by_name(vendor):
    search = {"type": "web_search_20260209", "name": "web_search"}
    assert "server tool 'web_search'" in str(await w.refused(vendor, tools=[search]))
    block = s.OpaqueBlock(data={"type": "search_result"}, wire_format="anthropic")
    assert "'search_result'" in str(await w.refused(vendor, [user(block)]))


@w.each_vendor
async def test_a_model_without_images_refuses_one(vendor):
    error = await w.refused(vendor, [user(IMAGE)], options={"capabilities": {"images": False}})
    assert isinstance(error, s.UnsupportedContentBlockError)


@w.each_vendor
async def test_a_schema_without_its_layer_is_refused(vendor):
    with pytest.raises(s.InvalidRequestError, match="StructuredOutput layer"):
        await w.client_for(vendor, layers=[]).complete("Hi", response_schema=w.CITY)


@pytest.mark.parametrize("vendor", [OpenAI, Gemini])
async def test_cache_hints_are_dropped_where_caching_is_automatic(vendor):
    hinted = [RULES | {"cache": True}, user(w.text("Hi", cache="1h"))]
    body = await w.sent(vendor, hinted, tools=[w.CLEAN.replace(cache=True)], prompt_cache=True)
    assert body == await w.sent(vendor, [RULES, user("Hi")], tools=[w.CLEAN])


@w.each_vendor
async def test_extras_pass_untouched_and_an_equal_one_is_ignored(vendor):
    extras = {"zeta": {"b": None, "a": 1}, "alpha": 1, "model": "m", "stream": False}
    body = settings(vendor, await w.sent(vendor, config=extras))
    assert list(body.items())[-2:] == [("alpha", 1), ("zeta", {"b": None, "a": 1})]
    assert "stream" not in body


@pytest.mark.parametrize(
    ("vendor", "key"), [(Anthropic, "stop_sequences"), (OpenAI, "stop"), (Gemini, "stopSequences")]
)
@pytest.mark.parametrize(("extra", "merged"), [(["B", "C"], ["A", "B", "C"]), ([1], ["A", "B"])])
async def test_stop_lists_merge(vendor, key, extra, merged):
    body = await w.sent(vendor, config={"extras": {key: extra}}, stop_sequences=["A", "B"])
    assert settings(vendor, body)[key] == merged


@w.each_vendor
async def test_key_order_is_kept_and_the_arguments_are_left_alone(vendor):
    schema = {"type": "object", "properties": {"zebra": {}, "aardvark": {}}}
    arguments = {
        "messages": [ASK, calls("a:1", arguments={"yak": 1, "bison": 2}), result("a:1")],
        "tools": [{"name": "clean", "parameters": schema}],
        "config": {"output_config": {"effort": "low"}, "thinkingConfig": {"a": 1}},
        "response_schema": w.CITY,
    }
    before = copy.deepcopy(arguments)
    body = str(await w.sent(vendor, **arguments))
    assert body.index("zebra") < body.index("aardvark")
    assert body.index("yak") < body.index("bison")
    assert arguments == before


@w.each_vendor
async def test_calls_go_to_the_wire_concurrently(vendor):
    everyone = asyncio.Barrier(5)

    async def answer(request):
        await everyone.wait()
        return httpx.Response(200, json=w.says(vendor, "ok"))

    client = w.client_for(vendor, httpx.MockTransport(answer))
    async with asyncio.timeout(30):
        responses = await asyncio.gather(*(client.complete("Hi") for _ in range(5)))
    assert [response.text for response in responses] == ["ok"] * 5
