import asyncio
import json
import pickle
import sqlite3

import httpx
import pytest

from stackllm import (
    ContextOverflowError,
    Embedder,
    GeminiEmbeddings,
    InvalidRequestError,
    InvalidResponseError,
    OpenAI,
    OpenAIEmbeddings,
    SyncEmbedder,
    Tokens,
)
from stackllm._client import embedder as embedder_module
from stackllm._client import split
from stackllm.testing import Simulator, fail, forever
from tests.providers.hosts.stubs import Server


def numbered(count):
    return [f"{number:04}" for number in range(count)]


def batches(simulator):
    return [[message.text for message in call.messages] for call in simulator.embedding_calls]


def simulated(*steps, **options):
    simulator = Simulator(*steps)
    return OpenAIEmbeddings("m", transport=simulator, **options), simulator


@pytest.mark.parametrize(
    ("model", "count", "sizes"),
    [
        ("openai:m", 2048, [2048]),
        ("openai:m", 4097, [2048, 2048, 1]),
        ("azure:m", 2049, [2048, 1]),
        ("ollama:m", 513, [512, 1]),
        ("gemini:m", 250, [100, 100, 50]),
        ("vertex:text-embedding-005", 251, [250, 1]),
    ],
)
async def test_a_long_list_is_split_to_the_services_limit(model, count, sizes):
    with Simulator().patch() as simulator:
        result = await Embedder(model).embed(numbered(count), dimensions=4)
    assert [len(batch) for batch in batches(simulator)] == sizes
    assert (len(result.vectors), result.tokens) == (count, Tokens(count, 0))


async def test_long_texts_are_split_to_the_limit_on_tokens():
    provider, simulator = simulated()
    result = await Embedder(provider).embed(["x" * 30_000] * 41, dimensions=4)
    assert result.tokens.input > 300_000
    assert [len(batch) for batch in batches(simulator)] == [10, 10, 10, 10, 1]


async def test_batch_bytes_counts_utf8_and_a_larger_text_goes_alone():
    provider, simulator = simulated(batch_bytes=6)
    await Embedder(provider).embed(["seven b", "é", "日", "ab", "seven b"])
    assert batches(simulator) == [["seven b"], ["é", "日"], ["ab"], ["seven b"]]


async def test_vectors_keep_the_texts_order_when_batches_finish_out_of_order():
    provider, _ = simulated()
    texts = [*numbered(9), "0000"]
    singly = [(await Embedder(provider).embed(text)).vectors[0] for text in texts]
    running, peak, finished = 0, 0, []

    async def later_is_faster(request, call_next):
        nonlocal running, peak
        running += 1
        peak = max(peak, running)
        for _ in range(100 - 10 * int(request.messages[0].text)):
            await asyncio.sleep(0)
        running -= 1
        finished.append(request.messages[0].text)
        return await call_next(request)

    later_is_faster.place = "turn"
    embedder = Embedder(provider.replace(batch_size=2), [later_is_faster], concurrency=3)
    assert (await embedder.embed(iter(texts))).vectors == singly
    assert peak == 3
    assert finished != sorted(finished)


async def test_no_texts_need_no_request():
    provider, simulator = simulated()
    result = await Embedder(provider).embed([])
    assert (result.vectors, result.tokens, simulator.requests) == ([], Tokens(0, 0), [])


async def test_texts_are_sent_as_they_are():
    provider, simulator = simulated()
    texts = [" ", "a\n\nb", "a\n\nb", '"\\\x00', "😀"]
    await Embedder(provider).embed(texts)
    assert simulator.embedding_calls[0].body["input"] == texts


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ((None,), "not NoneType"),
        ((b"text",), "not bytes"),
        (({"a", "b"},), "not set"),
        (({"id": "text"},), "not dict"),
        ((["a", None],), r"texts\[1\] must be a string, not NoneType"),
        ((["a", float("nan")],), r"texts\[1\] must be a string, not float"),
        (([[1, 2]],), r"texts\[0\] must be a string, not list"),
        ((["a", "b", ""],), r"texts\[2\] is empty"),
        (("",), r"texts\[0\] is empty"),
        ((["a", "\ud83d"],), r"texts\[1\].*surrogate"),
        (("a", 0), "dimensions must be"),
        (("a", True), "dimensions must be"),
        (("a", "query"), "dimensions must be"),
        (("a", None, "search"), "use one of query, document"),
    ],
)
async def test_bad_input_is_refused_before_any_batch_is_sent(arguments, problem):
    provider, simulator = simulated(batch_size=1)
    with pytest.raises(InvalidRequestError, match=problem):
        await Embedder(provider).embed(*arguments)
    assert simulator.requests == []


def test_bad_arguments_are_refused_when_the_embedder_is_made():
    with pytest.raises(TypeError, match=r"takes OpenAIEmbeddings.*not OpenAI$"):
        Embedder(OpenAI("text-embedding-3-small"))
    with pytest.raises(InvalidRequestError, match="concurrency must be"):
        SyncEmbedder("openai:m", concurrency=0)


async def test_a_failed_batch_stops_the_rest_and_says_which_texts_and_what_was_spent():
    provider, simulator = simulated(batch_size=2)
    texts = [*numbered(4), "x" * 40_000, *numbered(5)]
    with pytest.raises(ContextOverflowError, match="maximum context length") as caught:
        await Embedder(provider, concurrency=1).embed(texts)
    assert caught.value.__notes__ == ["This was the request for texts[4:6]."]
    assert (caught.value.total_tokens.input, len(simulator.requests)) == (4, 3)


