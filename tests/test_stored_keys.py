"""Users' caches, limits and budgets are stored under these values, so none may ever change."""

import pytest

from stackllm import Anthropic, Client, Gemini, OpenAI, Request, SystemMessage, Tool, UserMessage
from stackllm.middleware import Budget, Cache, MemoryStore, RateLimit
from stackllm.testing import Simulator
from tests.calls import stack_with

OPTIONS = {
    "keyed": {"api_key": "a-key"},
    "keyless": {"api_key": ""},
    "gateway": {
        "api_key": "a-key",
        "base_url": "http://127.0.0.1:9/x?key=k",
        "name": "eu",
        "headers": {"x-gateway-token": "t", "x-team": "a"},
    },
}
# The provider's key, a request's fingerprint, and its fingerprint with a credential on the call.
PINNED = {
    (Anthropic, "keyed"): (
        "bfbe3b3c28764d1a08f7e5ff1ffcdc55",
        "eccd803fdc2672106027a03244f9598d01767ac78dcacaa2914e0911f0316ed7",
        "48a38a9d4a6d78de942ec5ae903c69459e2965642d12375ac7687ec25b0ee1cd",
    ),
    (Anthropic, "keyless"): (
        "1ccb3794fb5535d1a12d0d1c8e79619f",
        "7c3487dc0aa8eaed1eb99e5cff5ee67a999ab1fe9479b3b3a9fc15819ce1acdf",
        "1fd1ccf2745ae3125476e73580e2254f5aa70a8920d49f4615bd8a23f3c4ffed",
    ),
    (Anthropic, "gateway"): (
        "4a84f970ca73197325b8e1a16f02f409",
        "09b37159dbff5b4b3acc199bf1b1de366cf70193ccacbdd4d537220ce33b9db6",
        "50fa1b0888d1e6513775879845637ea61816e257578b4ac14a241b5df291ea0e",
    ),
    (OpenAI, "keyed"): (
        "3eba62831876db9509071d55ddc6d085",
        "6cdd293fa4ed4d3c6871f916bb8e6acf02ff79ac0ecc801d904b5e723b6b040f",
        "9b28710d9668d4b9b74874043c51379f38d3699558444246e60d069278b434eb",
    ),
    (OpenAI, "keyless"): (
        "83c89693016feae9310d5de03ee3b596",
        "b2153c734e85b4b5f9ad1183475458c7faa3b57de02c003f64020280fdfd8469",
        "b97609f6170b3e54bb72d3b633f7443ba31eed6a4a67bbcca57896911e274d39",
    ),
    (OpenAI, "gateway"): (
        "70305e5729d1e77aa6dbd909ebee3f9d",
        "f94ec897a7d87b2009f06f234a62714cb2aec24ab868574ba2fa9c93d02fba93",
        "752afb7cd7a1b7dabce9accb4a65c28355893459623ddc0c09d1ec83a1fdb881",
    ),
    (Gemini, "keyed"): (
        "5a10ebf4dda5475ae365b09ca80388af",
        "e8debf51a81d17e9f9013265b82320ad011b1f143bf515ec7a705bac68780302",
        "ad7cc825dcdda02b2683be155572d2cacdf034727ecb9701f2e783d46083e8e7",
    ),
    (Gemini, "keyless"): (
        "2ec6dfe539a1187c6204a2054535cae4",
        "57c3a944380f67706372988770d4f1899ce5fd6ac7a8d71dad873012de6e559c",
        "1d99b93d4eae5356fa64ea0c2a519e76bc9287e985a93acca474c2024ca5530b",
    ),
    (Gemini, "gateway"): (
        "b507bc2c31b74080a111d127887a7d2e",
        "5e2ea1af1ba186554bd4b5aeedd72354db76c14824ba294380792fe13b2a8e0c",
        "2b42ee30ff38f0f1947c0ae4489a4fbea860f44428628ba323f4310d55e47a17",
    ),
}


@pytest.mark.parametrize(("vendor", "options"), PINNED)
def test_keys_and_fingerprints_keep_their_values(vendor, options):
    provider = vendor("a-model", **OPTIONS[options])
    request = Request(
        provider,
        [SystemMessage(content="Be brief."), UserMessage(content="Zürich?")],
        [Tool(name="t", description="d", parameters={"type": "object"})],
        {"max_tokens": 9, "temperature": 0.5},
    )
    tenants = request.replace(headers={"authorization": "Bearer other"})
    found = provider.key, provider.fingerprint(request), provider.fingerprint(tenants)
    assert found == PINNED[vendor, options]


class Names(MemoryStore):
    """Notes the name of every meter and value that is written."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    async def reserve(self, entries, limits, now, ticket=None):
        self.seen.update(limits)
        return await super().reserve(entries, limits, now, ticket)

    async def put(self, key, value, expires, now):
        self.seen.add(key)
        await super().put(key, value, expires, now)


async def test_meters_and_cache_entries_keep_their_names():
    store = Names()
    shared = {"store": store, "key": lambda request: "acme"}
    layers = stack_with(
        Cache(**shared),
        Budget(tokens=999, usd=1, **shared),
        RateLimit(requests_per_minute=9, tokens_per_minute=999, max_concurrency=2, **shared),
    )
    provider = Anthropic("claude-opus-4-6", api_key="a-key", transport=Simulator("Hi"))
    await Client(provider, layers=layers).complete("Hi", max_tokens=9)
    key, tenant = "afe36e8f66d8bc05db986ecace2e5cf5", "f46106cd3936fee667f65dd19a81deef"
    assert store.seen == {
        f"budget:tokens:ever:{tenant}",
        f"budget:usd:ever:{tenant}",
        f"hold:{key}",
        f"requests_per_minute:{key}:{tenant}",
        f"tokens_per_minute:{key}:{tenant}",
        f"max_concurrency:{key}:{tenant}",
        f"cache:{tenant}:3689234d841423924481f7c8c3d60ac8cd72fce83eb07a406c8fb9e5aac34f86",
    }
