"""httpx and httpx2, on either side of a transport."""

import gzip
import socket

import httpx
import httpx2
import pytest

from stackllm import Client, OpenAI, UnavailableError, fast_transport, pooled_transport
from stackllm.testing import Simulator, disconnect, say, serve
from tests.testing.vendors import ask, both_modes

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
ours = pytest.mark.parametrize("make", [pooled_transport, fast_transport])


@ours
async def test_our_transports_serve_an_httpx2_client_and_reuse_it(make):
    async def pieces():
        yield httpx.Request("POST", "http://x", json=CHAT).content

    with serve(Simulator("One.", "Two.")) as url:
        async with httpx2.AsyncClient(transport=make(), base_url=url) as client:
            assert "One." in (await client.post("/chat/completions", json=CHAT)).text
            assert "Two." in (await client.post("/chat/completions", content=pieces())).text


@ours
async def test_our_transports_raise_the_errors_of_the_callers_library(make):
    with serve(Simulator(say("One two.").cut())) as url, socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with httpx2.AsyncClient(transport=make()) as client:
            with pytest.raises(httpx2.RemoteProtocolError):
                await client.post(f"{url}/chat/completions", json=CHAT)
            with pytest.raises(httpx2.ConnectError):
                await client.get(f"http://127.0.0.1:{unused.getsockname()[1]}")


@both_modes
async def test_a_provider_takes_an_httpx2_transport_and_maps_its_errors(streamed):
    with serve(Simulator("Hello.", disconnect(), say("One two.").cut())) as url:
        provider = OpenAI("m", base_url=url, transport=httpx2.AsyncHTTPTransport())
        async with Client(provider, layers=[]) as client:
            assert (await ask(client, streamed)).text == "Hello."
            for _ in range(2):
                with pytest.raises(UnavailableError, match="RemoteProtocolError"):
                    await ask(client, streamed)


async def test_an_httpx2_mock_and_auth_flow_see_their_own_classes():
    class Token(httpx2.Auth):
        requires_response_body = True

        def auth_flow(self, request):
            issued = yield httpx2.Request("POST", "https://login.test/token", content=b"secret")
            request.headers["authorization"] = f"Bearer {issued.text}"
            yield request

    def answer(request):
        assert isinstance(request, httpx2.Request)
        if request.content == b"secret":
            packed = gzip.compress(b"issued")
            return httpx2.Response(200, content=packed, headers={"content-encoding": "gzip"})
        message = {"role": "assistant", "content": request.headers["authorization"]}
        return httpx2.Response(
            200, json={"choices": [{"message": message, "finish_reason": "stop"}]}
        )

    provider = OpenAI("m", auth=Token(), account="a", transport=httpx2.MockTransport(answer))
    assert (await Client(provider).complete("Hi")).text == "Bearer issued"
