"""Replies and streams in a caller's format, read back by our own decoders and by the SDKs."""

import json
import random

import anthropic
import httpx
import httpx2
import openai
import pytest
from google import genai

import stackllm as s
from stackllm.formats._inward import INWARD_FORMATS, Route, inward_for
from tests.amounts import amount

PROVIDERS = dict(
    zip(INWARD_FORMATS, (s.Anthropic, s.OpenAI, s.OpenAIResponses, s.Gemini), strict=True)
)
each_format = pytest.mark.parametrize("name", INWARD_FORMATS)
SCHEMA = {"type": "object"}
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "anthropic": {"messages": HI, "tools": [{"name": "f", "input_schema": SCHEMA}]},
    "openai": {
        "messages": HI,
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "stream_options": {"include_usage": True},
    },
    "responses": {"input": "Hi", "tools": [{"type": "function", "name": "f"}]},
    "gemini": {
        "contents": [{"parts": [{"text": "Hi"}]}],
        "tools": [{"functionDeclarations": [{"name": "f"}]}],
        "generationConfig": {"thinkingConfig": {"includeThoughts": True}},
    },
}
TOKENS = s.Tokens(input=30, output=12, cache_read=10, reasoning=5)


def asked_in(name, **more):
    return inward_for(name).read({"model": "m", **BODIES[name], **more}, Route("generate", "m"))


def reply(*blocks, finish=None, **fields):
    turn = s.AssistantMessage(content=blocks, origin="elsewhere")
    finish = finish or ("tool_calls" if turn.tool_calls else "stop")
    return s.Response(message=turn, finish_reason=finish, **{"tokens": TOKENS} | fields)


def call(number, name="f", **arguments):
    return s.ToolCall(id=f"c{number}", name=name, arguments=arguments)


def streamed(asked, events, response):
    writer = asked.inward.writer(asked)
    return b"".join([*map(writer.feed, events), writer.finish(response)])


def payloads(frames):
    lines = frames.decode().split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


async def read_back(name, content):
    is_stream = isinstance(content, bytes)
    answer = {"content": content, "headers": {"content-type": "text/event-stream"}}
    transport = httpx.MockTransport(
        lambda _: httpx.Response(200, **(answer if is_stream else {"json": content}))
    )
    provider = PROVIDERS[name]("m", api_key="k", transport=transport, config={"max_tokens": 999})
    client = s.Client(provider, layers=[])
    if not is_stream:
        return await client.complete("Hi")
    async with client.stream("Hi") as stream:
        return await stream.response()


def gist(response):
    calls = [(c.id, c.name, c.arguments) for c in response.tool_calls]
    return (
        response.text,
        calls,
        response.tokens.input,
        response.tokens.output,
        response.finish_reason,
    )