async def test_when_several_batches_fail_one_plain_error_is_raised():
    provider, _ = simulated(forever(fail(400)), batch_size=1)
    with pytest.raises(InvalidRequestError):
        await Embedder(provider).embed(numbered(9))


async def test_batches_of_different_widths_are_an_error():
    server = Server({"embeddings": [{"values": [1]}]}, {"embeddings": [{"values": [1, 2]}]})
    with pytest.raises(InvalidResponseError, match="different sizes"):
        await Embedder(GeminiEmbeddings("m", batch_size=1, transport=server)).embed(["a", "b"])


async def test_cancelling_a_call_ends_its_batches_and_starts_no_more():
    started = []

    async def hang(request, call_next):
        started.append(asyncio.current_task())
        await asyncio.Event().wait()

    hang.place = "turn"
    call = asyncio.create_task(Embedder(simulated(batch_size=1)[0], [hang]).embed(numbered(9)))
    while len(started) < 4:
        await asyncio.sleep(0)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert [task.done() for task in started] == [True] * 4


async def test_the_sync_embedder_gives_the_same_vectors_and_pickles():
    provider, _ = simulated(batch_size=2)
    expected = await Embedder(provider).embed(numbered(5), 8, "document")
    with pickle.loads(pickle.dumps(SyncEmbedder(provider))) as embedder:
        assert await asyncio.to_thread(embedder.embed, numbered(5), 8, "document") == expected
    assert repr(expected) == "<Embeddings: 5 x 8, model='m', input tokens=5>"


def test_the_sync_embedder_reads_a_cursor_in_the_callers_thread():
    database = sqlite3.connect(":memory:")
    rows = database.execute("select 'a' union select 'b'")
    with SyncEmbedder(simulated()[0]) as embedder:
        embedder.ready()
        assert len(embedder.embed(text for (text,) in rows).vectors) == 2
    database.close()


class NumberServer:
    """Embeds the text "n" as [n, 0.5]. `refusal(texts)` may give a status and a message."""

    def __init__(self, refusal=lambda texts: None):
        self.refusal, self.sizes, self.embedded = refusal, [], []

    def __call__(self, request):
        texts = json.loads(request.content)["input"]
        self.sizes.append(len(texts))
        if refused := self.refusal(texts):
            return httpx.Response(refused[0], json={"error": {"message": refused[1]}})
        self.embedded += texts
        data = [{"embedding": [float(text), 0.5]} for text in texts]
        return httpx.Response(200, json={"data": data, "usage": {"prompt_tokens": len(texts)}})

    def embedder(self, **options):
        provider = OpenAIEmbeddings("m", transport=httpx.MockTransport(self), **options)
        return Embedder(provider, concurrency=1)


def numbers(count):
    return [*map(str, range(count))], [[n, 0.5] for n in range(count)]


@pytest.mark.parametrize(
    "refusal",
    [
        (413, "No."),
        (400, "The batch size must not be larger than 10."),
        (400, "Requested 400000 tokens, max 300000 tokens per request"),
        (422, "List should have at most 10 items after validation"),
    ],
)
async def test_a_batch_refused_for_its_size_is_halved_and_later_ones_start_small(refusal):
    server, (texts, vectors) = NumberServer(lambda t: len(t) > 10 and refusal), numbers(64)
    result = await server.embedder(batch_size=32).embed(texts)
    assert (result.vectors, result.tokens.input) == (vectors, 64)
    assert server.sizes == [32, 16, *[8] * 8]


async def test_halving_ends_at_one_text_which_the_error_names():
    server = NumberServer(lambda texts: "5" in texts and (413, "No."))
    with pytest.raises(InvalidRequestError) as caught:
        await server.embedder().embed(numbers(8)[0])
    assert caught.value.__notes__ == ["This was the request for texts[5:6]."]


async def test_finished_batches_outlive_a_failure_even_when_the_list_is_mended():
    server, (texts, vectors) = NumberServer(lambda t: "bad" in t and (400, "No.")), numbers(9)
    embedder = server.embedder(batch_size=2)
    for _ in range(2):
        with pytest.raises(InvalidRequestError):
            await embedder.embed([*texts[:7], "bad", *texts[7:]], context={"tenant": "a"})
    assert server.embedded == texts[:6]
    await embedder.embed(texts[:1], context={"tenant": "b"})
    result = await embedder.embed(texts[::-1], context={"tenant": "a"})
    assert (result.vectors, result.tokens.input) == (vectors[::-1], 3)
    await embedder.embed(texts[:1], context={"tenant": "a"})
    assert server.embedded[6:] == ["0", "8", "7", "6", "0"]


async def test_a_long_calls_vectors_are_compact_and_read_as_lists(monkeypatch):
    for module in (embedder_module, split):
        monkeypatch.setattr(module, "MAX_PLAIN_NUMBERS", 10)
    texts, vectors = numbers(7)
    compact = (await NumberServer().embedder(batch_size=2).embed(texts)).vectors
    assert not isinstance(compact, list)
    assert compact == vectors == list(compact) == pickle.loads(pickle.dumps(compact))
    assert (compact[-1], compact[1:3]) == (vectors[-1], vectors[1:3])
    assert pytest.importorskip("numpy").asarray(compact).tolist() == vectors
