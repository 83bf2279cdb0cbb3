import httpx
import pytest

from stackllm import Anthropic, IncompleteStreamError, InvalidResponseError, UnavailableError
from tests.providers import wires as w

OPEN_CALL = w.begin(), w.start(0, w.tool_use("a", "clean", {}))
HALF = w.input_delta(0, '{"path":"/data","only":"*.tm')


async def stream(*events):
    return await w.streamed(Anthropic, w.sse(*events))


async def test_fragments_are_shown_as_they_come_and_the_call_ends_last():
    pieces = w.input_delta(0, '{"pa'), w.input_delta(0, 'th": "/x"}')
    after = w.start(1, w.text("")), w.delta(1, "text_delta", text="Go."), w.stop(1)
    response, events = await stream(*OPEN_CALL, *pieces, w.stop(0), *after, *w.ending("tool_use"))
    assert [event.type for event in events] == [
        "tool_call_start",
        *["tool_call_delta"] * 2,
        "text_delta",
        "tool_call_end",
    ]
    assert events[-1].call == response.tool_calls[0]
    assert w.arguments_of(response) == [{"path": "/x"}]


@pytest.mark.parametrize("pieces", [[], [w.input_delta(0, "")]])
async def test_a_call_without_arguments_has_an_empty_object(pieces):
    response, _ = await stream(*OPEN_CALL, *pieces, w.stop(0), *w.ending("tool_use"))
    assert w.arguments_of(response) == [{}]
    assert response.raw["content"] == [w.tool_use("a", "clean", {})]


@pytest.mark.parametrize("pieces", [[], [HALF], [w.input_delta(0, '{"path":"/data"}')]])
@pytest.mark.parametrize("closes", [[], [w.stop(0)]])
async def test_a_call_that_max_tokens_cut_has_no_arguments(pieces, closes):
    response, events = await stream(*OPEN_CALL, *pieces, *closes, *w.ending("max_tokens"))
    assert (response.finish_reason, w.arguments_of(response)) == ("length", [None])
    assert events[-1].call.arguments is None


@pytest.mark.parametrize("pieces", [[], [HALF]])
@pytest.mark.parametrize(
    ("tail", "then", "kind"),
    [
        ([], None, IncompleteStreamError),
        ([], httpx.ReadError("reset"), IncompleteStreamError),
        ([w.anthropic_error("overloaded_error")], None, UnavailableError),
        (w.ending("tool_use")[:1], None, IncompleteStreamError),
        (w.ending("tool_use"), None, IncompleteStreamError),
        (w.ending("end_turn"), None, IncompleteStreamError),
    ],
    ids=["end", "reset", "error", "no message_stop", "no block stop", "end_turn in the block"],
)
async def test_a_stream_that_breaks_off_in_a_call_raises(pieces, tail, then, kind):
    error = await w.failure(Anthropic, w.sse(*OPEN_CALL, *pieces, *tail, then=then), stream=True)
    assert type(error) is kind
    assert (error.response.finish_reason, w.arguments_of(error.response)) == ("error", [None])


async def test_a_stop_without_a_reason_gives_no_runnable_call():
    response, _ = await stream(*OPEN_CALL, w.stop(0), {"type": "message_stop"})
    assert (response.finish_reason, w.arguments_of(response)) == ("error", [None])


@pytest.mark.parametrize("text", ['{"path": "/da', '""', '"{}"', "[]"])
async def test_an_input_that_is_no_object_is_a_problem(text):
    response, _ = await stream(*OPEN_CALL, w.input_delta(0, text), w.stop(0), *w.ending("tool_use"))
    assert w.arguments_of(response) == [None]
    assert response.tool_calls[0].problem


