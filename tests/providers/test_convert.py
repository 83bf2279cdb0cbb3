import base64

import anthropic.types
import openai.types.chat
import pytest

from stackllm import (
    Anthropic,
    Gemini,
    InvalidRequestError,
    NamedTool,
    OpenAI,
    ProviderError,
    Request,
    ServerTool,
    Tool,
    ToolMessage,
    messages_from_anthropic,
)
from stackllm._records.tools import parse_tools
from stackllm.providers._convert import (
    messages_from_openai,
    messages_to_anthropic,
    messages_to_openai,
)
from tests.providers import wires as w

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n0000").decode()
PDF = base64.b64encode(b"%PDF-1.7 ").decode()
CALL = {"id": "c1", "type": "function", "function": {"name": "stock", "arguments": '{"n":1}'}}
CHAT = [
    {"role": "system", "content": "Rules"},
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "Look"},
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}},
            {
                "type": "file",
                "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{PDF}"},
            },
        ],
    },
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "12", "tool_call_id": "c1"},
]
USE = {"type": "tool_use", "id": "c1", "name": "stock", "input": {"n": 1}}
THOUGHT = {"type": "thinking", "thinking": "Hm", "signature": "sig"}
TURNS = [
    {"role": "user", "content": "Look"},
    {"role": "assistant", "content": [THOUGHT, USE]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "12"}]},
]
SCHEMA = {"type": "object", "properties": {}}


def parsed(messages):
    return list(Request(OpenAI("m"), messages).messages)


def test_each_format_comes_back_as_it_was_written():
    assert messages_to_openai(messages_from_openai(CHAT)) == CHAT
    exported = messages_to_anthropic(messages_from_anthropic(TURNS, "Rules"))
    assert exported == {"system": "Rules", "messages": TURNS}


def test_each_format_converts_to_the_other():
    assert messages_to_openai(TURNS) == [TURNS[0], *CHAT[2:]]
    turns = messages_to_anthropic(CHAT)["messages"]
    assert turns[1:] == [{"role": "assistant", "content": [USE]}, TURNS[2]]
    assert [block["source"]["data"] for block in turns[0]["content"][1:]] == [PNG, PDF]


def test_part_of_a_conversation_converts_too():
    assert messages_to_openai([ToolMessage(tool_call_id="c1", content="12")]) == CHAT[3:]
    assert messages_to_openai(CHAT[2:3]) == CHAT[2:3]
    assert messages_to_anthropic([]) == {"messages": []}


@pytest.mark.parametrize("vendor", [Anthropic, OpenAI, Gemini])
async def test_a_call_takes_either_format_as_it_is(vendor):
    assert await w.sent(vendor, CHAT) == await w.sent(vendor, messages_from_openai(CHAT))
    assert await w.sent(vendor, TURNS) == await w.sent(vendor, messages_from_anthropic(TURNS))


def test_the_sdks_objects_and_their_dumps_are_read():
    turn = openai.types.chat.ChatCompletionMessage(
        role="assistant", tool_calls=[CALL], annotations=[]
    )
    inner = {"role": "assistant", "tool_calls": turn.tool_calls}
    assert parsed([turn]) == parsed([turn.model_dump()]) == parsed([inner]) == parsed(CHAT[2:3])
    reply = anthropic.types.Message(
        id="m", type="message", role="assistant", model="m", content=[THOUGHT, USE],
        usage={"input_tokens": 1, "output_tokens": 1},
    )  # fmt: skip
    inner = {"role": "assistant", "content": reply.content}
    assert parsed([reply]) == parsed([reply.model_dump()]) == parsed([inner]) == parsed(TURNS[1:2])
    text = anthropic.types.TextBlock(type="text", text="Hi")
    for block in (text, text.model_dump()):
        assert parsed([{"role": "assistant", "content": [block]}])[0].content == "Hi"


def test_older_and_rarer_chat_messages_are_read():
    developer, user, call, result, broken = parsed(
        [
            {"role": "developer", "content": [{"type": "text", "text": "Rules"}]},
            {"role": "user", "content": "Hi", "name": "ann"},
            {"role": "assistant", "function_call": CALL["function"], "reasoning_content": "Hm"},
            {"role": "function", "name": "stock", "content": "12"},
            {
                "role": "assistant",
                "tool_calls": [CALL | {"function": {"name": "f", "arguments": "{"}}],
            },
        ]
    )
    assert (developer.role, developer.content, user.name) == ("system", "Rules", "ann")
    assert (call.tool_calls[0].id, call.reasoning) == (result.tool_call_id, "Hm")
    assert broken.tool_calls[0].arguments is None
    assert "JSON object" in broken.tool_calls[0].problem


def test_responses_items_join_into_turns():
    call = {"type": "function_call", "call_id": "c1", "name": "stock", "arguments": '{"n":1}'}
    messages = parsed(
        [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "id": "rs_1", "summary": []},
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": "So"}],
            },
            call,
            call | {"call_id": "c2"},
            {"type": "function_call_output", "call_id": "c1", "output": "12"},
        ]
    )
    assert [m.role for m in messages] == ["user", "assistant", "tool"]
    assert [b.type for b in messages[1].blocks] == ["opaque", "text", "tool_use", "tool_use"]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (
            {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]},
            "lacks the field 'id'",
        ),
        ({"choices": []}, r"pass its choices\[0\]\.message"),
        ({"role": "system", "content": [CHAT[1]["content"][1]]}, "holds only text"),
    ],
)
def test_a_malformed_message_is_named_by_its_own_position(message, words):
    with pytest.raises(InvalidRequestError, match=rf"messages\[3\].*{words}"):
        parsed([*TURNS, message])


