import contextlib
from unittest.mock import Mock

import httpx
import pytest

from stackllm import Anthropic, AuthenticationError, Azure, Bedrock, Client, OpenAI, SyncClient
from stackllm.middleware import Cache, default_layers
from stackllm.testing import Simulator, forever
from tests.testing.vendors import client_for, every_vendor


def never(*_):
    raise AssertionError("this must not run")


@every_vendor
async def test_a_keyless_provider_made_earlier_is_answered_only_inside_the_block(vendor):
    client = client_for(vendor, None, api_key="")
    with Simulator("Patched.").patch() as simulator:
        assert (await client.complete("Hi")).text == "Patched."
    assert simulator.call_count == 1
    own = client_for(vendor, Simulator("Own."))
    assert (await own.complete("Hi")).text == "Own."


@pytest.mark.parametrize(
    "options",
    [
        {"transport": httpx.MockTransport(never)},
        {"api_key": never, "account": "a"},
        {"auth": type("Never", (httpx.Auth,), {"auth_flow": never})(), "account": "a"},
    ],
    ids=["transport", "token function", "auth"],
)
def test_no_transport_or_credential_runs_even_on_another_thread(options):
    with Simulator("Patched.").patch(), SyncClient(OpenAI("m", **options)) as client:
        assert client.complete("Hi").text == "Patched."


async def test_an_aws_session_is_never_asked_for_credentials():
    session = Mock(["get_credentials"])
    with Simulator("Patched.").patch():
        client = Client(Anthropic("m", host=Bedrock("us-east-1", session)))
        assert (await client.complete("Hi", max_tokens=10)).text == "Patched."
    session.get_credentials.assert_not_called()


@pytest.mark.parametrize("vendor", [OpenAI, Anthropic])
async def test_azure_with_no_endpoint_gets_an_address_that_cant_receive_its_key_later(vendor):
    with Simulator("Patched.").patch():
        provider = vendor("m", host=Azure(), api_key="k")
        assert (await Client(provider).complete("Hi", max_tokens=10)).text == "Patched."
    assert provider.base_url == "https://simulated.invalid"


async def test_blocks_nest_and_may_end_in_any_order():
    client = Client(Anthropic("m"), config={"max_tokens": 10})
    with contextlib.ExitStack() as outer:
        outer.enter_context(Simulator(forever("Outer.")).patch())
        with Simulator("Inner.").patch():
            assert (await client.complete("Hi")).text == "Inner."
        assert (await client.complete("Hi")).text == "Outer."
        with Simulator("Last.").patch():
            outer.close()
            assert (await client.complete("Hi")).text == "Last."
    with pytest.raises(AuthenticationError, match="no key"):
        await client.complete("Hi")


async def test_a_cache_keeps_scripted_and_real_replies_apart():
    provider = OpenAI("m", api_key="k", transport=Simulator("Real.", "Real too."))
    client = Client(provider, layers=default_layers().add(Cache()))
    await client.complete("First")
    with Simulator("Made up.", "Made up too.").patch():
        assert (await client.complete("First")).text == "Made up."
        await client.complete("Second")
        assert (await client.complete("Second")).cached
    assert (await client.complete("Second")).text == "Real too."