def random_turn(dice):
    """A response, and a stream of it in which the calls' pieces may interleave."""

    def text():
        return "".join(dice.choices('ab \n"\\é{}\u2028😀%', k=dice.randint(1, 9)))

    def pieces(whole):
        cuts = sorted(dice.sample(range(len(whole) + 1), k=min(3, len(whole))))
        return [whole[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]

    blocks, events, late = [], [], []
    for index in range(dice.randint(0, 6)):
        kind = dice.choice(["text", "thinking", "call"])
        if kind == "call":
            arguments = dice.choice([{}, {text(): text()}, {"a": {"b": [1, None]}}])
            blocks.append(block := call(index, dice.choice(["f", "f", "undeclared"]), **arguments))
            whole = json.dumps(arguments) if dice.random() < 0.8 else ""
            deltas = [s.ToolCallDelta(block.id, piece) for piece in pieces(whole)]
            now = dice.choice([len(deltas), dice.randint(0, len(deltas))])
            events += [s.ToolCallStart(block.id, block.name), *deltas[:now]]
            late += deltas[now:]
        else:
            blocks.append(
                block := (s.TextBlock if kind == "text" else s.ThinkingBlock)(text=text())
            )
            delta = s.TextDelta if kind == "text" else s.ThinkingDelta
            events += [delta(piece, index) for piece in pieces(block.text)]
    response = reply(*blocks)
    return response, [*events, *late, *map(s.ToolCallEnd, response.tool_calls)]


@each_format
async def test_any_turn_reads_back_the_same_whole_or_streamed(name):
    dice, asked = random.Random(21), asked_in(name)
    for _ in range(amount(in_ci=60, otherwise=15)):
        response, events = random_turn(dice)
        for written in (streamed(asked, events, response), asked.inward.write(asked, response)):
            assert gist(await read_back(name, written)) == gist(response), events


@each_format
async def test_a_writer_takes_over_a_relayed_stream_after_any_event(name):
    dice, asked = random.Random(3), asked_in(name)
    for _ in range(amount(in_ci=40, otherwise=10)):
        response, events = random_turn(dice)
        first, second = asked.inward.writer(asked), asked.inward.writer(asked)
        # A service sends each event as it comes, so only those are relayed that a frame carried.
        relayed = b""
        while events and dice.random() < 0.85 and len(payloads(new := first.feed(events[0]))):
            if events[0].type == "tool_call_start" and events[0].id.encode() not in new:
                break
            relayed, events = relayed + new, events[1:]
        second.resume(payloads(relayed))
        rest = b"".join([*map(second.feed, events), second.finish(response)])
        assert gist(await read_back(name, relayed + rest)) == gist(response)


def sdk_stream(name, frames):
    """What the vendor's own SDK, validating strictly, makes of a stream."""
    headers = {"content-type": "text/event-stream"}
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, content=frames, headers=headers)
    )
    http = httpx2.Client(transport=transport)
    strict = {"api_key": "k", "base_url": "http://a.invalid", "_strict_response_validation": True}
    if name == "anthropic":
        messages = anthropic.Anthropic(http_client=http, **strict).messages
        with messages.stream(model="m", max_tokens=9, messages=HI) as events:
            return [b.input for b in events.get_final_message().content if b.type == "tool_use"]
    if name == "gemini":
        options = {"base_url": "http://a.invalid", "httpx_client": http}
        sdk = genai.Client(api_key="k", vertexai=False, http_options=options)
        chunks = sdk.models.generate_content_stream(model="m", contents="Hi")
        return [each.args for chunk in chunks for each in chunk.function_calls or ()]
    sdk = openai.OpenAI(http_client=http, **strict)
    if name == "openai":
        with sdk.chat.completions.stream(model="m", messages=HI) as events:
            calls = events.get_final_completion().choices[0].message.tool_calls
        return [json.loads(each.function.arguments) for each in calls]
    with sdk.responses.stream(model="m", input="Hi") as events:
        output = events.get_final_response().output
    return [json.loads(item.arguments) for item in output if item.type == "function_call"]


PARALLEL = reply(s.ThinkingBlock(text="Hm."), "Both.", call(1, a=1), call(2, b=2))
OPENING = [s.ThinkingDelta("Hm."), s.TextDelta("Both.", 1)]
INTERLEAVED = [
    *(s.ToolCallStart("c1", "f"), s.ToolCallDelta("c1", '{"a"'), s.ToolCallStart("c2", "f")),
    *(s.ToolCallDelta("c2", '{"b"'), s.ToolCallDelta("c1", ":1}"), s.ToolCallDelta("c2", ":2}")),
]


@each_format
@pytest.mark.parametrize("calls", [INTERLEAVED, []], ids=["interleaved", "whole"])
def test_parallel_calls_each_arrive_whole_and_once(name, calls):
    frames = streamed(asked_in(name), OPENING + calls, PARALLEL)
    assert sdk_stream(name, frames) == [{"a": 1}, {"b": 2}]


@each_format
def test_an_sdk_reads_past_a_keep_alive_anywhere(name):
    writer = inward_for(name).writer(asked_in(name))
    frames = b"".join(writer.keep_alive() + writer.feed(event) for event in OPENING + INTERLEAVED)
    assert sdk_stream(name, frames + writer.finish(PARALLEL)) == [{"a": 1}, {"b": 2}]


