"""Programs on the vendors' SDKs, under `patch()` and through a cassette."""

import json
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import anthropic
import httpx
import httpx2
import openai
import pytest
from google import genai

from stackllm.testing import Cassette, CassetteError, Simulator, fail, forever, say, serve
from tests.testing.vendors import both_modes

KEY = "sk-secret-dummy-key"
HELLO = [{"role": "user", "content": "Hi"}]
CHAT = {"model": "m", "messages": HELLO, "stream": True}


async def collect(pieces, text_of):
    if hasattr(pieces, "__aiter__"):
        return "".join([text_of(piece) or "" async for piece in pieces])
    return "".join(text_of(piece) or "" for piece in pieces)


async def done(result):
    return await result if hasattr(result, "__await__") else result


def http_client(is_async, transport):
    return transport and (httpx2.AsyncClient if is_async else httpx2.Client)(transport=transport)


async def claude(is_async, streamed, url=None, transport=None):
    kind = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
    client = kind(api_key=KEY, base_url=url, http_client=http_client(is_async, transport))
    try:
        made = client.messages.create(model="m", max_tokens=9, messages=HELLO, stream=streamed)
        if not streamed:
            return (await done(made)).content[0].text
        return await collect(
            await done(made), lambda e: e.type == "content_block_delta" and e.delta.text
        )
    finally:
        await done(client.close())


async def gpt(is_async, streamed, url=None, transport=None):
    kind = openai.AsyncOpenAI if is_async else openai.OpenAI
    client = kind(api_key=KEY, base_url=url, http_client=http_client(is_async, transport))
    try:
        made = client.chat.completions.create(model="m", messages=HELLO, stream=streamed)
        if not streamed:
            return (await done(made)).choices[0].message.content
        return await collect(await done(made), lambda chunk: chunk.choices[0].delta.content)
    finally:
        await done(client.close())


async def gemini(is_async, streamed, url=None, transport=None):
    options = {"base_url": url}
    if transport:
        options["async_client_args" if is_async else "client_args"] = {"transport": transport}
    with genai.Client(vertexai=False, api_key=KEY, http_options=options) as client:
        models = (client.aio if is_async else client).models
        method = models.generate_content_stream if streamed else models.generate_content
        try:
            made = await done(method(model="m", contents="Hi"))
            return await collect(made if streamed else [made], lambda chunk: chunk.text)
        finally:
            await client.aio.aclose()


every_sdk = pytest.mark.parametrize("program", [claude, gpt, gemini])
sync_and_async = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


@every_sdk
@sync_and_async
@both_modes
async def test_patch_answers_an_sdk_at_the_vendors_address(program, is_async, streamed):
    with Simulator("From the script.").patch() as simulator:
        assert await program(is_async, streamed) == "From the script."
    assert simulator.calls[0].text == "Hi"


@every_sdk
async def test_patch_answers_an_sdk_at_any_address_and_only_inside_the_block(program):
    with serve(Simulator("Served.")) as url:
        with Simulator("Outer.").patch():
            with Simulator("Inner.").patch():
                assert await program(True, False, url) == "Inner."
            assert await program(True, False, url) == "Outer."
        assert await program(True, False, url) == "Served."


async def test_a_scripted_failure_reaches_an_sdk_on_aiohttp():
    with Simulator(fail(403)).patch(), pytest.raises(genai.errors.ClientError, match="403"):
        await gemini(True, False)


def test_patch_answers_an_sdk_made_earlier_whose_user_agent_was_replaced():
    headers = {"User-Agent": "a-framework"}
    client = openai.OpenAI(api_key=KEY, base_url="https://llm.test/v1", default_headers=headers)
    with client, Simulator("Caught.").patch():
        assert client.responses.create(model="m", input="Hi").output_text == "Caught."


async def test_patch_lets_other_services_requests_through():
    other = Simulator()
    with serve(other) as url, Simulator().patch() as simulator:
        httpx.get(f"{url}/zones", headers={"x-stainless-lang": "python"})
        async with aiohttp.ClientSession() as session, session.request("GET", f"{url}/zones"):
            pass
    assert (len(other.requests), simulator.requests) == (2, [])


@every_sdk
@sync_and_async
@both_modes
async def test_an_sdk_records_and_replays(program, is_async, streamed, tmp_path):
    path = tmp_path / "sdk.json"
    with serve(Simulator("As recorded.")) as url:
        recording = Cassette(path, mode="record")
        assert await program(is_async, streamed, url, recording) == "As recorded."
    assert KEY not in path.read_text()
    replaying = Cassette(path)
    assert await program(is_async, streamed, url, replaying) == "As recorded."
    assert replaying.remaining == 0


def test_a_fault_is_recorded_and_replayed_in_the_clients_library(tmp_path):
    path = tmp_path / "cut.json"
    with serve(Simulator(say("One two.").cut())) as url:
        for mode in ("record", "replay"):
            client = httpx2.Client(transport=Cassette(path, mode=mode))
            with client, pytest.raises(httpx2.RemoteProtocolError):
                client.post(f"{url}/chat/completions", json=CHAT)


def test_threads_share_a_recording(tmp_path):
    cassette = Cassette(tmp_path / "c.json", mode="record", transport=Simulator(forever("Hi.")))
    with httpx2.Client(transport=cassette) as client, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: client.post("http://x/chat/completions", json=CHAT), range(12)))
    assert len(json.loads(cassette.path.read_text())["exchanges"]) == 12


def test_a_sync_client_cant_record_through_an_async_transport(tmp_path):
    cassette = Cassette(tmp_path / "c.json", mode="record", transport=httpx.AsyncHTTPTransport())
    with pytest.raises(CassetteError, match="give the cassette a sync transport"):
        httpx.Client(transport=cassette).get("http://127.0.0.1")


@sync_and_async
async def test_a_cassette_doesnt_record_a_patch_as_the_service(is_async, tmp_path):
    path = tmp_path / "sdk.json"
    with serve(Simulator("As recorded.")) as url:
        await gpt(is_async, False, url, Cassette(path, mode="record"))
        with Simulator(forever("Made up.")).patch():
            with pytest.raises(CassetteError, match=r"simulator\.patch\(\) is active"):
                await gpt(is_async, False, url, Cassette(path, mode="record"))
            assert await gpt(is_async, False, url, Cassette(path)) == "As recorded."


@pytest.mark.parametrize(
    "url",
    [
        "https://api.groq.com/openai/v1/chat/completions",
        "https://shop.openai.azure.com/openai/v1/chat/completions",
        "https://bedrock-mantle.us-east-1.api.aws/v1/chat/completions",
    ],
)
def test_patch_answers_any_client_at_a_known_service(url, monkeypatch):
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda *_: pytest.fail("it left"))
    with Simulator("Caught.").patch():
        assert "Caught." in httpx.post(url, json={"model": "m", "messages": HELLO}).text


@pytest.mark.parametrize("stored", ["previous_response_id", "conversation"])
def test_a_result_may_answer_a_call_that_the_service_has_stored(stored):
    result = {"type": "function_call_output", "call_id": "call_1", "output": "18"}
    with openai.OpenAI(api_key=KEY) as client, Simulator("It is 18.").patch() as simulator:
        with pytest.raises(openai.BadRequestError, match="No tool call found"):
            client.responses.create(model="m", input=[result])
        reply = client.responses.create(model="m", input=[result], **{stored: "id_1"})
    assert (reply.output_text, simulator.calls[0].tool_results[0].text) == ("It is 18.", "18")
