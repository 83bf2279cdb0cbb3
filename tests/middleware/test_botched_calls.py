"""What `ToolLoop` and `Reask` do when the model botches a tool call."""

import httpx
import pytest

from stackllm import (
    InvalidToolCallError,
    MalformedToolCallError,
    OpenAI,
    ToolLoopError,
    UserMessage,
)
from stackllm.middleware import Reask, ToolLoop
from stackllm.testing import Simulator, answer, call, fail, forever, say, think
from stackllm_middleware._shared.correction import is_call_markup
from tests.calls import ask, client_for, each_mode, each_vendor, schema_of

TAGGED = '<tool_call>\n{"name": "stock", "arguments": {"part": "hinge"}}\n</tool_call>'
REJECTED = fail(400, "The arguments don't fit.", code="tool_use_failed")
BAR, GAP = "\uff5c", "\u2581"


def stock(part: str) -> int:
    return 12


@pytest.mark.parametrize(
    "text",
    [
        TAGGED,
        f"Let me check.\n\n{TAGGED}",
        f"<think>I need `stock`.</think>\n{TAGGED}",
        f"{TAGGED}\nI will wait for the result.",
        f"```xml\n{TAGGED}\n```",
        '<tool_call>{"name": "stock", "arguments": {"part": "hin',
        '<tool_call>{"name": "invented", "arguments": {}}</tool_call>',
        "<tool_call>",
        "<tool_call>stock\n<arg_key>part</arg_key><arg_value>a</arg_value>\n</tool_call>",
        "<function=stock>\n<parameter=part>\nhinge\n</parameter>\n</function>\n</tool_call>",
        'Checking. <function=stock>{"part": "hinge"}</function>',
        '<function_calls>\n<invoke name="stock">\n</invoke>\n</function_calls>',
        '<minimax:tool_call><invoke name="stock"></invoke></minimax:tool_call>',
        '[TOOL_CALLS][{"name": "stock", "arguments": {}}]',
        '[TOOL_CALLS]stock[ARGS]{"part": "hinge"}',
        '<|python_tag|>{"name": "stock", "parameters": {}}',
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.stock:0<|tool_call_end|>",
        f"<{BAR}tool{GAP}calls{GAP}begin{BAR}><{BAR}tool{GAP}call{GAP}begin{BAR}>stock",
        f'One moment.\n<{BAR}DSML{BAR}invoke name="stock">\n</{BAR}DSML{BAR}invoke>',
        "<|tool_call>call:stock{part:1}<tool_call|>",
        "<|channel|>commentary to=functions.stock <|constrain|>json<|message|>{}",
        'functools[{"name": "stock", "arguments": {}}]',
        'I will look.\n```tool_code\nprint(stock(part="hinge"))\n```',
        'print(default_api.stock(part="hinge"))',
        '{"name": "stock", "parameters": {"part": "hinge"}}',
        '{"name": "stock", "parameters": {}}; {"name": "stock", "parameters": {}}',
        '```json\n[{"type": "function", "function": {"name": "stock", "arguments": "{}"}}]\n```',
        '[stock(part="hinge")]',
    ],
)
def test_calls_written_as_text_are_recognised(text):
    assert is_call_markup(text, ["stock"])


@pytest.mark.parametrize(
    "text",
    [
        "",
        "12 in stock (hinges)",
        "stock(s)",
        "Qwen wraps a call to stock in <tool_call> tags.",
        "<tool_call> is the tag that Qwen uses for stock and any other tool.",
        "The stock tool would be wrapped in <tool_call> and </tool_call>",
        f"Qwen writes it like this:\n```\n{TAGGED}\n```",
        f"Qwen writes it like this:\n{TAGGED}\nThe server then parses it.",
        'It is written `<function=stock>{"part": "hinge"}</function>`',
        'For example:\n<tool_call>{"name": "get_weather", "arguments": {}}</tool_call>',
        'Mistral writes [TOOL_CALLS][{"name": "stock"}] and the server parses that.',
        f"<think>Perhaps {TAGGED}</think>There are 12.",
        '```python\nstock(part="hinge")\n```',
        '{"name": "Ada", "arguments": ["for", "against"]}',
        '{"name": "stock", "description": "Counts.", "parameters": {}}',
        '{"name": "stock", "count": 12}',
    ],
)
def test_an_answer_about_markup_is_an_answer(text):
    assert not is_call_markup(text, ["stock"])


@each_vendor
@each_mode
async def test_the_model_is_told_and_only_its_real_call_runs(vendor, streamed):
    model = Simulator(say(TAGGED).with_usage(5, 5), call("stock", part="bolt"), "12 bolts.")
    client = client_for(model, ToolLoop([stock]), vendor=vendor)
    response = await ask(client, streamed, tool_choice="required")
    assert "written as text" in model.calls[1].text
    assert [received.tool_choice for received in model.calls] == ["required", "required", None]
    assert [message.text for message in response.new_messages] == ["", "12", "12 bolts."]
    assert response.new_messages[0].tool_calls[0].arguments == {"part": "bolt"}


