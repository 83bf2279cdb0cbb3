"""Which recordings are saved, and what a credential leaves in them."""

import asyncio
import base64
import contextlib
import itertools
import json

import botocore.session
import httpx
import pytest
from botocore import eventstream

from stackllm import (
    Anthropic,
    AuthenticationError,
    Bedrock,
    Client,
    Converse,
    Gemini,
    OpenAI,
    OpenAIResponses,
    ProviderError,
)
from stackllm.testing import Cassette, Simulator, disconnect, fail, forever, say
from tests.providers import wires as w
from tests.testing.vendors import ask, client_for


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tape.json"


async def record(path, *steps, mode="record", vendor=OpenAI, **options):
    """Make one call for each step, with no retries."""
    cassette = Cassette(path, mode=mode, transport=Simulator(*steps), **options)
    for number in range(len(steps)):
        with contextlib.suppress(ProviderError):
            await client_for(vendor, cassette, layers=[]).complete(f"Call {number}")
    return cassette


@pytest.mark.parametrize(
    ("vendor", "denial"),
    [(OpenAI, fail(401)), (OpenAI, fail(403)), (Gemini, fail(400, "API key not valid."))],
)
async def test_once_keeps_no_recording_with_an_authentication_failure(path, vendor, denial):
    await record(path, "Fine.", denial, "Fine.", mode="once", vendor=vendor)
    assert not path.exists()


@pytest.mark.parametrize("failure", [fail(401), fail(503), disconnect()])
async def test_a_failed_recording_leaves_the_good_file(path, failure, caplog):
    await record(path, "Good.")
    good = path.read_bytes()
    await record(path, "New.", failure)
    assert path.read_bytes() == good
    assert "keep_errors" in caplog.text


def converse(model, **options):
    return Converse(model, host=Bedrock(region="us-east-1"), api_key="placeholder", **options)


@pytest.mark.parametrize("kind", [Anthropic, OpenAI, OpenAIResponses, Gemini, converse])
async def test_a_stream_replaces_the_good_file_unless_it_ends_in_an_error(path, kind):
    await record(path, "Good.")
    good, reply = path.read_bytes(), say('Not an error:\nevent: error\ndata: {"error": {}}')
    for step, is_kept in ((reply.failing(), True), (reply, False)):
        cassette = Cassette(path, mode="record", transport=Simulator(step))
        with contextlib.suppress(ProviderError):
            await ask(client_for(kind, cassette, [], model="m"), streamed=True)
        assert (path.read_bytes() == good) == is_kept


@pytest.mark.parametrize("slow", [say("a b").delayed(60), say("a b").delayed(between=60)])
async def test_a_recording_that_is_cancelled_leaves_the_good_file(path, slow):
    await record(path, "Good.")
    cassette = Cassette(path, mode="record", transport=Simulator("New.", slow))
    client = client_for(OpenAI, cassette)
    await client.complete("Hi")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ask(client, streamed=True), 0.2)
    assert "Good." in path.read_text()


async def test_a_call_that_ends_after_its_test_has_failed_leaves_the_good_file(path):
    await record(path, "Good.")
    cassette = Cassette(path, mode="record", transport=Simulator("Late."))
    cassette.finish(passed=False)
    await client_for(OpenAI, cassette).complete("Hi")
    assert "Good." in path.read_text()


async def test_an_error_can_be_recorded_on_purpose(path):
    await record(path, "Good.")
    await record(path, fail(401), keep_errors=True)
    with pytest.raises(AuthenticationError):
        await client_for(OpenAI, Cassette(path)).complete("Call 0")


async def test_the_tests_result_decides_whether_the_earlier_file_stays(path):
    await record(path, "Good.")
    (await record(path, "New.")).finish(passed=False)
    assert "Good." in path.read_text()
    (await record(path, fail(400, "Expected."))).finish(passed=True)
    assert "Expected." in path.read_text()


