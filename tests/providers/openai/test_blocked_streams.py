"""A block by a host or a router stands, whatever finish reason the stream ends with."""

import json

import httpx
import pytest

from stackllm import Client, OpenAI

ACTION = "amazon-bedrock-guardrailAction"


def blocklist(filtered):
    return {"content_filter_results": {"custom_blocklists": [{"id": "a", "filtered": filtered}]}}


@pytest.mark.parametrize(
    ("action", "ending", "finish"),
    [
        ("INTERVENED", {}, "content_filter"),
        ("NONE", {"native_finish_reason": "BLOCKLIST"}, "content_filter"),
        ("NONE", {"native_finish_reason": "SPII"}, "content_filter"),
        ("NONE", {"native_finish_reason": "STOP"}, "stop"),
        ("NONE", blocklist(True), "content_filter"),
        ("NONE", blocklist(False), "stop"),
    ],
)
async def test_a_block_outlasts_a_closing_stop(action, ending, finish):
    chunks = [
        {"choices": [{"delta": {"content": "Sorry."}}], ACTION: action},
        {"choices": [{"delta": {}, "finish_reason": "stop", **ending}], ACTION: "NONE"},
    ]
    body = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
    reply = httpx.Response(200, headers={"content-type": "text/event-stream"}, content=body)
    client = Client(OpenAI("m", api_key="k", transport=httpx.MockTransport(lambda _: reply)))

    async def sink(event):
        pass

    assert (await client.complete("Hi", on_event=sink)).finish_reason == finish
