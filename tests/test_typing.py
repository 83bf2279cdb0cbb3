"""What a type checker sees of the API. Users' code is checked against the same signatures."""

from mypy import api

PROGRAM = """
from typing import Any, Literal, assert_type

from pydantic import BaseModel

from stackllm import *
from stackllm.middleware import Fallback, Retry, default_layers

class City(BaseModel):
    name: str

async def audit(request: Request, call_next: Handler) -> Response:
    return await call_next(request.replace(config=RuntimeConfig(top_k=5)))

async def main() -> None:
    layers = default_layers().add(audit).replace(Retry(5)).add(Fallback(OpenAI("gpt")))
    client = Client(Anthropic("claude", api_key="k"), layers=layers)
    turn = AssistantMessage(content="Hm.", tool_calls=[ToolCall(id="1", name="f")])
    history = [UserMessage(content=["Look:", ImageBlock.from_url("u")]), turn]
    assert_type((await client.complete("Hi", response_schema=City)).parsed, City | None)
    assert_type((await client.complete([turn], response_schema={})).parsed, Any | None)
    async with client.stream("Hi", response_schema=City, max_tokens=5) as stream:
        async for event in stream:
            if event.type == "text_delta":
                assert_type(event.text, str)
        assert_type((await stream.response()).parsed, City | None)
    assert_type(SyncClient(Gemini("g")).complete("Hi", response_schema=City).parsed, City | None)
    cities = await client.complete("Hi", response_schema=list[City])
    assert_type(cities.parsed, list[City] | None)
    assert_type((await client.complete("Hi", response_schema=City | int)).parsed, City | int | None)
    label = await client.complete("Hi", response_schema=Literal["a"])
    assert_type(label.parsed, Literal["a"] | None)
    await client.complete("Hi", max_token=5)  # type: ignore[call-overload]
"""


def test_parsed_events_and_keywords_are_typed():
    report, _, status = api.run(["--strict", "--config-file=", "-c", PROGRAM])
    assert status == 0, report