def test_messages_has_one_start_and_a_closed_block_for_each_kind_of_delta():
    events = payloads(streamed(asked_in("anthropic"), OPENING, reply(*PARALLEL.message.blocks[:2])))
    kinds = [
        (e.get("content_block") or e.get("delta") or {}).get("type") or e["type"] for e in events
    ]
    assert kinds == [
        *("message_start", "thinking", "thinking_delta", "signature_delta", "content_block_stop"),
        *("text", "text_delta", "content_block_stop", "message_delta", "message_stop"),
    ]


def test_each_responses_item_is_added_before_its_deltas_and_done_after_them():
    events = payloads(streamed(asked_in("responses"), OPENING + INTERLEAVED, PARALLEL))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert len(output) == 4
    for index, item in enumerate(output):
        first, *middle, last = [event for event in events if event.get("output_index") == index]
        assert (first["type"], first["item"]["id"]) == ("response.output_item.added", item["id"])
        assert (last["type"], last["item"]) == ("response.output_item.done", item)
        assert {event["item_id"] for event in middle} == {item["id"]}


@pytest.mark.parametrize("name", ["anthropic", "openai", "responses"])
def test_arguments_are_written_as_they_come(name):
    writer = inward_for(name).writer(asked_in(name))
    writer.feed(s.ToolCallStart("c1", "f"))
    assert b"half" in writer.feed(s.ToolCallDelta("c1", '{"half'))


@each_format
def test_a_failure_after_the_first_event_is_an_error_to_the_sdk(name):
    writer = inward_for(name).writer(asked_in(name))
    frames = writer.feed(s.TextDelta("So")) + writer.fail(s.UnavailableError("it went away"))
    errors = (anthropic.APIError, openai.APIError, genai.errors.APIError)
    with pytest.raises(errors, match="it went away"):
        sdk_stream(name, frames)


@each_format
def test_a_response_that_contradicts_its_stream_is_refused(name):
    with pytest.raises(s.InvalidResponseError, match="text"):
        streamed(asked_in(name), [s.TextDelta("one")], reply("two"))
    if name != "gemini":  # which gets calls only at the end
        events = [s.ToolCallStart("c1", "f"), s.ToolCallDelta("c1", '{"a":1}')]
        for changed in (reply(call(1, a=2)), reply("No.")):
            with pytest.raises(s.InvalidResponseError, match="tool call"):
                streamed(asked_in(name), events, changed)


@each_format
@pytest.mark.parametrize("finish", ["length", "content_filter"])
async def test_a_reply_that_was_cut_or_filtered_says_so(name, finish):
    asked, response = asked_in(name), reply("So", finish=finish)
    for written in (streamed(asked, [], response), asked.inward.write(asked, response)):
        assert (await read_back(name, written)).finish_reason == finish


@each_format
def test_a_turn_that_ended_in_an_error_is_no_clean_reply(name):
    with pytest.raises(s.InvalidResponseError):
        inward_for(name).write(asked_in(name), reply("So", finish="error"))


@each_format
def test_invalid_arguments_are_passed_on_and_never_become_an_empty_object(name):
    raw = {"calls": [{"id": "c1", "function": {"arguments": "{oops"}}]}
    broken = s.ToolCall(id="c1", name="f", arguments=None, problem="not JSON")
    assert "{oops" in json.dumps(inward_for(name).write(asked_in(name), reply(broken, raw=raw)))


def test_a_gemini_caller_is_told_of_a_malformed_call_and_does_not_get_it():
    response = reply(s.ToolCall(id="c1", name="f", arguments=None, problem="not JSON"))
    frames = streamed(asked_in("gemini"), [], response)
    assert sdk_stream("gemini", frames) == []
    assert payloads(frames)[-1]["candidates"][0]["finishReason"] == "MALFORMED_FUNCTION_CALL"


