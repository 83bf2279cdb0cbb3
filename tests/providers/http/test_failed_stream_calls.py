"""A stream that fails after its stop reason leaves no call that a tool loop would run."""

import json

import httpx
import pytest

from stackllm import Client, OpenAI, ProviderError


async def test_calls_before_a_late_error_are_marked_as_not_to_run():
    call = {"index": 0, "id": "call_1", "function": {"name": "delete", "arguments": "{}"}}
    events = [
        {"choices": [{"index": 0, "delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]},
        {"error": {"message": "Overloaded", "type": "server_error"}},
    ]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    transport = httpx.MockTransport(lambda request: httpx.Response(200, content=body))
    with pytest.raises(ProviderError, match="Overloaded") as caught:
        await Client(OpenAI("m", transport=transport)).complete("Hi", on_event=lambda event: None)
    response = caught.value.response
    assert response.finish_reason == "error"
    assert [bool(call.problem) for call in response.message.tool_calls] == [True]
