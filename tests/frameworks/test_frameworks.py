"""Programs on other frameworks, which know of the gateway only through the vendors' variables.

They need their own packages: `uv run --isolated --group frameworks pytest tests/frameworks`.
"""

import asyncio
import json
import os
import socket
import threading
from contextlib import ExitStack

import agents
import pydantic_ai
import pytest
import uvicorn
from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from pydantic import BaseModel

from stackllm import Anthropic, Client
from stackllm.gateway import Gateway
from stackllm.middleware import Fallback
from stackllm.testing import Simulator, answer, call, fail, forever, say, think
from tests.gateway.callers import FORMATS, client, provider

# The Agents SDK keeps one HTTP client for the process, and so needs one event loop.
pytestmark = pytest.mark.asyncio(loop_scope="module")

QUESTION = "What is the weather in Paris?"
LIVE_URL = os.environ.get("STACKLLM_LIVE_URL", "").rstrip("/")


class Forecast(BaseModel):
    city: str
    degrees: int


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return "18 degrees Celsius and sunny"


class LangChain:
    def __init__(self, model):
        self.model = model

    async def streamed_tool_loop(self):
        agent = create_agent(self.model, [get_weather])
        chunks = agent.astream({"messages": [QUESTION]}, stream_mode="messages")
        return [chunk.text async for chunk, where in chunks if where["langgraph_node"] == "model"]

    async def typed_answer(self):
        return await init_chat_model(self.model).with_structured_output(Forecast).ainvoke(QUESTION)


class PydanticAI:
    def __init__(self, model):
        self.model = model

    async def streamed_tool_loop(self):
        async with pydantic_ai.Agent(self.model, tools=[get_weather]).run_stream(QUESTION) as run:
            return [text async for text in run.stream_text(delta=True, debounce_by=None)]

    async def typed_answer(self):
        return (await pydantic_ai.Agent(self.model, output_type=Forecast).run(QUESTION)).output


class AgentsSDK:
    def __init__(self, model):
        self.model = model

    def config(self):
        return agents.RunConfig(model_provider=agents.OpenAIProvider(), tracing_disabled=True)

    async def streamed_tool_loop(self):
        agent = agents.Agent("a", model=self.model, tools=[agents.function_tool(get_weather)])
        run = agents.Runner.run_streamed(agent, QUESTION, run_config=self.config())
        raw = [e.data async for e in run.stream_events() if e.type == "raw_response_event"]
        return [event.delta for event in raw if event.type == "response.output_text.delta"]

    async def typed_answer(self):
        agent = agents.Agent("a", model=self.model, output_type=Forecast)
        return (await agents.Runner.run(agent, QUESTION, run_config=self.config())).final_output


PROGRAMS = {
    ("langchain", "openai"): LangChain("openai:smart"),
    ("langchain", "anthropic"): LangChain("anthropic:smart"),
    ("pydantic-ai", "openai"): PydanticAI("openai-chat:smart"),
    ("pydantic-ai", "responses"): PydanticAI("openai-responses:smart"),
    ("pydantic-ai", "anthropic"): PydanticAI("anthropic:smart"),
    ("pydantic-ai", "gemini"): PydanticAI("google:smart"),
    ("agents", "responses"): AgentsSDK("smart"),
}
each_program_and_service = pytest.mark.parametrize(
    ("program", "speaks", "service"),
    [
        pytest.param(program, speaks, service, id=f"{name}, {speaks} to {service}")
        for (name, speaks), program in PROGRAMS.items()
        for service in FORMATS
    ],
)


@pytest.fixture
def serve(monkeypatch):
    """Serves a client as the model `smart`, and points the vendors' variables at it."""
    with ExitStack() as stack:

        def serve(served):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            gateway = Gateway({"smart": served}, keys={"team-key": {"tenant": "a"}})
            server = uvicorn.Server(uvicorn.Config(gateway, log_level="warning"))
            thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
            for name in ("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"):
                monkeypatch.setenv(name, url)
            for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY"):
                monkeypatch.setenv(name, "team-key")

        yield serve


def forecast(received):
    value = {"city": "Paris", "degrees": 18}
    return answer(value) if received.schema else call(received.tool_names[0], value)


LOOK = think("I should look.") + call("get_weather", city="Paris")


@each_program_and_service
async def test_a_streamed_tool_loop(serve, program, speaks, service):
    simulator = Simulator(LOOK, lambda got: say(f"It is {got.tool_results[0].text}."))
    serve(client(service, simulator))
    pieces = await program.streamed_tool_loop()
    assert "18 degrees Celsius and sunny" in "".join(pieces)
    assert len(list(filter(None, pieces))) > 1
    signed = {"anthropic": "signature", "gemini": "thoughtSignature", "responses": "encrypted_"}
    turns = [value for name, value in simulator.calls[1].body.items() if name != "include"]
    if speaks != service and service in signed:  # in its own format, that is the program's affair
        assert signed[service] in json.dumps(turns)


@each_program_and_service
async def test_a_typed_answer(serve, program, speaks, service):
    serve(client(service, Simulator(forecast)))
    assert await program.typed_answer() == Forecast(city="Paris", degrees=18)


@each_program_and_service
async def test_another_vendor_takes_over_in_a_tool_loop(serve, program, speaks, service):
    backup = Simulator(lambda got: say(f"The backup says {got.tool_results[0].text}."))
    other = provider("gemini" if service == "anthropic" else "anthropic", backup)
    serve(client(service, Simulator(LOOK, forever(fail(503))), Fallback(other)))
    text = "".join(await program.streamed_tool_loop())
    assert text.startswith("The backup says")
    assert "18 degrees" in text
    assert speaks == service or "I should look" not in json.dumps(backup.calls[0].body)


@pytest.mark.skipif(not LIVE_URL, reason="STACKLLM_LIVE_URL is not set")
@pytest.mark.timeout(600)
async def test_a_tool_loop_on_the_real_local_model(serve):
    local = Anthropic("smollm2", api_key="", base_url=LIVE_URL)
    serve(Client(local, config={"temperature": 0, "max_tokens": 64}))
    assert "18" in "".join(await PROGRAMS["pydantic-ai", "openai"].streamed_tool_loop())
