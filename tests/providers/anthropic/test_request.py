import pytest

from stackllm import (
    Anthropic,
    AssistantMessage,
    DocumentBlock,
    ImageBlock,
    SystemMessage,
    TextBlock,
    ThinkingBlock,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from tests.providers import wires as w

ASK = UserMessage(content="Hi")
CALLS = AssistantMessage(tool_calls=[ToolCall(id="a", name="clean")])
EPHEMERAL = {"type": "ephemeral"}


async def sent_back(reply, **options):
    turn = (await w.received(Anthropic, reply)).message
    results = [ToolMessage(tool_call_id=call.id, content="done") for call in turn.tool_calls]
    return (await w.sent(Anthropic, [ASK, turn, *(results or [ASK])], options=options))["messages"]


async def test_a_late_system_message_joins_the_first():
    history = [SystemMessage(content="A"), ASK, SystemMessage(content="B"), ASK]
    body = await w.sent(Anthropic, history)
    assert body["system"] == "A\n\nB"
    assert [turn["role"] for turn in body["messages"]] == ["user", "user"]


async def test_a_plain_call_sends_no_sampling_field_and_no_output_config():
    assert list(await w.sent(Anthropic)) == ["model", "messages", "max_tokens"]


async def test_a_failed_result_is_flagged_and_may_hold_blocks():
    shot = ImageBlock.from_bytes(b"abc", "image/png")
    result = ToolMessage(tool_call_id="a", content=["It broke:", shot], is_error=True)
    [block] = (await w.sent(Anthropic, [ASK, CALLS, result]))["messages"][2]["content"]
    assert block["is_error"] is True
    assert [part["type"] for part in block["content"]] == ["text", "image"]


async def test_a_failed_result_is_never_empty():
    result = ToolMessage(tool_call_id="a", content="", is_error=True)
    assert (await w.sent(Anthropic, [ASK, CALLS, result]))["messages"][2]["content"][0]["content"]


async def test_a_result_takes_extras_of_its_own():
    result = ToolMessage(tool_call_id="a", content="Started.", extras={"status": "running"})
    [block] = (await w.sent(Anthropic, [ASK, CALLS, result]))["messages"][2]["content"]
    assert block["status"] == "running"
    assert "is_error" not in block


async def test_an_interleaved_turn_goes_back_as_it_came():
    turn = [
        w.thinking("First.", "one"),
        w.text("Searching."),
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"q": "x"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
        w.thinking("", "two"),
        w.text("Found.", citations=[{"type": "web_search_result_location", "url": "u"}]),
        {"type": "kind_to_come", "nested": {"a": None}},
        w.tool_use("toolu_1", "weather", {"z": 1, "a": 2}, caller={"type": "direct"}),
    ]
    back = (await sent_back(w.message(*turn, stop="tool_use")))[1]["content"]
    assert back == turn
    assert list(back[-1]["input"]) == ["z", "a"]


@pytest.mark.parametrize("blank", ["", " \n"])
async def test_blank_text_beside_a_call_is_left_out(blank):
    call = w.tool_use("toolu_1", "clean", {})
    assert (await sent_back(w.message(w.text(blank), call)))[1]["content"] == [call]


@pytest.mark.parametrize("content", [[], [w.text("")], [w.text("\n")]])
async def test_an_empty_turn_is_accepted_and_then_left_out(content):
    assert [turn["role"] for turn in await sent_back(w.message(*content))] == ["user", "user"]


async def test_unsigned_thinking_returns_to_a_compatible_server_but_not_to_anthropic():
    reply = w.message(w.thinking("Hm", ""), w.text("So."))
    assert (await sent_back(reply))[1]["content"] == reply["content"]
    assert (await sent_back(reply, base_url=None))[1]["content"] == "So."


async def test_hand_written_thinking_without_a_signature_is_left_out():
    turn = AssistantMessage(content=[ThinkingBlock(text="Hm"), "So."])
    assert (await w.sent(Anthropic, [ASK, turn, ASK]))["messages"][1]["content"] == [w.text("So.")]


async def test_a_paused_turn_resumes_untouched():
    search = {"type": "web_search_20260209", "name": "web_search", "max_uses": 2}
    dangling = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    server = w.Server(w.message(dangling, stop="pause_turn"), w.message(w.text("Done.")))
    client = w.client_for(Anthropic, server)
    paused = await client.complete([ASK], [search])
    assert (paused.paused, paused.finish_reason, paused.tool_calls) == (True, "stop", ())
    assert paused.raw["stop_reason"] == "pause_turn"

    resumed = await client.complete([ASK, paused.message], [search])
    assert server.body["tools"] == [search]
    assert server.body["messages"][1:] == [{"role": "assistant", "content": [dangling]}]
    assert not resumed.paused


async def test_a_white_space_question_is_refused():
    assert "messages[0] is only white space" in str(await w.refused(Anthropic, " \n"))


async def test_documents():
    documents = [
        DocumentBlock.from_bytes(b"%PDF-1", title="Report", citations=True),
        DocumentBlock.from_url("https://example.com/a.pdf"),
        DocumentBlock.from_text("Notes"),
    ]
    blocks = (await w.sent(Anthropic, [UserMessage(content=documents)]))["messages"][0]["content"]
    assert blocks[0] == {
        "type": "document",
        "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0x"},
        "title": "Report",
        "citations": {"enabled": True},
    }
    assert blocks[1]["source"] == {"type": "url", "url": "https://example.com/a.pdf"}
    assert blocks[2]["source"] == {"type": "text", "media_type": "text/plain", "data": "Notes"}


