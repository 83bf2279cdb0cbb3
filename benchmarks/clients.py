"""Each client, set up as its own docs advise. A builder returns a function that makes one call.

The history is built once, in the client's own types unless the workload asks for dicts. Imports are
late, since each client runs in an environment that has it alone.
"""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from . import production
from .workloads import KEY, MAX_TOKENS, MODEL, PARAMETERS, QUESTION, Workload

Call = Callable[[], Awaitable[str]]


def stackllm_arguments(work: Workload) -> dict[str, Any]:
    from stackllm import AssistantMessage, Message, Tool, ToolCall, ToolMessage, UserMessage

    messages: list[Message] = [UserMessage(content=QUESTION)]
    for turn in work.history:
        use = ToolCall(id=turn.id, name=turn.tool, arguments=turn.arguments)
        messages.append(AssistantMessage(content=turn.remark, tool_calls=[use]))
        messages.append(ToolMessage(tool_call_id=turn.id, content=turn.result))
    tools = [Tool(name=n, description=d, parameters=PARAMETERS) for n, d in work.tools.items()]
    return {"messages": messages, "tools": tools, "max_tokens": MAX_TOKENS}


def _anthropic_arguments(work: Workload) -> dict[str, Any]:
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    for turn in work.history:
        use = {"type": "tool_use", "id": turn.id, "name": turn.tool, "input": turn.arguments}
        result = {"type": "tool_result", "tool_use_id": turn.id, "content": turn.result}
        messages.append(
            {"role": "assistant", "content": [{"type": "text", "text": turn.remark}, use]}
        )
        messages.append({"role": "user", "content": [result]})
    arguments = {"max_tokens": MAX_TOKENS, "messages": messages}
    if work.tools:
        arguments["tools"] = [
            {"name": n, "description": d, "input_schema": PARAMETERS} for n, d in work.tools.items()
        ]
    return arguments


def ours(url: str, work: Workload, *, fast: bool = False, sync: bool = False) -> Call:
    import stackllm

    transport = stackllm.fast_transport() if fast else None
    provider = stackllm.Anthropic(MODEL, api_key=KEY, base_url=url, transport=transport)
    layers = production.stackllm_layers(provider) if work.production else None
    kind: Any = stackllm.SyncClient if sync else stackllm.Client
    client = kind(provider, layers=layers)
    arguments = _anthropic_arguments(work) if work.dicts else stackllm_arguments(work)
    return _native(client.complete, client.stream, arguments, work, sync, ours=True)


def sdk(url: str, work: Workload, *, aiohttp: bool = False, sync: bool = False) -> Call:
    import anthropic

    arguments = {"model": MODEL, **_anthropic_arguments(work)}
    kind: Any = anthropic.Anthropic if sync else anthropic.AsyncAnthropic
    http = anthropic.DefaultAioHttpClient() if aiohttp else None
    api = kind(api_key=KEY, base_url=url, http_client=http).messages
    return _native(api.create, api.stream, arguments, work, sync, ours=False)


def _native(
    complete: Any, stream: Any, arguments: dict[str, Any], work: Workload, sync: bool, ours: bool
) -> Call:
    """stackllm and the SDK are called alike. A sync call blocks the idle loop."""

    async def buffered() -> str:
        reply = complete(**arguments) if sync else await complete(**arguments)
        return str(reply.text if ours else reply.content[0].text)

    async def streamed() -> str:
        if sync:
            with stream(**arguments) as events:
                return "".join(events.text() if ours else events.text_stream)
        async with stream(**arguments) as events:
            return "".join([text async for text in (events.text() if ours else events.text_stream)])

    return streamed if work.deltas else buffered


def litellm(url: str, work: Workload) -> Call:
    from litellm import acompletion

    if work.production:
        return _chat(production.litellm_router(url), work)
    return _chat(partial(acompletion, f"anthropic/{MODEL}", api_key=KEY, api_base=url), work)


def any_llm(url: str, work: Workload) -> Call:
    from any_llm import AnyLLM

    client = AnyLLM.create("anthropic", api_key=KEY, api_base=url)
    return _chat(partial(client.acompletion, model=MODEL), work)


