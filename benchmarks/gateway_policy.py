"""The gateways that `benchmarks.gateway` and `benchmarks.gateway_soak` serve."""

import os

from stackllm import Anthropic, Client, Gemini, OpenAI, OpenAIResponses, fast_transport
from stackllm.gateway import Gateway
from stackllm.middleware import (
    Budget,
    Cache,
    Cost,
    Fallback,
    MemoryStore,
    Retry,
    default_layers,
    map_text,
)

from .workloads import KEY, MODEL, WORKLOADS

_URL = os.environ["UPSTREAM"]
_KEYS = {KEY: {"tenant": "a"}}
_OPTIONS = {"api_key": KEY, "transport": fast_transport(proxy="")}
_budget = Budget(usd=10**6, key=lambda request: request.context["tenant"])
_layers = default_layers().add(Cost()).add(_budget)

timed = Gateway(
    {
        name: Client(Anthropic(MODEL, base_url=_URL + work.path, **_OPTIONS), layers=_layers)
        for name, work in WORKLOADS.items()
    },
    keys=_KEYS,
)


async def _rewrite(request, call_next):
    return await map_text(request, call_next, lambda text: text.replace("Here", "There"))


def _soaked() -> Gateway:
    models = {
        Anthropic: MODEL,
        OpenAI: "gpt-5.5",
        OpenAIResponses: "gpt-5.5",
        Gemini: "gemini-2.5-flash",
    }
    providers = [
        kind(model, base_url=_URL, timeout=2, **_OPTIONS) for kind, model in models.items()
    ]
    # The stores are small, so that they fill early and any later growth is a leak.
    layers = _layers.replace(Retry(backoff=lambda attempt: 0.01))
    layers = layers.add(Cache(store=MemoryStore(2**20))).add(
        Fallback(providers[0].replace(name="b"))
    )
    table = {each.wire_format: Client(each, layers=layers) for each in providers}
    table["rewritten"] = Client(providers[0], layers=layers.add(_rewrite))
    return Gateway(table, keys=_KEYS, store=MemoryStore(2**20))


soaked = _soaked()