class Signer(httpx.Auth):
    """Fetches a token, and signs anew each time under names that don't look secret."""

    requires_response_body = True
    numbers = itertools.count()

    def auth_flow(self, request):
        reply = yield httpx.Request("POST", f"{w.URL}/grant", data={"pw": "PLANTED-client"})
        request.headers["x-badge"] = reply.json()["ticket"]
        request.url = request.url.copy_add_param("proof", f"PLANTED-proof-{next(self.numbers)}")
        yield request


async def test_nothing_that_auth_adds_is_stored_and_the_recording_replays(path):
    def serve(request):
        if request.url.path == "/grant":
            return httpx.Response(200, json={"ticket": "PLANTED-ticket", "expires_in": 60})
        echo = f"{request.headers['x-badge']} {request.url.params['proof']}"
        return httpx.Response(200, json=w.completion("Hello.", echo=echo))

    for options in ({"mode": "record", "transport": httpx.MockTransport(serve)}, {}):
        cassette = Cassette(path, **options)
        provider = OpenAI("m", base_url=w.URL, auth=Signer(), account="a", transport=cassette)
        assert (await Client(provider).complete("Hi")).text == "Hello."
    assert "PLANTED" not in path.read_text()


async def test_once_keeps_no_recording_in_which_a_token_endpoint_refused_the_secret(path):
    refusing = httpx.MockTransport(lambda _: httpx.Response(400, json={"error": "invalid_grant"}))
    cassette = Cassette(path, mode="once", transport=refusing)
    provider = OpenAI("m", base_url=w.URL, auth=Signer(), account="a", transport=cassette)
    with pytest.raises(ProviderError):
        await Client(provider, layers=[]).complete("Hi")
    assert not path.exists()


@pytest.mark.parametrize(
    "extras",
    [
        lambda token: {"mcp_servers": [{"name": "shop", "authorization_token": token}]},
        lambda token: {"tools": [{"type": "mcp", "authorization": token}]},
        lambda token: {"tools": [{"type": "mcp", "headers": {"Authorization": f"Bearer {token}"}}]},
    ],
)
async def test_a_credential_in_the_body_isnt_stored_and_any_other_replays(path, extras):
    server = httpx.MockTransport(lambda _: httpx.Response(200, json=w.completion("Hello.")))
    for token, options in (("PLANTED-token", {"mode": "record"}), ("placeholder", {})):
        client = client_for(OpenAI, Cassette(path, transport=server, **options))
        assert (await client.complete("Hi", config={"extras": extras(token)})).text == "Hello."
    assert "PLANTED" not in path.read_text()


async def test_a_secret_in_a_binary_stream_is_removed_and_its_frames_stay_valid(path):
    cassette = Cassette(path, mode="record", transport=Simulator(forever(f"Is {w.KEY} yours?")))
    body = {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
    async with httpx.AsyncClient(transport=cassette, headers={"x-amz-security-token": w.KEY}) as c:
        await c.post(f"{w.URL}/model/m/converse-stream", json=body)
    [exchange] = json.loads(path.read_text())["exchanges"]
    frames = eventstream.EventStreamBuffer()
    frames.add_data(base64.b64decode(exchange["response"]["body"]["base64"]))
    deltas = [json.loads(frame.payload).get("delta", {}).get("text", "") for frame in frames]
    assert "".join(deltas) == "Is [redacted] yours?"


async def test_a_signed_bedrock_stream_is_stored_unsigned_and_replays_with_any_key(path):
    session = botocore.session.Session()
    session.set_credentials("PLANTED-ID", "PLANTED-secret", "PLANTED-token")
    recorder = Cassette(path, mode="record", transport=(simulator := Simulator("Hello.")))
    for cassette, options in (
        (recorder, {"host": Bedrock(region="us-east-1", session=session)}),
        (None, {"host": Bedrock(region="eu-west-1"), "api_key": "placeholder"}),
    ):
        provider = Converse("amazon.nova-pro-v1:0", transport=cassette or Cassette(path), **options)
        assert (await ask(Client(provider), streamed=True)).text == "Hello."
    signature = simulator.requests[0].headers["authorization"].partition("Signature=")[2]
    assert signature not in path.read_text()
    assert "PLANTED" not in path.read_text()