async def test_cache_hints_go_on_tools_system_blocks_and_results():
    history = [
        SystemMessage(content="Rules", cache="1h"),
        UserMessage(content=[TextBlock(text="Book", cache=True), "Question"]),
        CALLS,
        ToolMessage(tool_call_id="a", content="done", cache="5m"),
    ]
    body = await w.sent(Anthropic, history, tools=[w.CLEAN.replace(cache="1h")])
    assert body["tools"][0]["cache_control"] == EPHEMERAL | {"ttl": "1h"}
    assert body["system"] == [w.text("Rules", cache_control=EPHEMERAL | {"ttl": "1h"})]
    assert body["messages"][0]["content"] == [
        w.text("Book", cache_control=EPHEMERAL),
        w.text("Question"),
    ]
    assert body["messages"][2]["content"][0]["cache_control"] == EPHEMERAL | {"ttl": "5m"}


async def test_a_turns_cache_hint_skips_its_thinking():
    turn = AssistantMessage(content=["So.", ThinkingBlock(text="Hm", signature="s")], cache=True)
    blocks = (await w.sent(Anthropic, [ASK, turn, ASK]))["messages"][1]["content"]
    assert blocks == [w.text("So.", cache_control=EPHEMERAL), w.thinking("Hm", "s")]


async def test_prompt_cache_is_one_hint_at_the_root_and_counts_toward_the_four():
    assert (await w.sent(Anthropic, prompt_cache=True))["cache_control"] == EPHEMERAL
    four = [ASK.replace(cache=True)] * 4
    assert len((await w.sent(Anthropic, four))["messages"]) == 4
    assert "5 cache hints" in str(await w.refused(Anthropic, four, prompt_cache=True))


@pytest.mark.parametrize(
    ("reasoning", "thinking", "output_config"),
    [
        (2048, {"type": "enabled", "budget_tokens": 2048}, None),
        ("none", {"type": "disabled"}, None),
        ("xhigh", {"type": "adaptive"}, {"effort": "xhigh"}),
    ],
)
async def test_reasoning(reasoning, thinking, output_config):
    body = await w.sent(Anthropic, reasoning=reasoning)
    assert (body["thinking"], body.get("output_config")) == (thinking, output_config)


async def test_an_effort_that_anthropic_lacks_is_refused_by_name():
    assert "'minimal'" in str(await w.refused(Anthropic, reasoning="minimal"))


async def test_thinking_extras_merge_with_the_reasoning_setting():
    binding = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    body = await w.sent(Anthropic, reasoning="high", config={"thinking": binding})
    assert body["thinking"] == {"type": "adaptive", **binding}


async def test_an_output_config_extra_stands_alone_or_joins_the_format():
    config = {"output_config": {"effort": "low"}}
    assert (await w.sent(Anthropic, config=config))["output_config"] == {"effort": "low"}
    body = await w.sent(Anthropic, config=config, response_schema=w.CITY)
    assert body["output_config"].keys() == {"format", "effort"}


async def test_a_tool_takes_extras():
    body = await w.sent(Anthropic, tools=[w.WEATHER.replace(extras={"strict": True})])
    assert body["tools"][0]["strict"] is True


async def test_a_forced_choice_is_never_downgraded():
    options = {"model": "claude-opus-5-6"}
    body = await w.sent(Anthropic, tools=[w.WEATHER], tool_choice="required", options=options)
    assert body["tool_choice"] == {"type": "any"}


async def test_the_version_is_a_setting_and_betas_add_up():
    server = w.Server(w.says(Anthropic, "ok"))
    await w.client_for(Anthropic, server).complete("Hi")
    client = w.client_for(
        Anthropic, server, version="2026-10-21", headers={"Anthropic-Beta": "a,b"}
    )
    await client.complete("Hi", headers={"anthropic-beta": "b, c"})
    assert [r.headers["anthropic-version"] for r in server.requests] == ["2023-06-01", "2026-10-21"]
    assert server.requests[1].headers["anthropic-beta"] == "a,b,c"


async def test_count_tokens_sends_only_what_is_counted():
    server = w.Server({"input_tokens": 42})
    provider = w.provider_for(Anthropic, server, config=None)
    history = [SystemMessage(content="Rules"), ASK]
    assert await provider.count_tokens(history, [w.WEATHER], {"temperature": 0}) == 42
    assert server.requests[0].url.path == "/v1/messages/count_tokens"
    assert list(server.body) == ["model", "system", "messages", "tools"]
