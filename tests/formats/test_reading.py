"""A caller's request: edited in its own format, translated to another, and malformed."""

import base64
import copy
import json
import random

import httpx
import pytest

import stackllm as s
from stackllm.formats._inward import INWARD_FORMATS, Reference, Route, inward_for
from stackllm.gateway import Gateway
from stackllm.middleware import default_layers
from tests.amounts import amount

PROVIDERS = {
    "anthropic": (s.Anthropic, "claude-opus-4-6"),
    "openai": (s.OpenAI, "gpt-6-sol"),
    "responses": (s.OpenAIResponses, "gpt-6-sol"),
    "gemini": (s.Gemini, "gemini-3.8-flash"),
}
each_format = pytest.mark.parametrize("name", INWARD_FORMATS)
each_pair = pytest.mark.parametrize(
    ("name", "target"), [(a, b) for a in INWARD_FORMATS for b in INWARD_FORMATS if a != b]
)
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(24)).decode()
URL = f"data:image/png;base64,{PNG}"
SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]}
NEW = {"newer_than_us": 7}
TOOL = {"name": "look", "description": "Looks."}
BODIES = {
    "anthropic": {
        "system": [{"type": "text", "text": "Rules.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Find Ann.", **NEW}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "SIGNED"},
                    {"type": "tool_use", "id": "c1", "name": "look", "input": {"q": "Ann"}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "c1",
                        "content": [
                            {"type": "text", "text": "Ann is in."},
                            {
                                "type": "image",
                                "source": {
                                    "type": "base64",
                                    "media_type": "image/png",
                                    "data": PNG,
                                },
                            },
                        ],
                    }
                ],
            },
        ],
        "tools": [{**TOOL, "input_schema": SCHEMA, **NEW}],
        "tool_choice": {"type": "auto"},
        "max_tokens": 5000,
        "thinking": {"type": "enabled", "budget_tokens": 2000},
        "metadata": {"user_id": "u"},
    },
    "openai": {
        "messages": [
            {"role": "developer", "content": "Rules."},
            {"role": "user", "content": [{"type": "text", "text": "Find Ann.", **NEW}]},
            {
                "role": "assistant",
                "content": None,
                "reasoning_details": [{"signature": "SIGNED"}],
                "tool_calls": [
                    {
                        "id": "c1",
                        "type": "function",
                        "function": {"name": "look", "arguments": '{"q": "Ann"}'},
                    }
                ],
            },
            {
                "role": "tool",
                "tool_call_id": "c1",
                "content": [
                    {"type": "text", "text": "Ann is in."},
                    {"type": "image_url", "image_url": {"url": URL}},
                ],
            },
        ],
        "tools": [{"type": "function", "function": {**TOOL, "parameters": SCHEMA, **NEW}}],
        "tool_choice": "auto",
        "max_completion_tokens": 5000,
        "reasoning_effort": "low",
        "user": "u",
    },
    "responses": {
        "instructions": "Rules.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Find Ann.", **NEW}]},
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "SIGNED"},
            {"type": "function_call", "call_id": "c1", "name": "look", "arguments": '{"q": "Ann"}'},
            {
                "type": "function_call_output",
                "call_id": "c1",
                "output": [
                    {"type": "input_text", "text": "Ann is in."},
                    {"type": "input_image", "image_url": URL},
                ],
            },
        ],
        "tools": [{"type": "function", **TOOL, "parameters": SCHEMA, **NEW}],
        "tool_choice": "auto",
        "max_output_tokens": 5000,
        "reasoning": {"effort": "low", "summary": "auto"},
        "store": False,
    },
    "gemini": {
        "system_instruction": {"parts": [{"text": "Rules."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Find Ann.", **NEW}]},
            {
                "role": "model",
                "parts": [
                    {
                        "functionCall": {"name": "look", "args": {"q": "Ann"}},
                        "thoughtSignature": "SIGNED",
                    }
                ],
            },
            {
                "role": "user",
                "parts": [
                    {
                        "functionResponse": {
                            "name": "look",
                            "response": {"found": "Ann is in."},
                            "parts": [{"inline_data": {"mime_type": "image/png", "data": PNG}}],
                        }
                    }
                ],
            },
        ],
        "tools": [
            {
                "functionDeclarations": [
                    {
                        **TOOL,
                        "parameters": SCHEMA | {"type": "OBJECT", "property_ordering": ["q"]},
                        **NEW,
                    }
                ]
            }
        ],
        "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}},
        "generationConfig": {"maxOutputTokens": 5000, "thinkingConfig": {"thinking_budget": 2000}},
    },
}


def asked_in(name, **more):
    model = PROVIDERS[name][1]
    named = {} if name == "gemini" else {"model": model}
    return inward_for(name).read(named | BODIES[name] | more, Route("generate", model))


def request_for(asked, target=None, model=None):
    kind, usual = PROVIDERS[target or asked.inward.wire_format]
    provider = kind(model or usual, api_key="k")
    request = s.Request(provider, asked.messages, asked.tools, asked.config)
    return request.replace(tool_choice=asked.tool_choice, response_schema=asked.response_schema)


def edited(asked, **changes):
    return asked.body_for(request_for(asked).replace(**changes))


def translated(asked, target, model=None, **changes):
    request = asked.portable(request_for(asked, target, model).replace(**changes))
    return request.provider.encode(request).json()


def renamed(message):
    """The message with "Ann" as "Bob" in its text."""
    if isinstance(message.content, str):
        return message.replace(content=message.content.replace("Ann", "Bob"))
    blocks = message.blocks
    return message.replace(
        content=[
            b.replace(text=b.text.replace("Ann", "Bob")) if b.type == "text" else b for b in blocks
        ]
    )


@each_format
def test_an_unchanged_request_is_the_callers_own_body(name):
    asked = asked_in(name, **NEW)
    assert edited(asked) is asked.body
    assert edited(asked, messages=[m.replace() for m in asked.messages]) == asked.body


@each_format
def test_a_new_system_message_changes_nothing_else(name):
    asked = asked_in(name, **NEW)
    before = copy.deepcopy(asked.body)
    body = edited(asked, messages=[s.SystemMessage(content="Be brief."), *asked.messages])
    key, text = asked.inward.turns_key, json.dumps(body)
    assert text.index("Be brief.") < text.index("Rules.")
    assert body[key][-len(before[key]) :] == before[key]
    assert body["tools"] == before["tools"]
    assert 7 in body.values()
    assert asked.body == before


@each_format
def test_an_edited_message_keeps_its_other_fields_and_none_of_its_old_text(name):
    asked = asked_in(name)
    text = json.dumps(edited(asked, messages=list(map(renamed, asked.messages))))
    assert "Find Ann" not in text
    assert "Ann is in" not in text
    assert all(each in text for each in ("Find Bob.", "Bob is in.", "SIGNED", PNG))
    assert text.lower().replace("_", "").count("newerthanus") == 2


def test_an_edited_chat_message_keeps_its_role_and_cache_hints():
    part = {"type": "text", "text": "Ann", "cache_control": {"type": "ephemeral"}}
    asked = asked_in(
        "openai", messages=[{"role": r, "content": [part]} for r in ("developer", "user")]
    )
    system, user = asked.messages
    messages = [renamed(system), user.replace(content=[*user.blocks, "More."])]
    assert edited(asked, messages=messages)["messages"] == [
        {"role": "developer", "content": [part | {"text": "Bob"}]},
        {"role": "user", "content": [part, {"type": "text", "text": "More."}]},
    ]


def test_an_edited_turn_keeps_reasoning_that_has_only_an_id():
    def items(name):
        said = [{"type": "output_text", "text": f"{name} is in.", "annotations": []}]
        return [
            {"role": "user", "content": "Who?"},
            {"type": "reasoning", "id": "rs_1", "summary": []},
            {"type": "message", "id": "msg_1", "role": "assistant", "content": said},
            {"role": "user", "content": "And?"},
        ]

    asked = asked_in("responses", input=items("Ann"), store=True)
    assert edited(asked, messages=list(map(renamed, asked.messages)))["input"] == items("Bob")


def test_a_result_with_no_id_answers_the_turn_before_it():
    ask, turn, result = BODIES["gemini"]["contents"]
    *_, last, answer = asked_in("gemini", contents=[ask, turn, ask, turn, result]).messages
    assert answer.tool_call_id == last.tool_calls[0].id


@each_pair
def test_translation_adds_nothing_that_varies(name, target):
    assert translated(asked_in(name), target) == translated(asked_in(name), target)


def test_a_layer_can_remove_one_block_of_the_system_prompt():
    varying, fixed = {"type": "text", "text": "request 17"}, BODIES["anthropic"]["system"][0]
    asked = asked_in("anthropic", system=[varying, fixed])
    assert edited(asked, messages=asked.messages[1:])["system"] == [fixed]


@each_format
def test_edited_and_added_tools(name):
    asked = asked_in(name)
    tools = [asked.tools[0].replace(description="Searches."), s.Tool(name="more")]
    body = edited(asked, tools=tools)
    again = inward_for(name).read(body, Route("generate", "m"))
    assert [(t.name, t.description) for t in again.tools] == [("look", "Searches."), ("more", "")]
    assert "newer_than_us" in json.dumps(body["tools"])
    assert "tools" not in edited(asked, tools=[], tool_choice=None)


@each_format
def test_changed_settings_replace_the_callers(name):
    asked = asked_in(name)
    config = asked.config.replace(max_tokens=4000, temperature=1.0, reasoning="high")
    body = edited(asked, config=config, tool_choice="none")
    again = inward_for(name).read(body, Route("generate", "m"))
    assert (again.config.declared(), again.tool_choice) == (config.declared(), "none")
    assert "5000" not in json.dumps(body)
    assert "2000" not in json.dumps(body)


def test_every_spelling_of_the_token_limit_is_seen_and_lowered():
    asked = asked_in("openai", max_tokens=1, n_predict=90_000, n=3)
    assert (asked.config.max_tokens, asked.choices) == (90_000, 3)
    body = edited(asked, config=asked.config.replace(max_tokens=50))
    assert [body[key] for key in ("max_tokens", "max_completion_tokens", "n_predict")] == [50] * 3
    # The service may ignore a foreign spelling, so alone it is no limit.
    asked = asked_in("openai", max_completion_tokens=None, n_predict=90_000)
    assert asked.config.max_tokens is None
    body = edited(asked, config=asked.config.replace(max_tokens=50))
    assert (body["max_completion_tokens"], body["n_predict"]) == (50, 50)
    for field in ({"Max_Tokens": 9999}, {"max_tokens": 0}, {"n_predict": -1}):
        with pytest.raises(s.InvalidRequestError, match=next(iter(field))):
            asked_in("openai", **field)
    with pytest.raises(s.InvalidRequestError, match="snake case"):
        asked_in("gemini", generationConfig={"maxOutputTokens": 1, "max_output_tokens": 9999})


@pytest.mark.parametrize("name", ["anthropic", "responses"])
def test_reasoning_that_we_wrote_never_reaches_the_formats_own_service(name):
    blocks = [s.ThinkingBlock(text="Foreign."), s.ToolCall(id="c1", name="look")]
    response = s.Response(message=s.AssistantMessage(content=blocks, origin="elsewhere"))
    written = inward_for(name).write(asked_in(name), response)
    key = inward_for(name).turns_key
    turn = written.get("output") or [{"role": "assistant", "content": written["content"]}]
    asked = asked_in(name, **{key: [BODIES[name][key][0], *turn, BODIES[name][key][-1]]})
    assert "Foreign." in json.dumps(asked.body)
    body = edited(asked)
    assert "Foreign." not in json.dumps(body)
    assert "thinking" not in body  # Claude refuses a budget for a loop that has no thinking


def test_stale_thinking_is_dropped_by_a_model_that_binds_it():
    asked = asked_in("anthropic", thinking={"type": "adaptive"})
    body = asked.body_for(request_for(asked, model="claude-opus-5-5").replace(edited=True))
    assert body["thinking"]["block_binding"] == {"prefix_mismatch_behavior": "drop_block"}


def test_a_block_that_we_would_refuse_is_left_to_the_service():
    broken = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    turn = {"role": "user", "content": [{"type": "text", "text": "Ann?"}, broken]}
    asked = asked_in("anthropic", messages=[turn])
    body = edited(asked, messages=list(map(renamed, asked.messages)))
    assert body["messages"][0]["content"] == [{"type": "text", "text": "Bob?"}, broken]


@each_pair
def test_a_tool_loop_is_translated_with_its_image_and_without_signatures(name, target):
    body = translated(asked_in(name), target)
    text = json.dumps(body)
    assert all(
        each in text for each in ("Rules.", "Find Ann.", "Ann is in.", "Looks.", PNG, "5000")
    )
    assert "SIGNED" not in text
    assert "newer" not in text
    again = inward_for(target).read(body, Route("generate", "m"))
    assert again.config.reasoning or (name, target) == ("gemini", "anthropic")
    assert again.tools[0].parameters == SCHEMA


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("openai", "n", 2),
        ("openai", "logprobs", True),
        ("openai", "web_search_options", {}),
        ("gemini", "safetySettings", [{"threshold": "BLOCK_LOW_AND_ABOVE"}]),
        ("responses", "previous_response_id", "resp_1"),
        ("responses", "tool_choice", {"type": "web_search"}),
        ("anthropic", "mcp_servers", [{"url": "https://a.example"}]),
        ("anthropic", "newer_than_us", 7),
        ("gemini", "cachedContent", "cachedContents/1"),
    ],
)
def test_a_field_with_no_counterpart_is_named_unless_a_layer_removes_it(name, field, value):
    asked, target = asked_in(name, **{field: value}), "gemini" if name != "gemini" else "openai"
    with pytest.raises(s.InvalidRequestError, match=field):
        translated(asked, target)
    assert field not in translated(asked, target, config=asked.config.replace(extras={}))


