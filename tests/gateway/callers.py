"""Gateways over simulated services, and callers in each format."""

import json
import re

import httpx
import pytest

from stackllm import Anthropic, Client, Gemini, OpenAI, OpenAIResponses
from stackllm.gateway import Gateway
from stackllm.middleware import Retry, default_layers

URL = "http://gateway.test"
FORMATS = ["anthropic", "openai", "responses", "gemini"]
PROVIDERS = {
    "anthropic": (Anthropic, "claude-opus-4-6"),
    "openai": (OpenAI, "gpt-5.5"),
    "responses": (OpenAIResponses, "gpt-5.5"),
    "gemini": (Gemini, "gemini-3-flash-preview"),
}
KEYS = {"key-a": {"tenant": "a"}, "key-a2": {"tenant": "a"}, "key-b": {"tenant": "b"}}
OUR_KEY = "sk-the-gateways-own-key"
each_format = pytest.mark.parametrize("format", FORMATS)
each_mode = pytest.mark.parametrize("stream", [False, True], ids=["buffered", "streamed"])


def provider(format, transport, model=None, **options):
    kind, usual = PROVIDERS[format]
    return kind(model or usual, api_key=OUR_KEY, transport=transport, **options)


def client(format, transport, *layers, model=None, config=None, **options):
    stack = default_layers().replace(Retry(max_attempts=1))
    for layer in layers:
        stack = stack.add(layer)
    return Client(provider(format, transport, model, **options), layers=stack, config=config)


def gateway(format, transport, *layers, keys=None, store=None, shared_state=False, **options):
    served = client(format, transport, *layers, **options)
    return Gateway(served, keys=keys, store=store, shared_state=shared_state)


def path_and_body(format, text="Hi", *, stream=False, model="m", **fields):
    if format == "gemini":
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        body = {"contents": [{"role": "user", "parts": [{"text": text}]}]}
        return f"/v1beta/models/{model}:{method}", body | fields
    turns = [{"role": "user", "content": text}]
    path, body = {
        "anthropic": ("/v1/messages", {"max_tokens": 2000, "messages": turns}),
        "openai": ("/v1/chat/completions", {"messages": turns}),
        "responses": ("/v1/responses", {"input": turns}),
    }[format]
    return path, {"model": model, **body, **({"stream": True} if stream else {}), **fields}


async def send(through, method, path, **options):
    async with httpx.AsyncClient(transport=through.transport, base_url=URL) as http:
        return await http.request(method, path, **options)


async def post(through, format, text="Hi", *, key=None, headers=None, **fields):
    path, body = path_and_body(format, text, **fields)
    headers = {**({"authorization": f"Bearer {key}"} if key else {}), **(headers or {})}
    return await send(through, "POST", path, json=body, headers=headers)


def frames(text):
    return [json.loads(data) for data in re.findall(r"^data: ?(\{.*)$", text, re.M)]


def message(reply):
    return reply.json()["error"]["message"]


def caller(format, through, key="any"):
    """A client of ours whose service is the gateway. Its decoder refuses a malformed stream."""
    kind, model = PROVIDERS[format]
    url = URL + ("/v1" if format in ("openai", "responses") else "")
    limit = {"max_tokens_field": "max_completion_tokens"} if format == "openai" else {}
    own = kind(model, api_key=key, base_url=url, transport=through.transport, **limit)
    layers = default_layers().replace(Retry(max_attempts=1))
    return Client(own, layers=layers, config={"max_tokens": 2000})


class Spy:
    """A transport that keeps the bytes that pass in each direction."""

    def __init__(self, transport):
        self._inner, self.requests, self.replies = transport, [], []
        self.transport = self  # so that it can stand for a gateway

    async def handle_async_request(self, request):
        reply = await self._inner.handle_async_request(request)
        self.requests.append(request)
        self.replies.append(await reply.aread())
        return httpx.Response(reply.status_code, headers=reply.headers, content=self.replies[-1])

    async def aclose(self):
        pass

    @property
    def body(self):
        return json.loads(self.requests[-1].content)
