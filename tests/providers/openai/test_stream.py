import httpx
import pytest

from stackllm import (
    IncompleteStreamError,
    InvalidRequestError,
    InvalidResponseError,
    OpenAI,
    RateLimitError,
    UnavailableError,
)
from tests.providers import wires as w
from tests.providers.wires import fragment as f

DONE = "[DONE]"
END = w.chunk("tool_calls"), DONE
X, Y = '{"path":"/x"}', '{"path":"/y"}'
OPEN_CALLS = [[f(0, "a", "clean")], [f(0, "a", "clean", '{"path":"/data","only":"*.tm')]]


async def stream(*events):
    return await w.streamed(OpenAI, w.sse(*events))


TWO_CALLS = {
    "interleaved": [
        *(f(0, "a", "clean", ""), f(1, "b", "clean", "")),
        *(f(0, arguments=X[:5]), f(1, arguments=Y), f(0, arguments=X[5:])),
    ],
    "one index": [f(0, "a", "clean", X), f(0, "b", "clean", Y)],
    "no index": [f(None, "a", "clean"), f(arguments=X), f(None, "b", "clean"), f(arguments=Y)],
    "no index, by id": [
        *(f(None, "a", "clean"), f(None, "b", "clean")),
        *(f(id="a", arguments=X), f(id="b", arguments=Y)),
    ],
    "index on the first only": [
        f(0, "a", "clean"),
        f(arguments=X),
        f(1, "b", "clean"),
        f(arguments=Y),
    ],
    "no ids": [f(0, "", "clean", X), f(1, "", "clean", Y)],
    "no ids and one index": [f(0, "", "clean", X), f(0, "", "clean", Y)],
    "no ids and no index": [f(name="clean", arguments=X), f(name="clean", arguments=Y)],
    "one id": [f(0, "a", "clean", X), f(1, "a", "clean", Y)],
    "everything repeated": [
        f(0, "a", "clean", X[:5]),
        f(0, "a", "clean", X[5:]),
        f(1, "b", "clean", Y),
    ],
    "name repeated": [
        f(None, "a", "clean", ""),
        f(name="clean", arguments=X),
        f(None, "b", "clean", Y),
    ],
    "a new id each time": [f(0, "a", "clean", ""), f(0, "z", "", X), f(1, "b", "clean", Y)],
    "a new id and the name each time": [
        *(f(0, "a", "clean", ""), f(0, "y", "clean", X[:5]), f(0, "z", "clean", X[5:])),
        f(1, "b", "clean", Y),
    ],
    "a new index each time": [f(0, "a", "clean"), f(1, "a", None, X), f(2, "b", "clean", Y)],
    "name in pieces": [
        f(0, "a", "cle"),
        f(0, None, "an"),
        f(0, arguments=X),
        f(1, "b", "clean", Y),
    ],
    "id before name": [f(0, "a"), f(0, None, "clean", X), f(1, "b"), f(1, None, "clean", Y)],
    "objects": [f(0, "a", "clean", {"path": "/x"}), f(1, "b", "clean", {"path": "/y"})],
    "padded": [f(0, "", "", ""), f(0, "a", "clean", X), f(1, "b", "clean", Y), f(2, "", "", "")],
}


@pytest.mark.parametrize("fragments", TWO_CALLS.values(), ids=list(TWO_CALLS))
async def test_parallel_calls_are_told_apart(fragments):
    response, events = await stream(*fragments, *END)
    calls = response.tool_calls
    assert [(c.name, c.arguments["path"]) for c in calls] == [("clean", "/x"), ("clean", "/y")]
    assert calls[0].id != calls[1].id
    assert [e.id for e in events if e.type == "tool_call_start"] == [c.id for c in calls]


async def test_arguments_that_belong_to_no_call_spoil_the_reply():
    error = await w.failure(OpenAI, w.sse(f(2, "a", "clean"), f(1, arguments=X), *END), stream=True)
    assert isinstance(error, InvalidResponseError)


@pytest.mark.parametrize("given", [None, ""])
async def test_a_call_without_arguments_has_an_empty_object(given):
    response, _ = await stream(f(0, "a", "clean", given), *END)
    assert w.arguments_of(response) == [{}]


@pytest.mark.parametrize("opened", OPEN_CALLS)
@pytest.mark.parametrize(
    ("tail", "then", "kind"),
    [
        ([], None, IncompleteStreamError),
        ([], httpx.ReadError("reset"), IncompleteStreamError),
        ([DONE], None, IncompleteStreamError),
        ([w.chunk(""), DONE], None, IncompleteStreamError),
        ([{"error": {"message": "Oops", "type": "server_error"}}, DONE], None, UnavailableError),
    ],
    ids=["end", "reset", "done", "blank reason", "error"],
)
async def test_a_stream_that_breaks_off_in_a_call_raises(opened, tail, then, kind):
    error = await w.failure(OpenAI, w.sse(*opened, *tail, then=then), stream=True)
    assert type(error) is kind
    assert (error.response.finish_reason, w.arguments_of(error.response)) == ("error", [None])


@pytest.mark.parametrize("opened", OPEN_CALLS)
@pytest.mark.parametrize(("reason", "finish"), [("length", "length"), ("abort", "error")])
@pytest.mark.parametrize("trailer", [[], [w.chunk("stop")], [w.chunk("tool_calls")]])
async def test_a_cut_call_has_no_arguments_whatever_follows(opened, reason, finish, trailer):
    response, _ = await stream(*opened, w.chunk(reason), *trailer, DONE)
    assert (response.finish_reason, w.arguments_of(response)) == (finish, [None])