async def test_a_withdrawn_call_is_left_out_and_its_index_reused():
    taken_over = w.start(0, {"type": "fallback"}), w.stop(0), w.start(1, w.text("No.")), w.stop(1)
    response, events = await stream(
        *OPEN_CALL, w.stop(0, incomplete=True), *taken_over, *w.ending("end_turn")
    )
    assert (response.tool_calls, response.text) == ((), "No.")
    assert "tool_call_end" not in [event.type for event in events]
    assert response.raw["incomplete_content"][0]["id"] == "a"


async def test_counters_keep_their_last_value():
    opening = w.begin(
        usage={"input_tokens": 10, "output_tokens": 1, "cache_read_input_tokens": 100}
    )
    closing = w.ending("end_turn", input_tokens=None, output_tokens=9, cache_read_input_tokens=100)
    tokens = (await stream(opening, *closing))[0].tokens
    assert (tokens.input, tokens.output, tokens.cache_read) == (110, 9, 100)


async def test_pings_and_unknown_events_are_skipped():
    noise = {"type": "ping"}, {}, {"type": "event_to_come", "index": 7}
    response, events = await stream(*noise, w.begin(), *noise, *w.ending("end_turn"))
    assert (response.finish_reason, events) == ("stop", [])


async def test_overlapping_blocks_with_bare_starts_are_told_apart():
    response, _ = await stream(
        w.begin(),
        w.start(0, {"type": "thinking", "thinking": ""}),
        w.start(1, {"type": "tool_use", "id": "a", "name": "clean"}),
        w.input_delta(1, '{"path": "/x"}'),
        w.delta(0, "thinking_delta", thinking="Hm"),
        w.delta(0, "signature_delta", signature=""),
        w.stop(0),
        w.stop(1),
        *w.ending("tool_use"),
    )
    assert response.raw["content"] == [
        w.thinking("Hm", ""),
        w.tool_use("a", "clean", {"path": "/x"}),
    ]


async def test_a_signature_in_both_the_start_and_a_delta_is_not_doubled():
    signed = w.start(0, w.thinking("", "sig")), w.delta(0, "signature_delta", signature="sig")
    response, _ = await stream(w.begin(), *signed, w.stop(0), *w.ending("end_turn"))
    assert response.message.content[0].signature == "sig"


async def test_a_server_tools_input_is_assembled_but_not_announced():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    block = w.start(0, search), w.input_delta(0, '{"q": "x"}'), w.stop(0)
    response, events = await stream(w.begin(), *block, *w.ending("pause_turn"))
    assert response.message.content[0].data == search | {"input": {"q": "x"}}
    assert (response.paused, events) == (True, [])


async def test_citations_and_compaction_arrive_as_deltas():
    response, _ = await stream(
        w.begin(),
        w.start(0, {"type": "compaction", "content": None}),
        w.delta(0, "compaction_delta", content="Summary", encrypted_content="e"),
        w.start(1, w.text("")),
        w.delta(1, "citations_delta", citation={"url": "u"}),
        *w.ending("end_turn"),
    )
    assert response.raw["content"][0]["content"] == "Summary"
    assert response.citations == ({"url": "u"},)


@pytest.mark.parametrize(
    "events", [(w.begin(), HALF), (*OPEN_CALL, w.begin()), (*OPEN_CALL, OPEN_CALL[1])]
)
async def test_events_out_of_order_are_an_invalid_response(events):
    error = await w.failure(Anthropic, w.sse(*events, *w.ending("tool_use")), stream=True)
    assert isinstance(error, InvalidResponseError)


async def test_a_stop_with_no_message_is_no_reply():
    error = await w.failure(Anthropic, w.sse({"type": "message_stop"}), stream=True)
    assert isinstance(error, IncompleteStreamError)


async def test_an_events_name_stands_in_for_a_missing_type():
    events = [w.begin(), w.start(0, w.text("Hi")), w.stop(0), *w.ending("end_turn")]
    frames = [
        b"event: %s\n%s" % (event.pop("type").encode(), w.frames([event])) for event in events
    ]
    assert (await w.streamed(Anthropic, w.raw_stream(*frames)))[0].text == "Hi"
