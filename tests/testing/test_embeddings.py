"""The simulator's embedding endpoints, with the vendors' SDKs and ourselves as clients."""

import math
import operator

import httpx
import httpx2
import openai
import pytest
from google import genai
from google.oauth2.credentials import Credentials

from stackllm import (
    Client,
    Embedder,
    GeminiEmbeddings,
    OpenAIEmbeddings,
    SyncEmbedder,
)
from stackllm.testing import Cassette, CassetteError, Simulator, fail, serve

NOWHERE = "http://127.0.0.1:9"
SMALL = "text-embedding-3-small"
TEXTS = ["The cat sat on the mat.", "Interest rates rose."]


def ours(provider, texts=TEXTS, **options):
    with Simulator().patch(), SyncEmbedder(provider) as embedder:
        return embedder.embed(texts, **options).vectors


def openai_sdk(simulator, kind=openai.OpenAI, **options):
    http = httpx2.Client(transport=simulator)
    return kind(api_key="dummy", http_client=http, max_retries=0, **options)


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_openais_sdk_gets_the_vectors_that_we_do(encoding):
    client = openai_sdk(Simulator(), base_url=NOWHERE)
    reply = client.embeddings.create(model=SMALL, input=TEXTS, **encoding)
    assert [item.embedding for item in reply.data] == ours(f"openai:{SMALL}")
    assert (len(reply.data[0].embedding), reply.usage.prompt_tokens) == (1536, 11)
    for given, count in (("One text.", 1), ([1, 2, 3], 1), ([[1, 2], [3]], 2)):
        assert len(client.embeddings.create(model=SMALL, input=given).data) == count


def test_azures_dated_api_takes_the_deployment_from_the_path_and_needs_a_version():
    simulator = Simulator(models=["prod"])
    client = openai_sdk(simulator, openai.AzureOpenAI, azure_endpoint=NOWHERE, api_version="1")
    reply = client.embeddings.create(model="prod", input=TEXTS, dimensions=8)
    assert [item.embedding for item in reply.data] == ours("azure:prod", dimensions=8)
    with pytest.raises(openai.NotFoundError, match="deployment for this resource"):
        client.embeddings.create(model="absent", input=TEXTS)
    unversioned = openai_sdk(simulator, base_url=f"{NOWHERE}/openai/deployments/prod")
    with pytest.raises(openai.NotFoundError, match="Resource not found"):
        unversioned.embeddings.create(model="prod", input=TEXTS)


@pytest.mark.parametrize(
    ("host", "model"),
    [
        ("gemini", "gemini-embedding-001"),
        ("vertex", "gemini-embedding-001"),
        ("vertex", "text-embedding-005"),
    ],
)
def test_googles_sdk_sends_the_body_that_we_do(host, model):
    simulator = Simulator()
    on_vertex = {"project": "p", "location": "global", "credentials": Credentials("dummy")}
    options = on_vertex if host == "vertex" else {"api_key": "dummy"}
    config = {"task_type": "RETRIEVAL_DOCUMENT", "output_dimensionality": 8}
    with (
        serve(simulator) as url,
        genai.Client(vertexai=host == "vertex", http_options={"base_url": url}, **options) as sdk,
    ):
        both = sdk.models.embed_content(model=model, contents=TEXTS, config=config)
        one = sdk.models.embed_content(model=model, contents=TEXTS[0], config=config)
    with simulator.patch(), SyncEmbedder(f"{host}:{model}") as embedder:
        vectors = embedder.embed(TEXTS, 8, "document").vectors
    assert [each.values for each in (*both.embeddings, *one.embeddings)] == [*vectors, vectors[0]]
    assert simulator.embedding_calls[0].body == simulator.embedding_calls[2].body
    methods = [request.url.path.rpartition("/")[2] for request in simulator.requests]
    assert methods[0] == methods[2]


def gemini_batch(count=1, text="a", **fields):
    one = {"model": "models/m", "content": {"parts": [{"text": text}]}, **fields}
    return "/v1beta/models/m:batchEmbedContents", {"requests": [one] * count}


def openai_batch(texts, model=SMALL, **fields):
    return "/v1/embeddings", {"model": model, "input": texts, **fields}


@pytest.mark.parametrize(
    ("sent", "problem"),
    [
        (openai_batch([]), "1 to 2048"),
        (openai_batch(["a", ""]), "none may be empty"),
        (openai_batch(["a"] * 2049), "1 to 2048"),
        (openai_batch(["x" * 40_000]), "maximum context length"),
        (openai_batch(["x" * 30_000] * 41), "max 300000 tokens"),
        (openai_batch("a", dimensions=1537), "from 1 to 1536"),
        (openai_batch("a", "text-embedding-ada-002", dimensions=8), "does not support"),
        (openai_batch("a", encoding_format="int8"), "encoding_format"),
        (("/v1/embeddings", {"model": SMALL}), "Field required"),
        (gemini_batch(101), "at most 100"),
        (gemini_batch(text=""), "is empty"),
        (gemini_batch(taskType="query"), "task_type"),
        (gemini_batch(model="models/other"), "must match"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_service_refuses_is_refused(sent, problem):
    reply = httpx.Client(transport=Simulator()).post(NOWHERE + sent[0], json=sent[1])
    assert reply.status_code == 400
    assert problem in reply.json()["error"]["message"]


def test_vectors_have_unit_length_and_are_near_when_texts_share_words():
    query, cat, rates = ours(f"openai:{SMALL}", ["Where is the CAT?", *TEXTS])
    assert math.hypot(*query) == pytest.approx(1)
    assert sum(map(operator.mul, query, cat)) > 0.3 > sum(map(operator.mul, query, rates))


async def test_embeddings_take_the_scripts_failures_and_leave_its_replies_for_chat():
    embedder, client = Embedder(f"openai:{SMALL}"), Client("openai:gpt-5")
    with Simulator(fail(429), "On the mat.").patch() as simulator:
        await embedder.embed(TEXTS)
        assert (await client.complete("Where is the cat?")).text == "On the mat."
        await embedder.embed("After the script's end.")
    assert [len(call.messages) for call in simulator.embedding_calls] == [2, 2, 1]
    assert [call.text for call in simulator.calls] == ["Where is the cat?"]


@pytest.mark.parametrize("kind", [OpenAIEmbeddings, GeminiEmbeddings])
async def test_a_cassette_replays_every_batch_and_keeps_no_key(kind, tmp_path):
    path, texts = tmp_path / "embeddings.json", [f"Text {number}" for number in range(5)]

    async def embed(cassette, key, texts=texts):
        async with Embedder(kind("m", api_key=key, batch_size=2, transport=cassette)) as embedder:
            return await embedder.embed(texts, 16)

    recorded = await embed(Cassette(path, mode="record", transport=Simulator()), "sk-very-secret")
    assert "sk-very-secret" not in path.read_text()
    assert await embed(cassette := Cassette(path), "") == recorded
    assert cassette.remaining == 0
    with pytest.raises(CassetteError):
        await embed(Cassette(path), "", ["Another text"])