@pytest.mark.parametrize("stream", [False, True])
def test_calls_to_custom_and_namespace_tools_come_back_in_the_callers_form(stream):
    inner = [{"type": "function", "name": "find", "parameters": SCHEMA}]
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "crm", "tools": inner},
    ]
    asked = asked_in("responses", tools=tools)
    assert [tool.name for tool in asked.tools] == ["patch", "crm__find"]
    response = reply(call(1, "patch", input="*** Begin"), call(2, "crm__find", q=1))
    if stream:
        events = [s.ToolCallStart("c1", "patch"), s.ToolCallDelta("c1", '{"input":"*** Begin"}')]
        output = payloads(streamed(asked, events, response))[-1]["response"]["output"]
    else:
        output = asked.inward.write(asked, response)["output"]
    patch, find = output
    assert (patch["type"], patch["name"], patch["input"]) == (
        "custom_tool_call",
        "patch",
        "*** Begin",
    )
    assert (find["namespace"], find["name"], find["arguments"]) == ("crm", "find", '{"q":1}')
    result = {"type": "custom_tool_call_output", "call_id": "c1", "output": "done"}
    _, turn, answer = asked_in("responses", tools=tools, input=[*HI, *output, result]).messages
    assert [(c.name, c.arguments) for c in turn.tool_calls] == [
        (c.name, c.arguments) for c in response.tool_calls
    ]
    assert (answer.tool_call_id, answer.text) == ("c1", "done")


def test_chat_gets_a_custom_tools_call_as_text():
    asked = asked_in("openai", tools=[{"type": "custom", "custom": {"name": "sql"}}])
    body = asked.inward.write(asked, reply(call(1, "sql", input="select 1")))
    (written,) = body["choices"][0]["message"]["tool_calls"]
    assert written == {"id": "c1", "type": "custom", "custom": {"name": "sql", "input": "select 1"}}


@each_format
def test_another_vendors_signature_is_never_written(name):
    signed = reply(
        s.ThinkingBlock(text="Hm.", signature="SIGNED"), call(1).replace(signature="SIGNED")
    )
    assert "SIGNED" not in json.dumps(inward_for(name).write(asked_in(name), signed))


@pytest.mark.parametrize("name", ["anthropic", "responses", "gemini"])
async def test_the_callers_own_vendors_signature_is_kept(name):
    turn = s.AssistantMessage(
        content=[s.ThinkingBlock(text="Hm.", signature="SIGNED"), "So."],
        origin="x",
        wire_format=name,
    )
    asked, response = asked_in(name), s.Response(message=turn)
    for written in (streamed(asked, [], response), asked.inward.write(asked, response)):
        blocks = (await read_back(name, written)).message.blocks
        assert "SIGNED" in [block.signature for block in blocks]


@each_format
async def test_an_overflow_has_the_callers_vendors_wording(name):
    status, body = inward_for(name).write_error(s.ContextOverflowError("no room"))
    transport = httpx.MockTransport(lambda _: httpx.Response(status, json=body))
    provider = PROVIDERS[name]("m", api_key="k", transport=transport, config={"max_tokens": 99})
    with pytest.raises(s.ContextOverflowError):
        await s.Client(provider, layers=[]).complete("Hi")
    assert status == 400
    assert body["error"].get("code", 400) in (400, "context_length_exceeded")


@each_format
@pytest.mark.parametrize(
    ("error", "status"),
    [
        (s.BudgetExceededError("spent"), 402),
        (s.RateLimitError("slow"), 429),
        (s.InvalidModelError("which"), 404),
        (s.DeadlineExceededError("late"), 504),
        (s.AuthenticationError("bad key SECRET", status=401), 502),
        (s.AllProvidersFailedError("SECRET", errors=[s.BillingError("SECRET")]), 502),
        (KeyError("SECRET"), 500),
    ],
)
def test_errors_have_their_status_and_quote_no_credential(name, error, status):
    written = inward_for(name).write_error(error)
    assert written[0] == status
    assert "SECRET" not in json.dumps(written[1])


def test_a_generated_image_reaches_a_messages_caller_beside_the_text():
    image = s.ImageBlock.from_bytes(b"abc", "image/png")
    asked, response = asked_in("anthropic"), reply("Here.", image)
    body, events = asked.inward.write(asked, response), payloads(streamed(asked, [], response))
    assert body["content"] == [{"type": "text", "text": "Here."}]
    assert body["media"] == events[-2]["delta"]["media"]
    assert body["media"][0]["source"]["data"] == image.source.base64_data
