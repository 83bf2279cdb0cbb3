import base64
import json
import pickle
import struct

import httpx
import pytest

from stackllm import (
    AuthenticationError,
    Azure,
    Client,
    Embedder,
    GeminiEmbeddings,
    InvalidModelError,
    InvalidRequestError,
    InvalidResponseError,
    OpenAIEmbeddings,
    Tokens,
    Vertex,
)
from stackllm.testing import Simulator
from tests.providers.hosts.stubs import Server

LOCAL = "http://127.0.0.1:9/v1"
VERTEX = "https://eu-aiplatform.test/v1beta1/projects/p/locations/eu/publishers/google/models"
CONTENT = {"role": "user", "parts": [{"text": "a"}]}


def packed(*numbers):
    return base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()


def listed(*rows, **more):
    return {"data": [{"index": i, "embedding": row} for i, row in enumerate(rows)], **more}


async def embed(provider, texts="a", **options):
    return await Embedder(provider, layers=[]).embed(texts, **options)


def on_vertex(model):
    host = Vertex("p", "eu")
    return GeminiEmbeddings(model, host=host, base_url="https://eu-aiplatform.test")


@pytest.mark.parametrize(
    ("provider", "url", "body"),
    [
        (
            OpenAIEmbeddings("m", config={"user": "u"}),
            "https://api.openai.com/v1/embeddings",
            {"dimensions": 4, "encoding_format": "base64", "user": "u"},
        ),
        (
            OpenAIEmbeddings("m", config={"encoding_format": "float"}),
            "https://api.openai.com/v1/embeddings",
            {"dimensions": 4, "encoding_format": "float"},
        ),
        (
            OpenAIEmbeddings("m", base_url=f"{LOCAL}/embeddings"),
            f"{LOCAL}/embeddings",
            {"dimensions": 4},
        ),
        (
            OpenAIEmbeddings.from_string("mistral:m"),
            "https://api.mistral.ai/v1/embeddings",
            {"output_dimension": 4},
        ),
        (
            OpenAIEmbeddings("m", host=Azure("r")),
            "https://r.openai.azure.com/openai/v1/embeddings",
            {"dimensions": 4, "encoding_format": "base64"},
        ),
        (
            OpenAIEmbeddings("m", host=Azure("r", "2024-10-21")),
            "https://r.openai.azure.com/openai/deployments/m/embeddings?api-version=2024-10-21",
            {"dimensions": 4, "encoding_format": "base64"},
        ),
    ],
)
async def test_openais_format_at_each_host(provider, url, body):
    with Simulator().patch() as simulator:
        result = await embed(provider, dimensions=4, task="query")
    [request] = simulator.requests
    assert request.url == url
    assert json.loads(request.content) == {"model": "m", "input": ["a"], **body}
    assert [len(vector) for vector in result.vectors] == [4]


@pytest.mark.parametrize(
    ("provider", "url", "body"),
    [
        (
            GeminiEmbeddings("models/gemini-embedding-001"),
            "https://generativelanguage.googleapis.com/v1beta/models/"
            "gemini-embedding-001:batchEmbedContents",
            {
                "model": "models/gemini-embedding-001",
                "taskType": "RETRIEVAL_QUERY",
                "outputDimensionality": 4,
                "content": CONTENT,
            },
        ),
        (
            GeminiEmbeddings("gemini-embedding-2"),
            "https://generativelanguage.googleapis.com/v1beta/models/"
            "gemini-embedding-2:batchEmbedContents",
            {
                "model": "models/gemini-embedding-2",
                "outputDimensionality": 4,
                "content": {"role": "user", "parts": [{"text": "task: search result | query: a"}]},
            },
        ),
        (
            on_vertex("gemini-embedding-001"),
            f"{VERTEX}/gemini-embedding-001:batchEmbedContents",
            {
                "embedContentConfig": {"taskType": "RETRIEVAL_QUERY", "outputDimensionality": 4},
                "content": CONTENT,
            },
        ),
    ],
)
async def test_googles_format_at_each_host(provider, url, body):
    with Simulator().patch() as simulator:
        result = await embed(provider, dimensions=4, task="query")
    [request] = simulator.requests
    assert (request.url, json.loads(request.content)) == (url, {"requests": [body]})
    assert [len(vector) for vector in result.vectors] == [4]