async def test_a_stream_is_told_to_forget_the_botched_turn():
    events = []
    client = client_for(Simulator(TAGGED, "Done."), ToolLoop([stock]))
    await client.complete("Hi", on_event=events.append)
    kinds = [event.type for event in events if event.type != "text_delta"]
    assert kinds == ["turn_discarded", "turn_end"]


async def test_the_correction_stays_in_the_history_when_thinking_is_bound_to_it():
    model = Simulator(TAGGED, think("Ah.") + call("stock", part="a"), "Done.")
    response = await client_for(model, ToolLoop([stock])).complete("Hi")
    assert model.calls[2].messages[:3] == model.calls[1].messages
    assert [m.role for m in response.new_messages[:3]] == ["assistant", "user", "assistant"]


@each_mode
@pytest.mark.parametrize("layer", [ToolLoop([stock]), Reask()], ids=["ToolLoop", "Reask"])
async def test_a_call_that_the_service_rejects_is_asked_for_again(layer, streamed):
    model = Simulator(REJECTED, "Done.")
    response = await ask(client_for(model, layer, vendor=OpenAI), streamed)
    assert response.new_messages == (response.message,)
    assert "The arguments don't fit." in model.calls[1].text


@pytest.mark.parametrize("layer", [ToolLoop([stock]), Reask()], ids=["ToolLoop", "Reask"])
@pytest.mark.parametrize("options", [{}, {"response_schema": schema_of(n="integer")}])
async def test_a_problem_on_the_response_is_told_and_its_calls_dont_run(layer, options):
    async def botch_once(request, call_next):
        response = await call_next(request)
        botched = response.replace(finish_reason="error", problem="Bad call.")
        return botched if response.tool_calls else response

    botch_once.place = "wire"
    model = Simulator(call("stock", part="a"), '{"n": 1}')
    response = await client_for(model, layer, botch_once).complete("Hi", **options)
    assert (len(response.new_messages), model.calls[1].tool_results) == (1, [])
    assert "Bad call." in model.calls[1].text


@pytest.mark.parametrize("reasking", [False, True])
async def test_markup_in_place_of_a_structured_answer_is_a_botched_call(reasking):
    steps = [say(TAGGED), say(TAGGED), answer({"n": 1})]
    model = Simulator(*[step.with_usage(1, 1) for step in steps])
    client = client_for(model, ToolLoop([stock]), *[Reask()] * reasking)
    response = await client.complete("Hi", response_schema=schema_of(n="integer"))
    assert (response.parsed, response.total_tokens.total) == ({"n": 1}, 6)
    assert "written as text" in model.calls[1].text


@pytest.mark.parametrize(
    ("layer", "tools", "step", "kind"),
    [
        (ToolLoop([stock], 2), [], say(TAGGED), ToolLoopError),
        (ToolLoop([stock], 2), [], REJECTED, ToolLoopError),
        (Reask(), [stock], say(TAGGED), InvalidToolCallError),
        (Reask(), [stock], REJECTED, MalformedToolCallError),
    ],
)
async def test_a_botched_turn_is_never_the_answer(layer, tools, step, kind):
    model = Simulator(forever(step))
    with pytest.raises(kind) as caught:
        await client_for(model, layer, vendor=OpenAI).complete("Hi", tools)
    assert (len(model.calls), caught.value.new_messages) == (2, ())
    assert caught.value.response.problem


async def test_reask_corrects_a_call_when_there_are_no_tools():
    model = Simulator(call("json", n=1), '{"n": 1}')
    client = client_for(model, Reask(), vendor=OpenAI)
    assert (await client.complete("Hi", response_schema=schema_of(n="integer"))).parsed == {"n": 1}
    assert "there are none" in model.calls[1].text


async def test_an_answer_that_the_service_rejects_gets_the_users_own_correction():
    model = Simulator('{"n": 1}')
    error = {"code": "json_validate_failed", "message": "Bad JSON.", "failed_generation": "{n"}
    replies = [httpx.Response(400, json={"error": error})]
    transport = httpx.MockTransport(
        lambda request: replies.pop() if replies else model.handle_async_request(request)
    )
    client = client_for(transport, Reask(lambda e: f"Fix {e.output_content}"), vendor=OpenAI)
    await client.complete([UserMessage(content="Hi")], response_schema=schema_of(n="integer"))
    assert [message.text for message in model.calls[0].messages[-2:]] == ["{n", "Fix {n"]


@pytest.mark.parametrize("finish", ["error", "content_filter", "stop"])
async def test_a_whole_call_runs_only_if_the_turn_ended_normally(finish):
    async def relabel(request, call_next):
        return (await call_next(request)).replace(finish_reason=finish)

    model = Simulator(call("stock", part="a"), "Done.")
    response = await client_for(model, ToolLoop([stock]), relabel).complete("Hi")
    assert any(m.role == "tool" for m in response.new_messages) == (finish == "stop")
