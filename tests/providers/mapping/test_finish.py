import pytest

from stackllm import Anthropic, AssistantMessage, Gemini, OpenAI, ToolCall, ToolMessage, UserMessage
from tests.providers import wires as w

USE = w.tool_use("a", "clean", {"all": True})
FUNCTION = [w.function("a", "clean", '{"all": true}')]


@pytest.mark.parametrize(
    ("vendor", "reply", "finish"),
    [
        (Anthropic, w.message(USE, stop="end_turn"), "tool_calls"),
        (Anthropic, w.message(w.text("Hi"), stop="tool_use"), "stop"),
        (Anthropic, w.message(stop="end_turn"), "stop"),
        (Anthropic, w.message(USE, stop="stop_sequence"), "error"),
        (Anthropic, w.message(USE, w.text("So"), stop="max_tokens"), "length"),
        (Anthropic, w.message(USE, w.text("No"), stop="refusal"), "content_filter"),
        (OpenAI, w.completion(None, "stop", tool_calls=FUNCTION), "tool_calls"),
        (OpenAI, w.completion("Hi", "tool_calls", tool_calls=[]), "stop"),
        (OpenAI, w.completion("Hi", "STOP"), "stop"),
        (OpenAI, w.completion("", "sensitive"), "content_filter"),
        (OpenAI, w.completion("Hi", "model_context_window_exceeded"), "length"),
        (Gemini, w.generated(w.function_call("clean", {"all": True}), finish=None), "tool_calls"),
        (Gemini, w.generated(), "stop"),
    ],
)
async def test_content_decides_between_stop_and_tool_calls_only(vendor, reply, finish):
    response = await w.received(vendor, reply)
    assert (response.finish_reason, response.problem) == (finish, None)


async def test_a_streamed_call_under_end_turn_is_a_tool_turn():
    reply = w.sse(w.begin(), w.start(0, USE), w.stop(0), *w.ending("end_turn"))
    assert (await w.streamed(Anthropic, reply))[0].finish_reason == "tool_calls"


def through_a_router():
    reply = w.completion("")
    reply["choices"][0]["native_finish_reason"] = "MALFORMED_FUNCTION_CALL"
    return reply


@pytest.mark.parametrize(
    ("vendor", "reply"),
    [
        (Gemini, w.generated(finish="MALFORMED_FUNCTION_CALL")),
        (Gemini, w.generated(finish="UNEXPECTED_TOOL_CALL")),
        (OpenAI, w.completion(None, "function_call_filter: MALFORMED_FUNCTION_CALL")),
        (OpenAI, through_a_router()),
        (Anthropic, w.message(USE, stop="schema_enforcement_failed")),
    ],
)
async def test_a_reason_that_blames_a_call_gives_words_for_the_model(vendor, reply):
    response = await w.received(vendor, reply)
    assert response.finish_reason == "error"
    assert "nothing was run" in response.problem


@w.each_format
@pytest.mark.parametrize(
    ("invented", "sent"),
    [("stock<|channel|>x", "stock__channel__x"), ("", "tool_"), ("1 + 1", "tool_1___1")],
)
async def test_an_invented_name_goes_back_in_a_form_that_the_service_takes(vendor, invented, sent):
    turn = AssistantMessage(tool_calls=[ToolCall(id="a", name=invented)])
    history = [UserMessage(content="Hi"), turn, ToolMessage(tool_call_id="a", content="Unknown.")]
    assert f"'name': '{sent}'" in str(await w.sent(vendor, history, tools=[w.CLEAN]))
    assert turn.tool_calls[0].name == invented
