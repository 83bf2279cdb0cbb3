"""What a reply leaves for the next request, and what it bills."""

import pytest

from stackllm import Anthropic, ToolMessage, UserMessage, dump_messages, load_messages
from tests.providers import wires as w

ASK = UserMessage(content="Hi")
BOX = {"id": "box_1", "expires_at": "2099-01-01T00:00:00Z"}
FROM_CODE = w.tool_use("a", "clean", {}, caller={"type": "code_execution_20260120", "tool_id": "s"})
RESULT = ToolMessage(tool_call_id="a", content="Done.")


async def turn(*blocks, **fields):
    return (await w.received(Anthropic, w.message(*blocks, **fields))).message


@pytest.mark.parametrize(
    ("config", "sent"),
    [
        ({}, "box_1"),
        ({"container": "mine"}, "mine"),
        ({"container": {"skills": []}}, {"skills": [], "id": "box_1"}),
    ],
)
async def test_a_container_whose_code_awaits_a_result_goes_back_from_storage(config, sent):
    history = load_messages(dump_messages([ASK, await turn(FROM_CODE, container=BOX), RESULT]))
    assert (await w.sent(Anthropic, history, config=config))["container"] == sent


async def test_a_streamed_container_goes_back_with_its_paused_turn():
    last = {"type": "message_delta", "delta": {"stop_reason": "pause_turn", "container": BOX}}
    reply = w.sse(w.begin(), w.start(0, w.text("Running. ")), last, {"type": "message_stop"})
    paused, _ = await w.streamed(Anthropic, reply)
    body = await w.sent(Anthropic, [ASK, paused.message])
    assert (body["container"], body["messages"][1]["content"]) == ("box_1", "Running.")


async def test_a_container_that_nothing_waits_in_is_not_sent():
    direct = w.tool_use("a", "clean", {}, caller={"type": "direct"})
    assert "container" not in await w.sent(
        Anthropic, [ASK, await turn(direct, container=BOX), RESULT]
    )


async def test_a_blank_result_is_sent_as_no_text():
    body = await w.sent(Anthropic, [ASK, await turn(FROM_CODE), RESULT.replace(content="\n")])
    assert body["messages"][2]["content"][0]["content"] == ""


async def test_a_compaction_pauses_the_turn():
    reply = w.message({"type": "compaction", "content": "So far..."}, stop="compaction")
    response = await w.received(Anthropic, reply)
    assert (response.paused, response.finish_reason) == (True, "stop")


async def test_iterations_that_the_top_level_leaves_out_are_counted_by_model():
    own = {"input_tokens": 10, "output_tokens": 5}
    iterations = [
        {"type": "compaction", "input_tokens": 900, "output_tokens": 70},
        {"type": "advisor_message", "model": "claude-fable-5", **own, "cache_read_input_tokens": 3},
        {"type": "message", **own},
    ]
    response = await w.received(Anthropic, w.message(usage=own | {"iterations": iterations}))
    assert (response.tokens.input, response.tokens.output) == (923, 80)
    assert [(model, part.total) for model, part in response.tokens.parts] == [
        (None, 970),
        ("claude-fable-5", 18),
    ]
    assert response.usage.total_tokens == 15


async def test_hour_long_cache_writes_and_searches_are_counted():
    usage = {
        "input_tokens": 1,
        "cache_creation_input_tokens": 30,
        "cache_creation": {"ephemeral_5m_input_tokens": 10, "ephemeral_1h_input_tokens": 20},
        "server_tool_use": {"web_search_requests": 2},
    }
    tokens = (await w.received(Anthropic, w.message(usage=usage))).tokens
    assert (tokens.cache_write, tokens.cache_write_1h, tokens.web_searches) == (30, 20, 2)