async def test_a_finish_reason_vouches_for_nothing_that_comes_after_it():
    events = f(0, "a", "clean", X), w.chunk("tool_calls"), f(1, "b", "clean")
    assert isinstance(await w.failure(OpenAI, w.sse(*events), stream=True), IncompleteStreamError)


@pytest.mark.parametrize("tail", [[DONE], [w.chunk("stop")]])
async def test_either_a_reason_or_done_closes_a_whole_reply(tail):
    response, _ = await stream(w.chunk(content="Go."), f(0, "a", "clean", X), *tail)
    assert (response.text, response.finish_reason) == ("Go.", "tool_calls")


@pytest.mark.parametrize("events", [[], [{"choices": []}], [{"hello": 1}]])
async def test_done_alone_is_no_reply(events):
    error = await w.failure(OpenAI, w.sse(*events, DONE), stream=True)
    assert isinstance(error, IncompleteStreamError)


@pytest.mark.parametrize(
    ("event", "kind"),
    [
        ({"error": {"message": "Oops", "code": 429}}, RateLimitError),
        ({"error": {"message": "Oops", "code": "rate_limit_exceeded"}}, RateLimitError),
        ({"error": {"message": "Oops", "status_code": 400}}, InvalidRequestError),
        ({"error": "Oops"}, UnavailableError),
        ({"object": "error", "message": "Oops", "code": 400}, InvalidRequestError),
        ({"type": "error", "message": "Oops"}, UnavailableError),
        ({"detail": "Oops"}, UnavailableError),
        ({"choices": [{"error": {"message": "Oops", "code": 429}}]}, RateLimitError),
    ],
)
async def test_an_error_under_200_is_raised_streamed_or_buffered(event, kind):
    error = await w.failure(OpenAI, w.sse(w.chunk(content="Half"), event, DONE), stream=True)
    assert (type(error), error.response.text, error.raw) == (kind, "Half", event)
    assert "Oops" in str(error)
    assert type(await w.failure(OpenAI, event)) is kind


async def test_reasoning_streams_as_thinking_deltas_and_is_never_a_block():
    thoughts = w.chunk(reasoning_content="2+"), w.chunk(reasoning_content="2", content=None)
    response, events = await stream(*thoughts, w.chunk("stop", content="4"), DONE)
    assert [(event.type, event.text) for event in events] == [
        ("thinking_delta", "2+"),
        ("thinking_delta", "2"),
        ("text_delta", "4"),
    ]
    assert (response.reasoning, response.message.content) == ("2+2", "4")


async def test_list_valued_deltas():
    thought = w.chunk(content=[{"type": "thinking", "thinking": [w.text("Hm")]}])
    response, _ = await stream(thought, thought, w.chunk("stop", content=[w.text("4")]))
    assert (response.reasoning, response.message.content) == ("HmHm", "4")


async def test_reasoning_details_are_joined_with_their_signature():
    head = {"type": "reasoning.text", "index": 0}
    pieces = [{"text": "2+"}, {"text": "2"}, {"signature": "sig"}]
    chunks = [w.chunk(reasoning_details=[head | piece]) for piece in pieces]
    response, _ = await stream(*chunks, w.chunk("stop", content="4"))
    details = response.message.extras["reasoning_details"]
    assert details == [head | {"text": "2+2", "signature": "sig"}]


async def test_a_streamed_refusal():
    response, _ = await stream(w.chunk(refusal="I can"), w.chunk("stop", refusal="'t."), DONE)
    assert (response.text, response.finish_reason) == ("I can't.", "content_filter")


async def test_usage_keeps_its_last_value_and_other_choices_are_ignored():
    def counted(output):
        return {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": output}}

    second = {"choices": [{"index": 1, "delta": {"content": "no"}}]}
    events = counted(1), w.chunk("stop", content="yes"), second, counted(3), {"usage": None}, DONE
    response, _ = await stream(*events)
    assert (response.text, response.tokens.input, response.tokens.output) == ("yes", 9, 3)


async def test_usage_in_a_servers_own_place_still_counts():
    last = w.chunk("stop") | {"x_groq": {"usage": {"prompt_tokens": 9, "completion_tokens": 3}}}
    response, _ = await stream(w.chunk(content="x"), last, DONE)
    assert (response.tokens.total, response.usage.prompt_tokens) == (12, None)


async def test_a_buffered_reply_sent_as_one_event():
    reply = w.completion("Go.", "tool_calls", tool_calls=[w.function("a", "clean", X)])
    response, events = await stream(reply, DONE)
    assert (events[0].text, w.arguments_of(response)) == ("Go.", [{"path": "/x"}])


async def test_the_body_has_every_choice_and_the_events_only_the_first():
    def both(first, second, finish=None):
        choices = [
            {"index": index, "delta": {"content": text}, "finish_reason": finish}
            for index, text in enumerate((first, second))
        ]
        return {"id": "chat_1", "choices": choices}

    response, events = await w.streamed(OpenAI, w.sse(both("A", "B"), both("a", "b", "stop")))
    assert [(c["index"], c["message"]["content"]) for c in response.raw["choices"]] == [
        (0, "Aa"),
        (1, "Bb"),
    ]
    assert [event.text for event in events] == ["A", "a"]