def _chat(complete: Any, work: Workload) -> Call:
    """For the clients that take OpenAI's shapes."""
    messages: list[Any] = [{"role": "user", "content": QUESTION}]
    for turn in work.history:
        function = {"name": turn.tool, "arguments": json.dumps(turn.arguments)}
        uses = [{"type": "function", "id": turn.id, "function": function}]
        messages.append({"role": "assistant", "content": turn.remark, "tool_calls": uses})
        messages.append({"role": "tool", "tool_call_id": turn.id, "content": turn.result})
    tools = [
        {"type": "function", "function": {"name": n, "description": d, "parameters": PARAMETERS}}
        for n, d in work.tools.items()
    ]
    send = partial(complete, messages=messages, tools=tools or None, max_tokens=MAX_TOKENS)

    async def buffered() -> str:
        return str((await send()).choices[0].message.content)

    async def streamed() -> str:
        parts = await send(stream=True)
        return "".join([c.delta.content or "" async for part in parts for c in part.choices])

    return streamed if work.deltas else buffered


def pydantic_ai(url: str, work: Workload) -> Call:
    """Through its direct API, which leaves out the cost of an agent."""
    from pydantic_ai import direct, messages, models, tools
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    history = [messages.ModelRequest.user_text_prompt(QUESTION)]
    for turn in work.history:
        use = messages.ToolCallPart(turn.tool, turn.arguments, tool_call_id=turn.id)
        result = messages.ToolReturnPart(turn.tool, turn.result, tool_call_id=turn.id)
        history.append(messages.ModelResponse([messages.TextPart(turn.remark), use]))
        history.append(messages.ModelRequest([result]))
    offered = [
        tools.ToolDefinition(name=n, description=d, parameters_json_schema=PARAMETERS)
        for n, d in work.tools.items()
    ]
    provider = AnthropicProvider(api_key=KEY, base_url=url)
    model = AnthropicModel(MODEL, provider=provider)
    if work.production:
        backup = AnthropicModel(production.BACKUP, provider=provider)
        model = production.pydantic_ai_model(model, backup)
    arguments = {
        "model": model,
        "model_settings": {"max_tokens": MAX_TOKENS},
        "model_request_parameters": models.ModelRequestParameters(function_tools=offered),
    }

    # It takes no dicts, so they go through the adapter that its docs give for a stored history.
    adapter = messages.ModelMessagesTypeAdapter
    dicts = adapter.dump_python(history, mode="json") if work.dicts else None

    async def buffered() -> str:
        given = history if dicts is None else adapter.validate_python(dicts)
        return str((await direct.model_request(messages=given, **arguments)).text)

    async def streamed() -> str:
        async with direct.model_request_stream(messages=history, **arguments) as events:
            async for _ in events:
                pass
            return str(events.get().text)

    return streamed if work.deltas else buffered


@dataclass(frozen=True)
class Contestant:
    package: str
    """The distribution under test, which also names its environment."""
    build: Callable[[str, Workload], Call]
    sync: bool = False
    traced: bool = False
    """It has a production set-up. The others run bare in every workload."""


BASELINE = "anthropic"
CONTESTANTS = {
    "stackllm, fast transport": Contestant("stackllm", partial(ours, fast=True), traced=True),
    "stackllm": Contestant("stackllm", ours, traced=True),
    "anthropic on aiohttp": Contestant("anthropic", partial(sdk, aiohttp=True)),
    BASELINE: Contestant("anthropic", sdk),
    "pydantic-ai": Contestant("pydantic-ai-slim", pydantic_ai, traced=True),
    "any-llm": Contestant("any-llm-sdk", any_llm),
    "litellm": Contestant("litellm", litellm, traced=True),
    "stackllm, sync, fast transport": Contestant(
        "stackllm", partial(ours, sync=True, fast=True), sync=True, traced=True
    ),
    "stackllm, sync": Contestant("stackllm", partial(ours, sync=True), sync=True, traced=True),
    "anthropic, sync": Contestant("anthropic", partial(sdk, sync=True), sync=True),
}
