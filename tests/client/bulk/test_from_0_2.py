"""Checkpoints that stackllm 0.2.0 wrote, and the requests with which it submitted their batches."""

import contextlib
import json
import sqlite3
from pathlib import Path

import httpx
import pytest

from stackllm import Anthropic, Client, Gemini, OpenAI, OpenAIResponses
from stackllm.testing import Simulator, forever
from tests.client.outcomes import collect

SAMPLES = Path(__file__).with_name("from_0_2")


def restore(name, path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript((SAMPLES / f"{name}.sql").read_text("utf-8"))


async def texts(vendor, model, rows, path, **options):
    client = Client(vendor("test-model", api_key="k", transport=model), config={"max_tokens": 16})
    done = await collect(client.bulk(rows, checkpoint=path, **options))
    return {id: outcome.text for id, outcome in done}


@pytest.mark.parametrize("batch", [True, False])
@pytest.mark.parametrize("vendor", [Anthropic, OpenAI, OpenAIResponses, Gemini])
async def test_a_batch_in_flight_is_collected_and_no_row_is_sent_again(vendor, batch, path):
    restore(name := vendor.__name__.lower(), path)
    model = Simulator(forever(lambda received: received.text))
    async with httpx.AsyncClient(transport=model) as earlier_run:
        for request in json.loads((SAMPLES / f"{name}.json").read_text()):
            (await earlier_run.request(**request)).raise_for_status()
    rows = {"d": "four", "c": "three", "b": "two", "a": "one"}
    for _ in range(2):
        assert await texts(vendor, model, rows, path, batch=batch) == rows
        assert sorted(received.text for received in model.calls) == ["four", "three", "two"]


@pytest.mark.parametrize(
    ("vendor", "row", "text"),
    [
        (Anthropic, "blocked by Bedrock", "Sent again."),
        (Anthropic, "passed by Bedrock", "Sorry."),
        (OpenAIResponses, "blocked by Azure's Responses", "Sent again."),
        (OpenAIResponses, "passed by Azure's Responses", "Sorry."),
        (OpenAI, "blocked by Azure's Chat", "Sent again."),
        (OpenAI, "passed by Azure's Chat", "Sorry."),
        (OpenAI, "blocked behind a router", "Sent again."),
        (OpenAI, "blocked by its finish reason", "Sent again."),
    ],
)
async def test_a_reply_that_a_guardrail_blocked_is_no_finished_row(vendor, row, text, path):
    restore("blocked", path)
    assert await texts(vendor, Simulator("Sent again."), {row: row}, path) == {row: text}
