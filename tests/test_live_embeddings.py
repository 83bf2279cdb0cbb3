"""Against all-MiniLM-L6-v2 on llama.cpp, whose address is in STACKLLM_LIVE_EMBED_URL."""

import asyncio
import operator
import os

import pytest

from stackllm import (
    Embedder,
    InvalidModelError,
    InvalidRequestError,
    InvalidResponseError,
    OpenAIEmbeddings,
    SyncEmbedder,
)
from stackllm.middleware import Budget, Cache, default_layers

URL = os.environ.get("STACKLLM_LIVE_EMBED_URL", "").rstrip("/")
pytestmark = pytest.mark.skipif(not URL, reason="STACKLLM_LIVE_EMBED_URL is not set")

# No query shares a content word with its document, so only meaning can match them.
DOCUMENTS = {
    "A kitten is napping": "The cat sleeps on the sofa all afternoon.",
    "Borrowing money got more expensive": "The central bank raised interest rates again.",
    "How do I make a loaf?": "Knead the dough, let it rise, and bake the bread.",
    "Who won the soccer game?": "The striker scored twice in the football final.",
    "My laptop won't start": "Hold the power button to reboot the computer.",
}


def minilm(**options):
    return OpenAIEmbeddings("minilm", base_url=f"{URL}/v1", api_key="", **options)


def similarity(one, other):
    return sum(map(operator.mul, one, other))


@pytest.mark.parametrize("encoding", ["float", "base64"])
async def test_a_similarity_search_over_several_batches(encoding):
    async with Embedder(minilm(batch_size=2, config={"encoding_format": encoding})) as embedder:
        documents = (await embedder.embed(DOCUMENTS.values(), task="document")).vectors
        queries = (await embedder.embed(list(DOCUMENTS), task="query")).vectors
    assert {len(vector) for vector in (*documents, *queries)} == {384}
    scores = [[similarity(query, document) for document in documents] for query in queries]
    assert [row.index(max(row)) for row in scores] == [0, 1, 2, 3, 4]


def test_the_budget_is_charged_what_the_server_counted_and_nothing_for_a_hit():
    budget = Budget(tokens=1000)
    with SyncEmbedder(minilm(), default_layers().add(Cache()).add(budget)) as embedder:
        paid, hit = embedder.embed(DOCUMENTS.values()), embedder.embed(DOCUMENTS.values())
    assert (hit.vectors, hit.cached) == (paid.vectors, True)
    assert asyncio.run(budget.spent())["tokens"] == paid.tokens.input > 0


async def test_what_the_server_cannot_do_is_an_error():
    async with Embedder(minilm()) as embedder:
        with pytest.raises(InvalidResponseError, match="384 dimensions, not the 64"):
            await embedder.embed("A text.", dimensions=64)
        with pytest.raises(InvalidRequestError, match="too large"):  # a 500, but not an outage
            await embedder.embed("word " * 2000)


async def test_ready():
    async with Embedder(minilm()) as embedder:
        await embedder.ready()
        with pytest.raises(InvalidModelError, match="minilm"):
            await embedder.provider.replace(model="absent").ready()