async def test_vertexs_older_models_take_predict():
    item = {"embeddings": {"values": [1, 0], "statistics": {"token_count": 3.0}}}
    server = Server({"predictions": [item, item]})
    provider = on_vertex("text-embedding-005").replace(api_key="ya29.t", transport=server)
    result = await embed(provider, ["a", "b"], dimensions=2, task="RETRIEVAL_DOCUMENT")
    assert server.last.url == f"{VERTEX}/text-embedding-005:predict"
    assert json.loads(server.last.content) == {
        "instances": [{"content": text, "task_type": "RETRIEVAL_DOCUMENT"} for text in "ab"],
        "parameters": {"outputDimensionality": 2},
    }
    assert (result.vectors, result.tokens) == ([[1.0, 0.0]] * 2, Tokens(6, 0))


@pytest.mark.parametrize(
    "data",
    [
        [{"index": 1, "embedding": packed(3, 4)}, {"index": 0, "embedding": packed(1, 2)}],
        [{"index": 1, "embedding": [3, 4]}, {"embedding": [1.0, 2.0]}],
        [{"embedding": [1, 2]}, {"embedding": packed(3, 4)}],
    ],
    ids=["base64", "no index 0", "no indexes"],
)
async def test_vectors_are_floats_in_the_order_of_their_indexes(data):
    server = Server({"data": data, "model": "m-v2", "usage": {"total_tokens": 7}})
    result = await embed(OpenAIEmbeddings("m", transport=server), ["a", "b"])
    assert repr(result.vectors) == "[[1.0, 2.0], [3.0, 4.0]]"
    assert (result.tokens, result.model) == (Tokens(7, 0), "m-v2")


async def test_usage_that_is_not_reported_is_unknown_and_not_zero():
    server = Server({"embeddings": [{"values": [0.5]}]})
    result = await embed(GeminiEmbeddings("m", transport=server))
    assert (result.vectors, result.tokens.input, result.model) == ([[0.5]], None, "m")


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (listed([1.0]), r"1 vector\(s\) for 2 text\(s\)"),
        (listed([1.0], [1.0, 2.0]), "different sizes"),
        (listed([1.0], []), "empty"),
        (listed([1.0], None), "isn't a list"),
        (listed([1.0], [None]), "flat list of numbers"),
        (listed([[1.0]], [[1.0]]), "flat list of numbers"),
        (listed([1.0], packed(float("nan"))), "NaN"),
        (listed([1.0], "AAAAAAA="), "isn't float32"),
        (listed([1.0], "not base64!"), "can't be read"),
        ({"data": [{"index": 1, "embedding": [1.0]}] * 2}, "each once"),
        ({"data": ["a", "b"]}, "can't be read"),
        ({"choices": []}, "it has no 'data'"),
    ],
)
async def test_a_reply_that_is_not_one_vector_for_each_text_is_an_error(reply, problem):
    with pytest.raises(InvalidResponseError, match=problem):
        await embed(OpenAIEmbeddings("m", transport=Server(reply)), ["a", "b"])


async def test_a_server_that_ignores_dimensions_is_an_error_that_keeps_the_usage():
    server = Server(listed([1.0, 2.0, 3.0], usage={"prompt_tokens": 5}))
    with pytest.raises(InvalidResponseError, match="3 dimensions, not the 2 asked") as caught:
        await embed(OpenAIEmbeddings("m", transport=server), dimensions=2)
    assert caught.value.total_tokens.input == 5


