import base64

import pytest

from stackllm import (
    AssistantMessage,
    DocumentBlock,
    Gemini,
    ImageBlock,
    ServerTool,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from tests.providers import wires as w

ASK = UserMessage(content="Hi")
CALLS = AssistantMessage(tool_calls=[ToolCall(id=id, name="clean") for id in "ab"])


def answers(turn, **fields):
    return [ToolMessage(tool_call_id=c.id, **{"content": c.name} | fields) for c in turn.tool_calls]


async def test_a_whole_request():
    server = w.Server(w.says(Gemini, "ok"))
    history = [SystemMessage(content="A"), SystemMessage(content="B"), ASK]
    await w.client_for(Gemini, server).complete(history, [w.WEATHER], top_p=1, stop_sequences=["X"])
    declaration = {"name": "weather", "description": w.WEATHER.description}
    assert server.requests[0].url == f"{w.URL}/v1beta/models/m:generateContent"
    assert server.body == {
        "systemInstruction": {"parts": [{"text": "A\n\nB"}]},
        "contents": [{"role": "user", "parts": [{"text": "Hi"}]}],
        "tools": [{"functionDeclarations": [declaration | {"parametersJsonSchema": w.CITY}]}],
        "generationConfig": {"maxOutputTokens": 100, "topP": 1, "stopSequences": ["X"]},
    }


async def test_only_what_was_set_is_sent():
    assert list(await w.sent(Gemini, options={"config": None})) == ["contents"]


@pytest.mark.parametrize(
    ("choice", "config"),
    [
        ("auto", {"mode": "AUTO"}),
        ("required", {"mode": "ANY"}),
        ("none", {"mode": "NONE"}),
        ({"type": "tool", "name": "weather"}, {"mode": "ANY", "allowedFunctionNames": ["weather"]}),
    ],
)
async def test_tool_choices(choice, config):
    body = await w.sent(Gemini, tools=[w.WEATHER], tool_choice=choice)
    assert body["toolConfig"] == {"functionCallingConfig": config}


async def test_extras_are_camel_cased_and_put_where_the_service_takes_them():
    extras = {"top_k": 3, "safety_settings": [], "cacheControl": {"mode": "OFF"}}
    body = await w.sent(Gemini, config=extras | {"continuation_token": "t"})
    assert body["generationConfig"] == {"maxOutputTokens": 100, "topK": 3}
    assert body.keys() >= {"safetySettings", "cacheControl", "continuationToken"}


async def test_signatures_return_on_their_parts_and_minted_ids_stay_home():
    parts = [
        {"text": "Hm", "thought": True},
        {"executableCode": {"code": "1"}, "thoughtSignature": "zero"},
        w.function_call("weather", {"city": "Oslo"}, "one"),
        w.function_call("clean", {}, id="given"),
        {"text": "", "thoughtSignature": "two"},
    ]
    turn = (await w.received(Gemini, w.generated(*parts))).message
    contents = (await w.sent(Gemini, [ASK, turn, *reversed(answers(turn))]))["contents"]
    assert contents[1] == {"role": "model", "parts": parts}
    assert contents[2]["role"] == "user"
    assert [part["functionResponse"] for part in contents[2]["parts"]] == [
        {"name": "weather", "response": {"result": "weather"}},
        {"name": "clean", "id": "given", "response": {"result": "clean"}},
    ]


async def test_only_the_first_unsigned_call_gets_the_placeholder_signature():
    first, second = (await w.sent(Gemini, [ASK, CALLS, *answers(CALLS)]))["contents"][1]["parts"]
    assert base64.b64decode(first["thoughtSignature"]) == b"skip_thought_signature_validator"
    assert "thoughtSignature" not in second


async def test_a_failed_result_is_an_error_and_may_hold_an_image():
    content = ["It broke.", ImageBlock.from_bytes(b"abc", "image/png")]
    body = await w.sent(Gemini, [ASK, CALLS, *answers(CALLS, content=content, is_error=True)])
    result = body["contents"][2]["parts"][0]["functionResponse"]
    assert result["response"] == {"error": "It broke."}
    assert result["parts"] == [{"inlineData": {"mimeType": "image/png", "data": "YWJj"}}]


async def test_images_and_documents():
    content = [
        ImageBlock.from_url("https://example.com/a.JPG?size=2"),
        DocumentBlock.from_bytes(b"%PDF-1"),
        DocumentBlock.from_url("https://example.com/a"),
        DocumentBlock.from_text("Body", title="Notes"),
    ]
    assert (await w.sent(Gemini, [UserMessage(content=content)]))["contents"][0]["parts"] == [
        {"fileData": {"mimeType": "image/jpeg", "fileUri": "https://example.com/a.JPG?size=2"}},
        {"inlineData": {"mimeType": "application/pdf", "data": "JVBERi0x"}},
        {"fileData": {"mimeType": "application/pdf", "fileUri": "https://example.com/a"}},
        {"text": "Notes\n\nBody"},
    ]


@pytest.mark.parametrize(
    ("reasoning", "config"),
    [
        (512, {"thinkingBudget": 512}),
        ("none", {"thinkingBudget": 0}),
        ("low", {"thinkingLevel": "LOW"}),
    ],
)
async def test_reasoning_merges_with_a_thinking_extra(reasoning, config):
    shown = {"includeThoughts": True}
    body = await w.sent(Gemini, reasoning=reasoning, config={"thinkingConfig": shown})
    assert body["generationConfig"]["thinkingConfig"] == config | shown


async def test_a_server_tool_stands_beside_the_functions():
    search = ServerTool(definition={"googleSearch": {}}, wire_format="gemini")
    assert (await w.sent(Gemini, tools=[search, w.WEATHER]))["tools"][1] == {"googleSearch": {}}


async def test_what_gemini_lacks_is_refused_by_name():
    cited = UserMessage(content=[DocumentBlock.from_text("x", citations=True)])
    strict = w.WEATHER.replace(extras={"strict": True})
    assert "citations" in str(await w.refused(Gemini, [cited]))
    assert "'strict'" in str(await w.refused(Gemini, tools=[strict]))
    assert "'max'" in str(await w.refused(Gemini, reasoning="max"))


async def test_structured_output_is_native_except_beside_tools_on_older_models():
    arguments = {"tools": [w.WEATHER], "response_schema": w.CITY}
    config = (await w.sent(Gemini, **arguments))["generationConfig"]
    assert (config["responseMimeType"], config["responseJsonSchema"]) == (
        "application/json",
        w.CITY,
    )
    older = await w.sent(Gemini, **arguments, options={"model": "gemini-2.5-flash"})
    assert "responseJsonSchema" not in older["generationConfig"]
    assert "JSON Schema" in older["systemInstruction"]["parts"][0]["text"]


@pytest.mark.parametrize(
    ("model", "resource"),
    [("g", "models/g"), ("models/g", "models/g"), ("tunedModels/g", "tunedModels/g")],
)
async def test_paths(model, resource):
    server = w.Server(w.sse(w.says(Gemini, "ok")), {"totalTokens": 42})
    client = w.client_for(Gemini, server, model=model)
    await client.complete("Hi", on_event=[].append)
    assert await client.provider.count_tokens("Hi") == 42
    assert [request.url.raw_path.decode() for request in server.requests] == [
        f"/v1beta/{resource}:streamGenerateContent?alt=sse",
        f"/v1beta/{resource}:countTokens",
    ]
    assert server.body["generateContentRequest"]["model"] == resource


@pytest.mark.parametrize(
    ("model", "thinking"),
    [
        ("models/gemini-2.5-pro", {"thinkingBudget": 24576}),
        ("gemini-3-pro", {"thinkingLevel": "HIGH"}),
    ],
)
async def test_an_effort_is_a_budget_on_models_that_have_no_levels(model, thinking):
    body = await w.sent(Gemini, reasoning="high", options={"model": model})
    assert body["generationConfig"]["thinkingConfig"] == thinking


async def test_built_in_tools_beside_functions_are_switched_on_or_refused():
    tools = [w.WEATHER, ServerTool(definition={"googleSearch": {}}, wire_format="gemini")]
    assert (await w.sent(Gemini, tools=tools, tool_choice="auto"))["toolConfig"] == {
        "functionCallingConfig": {"mode": "VALIDATED"},
        "includeServerSideToolInvocations": True,
    }
    error = await w.refused(Gemini, tools=tools, options={"model": "gemini-2.5-flash"})
    assert "built-in tools and functions" in str(error)


async def test_a_forced_call_rules_out_json_output():
    body = await w.sent(Gemini, tools=[w.WEATHER], tool_choice="required", response_schema=w.CITY)
    assert "responseMimeType" not in body["generationConfig"]


async def test_a_choice_without_tools_is_left_out():
    assert "toolConfig" not in await w.sent(Gemini, tool_choice="none")


async def test_a_call_never_opens_the_contents():
    body = await w.sent(Gemini, [SystemMessage(content="Go."), CALLS, *answers(CALLS)])
    assert [turn["role"] for turn in body["contents"]] == ["user", "model", "user"]


async def test_gemma_3_gets_the_system_prompt_as_a_user_turn():
    history = [SystemMessage(content="Rules."), ASK]
    body = await w.sent(Gemini, history, options={"model": "gemma-3-27b-it"})
    assert "systemInstruction" not in body
    assert body["contents"][0] == {"role": "user", "parts": [{"text": "Rules."}]}


async def test_model_turns_before_a_call_join_its_turn():
    said = AssistantMessage(content="One moment.")
    turns = (await w.sent(Gemini, [ASK, said, CALLS, *answers(CALLS)]))["contents"]
    assert [turn["role"] for turn in turns] == ["user", "model", "user"]
    assert turns[1]["parts"][0] == {"text": "One moment."}
    assert len((await w.sent(Gemini, [ASK, said, said, ASK]))["contents"]) == 4


async def test_built_in_tools_alone_get_no_function_calling_mode():
    search = ServerTool(definition={"googleSearch": {}}, wire_format="gemini")
    assert "toolConfig" not in await w.sent(Gemini, tools=[search], tool_choice="auto")
