"""Clients of each vendor, and raw requests that no check of ours stands in front of."""

import httpx
import pytest

from stackllm import Anthropic, Client, Gemini, OpenAI, OpenAIResponses

MODELS = {
    Anthropic: "claude-opus-4-6",
    OpenAI: "gpt-5",
    Gemini: "gemini-3-pro",
    OpenAIResponses: "gpt-5",
}

every_vendor = pytest.mark.parametrize("vendor", MODELS, ids=lambda vendor: vendor.__name__)
both_modes = pytest.mark.parametrize("streamed", [False, True], ids=["buffered", "streamed"])


def weather(city: str) -> str:
    """The temperature in a city."""
    return f"18 in {city}"


def client_for(vendor, transport, layers=None, **options):
    provider = vendor(options.pop("model", None) or MODELS[vendor], transport=transport, **options)
    return Client(provider, layers=layers, config={"max_tokens": 100})


async def ask(client, streamed, messages="Hello?", events=None, **options):
    sink = ([] if events is None else events).append if streamed else None
    return await client.complete(messages, on_event=sink, **options)


def post(simulator, path, body, headers=None):
    with httpx.Client(transport=simulator, base_url="http://127.0.0.1") as client:
        return client.post(path, json=body, headers=headers)
