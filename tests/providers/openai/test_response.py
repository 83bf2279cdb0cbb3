import pytest

from stackllm import InvalidResponseError, OpenAI, Tokens, Usage
from tests.providers import wires as w

COUNTS = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}


async def calls_in(*calls, finish="tool_calls", **fields):
    return await w.received(OpenAI, w.completion(None, finish, tool_calls=list(calls), **fields))


@pytest.mark.parametrize(
    ("reason", "finish"),
    [
        ("stop", "stop"),
        ("length", "length"),
        ("content_filter", "content_filter"),
        ("", "stop"),
        (None, "stop"),
        ("eos", "stop"),
        ("model_length", "length"),
        ("tool_calls", "stop"),
        ("insufficient_system_resource", "error"),
    ],
)
async def test_finish_reasons_of_a_text(reason, finish):
    assert (await w.received(OpenAI, w.completion("x", reason))).finish_reason == finish


@pytest.mark.parametrize("reason", ["tool_calls", "function_call", "stop", "", None])
async def test_calls_make_the_finish_reason(reason):
    response = await calls_in(w.function("a", "clean", '{"path": "/x"}'), finish=reason)
    assert (response.finish_reason, w.arguments_of(response)) == ("tool_calls", [{"path": "/x"}])


@pytest.mark.parametrize("given", [None, "", " ", "{}", "null", {}])
async def test_the_spellings_of_no_arguments(given):
    assert w.arguments_of(await calls_in(w.function("a", "clean", given))) == [{}]


@pytest.mark.parametrize("given", ['{"path": "/da', "[1]", '"{}"', "{}{}", '{"n": NaN}'])
async def test_arguments_that_are_no_object_are_a_problem(given):
    [call] = (await calls_in(w.function("a", "clean", given))).tool_calls
    assert call.arguments is None
    assert "its arguments" in call.problem


@pytest.mark.parametrize("finish", ["length", "content_filter"])
async def test_only_calls_that_ended_before_the_cut_have_arguments(finish):
    given = ['{"path": "/x"}', "", '{"pa', '{"path": "/data"}']
    calls = [w.function(str(n), "clean", text) for n, text in enumerate(given)]
    response = await calls_in(*calls, finish=finish)
    assert w.arguments_of(response) == [{"path": "/x"}, None, None, None]


async def test_under_an_error_only_whole_arguments_are_read():
    calls = w.function("a", "clean", '{"path": "/x"}'), w.function("b", "clean", "")
    assert w.arguments_of(await calls_in(*calls, finish="error")) == [{"path": "/x"}, None]


async def test_an_open_call_that_spent_all_of_max_tokens_was_cut_whatever_the_reason_says():
    spent = {"prompt_tokens": 1, "completion_tokens": 100}
    response = await calls_in(w.function("a", "clean", ""), usage=spent)
    assert (response.finish_reason, w.arguments_of(response)) == ("length", [None])
    assert w.arguments_of(await calls_in(w.function("a", "clean", "{}"), usage=spent)) == [{}]


async def test_missing_and_shared_ids_are_minted_and_replay_the_same():
    calls = [w.function(id, "clean", "{}") for id in ("", None, "a", "a", 0)]
    first, second = await calls_in(*calls), await calls_in(*calls)
    assert len({call.id for call in first.tool_calls}) == 5
    assert first.tool_calls == second.tool_calls


async def test_a_legacy_function_call_is_a_call_unless_it_is_padding():
    reply = w.completion(None, "function_call", function_call={"name": "clean", "arguments": "{}"})
    assert [call.name for call in (await w.received(OpenAI, reply)).tool_calls] == ["clean"]
    padded = w.completion("x", "", function_call={"name": "", "arguments": ""}, refusal="")
    assert (await w.received(OpenAI, padded)).finish_reason == "stop"


async def test_a_refusal_is_filtered_content():
    response = await w.received(OpenAI, w.completion(None, refusal="I can't."))
    assert (response.text, response.finish_reason) == ("I can't.", "content_filter")


@pytest.mark.parametrize(
    "reply",
    [
        w.completion("4", reasoning="2+2"),
        w.completion("4", reasoning_content="2+2"),
        w.completion("4", reasoning="2+2", reasoning_content="2+2"),
        w.completion("4", reasoning_details=[{"type": "reasoning.summary", "summary": "2+2"}]),
        w.completion([{"type": "thinking", "thinking": [w.text("2+2")]}, w.text("4")]),
    ],
)
async def test_reasoning_is_readable_but_never_a_block(reply):
    response = await w.received(OpenAI, reply)
    assert (response.reasoning, response.message.content) == ("2+2", "4")


async def test_usage_with_its_details():
    details = {
        "prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30},
        "completion_tokens_details": {"reasoning_tokens": 15},
    }
    response = await w.received(OpenAI, w.completion("x", usage=COUNTS | details))
    assert response.usage == Usage(**COUNTS, cached_tokens=60, cache_creation_tokens=30)
    assert response.tokens == Tokens(100, 20, 60, 30, 15)


@pytest.mark.parametrize("name", ["prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens"])
async def test_other_servers_names_for_cache_reads(name):
    response = await w.received(OpenAI, w.completion("x", usage=COUNTS | {name: 60}))
    assert response.tokens.cache_read == 60


async def test_reasoning_that_is_counted_in_the_total_alone_is_output():
    response = await w.received(OpenAI, w.completion("x", usage=COUNTS | {"total_tokens": 150}))
    assert response.tokens == Tokens(100, 50, reasoning=30)


async def test_malformed_counters_are_null_and_never_repaired():
    usage = {"prompt_tokens": "9", "completion_tokens": 2, "total_tokens": -1}
    response = await w.received(OpenAI, w.completion("x", usage=usage))
    assert response.usage == Usage(completion_tokens=2)


@pytest.mark.parametrize("reply", [{}, {"choices": []}, {"choices": [{}]}, w.completion(5)])
async def test_a_reply_of_another_shape_is_an_invalid_response(reply):
    assert isinstance(await w.failure(OpenAI, reply), InvalidResponseError)
