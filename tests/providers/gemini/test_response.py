import httpx
import pytest

from stackllm import (
    Gemini,
    IncompleteStreamError,
    InvalidResponseError,
    Tokens,
    UnavailableError,
    Usage,
)
from tests.providers import wires as w


@pytest.fixture(params=["buffered", "streamed"])
def read(request):
    async def read(body):
        if request.param == "buffered":
            return await w.received(Gemini, body)
        return (await w.streamed(Gemini, w.sse(body)))[0]

    return read


def piece(*parts, **fields):
    return w.generated(*parts, finish=None, **fields)


@pytest.mark.parametrize(
    ("reason", "finish"),
    [
        ("STOP", "stop"),
        ("MAX_TOKENS", "length"),
        ("CONTINUATION", "length"),
        ("SAFETY", "content_filter"),
        ("RECITATION", "content_filter"),
        ("MODEL_ARMOR", "content_filter"),
        ("MALFORMED_FUNCTION_CALL", "error"),
        ("MISSING_THOUGHT_SIGNATURE", "error"),
        ("TOO_MANY_TOOL_CALLS", "error"),
    ],
)
async def test_a_candidate_without_parts_is_an_empty_reply(read, reason, finish):
    response = await read(w.generated(finish=reason))
    assert (response.finish_reason, response.message.content) == (finish, "")


