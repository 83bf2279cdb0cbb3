"""The vendors' own SDKs against the simulator's batch endpoints."""

import json
import math

import anthropic
import httpx
import openai
import pytest
from google import genai

from stackllm.testing import Simulator, fail, forever, stall
from tests.testing.test_sdks import HELLO, served

STEPS = ("Sunny.", fail(400, "Bad row."), stall())
PARAMS = {"model": "claude-opus-5-6", "max_tokens": 100, "messages": [HELLO]}
BODIES = {
    "/v1/chat/completions": {"model": "gpt-5", "messages": [HELLO]},
    "/v1/responses": {"model": "gpt-5", "input": "Weather?"},
}
CONTENTS = [{"role": "user", "parts": [{"text": "Weather?"}]}]


def claude_batch(client, ids):
    return client.messages.batches.create(
        requests=[{"custom_id": id, "params": PARAMS} for id in ids]
    )


def openai_batch(client, ids, url="/v1/chat/completions"):
    lines = [{"custom_id": id, "method": "POST", "url": url, "body": BODIES[url]} for id in ids]
    data = "\n".join(map(json.dumps, lines)).encode()
    file = client.files.create(file=("rows.jsonl", data), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")


def gemini_batch(client, ids):
    requests = [{"contents": CONTENTS, "metadata": {"key": id}} for id in ids]
    return client.batches.create(model="gemini-2.5-flash", src=requests)


def by_id(file):
    return {line["custom_id"]: line for line in map(json.loads, file.text.splitlines())}


def test_anthropic_reads_each_kind_of_result():
    with served(anthropic, *STEPS) as (client, _):
        batches, made = client.messages.batches, claude_batch(client, "abc")
        assert (made.processing_status, made.request_counts.processing) == ("in_progress", 3)
        assert batches.retrieve(made.id).request_counts.succeeded == 1
        results = {line.custom_id: line.result for line in batches.results(made.id)}
        assert [*results] != [*"abc"]
        assert results["a"].message.content[0].text == "Sunny."
        assert (results["b"].error.error.message, results["c"].type) == ("Bad row.", "expired")
        batches.delete(made.id)
        with pytest.raises(anthropic.NotFoundError):
            batches.retrieve(made.id)


def test_anthropic_lists_and_cancels():
    with served(anthropic, forever("Sunny.")) as (client, _):
        batches, ids = client.messages.batches, [claude_batch(client, "a").id for _ in range(3)]
        assert [batch.id for batch in batches.list(limit=2)] == ids[::-1]
        assert batches.cancel(ids[0]).processing_status == "canceling"
        assert [line.result.type for line in batches.results(ids[0])] == ["canceled"]


@pytest.mark.parametrize("ids", [["a b"], ["a" * 65], ["a", "a"], []])
def test_anthropic_refuses_ids_that_the_service_would(ids):
    with served(anthropic) as (client, _), pytest.raises(anthropic.BadRequestError):
        claude_batch(client, ids)


@pytest.mark.parametrize("url", BODIES)
def test_openai_reads_both_files_of_results(url):
    with served(openai, *STEPS) as (client, _):
        ended = client.batches.retrieve(openai_batch(client, "abc", url).id)
        assert (ended.status, ended.request_counts.failed) == ("expired", 2)
        assert "Sunny." in str(by_id(client.files.content(ended.output_file_id))["a"]["response"])
        errors = by_id(client.files.content(ended.error_file_id))
        assert errors["b"]["response"]["status_code"] == 400
        assert errors["c"]["error"]["code"] == "batch_expired"
        assert client.files.delete(ended.input_file_id).deleted


def test_openai_lists_cancels_and_fails_a_bad_file():
    with served(openai, forever("Sunny.")) as (client, simulator):
        ids = [openai_batch(client, rows).id for rows in ("a", "a", "bb")]
        assert [batch.id for batch in client.batches.list(limit=2)] == ids[::-1]
        assert client.batches.cancel(ids[0]).status == "cancelling"
        first, second, third = map(client.batches.retrieve, ids)
        assert (first.status, second.status, third.status) == ("cancelled", "completed", "failed")
        assert (third.errors.data[0].line, simulator.call_count) == (2, 2)


def test_gemini_reads_inline_results():
    with served(genai, *STEPS[:2]) as (client, _):
        made = gemini_batch(client, "ab")
        ended = client.batches.get(name=made.name)
        assert (made.state, ended.state) == ("JOB_STATE_PENDING", "JOB_STATE_SUCCEEDED")
        good, bad = ended.dest.inlined_responses
        assert (good.response.text, good.metadata) == ("Sunny.", {"key": "a"})
        assert bad.error.message == "Bad row."


def test_gemini_takes_and_gives_files(tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text(
        json.dumps({"key": "a", "request": {"contents": CONTENTS}})
    )
    with served(genai, "Sunny.") as (client, _):
        file = client.files.upload(file=rows, config={"mime_type": "jsonl"})
        made = client.batches.create(model="gemini-2.5-flash", src=file.name)
        ended = client.batches.get(name=made.name)
        line = json.loads(client.files.download(file=ended.dest.file_name))
        assert (line["key"], "Sunny." in str(line["response"])) == ("a", True)


def test_gemini_lists_cancels_and_deletes():
    with served(genai, forever("Sunny.")) as (client, _):
        names = [gemini_batch(client, "a").name for _ in range(3)]
        assert [batch.name for batch in client.batches.list(config={"page_size": 2})] == names[::-1]
        client.batches.cancel(name=names[0])
        assert client.batches.get(name=names[0]).state == "JOB_STATE_CANCELLED"
        client.batches.delete(name=names[0])
        assert len([*client.batches.list()]) == 2


@pytest.mark.parametrize(("polls", "ended"), [(1, 3), (3, 1), (math.inf, 0)])
def test_a_batch_ends_at_the_chosen_poll(polls, ended):
    url, headers = "https://api.anthropic.com/v1/messages/batches", {"anthropic-version": "1"}
    with httpx.Client(transport=Simulator("Hi.", batch_polls=polls), headers=headers) as client:
        id = client.post(url, json={"requests": [{"custom_id": "a", "params": PARAMS}]}).json()[
            "id"
        ]
        states = [client.get(f"{url}/{id}").json()["processing_status"] for _ in range(3)]
    assert states.count("ended") == ended
