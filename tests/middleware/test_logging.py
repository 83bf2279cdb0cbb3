import asyncio
import json
import logging

import pytest

from stackllm import AuthenticationError, Embedder, OpenAI, OpenAIEmbeddings, StructuredOutputError
from stackllm.middleware import Fallback, Logging, ToolLoop
from stackllm.testing import Simulator, call, fail, forever, say, stall
from tests.calls import ask, client_for, each_mode, schema_of

NUMBER = schema_of(n="integer")


@pytest.fixture
def records(caplog):
    caplog.set_level(logging.INFO, "stackllm")
    return lambda: [record for record in caplog.records if record.name == "stackllm"]


@each_mode
async def test_one_record_covers_a_whole_call_without_its_content(records, streamed):
    def look() -> str:
        return "private result"

    model = Simulator(fail(529), call("look").with_usage(5, 1), say("private").with_usage(9, 2))
    client = client_for(model, Logging(), ToolLoop([look]), api_key="sk-private-key")
    await ask(client, streamed, "private question")
    (record,) = records()
    assert record.getMessage().startswith("anthropic 'test-model': stop in ")
    assert (record.levelname, record.llm["streamed"]) == ("INFO", streamed)
    assert (record.llm["tokens"]["input"], record.llm["tokens"]["output"]) == (14, 3)
    assert "private" not in json.dumps(record.llm)


@pytest.mark.parametrize("content", [False, True])
async def test_a_failures_text_counts_as_content(records, content):
    client = client_for(Simulator('{"n": "private"}'), Logging(content=content))
    with pytest.raises(StructuredOutputError):
        await client.complete("Hi", response_schema=NUMBER)
    (record,) = records()
    assert (record.levelname, record.llm["outcome"]) == ("WARNING", "structured_output_invalid")
    assert ("private" in json.dumps(record.llm)) is content


async def test_content_is_logged_when_asked_for(records):
    await client_for(Simulator("Hello."), Logging(content=True)).complete("Hi")
    assert records()[0].llm["messages"] == [{"role": "user", "content": "Hi"}]
    assert records()[0].llm["new_messages"][0]["content"] == "Hello."


async def test_a_cancelled_call_is_logged_but_not_as_a_warning(records):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(client_for(Simulator(stall()), Logging()).complete("Hi"), 0.05)
    assert [(r.levelname, r.llm["outcome"]) for r in records()] == [("INFO", "cancelled")]


async def test_a_backups_failure_is_logged_as_the_backups(records):
    backup = Fallback(OpenAI("gpt", transport=Simulator(fail(401))))
    with pytest.raises(AuthenticationError):
        await client_for(Simulator(forever(fail(529))), Logging(), backup).complete("Hi")
    assert records()[0].getMessage().startswith("openai 'gpt': provider_authentication")


async def test_content_includes_embedded_texts_but_not_their_vectors(caplog):
    caplog.set_level(logging.INFO, "stackllm")
    provider = OpenAIEmbeddings("m", transport=Simulator())
    await Embedder(provider, [Logging(content=True)]).embed("A cat.")
    [record] = caplog.records
    assert record.llm["messages"] == [{"role": "user", "content": "A cat."}]
    assert "new_messages" not in record.llm
