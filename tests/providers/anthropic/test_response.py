import pytest

from stackllm import Anthropic, InvalidResponseError, Tokens, Usage
from tests.providers import wires as w


@pytest.mark.parametrize(
    ("stop", "finish"),
    [
        ("end_turn", "stop"),
        ("max_tokens", "length"),
        ("stop_sequence", "stop"),
        ("tool_use", "stop"),
        ("pause_turn", "stop"),
        ("refusal", "content_filter"),
        ("model_context_window_exceeded", "length"),
        ("schema_enforcement_failed", "error"),
        ("server_timeout", "error"),
        ("reason_to_come", "error"),
        (None, "error"),
    ],
)
async def test_stop_reasons(stop, finish):
    reply = w.message(w.text("x"), stop=stop, stop_details={"category": "c"}, stop_sequence="END")
    response = await w.received(Anthropic, reply)
    assert (response.finish_reason, response.paused) == (finish, stop == "pause_turn")
    assert response.raw == reply


async def test_cached_input_is_in_tokens_and_not_in_usage():
    usage = {
        "input_tokens": 10,
        "output_tokens": 50,
        "cache_read_input_tokens": 100,
        "cache_creation_input_tokens": 20,
        "output_tokens_details": {"thinking_tokens": 30},
    }
    response = await w.received(Anthropic, w.message(usage=usage))
    assert response.usage == Usage(prompt_tokens=10, completion_tokens=50, total_tokens=60)
    assert response.tokens == Tokens(130, 50, cache_read=100, cache_write=20, reasoning=30)


@pytest.mark.parametrize("bad", [None, "10", -1, True, 1.5])
async def test_a_malformed_counter_is_null_and_so_is_the_total(bad):
    reply = w.message(usage={"input_tokens": bad, "output_tokens": 5})
    assert (await w.received(Anthropic, reply)).usage == Usage(completion_tokens=5)


async def test_citations_are_readable():
    cited = {"type": "char_location", "cited_text": "Grass is green.", "document_index": 0}
    reply = w.message(w.text("It says "), w.text("green", citations=[cited]))
    response = await w.received(Anthropic, reply)
    assert (response.text, response.citations) == ("It says green", (cited,))


@pytest.mark.parametrize(
    "stop", ["max_tokens", "refusal", "stop_sequence", "server_timeout", "reason_to_come", None]
)
@pytest.mark.parametrize("closed_by_server", [{}, {"path": "/data"}])
async def test_a_call_in_which_the_reply_stopped_has_no_arguments(stop, closed_by_server):
    calls = w.tool_use("a", "clean", {"path": "/tmp"}), w.tool_use("b", "clean", closed_by_server)
    response = await w.received(Anthropic, w.message(*calls, stop=stop))
    assert w.arguments_of(response) == [{"path": "/tmp"}, None]


async def test_no_call_is_runnable_after_schema_enforcement_failed():
    content = w.tool_use("a", "clean", {"path": "/"}), w.text("Done.")
    response = await w.received(Anthropic, w.message(*content, stop="schema_enforcement_failed"))
    assert w.arguments_of(response) == [None]


async def test_calls_with_a_missing_or_shared_id_get_their_own():
    calls = [w.tool_use(id, "clean", {}) for id in ("a", "a", "", None)]
    response = await w.received(Anthropic, w.message(*calls, stop="tool_use"))
    ids = [call.id for call in response.tool_calls]
    assert ids[0] == "a"
    assert len(set(ids)) == 4


async def test_headers_are_exposed():
    headers = {"request-id": "req_9", "anthropic-ratelimit-tokens-remaining": "7"}
    response = await w.received(Anthropic, w.status(200, w.message(), headers))
    assert response.request_id == "req_9"
    assert response.headers["anthropic-ratelimit-tokens-remaining"] == "7"


@pytest.mark.parametrize(
    "reply",
    [
        {"hello": 1},
        {"content": "text"},
        w.message({"type": "text"}),
        w.message(w.text(5)),
        w.message(w.text("x", citations=5)),
        [1],
    ],
)
async def test_a_reply_of_another_shape_is_an_invalid_response(reply):
    error = await w.failure(Anthropic, reply)
    assert isinstance(error, InvalidResponseError)
    assert "It starts:" in str(error)
