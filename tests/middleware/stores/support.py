"""What the tests of limits, budgets and the cache have in common."""

import asyncio
import time

from stackllm import Anthropic, Client, Tokens
from stackllm.middleware import Retry, default_layers
from stackllm.testing import say


def claude(simulator, model="claude-opus-4-6", **options):
    options = {"api_key": "test-key", "config": {"max_tokens": 100}, **options}
    return Anthropic(model, transport=simulator, **options)


def client_with(simulator, *layers, retry=None, **options):
    """The default stack plus `layers`, with no retries unless `retry` is given."""
    stack = default_layers().replace(retry or Retry(max_attempts=1))
    for layer in layers:
        taken = any(type(layer) is type(other) for other in default_layers())
        stack = stack.replace(layer) if taken else stack.add(layer)
    return Client(claude(simulator, **options), layers=stack)


def flat_estimate(request):
    """With `claude()`'s max_tokens, a call reserves 400 tokens."""
    return Tokens(300, request.config.max_tokens)


def tenant(request):
    return request.context["tenant"]


async def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        await asyncio.sleep(0.002)


class Gate:
    """A script's step that keeps calls in flight until it is opened."""

    def __init__(self, step=None):
        self.step = step or say("Done.").with_usage(30, 10)
        self.arrived = 0
        self.opened = asyncio.Event()

    async def __call__(self, call):
        self.arrived += 1
        await self.opened.wait()
        return self.step

    async def reached_by(self, count):
        await until(lambda: self.arrived >= count)