async def test_a_blocked_prompt_is_an_empty_filtered_reply(read):
    response = await read({"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}})
    assert (response.finish_reason, response.text) == ("content_filter", "")


async def test_calls_without_ids_or_arguments(read):
    response = await read(w.generated(w.function_call("clean"), w.function_call("clean")))
    assert (response.finish_reason, w.arguments_of(response)) == ("tool_calls", [{}, {}])
    assert len({call.id for call in response.tool_calls}) == 2


@pytest.mark.parametrize(
    ("call", "reason", "finish"),
    [
        (w.function_call("clean"), "MAX_TOKENS", "length"),
        (w.function_call("clean", {}), "MALFORMED_FUNCTION_CALL", "error"),
        (w.function_call("clean", {"path": "/data"}, willContinue=True), "MAX_TOKENS", "length"),
        (w.function_call("clean", partialArgs=[{"jsonPath": "$.path"}]), "STOP", "error"),
    ],
)
async def test_a_call_that_may_be_unfinished_has_no_arguments(read, call, reason, finish):
    response = await read(w.generated(call, finish=reason))
    assert (response.finish_reason, w.arguments_of(response)) == (finish, [None])


@pytest.mark.parametrize(
    ("reason", "finish"),
    [("MAX_TOKENS", "length"), ("SAFETY", "content_filter"), ("OTHER", "error")],
)
async def test_an_early_end_stands_beside_a_whole_call(read, reason, finish):
    response = await read(w.generated(w.function_call("clean", {"a": 1}), finish=reason))
    assert (response.finish_reason, w.arguments_of(response)) == (finish, [{"a": 1}])


async def test_null_fields_of_a_part_count_as_absent(read):
    parts = {"text": "Go.", "functionCall": None}, w.function_call("clean") | {"text": None}
    response = await read(w.generated(*parts))
    assert (response.text, len(response.tool_calls)) == ("Go.", 1)


async def test_thoughts_count_as_output(read):
    usage = {"promptTokenCount": 9, "thoughtsTokenCount": 30, "totalTokenCount": 39}
    response = await read(w.generated(usage=usage | {"cachedContentTokenCount": 4}))
    assert response.usage == Usage(prompt_tokens=9, total_tokens=39, cached_tokens=4)
    assert response.tokens == Tokens(9, 30, cache_read=4, reasoning=30)


@pytest.mark.parametrize("reply", [{}, {"candidates": []}, w.generated({"functionCall": {}})])
async def test_a_reply_of_another_shape_is_an_invalid_response(reply):
    assert isinstance(await w.failure(Gemini, reply), InvalidResponseError)


async def test_streamed_text_joins_up_but_a_signed_empty_part_stays():
    signed = {"text": "", "thoughtSignature": "sig"}
    chunks = piece({"text": "Hm", "thought": True}), piece({"text": "A"}), piece({"text": "B"})
    data = w.frames([*chunks, w.generated(signed)]).replace(b"\n", b"\r\n")
    response, events = await w.streamed(Gemini, w.raw_stream(data))
    assert [(event.text, event.index) for event in events] == [("Hm", 0), ("A", 1), ("B", 1)]
    assert response.raw["candidates"][0]["content"]["parts"][1:] == [{"text": "AB"}, signed]


async def test_each_streamed_counter_keeps_its_last_value():
    first = piece({"text": "A"}, usage={"promptTokenCount": 9, "candidatesTokenCount": 1})
    response, _ = await w.streamed(
        Gemini, w.sse(first, w.generated(usage={"candidatesTokenCount": 4}))
    )
    assert response.tokens == Tokens(9, 4)


@pytest.mark.parametrize("later", [["b"], ["a", "b"]], ids=["new only", "all so far"])
async def test_streamed_sources_add_up(later):
    first = piece({"text": "A"}, groundingMetadata={"groundingChunks": ["a"]})
    last = w.generated(groundingMetadata={"groundingChunks": later})
    response, _ = await w.streamed(Gemini, w.sse(first, last))
    assert response.raw["candidates"][0]["groundingMetadata"] == {"groundingChunks": ["a", "b"]}


@pytest.mark.parametrize("reply_ids", [(None, None), (None, "late"), ("one", "two")])
async def test_a_minted_id_is_the_one_that_was_announced(reply_ids):
    chunks = piece(w.function_call("clean")), w.generated()
    events = [chunk | {"responseId": id} for chunk, id in zip(chunks, reply_ids, strict=True)]
    response, (started, _) = await w.streamed(Gemini, w.sse(*events))
    assert started.id == response.tool_calls[0].id


@pytest.mark.parametrize("reason", [None, "FINISH_REASON_UNSPECIFIED"])
@pytest.mark.parametrize("then", [None, httpx.ReadError("reset")])
async def test_a_stream_without_a_reason_is_incomplete(reason, then):
    chunk = w.generated({"text": "Half"}, w.function_call("clean"), finish=reason)
    error = await w.failure(Gemini, w.sse(chunk, then=then), stream=True)
    assert isinstance(error, IncompleteStreamError)
    assert (error.response.text, w.arguments_of(error.response)) == ("Half", [None])


async def test_a_closing_stop_does_not_hide_a_cut():
    chunks = w.generated(w.function_call("clean"), finish="MAX_TOKENS"), w.generated()
    response, _ = await w.streamed(Gemini, w.sse(*chunks))
    assert (response.finish_reason, w.arguments_of(response)) == ("length", [None])


async def test_a_bare_error_in_the_middle_of_a_stream():
    bare = b'{\n  "error": {\n    "code": 503,\n    "message": "Overloaded."\n  }\n}\n'
    reply = w.raw_stream(w.frames([piece({"text": "Half"})]), bare)
    error = await w.failure(Gemini, reply, stream=True)
    assert (type(error), error.response.text) == (UnavailableError, "Half")


async def test_image_and_audio_tokens_are_told_apart(read):
    def of(modality, count):
        return [{"modality": "TEXT", "tokenCount": 1}, {"modality": modality, "tokenCount": count}]

    usage = {
        "promptTokenCount": 101,
        "promptTokensDetails": of("AUDIO", 100),
        "cacheTokensDetails": of("AUDIO", 60),
        "candidatesTokenCount": 1291,
        "candidatesTokensDetails": of("IMAGE", 1290),
    }
    tokens = (await read(w.generated({"text": "Hi"}, usage=usage))).tokens
    assert (tokens.audio_input, tokens.image_output, tokens.output) == (40, 1290, 1291)


async def test_a_streams_body_has_every_candidate_and_its_events_only_the_first():
    chunks = [
        w.generated({"text": text}, finish=finish, index=index)
        for text, index, finish in [
            ("A", 0, None),
            ("B", 1, None),
            ("a", 0, "STOP"),
            ("b", 1, "STOP"),
        ]
    ]
    response, events = await w.streamed(Gemini, w.sse(*chunks))
    assert [c["content"]["parts"] for c in response.raw["candidates"]] == [
        [{"text": "Aa"}],
        [{"text": "Bb"}],
    ]
    assert [event.text for event in events] == ["A", "a"]


async def test_search_queries_are_counted(read):
    reply = w.generated({"text": "Hi"}, groundingMetadata={"webSearchQueries": ["a", "b"]})
    assert (await read(reply)).tokens.web_searches == 2