def test_a_vendor_run_tool_is_named():
    with pytest.raises(s.InvalidRequestError, match="web_search"):
        translated(asked_in("responses", tools=[{"type": "web_search"}]), "anthropic")


def test_settings_move_to_the_nearest_that_the_model_takes():
    hi = [{"role": "user", "content": "Hi"}]
    asked = asked_in(
        "openai", messages=hi, reasoning_effort="minimal", temperature=0.2, seed=1, n=1
    )
    body = translated(asked, "anthropic")
    assert body["output_config"] == {"effort": "low"}
    assert body.keys().isdisjoint({"temperature", "seed", "n", "user"})
    assert translated(asked_in("anthropic"), "openai")["reasoning_effort"] == "low"
    assert "reasoning_effort" not in translated(asked_in("anthropic"), "openai", "gpt-4.1")


def test_one_call_at_a_time_and_allowed_tools_are_translated():
    choice = translated(asked_in("openai", parallel_tool_calls=False), "anthropic")["tool_choice"]
    assert choice == {"type": "auto", "disable_parallel_tool_use": True}
    assert (
        translated(asked_in("anthropic", tool_choice=choice), "openai")["parallel_tool_calls"]
        is False
    )
    tools = [{"type": "function", "name": name} for name in ("look", "wipe")]
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": tools[:1]}
    body = translated(asked_in("responses", tools=tools, tool_choice=allowed), "anthropic")
    assert [tool["name"] for tool in body["tools"]] == ["look"]


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("anthropic", {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
        ("openai", {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
        ("responses", {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
        ("gemini", {"generationConfig": {"response_schema": SCHEMA | {"type": "OBJECT"}}}),
    ],
)
def test_an_output_schema_is_read(name, field):
    assert asked_in(name, **field).response_schema == SCHEMA


def test_state_at_the_vendor_and_other_models_are_found():
    file = {"type": "input_file", "file_id": "file_1"}
    data = {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"file_id":"no"}'}
    items = [{"role": "user", "content": [file]}, {"id": "msg_1"}, data]
    tools = [{"type": "file_search", "vector_store_ids": ["vs_1"]}]
    asked = asked_in("responses", input=items, tools=tools, conversation={"id": "conv_1"})
    found = asked.inward.references(asked.body)
    assert {each.id for each in found} == {"file_1", "msg_1", "vs_1", "conv_1"}
    reply = {"id": "resp_1", "output": [{"id": "ci_1", "container_id": "cntr_1"}]}
    assert Reference("container", "cntr_1") in asked.inward.introduced(reply)
    advisor = {"type": "advisor_20260301", "name": "advisor", "model": "dear"}
    assert inward_for("anthropic").other_models({"tools": [advisor]}) == ["dear"]
    assert inward_for("openai").other_models({"models": ["dear"]}) == ["dear"]


ODD = [
    None,
    True,
    0,
    -1,
    1.5,
    10**30,
    "",
    " ",
    "text",
    "user",
    [],
    [None],
    [[]],
    [{}],
    {},
    {"": {}},
]
ODD += [{"type": None}, {"type": []}, {"type": "text"}, ["a"], {"a": 1}]
KEYS = ["type", "role", "content", "id", "name", "tools", "tool_calls", "custom", "namespace", "n"]
KEYS += ["cache_control", "parts", "text", "thinking", "output_config", "response_format"]
KEYS += ["signature", "stream_options", "reasoning", "tool_choice", "function_call", "input"]


def mutated(body, dice):
    body, nodes = copy.deepcopy(body), []
    pending = [body]
    while pending:
        nodes.append(node := pending.pop())
        values = node.values() if isinstance(node, dict) else node
        pending += [value for value in values if isinstance(value, dict | list)]
    for node in dice.choices(nodes, k=dice.randint(1, 2)):
        value = copy.deepcopy(dice.choice(ODD if dice.random() < 0.8 else nodes))
        keys = list(node) if isinstance(node, dict) else range(len(node))
        if isinstance(node, dict) and dice.random() < 0.25:
            node[dice.choice(KEYS)] = value
        elif keys and dice.random() < 0.25:
            del node[dice.choice(keys)]
        elif keys:
            node[dice.choice(keys)] = value
    return body


async def meddle(request, call_next):
    messages = [s.SystemMessage(content="Be brief."), *map(renamed, request.messages)]
    config = request.config.replace(max_tokens=4000)
    return await call_next(request.replace(messages=messages, config=config, tools=(), edited=True))


@each_format
async def test_a_mutated_request_gets_a_200_or_a_4xx(name):
    gateways = []
    for target, (kind, model) in PROVIDERS.items():
        # The service takes anything, so that only the gateway can be at fault.
        answer = s.Response(message=s.AssistantMessage(content="{}"))
        body = inward_for(target).write(asked_in(target), answer)
        service = httpx.MockTransport(lambda _, body=body: httpx.Response(200, json=body))
        provider = kind(model, api_key="k", transport=service)
        for layers in (default_layers(), default_layers().add(meddle))[: 1 + (target == name)]:
            gateways.append(Gateway(s.Client(provider, layers=layers), keys={"key": {}}))
    path = next(iter(inward_for(name).routes))
    path = "/v1beta/models/m:generateContent" if name == "gemini" else path
    dice, statuses = random.Random(21), set()
    for _ in range(amount(in_ci=300, otherwise=50)):
        body = mutated({"model": "m"} | BODIES[name], dice)
        async with httpx.AsyncClient(transport=dice.choice(gateways).transport) as http:
            reply = await http.post(f"http://a.test{path}", json=body, headers={"x-api-key": "key"})
        assert reply.status_code == 200 or reply.status_code // 100 == 4, (reply.text, body)
        statuses.add(reply.status_code)
    assert statuses >= {200, 400}
