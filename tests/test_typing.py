"""What a type checker sees of the API. Users' code is checked against the same signatures."""

import ast
import dataclasses
from pathlib import Path

from mypy import api

import stackllm
from tests.amounts import slow

PROGRAM = """
from typing import Any, Literal, assert_type

from pydantic import BaseModel

from stackllm import *
from stackllm.middleware import Fallback, Retry, default_layers

class City(BaseModel):
    name: str

async def audit(request: Request, call_next: Handler) -> Response:
    return await call_next(request.replace(config=RuntimeConfig(top_k=5)))

class Progress:
    type: Literal["progress"] = "progress"

async def edit(request: Request, call_next: Handler) -> Response:
    if request.on_event:
        await request.on_event(Progress())
    request.replace(mesages=[])  # type: ignore[call-arg]
    request.replace(attempt="1")  # type: ignore[arg-type]
    response = await call_next(request.replace(messages="Hi", tools=[audit]))
    response.replace(finish_reason="done")  # type: ignore[arg-type]
    response.message.replace(text="Hi")  # type: ignore[call-arg]
    return response.replace(message=response.message.replace(content=["Hi"]))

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


@slow
def test_parsed_events_and_keywords_are_typed():
    config = Path(__file__).with_name("mypy.ini")
    report, _, status = api.run([f"--config-file={config}", "-c", PROGRAM])
    assert status == 0, report


def test_replace_takes_each_field_of_its_record_and_no_other_keyword():
    stub = Path(stackllm.__file__).parent / "_records" / "keywords.pyi"
    keywords = {"TypedDict": set()}
    for node in ast.parse(stub.read_text("utf-8")).body:
        if isinstance(node, ast.ClassDef):
            keywords[node.name] = keywords[node.bases[0].id] | {x.target.id for x in node.body}
    assert keywords.pop("Request") == {field.name for field in dataclasses.fields(stackllm.Request)}
    keywords["AssistantMessage"].remove("tool_calls")  # a view, which the constructor takes too
    for name in keywords.keys() - {"TypedDict", "_Extensible"}:
        records = stackllm.MediaBlock.__args__ if name == "Media" else [getattr(stackllm, name)]
        fields = {field for record in records for field in record.model_fields}
        assert keywords[name] == fields - {"type", "role"}, name
