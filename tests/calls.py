"""Shorthand for tests that drive a client against the simulator."""

import asyncio

import pytest

from stackllm import Anthropic, Client, Gemini, OpenAI, Stack
from stackllm.middleware import Retry, default_layers

each_vendor = pytest.mark.parametrize("vendor", [Anthropic, OpenAI, Gemini])
each_mode = pytest.mark.parametrize("streamed", [False, True], ids=["buffered", "streamed"])


def stack_with(*layers) -> Stack:
    """The default stack plus `layers`, each in place of any default of its class."""
    stack = default_layers()
    for layer in layers:
        is_default = any(type(old) is type(layer) for old in default_layers())
        stack = stack.replace(layer) if is_default else stack.add(layer)
    return stack


def client_for(simulator, *layers, vendor=Anthropic, kind=Client, **options):
    provider = vendor("test-model", transport=simulator, **options)
    return kind(provider, layers=stack_with(*layers), config={"max_tokens": 100})


async def ask(client, streamed, messages="Hi", **arguments):
    if not streamed:
        return await client.complete(messages, **arguments)
    async with client.stream(messages, **arguments) as stream:
        return await stream.response()


def no_retries():
    return Retry(max_attempts=1)


def text_of(events):
    return "".join(event.text for event in events if event.type == "text_delta")


async def forever_pending():
    await asyncio.Event().wait()


def schema_of(**types):
    """A closed object of optional properties, which every vendor's native output takes."""
    properties = {name: {"type": kind} for name, kind in types.items()}
    return {"type": "object", "properties": properties, "additionalProperties": False}