@pytest.mark.parametrize("kind", [OpenAIEmbeddings, GeminiEmbeddings])
async def test_errors_are_those_of_chat(kind):
    provider = kind("absent", transport=Simulator(models=["m"]))
    for attempt in (embed(provider), Embedder(provider).ready()):
        with pytest.raises(InvalidModelError, match="absent"):
            await attempt
    await Embedder(provider.replace(model="m")).ready()
    with pytest.raises(AuthenticationError, match=r"has no key; set \w+_API_KEY"):
        await embed(kind("m"))
    denied = Server(httpx.Response(401, json={"error": {"message": "Wrong key: sk-very-secret"}}))
    with pytest.raises(AuthenticationError, match="Wrong key") as caught:
        await embed(kind("m", api_key="sk-very-secret", transport=denied))
    assert "sk-very-secret" not in str(caught.value)


async def test_a_profile_reads_its_own_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    monkeypatch.setenv("TOGETHER_API_KEY", "together")
    server = Server(listed([1.0]))
    await embed(OpenAIEmbeddings.from_string("together:BAAI/bge:large", transport=server))
    assert server.sent("authorization") == ["Bearer together"]
    assert json.loads(server.last.content)["model"] == "BAAI/bge:large"


@pytest.mark.parametrize("text", ["text-embedding-3-small", "anthropic:m", "bedrock:m", "openai:"])
def test_a_model_string_must_name_a_service_with_embeddings(text):
    with pytest.raises(InvalidRequestError, match="write openai:NAME"):
        Embedder(text)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"batch_bytes": 1.5}, "batch_bytes must be"),
        ({"same_as": ""}, "same_as must be"),
        ({"config": {"temperature": 0}}, "config has temperature"),
        ({"config": {"dimensions": 8}}, r"embed\(texts, dimensions=\.\.\.\)"),
        ({"config": {"outputDimensionality": 8}}, r"embed\(texts, dimensions=\.\.\.\)"),
        ({"host": Vertex("p", "eu")}, "doesn't serve"),
    ],
)
def test_bad_settings_are_refused_when_the_provider_is_made(options, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        OpenAIEmbeddings("m", **options)


def test_copies_keep_the_settings_that_still_hold():
    provider = OpenAIEmbeddings("prod", batch_size=7, same_as="text-embedding-3-small")
    copy = pickle.loads(pickle.dumps(provider))
    assert (copy.batch_size, copy.vector_model) == (7, "text-embedding-3-small")
    other = provider.replace(model="other")
    assert (other.batch_size, other.vector_model) == (7, "other")


async def test_a_chat_client_refuses_an_embedding_provider():
    with pytest.raises(InvalidRequestError, match=r"use Embedder\(provider\)"):
        await Client(OpenAIEmbeddings("m")).complete("Hello")


def mutations(value):
    """`value` with each part in turn replaced by something of another kind."""
    yield from (None, True, -1, 1e308, 10**400, "", "text", [], [None], {}, {"a": 1})
    if isinstance(value, dict):
        for key in value:
            yield {name: kept for name, kept in value.items() if name != key}
            yield from (value | {key: other} for other in mutations(value[key]))
    elif isinstance(value, list):
        yield from ([other, *value[1:]] for other in mutations(value[0]))


@pytest.mark.parametrize(
    ("provider", "reply"),
    [
        (OpenAIEmbeddings("m"), listed([1.0], packed(2), model="m", usage={"prompt_tokens": 2})),
        (
            GeminiEmbeddings("m"),
            {"embeddings": [{"values": [1.0]}] * 2, "usageMetadata": {"promptTokenCount": 2}},
        ),
        (
            on_vertex("m"),
            {
                "predictions": [{"embeddings": {"values": [1], "statistics": {"token_count": 1}}}]
                * 2
            },
        ),
    ],
)
async def test_a_damaged_reply_gives_good_vectors_or_our_own_error(provider, reply):
    for damaged in mutations(reply):
        server = Server(httpx.Response(200, content=json.dumps(damaged)))
        try:
            result = await embed(provider.replace(api_key="k", transport=server), ["a", "b"])
        except InvalidResponseError:
            continue
        assert [[type(number) for number in row] for row in result.vectors] == [[float]] * 2
        assert (result.tokens.input or 0) >= 0