@pytest.mark.parametrize(
    ("given", "own_format"),
    [
        (
            {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}},
            "openai",
        ),
        ({"type": "function", "name": "f", "description": None, "strict": True}, "responses"),
        ({"name": "f", "input_schema": SCHEMA, "strict": True}, "anthropic"),
    ],
)
def test_a_vendors_tool_keeps_its_further_fields_for_that_vendor_alone(given, own_format):
    assert parse_tools([given], own_format) == (Tool(name="f", extras={"strict": True}),)
    assert parse_tools([given], "gemini") == (Tool(name="f"),)


def test_custom_mcp_and_built_in_tools_are_told_apart():
    custom, search = {"type": "custom", "name": "f", "input_schema": SCHEMA}, {"type": "web_search"}
    assert parse_tools([custom], "anthropic") == (ServerTool(definition=custom),)
    assert parse_tools([custom, {"name": "f", "inputSchema": SCHEMA}, search], "responses") == (
        Tool(name="f"),
        Tool(name="f"),
        ServerTool(definition=search, wire_format="responses"),
    )


@pytest.mark.parametrize(
    ("given", "ours"),
    [
        ({"type": "function", "function": {"name": "f"}}, NamedTool(name="f")),
        ({"type": "function", "name": "f"}, NamedTool(name="f")),
        ({"type": "tool", "name": "f", "disable_parallel_tool_use": False}, NamedTool(name="f")),
        ({"type": "any"}, "required"),
        ({"type": "auto"}, "auto"),
    ],
)
def test_a_vendors_tool_choice_is_read(given, ours):
    assert Request(OpenAI("m"), "Hi", tool_choice=given).tool_choice == ours


@pytest.mark.parametrize(
    ("more", "blocks"),
    [({}, [THOUGHT, USE]), ({"provider_specific_fields": {"thought_signatures": ["sig"]}}, [USE])],
)
async def test_claudes_thinking_in_a_litellm_turn_goes_back_to_claude_alone(more, blocks):
    turn = {"role": "assistant", "content": None, "tool_calls": [CALL], **more}
    turn |= {"thinking_blocks": [THOUGHT], "reasoning_content": "Hm"}
    history = [TURNS[0], turn, {"role": "tool", "tool_call_id": "c1", "content": "12"}]
    assert (await w.sent(Anthropic, history))["messages"][1]["content"] == blocks
    assert "sig" not in str(await w.sent(OpenAI, history))


def test_a_cache_hint_on_a_whole_message_is_read():
    [message] = parsed([{"role": "user", "content": "Hi", "cache_control": {"type": "ephemeral"}}])
    assert message.cache is True


@pytest.mark.parametrize(
    ("part", "kind"),
    [
        ({"type": "image_url", "image_url": f"data:application/pdf;base64,{PDF}"}, "document"),
        ({"type": "file", "file": {"file_data": f"data:image/png;base64,{PNG}"}}, "image"),
        ({"type": "input_image", "image_url": "https://a.test/b", "detail": "original"}, "image"),
    ],
)
def test_a_part_becomes_the_block_that_its_content_needs(part, kind):
    assert parsed([{"role": "user", "content": [part]}])[0].blocks[0].type == kind


@pytest.mark.parametrize("provider", [OpenAI, Anthropic, Gemini])
@pytest.mark.parametrize(
    "strange",
    [
        {"type": "human", "content": "A-17"},
        {"type": "chat", "role": "user", "content": "A-17"},
        {"type": "human", "data": {"content": "A-17"}},
        {"type": "item_reference", "id": "msg_1"},
        {"type": "compaction", "encrypted_content": "A-17"},
        {"type": "message", "role": "assistant", "parts": [{"text": "A-17"}]},
    ],
)
def test_a_message_that_is_not_understood_is_refused(provider, strange):
    history = [{"role": "user", "content": "Hi"}, strange, {"role": "user", "content": "Go on."}]
    target = provider("m", api_key="test", config={"max_tokens": 9})
    for read in (list, messages_from_openai):
        with pytest.raises(ProviderError, match=r"messages\[1\]"):
            target.encode(Request(target, read(history)))


@pytest.mark.parametrize(
    "dumped",
    [
        {"type": "ai", "data": {"content": "A-17"}},
        {"lc": 1, "type": "constructor", "id": ["HumanMessage"], "kwargs": {"content": "A-17"}},
    ],
)
def test_a_dumped_langchain_message_is_not_taken_for_a_responses_item(dumped):
    with pytest.raises(InvalidRequestError, match="give a dict with a role and content"):
        messages_from_openai([dumped])


def test_openai_calls_are_not_lost_by_the_anthropic_converter():
    with pytest.raises(InvalidRequestError, match="tool_calls"):
        messages_from_anthropic([{"role": "assistant", "content": "x", "tool_calls": [CALL]}])
