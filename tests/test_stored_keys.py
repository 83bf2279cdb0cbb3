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
        "f65267a5756eeb88564c0b0766c50f24627065231bff13f5f79bc604587ea1cf",
        "36dee51257dc4cbda41e5bf6b915d0dc6de9ed4c650569439190cb7d05a2380d",
    ),
    (Anthropic, "keyless"): (
        "1ccb3794fb5535d1a12d0d1c8e79619f",
        "5e636be0beb527189d1ec78da24967afa41826397326340a960dc60aaa9d8a6f",
        "5f22c5837eeb399cefe165acd0faabd13588c171921d026e8ce009cd5d3d69e7",
    ),
    (Anthropic, "gateway"): (
        "4a84f970ca73197325b8e1a16f02f409",
        "d253e9f7d49bfb0cd7905df0510490ba8ba22e05b31f9728369ed0a65b14804a",
        "b65657d0b70f54cb1236e39033d43aa92cc0ad4932bc4f91bb944a93487d76f7",
    ),
    (OpenAI, "keyed"): (
        "3eba62831876db9509071d55ddc6d085",
        "ffaa6551d763be040171c93991c92221b725f941442784b13b3b5e80e701e80a",
        "8a1131427b0b11fc6bf0034a11c0aca0b923ac68da3850178042217c9e113b3a",
    ),
    (OpenAI, "keyless"): (
        "83c89693016feae9310d5de03ee3b596",
        "6904212d1135b43e8856b838e257361dbf7a1c297fe290de60657749f3be5ecf",
        "64741bcadc18a15cccfbea893f97ff1224ccb46cf4ed26356a20a65bfcdfd4c8",
    ),
    (OpenAI, "gateway"): (
        "70305e5729d1e77aa6dbd909ebee3f9d",
        "14c3fd8be326878fa0d218c32ad4d85e09d0e813e7dc97e9c5dc46341e51ce6c",
        "d7a5499abe7e38e23ebd284bdd1e284a3e89bde0d56b4deaef0f60c09767f6b2",
    ),
    (Gemini, "keyed"): (
        "5a10ebf4dda5475ae365b09ca80388af",
        "b713e9f90245f2fcdd014d90dca977db7a47c346a3c25190010e496216756d23",
        "e65d2871988f5176fa39041ea10efc53e691d8360007c26c61657f6e2a027582",
    ),
    (Gemini, "keyless"): (
        "2ec6dfe539a1187c6204a2054535cae4",
        "9677227bf2d47ba99b3a58a4d26ad2ee7c19d448f9d3cf9d3ac778e2d1eff355",
        "6561e0d7e519c6fd6262a5fadb43b9e27f98465d013682e4c5282997d419b7ec",
    ),
    (Gemini, "gateway"): (
        "b507bc2c31b74080a111d127887a7d2e",
        "416dce265f9e8792f64e1b8152447ada3dc4416a3b02d081c114a64b77de6795",
        "da8f129b9f085b9ef15271c52f334944f4825379849a4b1c428ed512e3baa396",
    ),
}


@pytest.mark.parametrize(("vendor", "options"), PINNED)
def test_keys_and_fingerprints_keep_their_values(vendor, options):
    provider = vendor("a-model", **OPTIONS[options])
    request = Request(
        provider,
        [SystemMessage(content="Be brief."), UserMessage(content="Zürich?")],
        [Tool(name="t", description="d", parameters={"type": "object", "properties": {}})],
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
