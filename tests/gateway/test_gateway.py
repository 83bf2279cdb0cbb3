import asyncio
import base64
import gc
import json
import struct
import weakref
from decimal import Decimal

import anthropic
import httpx
import httpx2
import openai
import pytest
from fastapi import FastAPI
from google import genai

from stackllm import (
    AssistantMessage,
    BillingError,
    Client,
    ContextOverflowError,
    Embedder,
    InvalidRequestError,
    OpenAIEmbeddings,
    Response,
    SyncClient,
    TextDelta,
    ToolCall,
    ToolCallStart,
)
from stackllm.gateway import Gateway
from stackllm.middleware import Balance, Budget, Cache, Cost, Fallback, Reask, default_layers
from stackllm.testing import Simulator, call, fail, forever, say
from tests.gateway.callers import (
    FORMATS,
    OUR_KEY,
    URL,
    caller,
    client,
    each_format,
    each_mode,
    frames,
    gateway,
    message,
    path_and_body,
    post,
    provider,
    send,
)

HI = [{"role": "user", "content": "Hi"}]


def openai_sdk(through):
    http = httpx2.Client(transport=through.transport)
    return openai.OpenAI(api_key="any", base_url=f"{URL}/v1", http_client=http)


def google_sdk(through, **options):
    options |= {"base_url": URL, "httpx_client": httpx.Client(transport=through.transport)}
    return genai.Client(api_key="any", vertexai=False, http_options=options)


def anthropic_sdk(through):
    http = httpx2.Client(transport=through.transport)
    return anthropic.Anthropic(api_key="any", base_url=URL, http_client=http)


async def test_exact_names_match_before_patterns_and_a_star_uses_the_name_asked_for():
    fixed, any_name = Simulator(forever("Fixed.")), Simulator(forever("Any."))
    table = {"gpt-*": client("openai", any_name, model="*"), "gpt-own": client("anthropic", fixed)}
    through = Gateway(table)
    await post(through, "openai", model="gpt-own")
    await post(through, "openai", model="gpt-7")
    assert [fixed.calls[0].model, any_name.calls[0].model] == ["claude-opus-4-6", "gpt-7"]
    missing = await post(through, "openai", model="other")
    assert missing.status_code == 404
    assert "gpt-own, gpt-*" in message(missing)


async def test_a_backup_with_a_star_uses_the_name_too():
    backup = Simulator("Hello.")
    second = provider("responses", backup, "*")
    await post(
        gateway("openai", Simulator(fail(503)), Fallback(second), model="*"),
        "openai",
        model="gpt-7",
    )
    assert backup.calls[0].model == "gpt-7"


async def test_members_with_a_star_are_balanced():
    services = [Simulator(forever("Hello.")), Simulator(forever("Hello."))]
    members = [provider("openai", s, "*", name=f"key {n}") for n, s in enumerate(services)]
    through = Gateway(Client(members[0], layers=default_layers().add(Balance(*members))))
    for number in range(8):
        await post(through, "openai", f"Hi {number}", model="gpt-7")
    assert [{call.model for call in each.calls} for each in services] == [{"gpt-7"}] * 2


@pytest.mark.parametrize("served", ["openai", "anthropic"])
@pytest.mark.parametrize("step", [say("a b"), fail(400)], ids=["answered", "refused"])
@each_mode
async def test_a_finished_call_frees_its_body_without_the_garbage_collector(served, step, stream):
    calls = []

    async def note(request, call_next):
        calls.append(weakref.ref(request.received))
        return await call_next(request)

    through = gateway(served, Simulator(step), note, Cost())
    gc.disable()
    try:
        await post(through, "openai", stream=stream)
        assert calls[0]() is None
    finally:
        gc.enable()


def test_a_table_takes_only_clients_and_embedders():
    with pytest.raises(ValueError, match="at least one model"):
        Gateway({})
    with pytest.raises(TypeError, match="'smart' needs a Client or an Embedder, not a str"):
        Gateway({"smart": "openai:gpt-5.5"})


def test_each_sdk_lists_the_models():
    served = SyncClient(provider("openai", Simulator()))
    through = Gateway({"smart": served, "gpt-*": served, "fast": served})
    assert [model.id for model in openai_sdk(through).models.list()] == ["smart", "fast"]
    assert [model.id for model in anthropic_sdk(through).models.list()] == ["smart", "fast"]
    assert [model.id for model in openai_sdk(Gateway(served)).models.list()] == ["gpt-5.5"]


def test_each_sdk_looks_a_model_up():
    through = Gateway({"smart": (served := client("openai", Simulator())), "llama3:*": served})
    assert openai_sdk(through).models.retrieve("llama3:8b").id == "llama3:8b"
    assert anthropic_sdk(through).models.retrieve("smart").display_name == "smart"
    with pytest.raises(openai.NotFoundError, match="no chat model 'other'"):
        openai_sdk(through).models.retrieve("other")
    for version in ("v1", "v1beta"):
        sdk = google_sdk(through, api_version=version)
        assert sdk.models.get(model="smart").name == "models/smart"
        assert [model.name for model in sdk.models.list()] == ["models/smart"]


@pytest.mark.parametrize("served", ["anthropic", "openai", "responses"])
@each_mode
def test_googles_sdk_never_runs_a_call_that_was_cut_off(served, stream):
    ran = []

    def delete_rows(where: str = "") -> str:
        ran.append(where)
        return "Deleted."

    service = Simulator(call("delete_rows", where="id = 7 and kind = 1").truncated())
    sdk = google_sdk(gateway(served, service))
    ask = {"model": "m", "contents": "Hi", "config": {"tools": [delete_rows]}}
    models = sdk.models
    *_, last = models.generate_content_stream(**ask) if stream else [models.generate_content(**ask)]
    assert (ran, last.candidates[0].finish_reason) == ([], "MAX_TOKENS")


@pytest.mark.parametrize("served", FORMATS)
@pytest.mark.parametrize("layers", [(), (Cache,), (Reask,)])
@each_mode
def test_a_gemini_caller_may_ask_for_a_list(served, layers, stream):
    service = Simulator('["a", "b"]' if served == "gemini" else '{"value": ["a", "b"]}')
    sdk = google_sdk(gateway(served, service, *(layer() for layer in layers)))
    config = {"response_mime_type": "application/json", "response_schema": list[str]}
    ask, models = {"model": "m", "contents": "Hi", "config": config}, sdk.models
    chunks = models.generate_content_stream(**ask) if stream else [models.generate_content(**ask)]
    assert json.loads("".join(chunk.text or "" for chunk in chunks)) == ["a", "b"]


GREETING = {"role": "assistant", "content": "How can I help?"}


@pytest.mark.parametrize("served", ["anthropic", "responses", "gemini"])
async def test_a_conversation_may_open_with_a_greeting(served):
    service = Simulator("Hello.")
    reply = await post(gateway(served, service), "openai", messages=[GREETING, *HI])
    assert reply.status_code == 200
    assert [each.text for each in service.calls[0].messages[-2:]] == ["How can I help?", "Hi"]


@pytest.mark.parametrize(
    ("last", "said"), [([], "prefilled"), ([{"role": "user", "content": ""}], "is empty")]
)
async def test_an_ending_that_cannot_be_translated_is_named(last, said):
    reply = await post(gateway("gemini", Simulator()), "openai", messages=[*HI, GREETING, *last])
    assert reply.status_code == 400
    assert said in message(reply)


async def test_a_model_with_no_price_is_explained_to_the_operator(caplog):
    through = gateway("openai", Simulator(), Budget(usd=1), model="*")
    reply = await post(through, "openai", model="unheard-of")
    assert (reply.status_code, "prices=" in message(reply)) == (400, False)
    assert "prices=" in caplog.text


@pytest.mark.parametrize("served", FORMATS)
def test_count_tokens_is_estimated_without_a_call(served):
    service = Simulator()
    turns = [{"role": "user", "content": "word " * 800}]
    count = anthropic_sdk(gateway(served, service)).messages.count_tokens(model="m", messages=turns)
    assert 900 < count.input_tokens < 1200
    assert not service.requests


def test_embeddings_go_through_the_embedder():
    service = Simulator()
    through = Gateway({"text-*": Embedder(OpenAIEmbeddings("*", transport=service))})
    embeddings = openai_sdk(through).embeddings
    ask = {"model": "text-embedding-3-small", "input": ["a", "b"], "dimensions": 8}
    floats = embeddings.create(**ask, encoding_format="float")
    packed = embeddings.create(**ask, encoding_format="base64").data[1].embedding
    assert struct.unpack("<8f", base64.b64decode(packed)) == pytest.approx(floats.data[1].embedding)
    assert json.loads(service.requests[0].content)["model"] == "text-embedding-3-small"
    with pytest.raises(openai.NotFoundError, match="no chat model"):
        openai_sdk(through).chat.completions.create(model="text-embedding-3-small", messages=HI)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"input": [[1, 2]]}, "token ids"),
        ({"input": []}, "input must be"),
        ({"input": ["a"] * 2049}, "2,048"),
        ({"model": 5}, "model must be"),
        ({"dimensions": "8"}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"input_type": "query"}, "input_type"),
    ],
)
async def test_a_bad_embedding_request_is_a_400_that_names_the_cause(fields, said):
    through = Gateway(Embedder(OpenAIEmbeddings("e", transport=Simulator())))
    reply = await send(
        through, "POST", "/v1/embeddings", json={"model": "e", "input": "a"} | fields
    )
    assert reply.status_code == 400
    assert said in message(reply)


async def test_a_wrong_path_or_method_is_named():
    through = gateway("openai", Simulator())
    missing = await send(through, "POST", "/v1/files", headers={"anthropic-version": "1"})
    assert (missing.status_code, missing.json()["type"]) == (404, "error")
    assert (await send(through, "GET", "/v1/messages")).status_code == 405
    assert "alt=sse" in message(
        await send(through, "POST", "/v1beta/models/m:streamGenerateContent")
    )


@each_mode
async def test_headers_say_what_served_the_call(stream):
    backup = provider("anthropic", Simulator(say("Hello.").with_usage(1000, 100)), name="backup")
    through = gateway("openai", Simulator(fail(503)), Fallback(backup), Cost())
    reply = await post(through, "openai", stream=stream)
    assert reply.headers["x-stackllm-provider"] == "backup"
    assert stream or Decimal(reply.headers["x-stackllm-cost"]) == Decimal("0.0075")


@each_format
@each_mode
async def test_a_layer_may_answer_by_itself(format, stream):
    async def canned(request, call_next):
        return Response(message=AssistantMessage(content="Canned."))

    own = caller(format, gateway(format, Simulator(), canned))
    response = await own.complete("Hi", on_event=(lambda event: None) if stream else None)
    assert response.text == "Canned."


@pytest.mark.parametrize("served", ["openai", "anthropic"])
@each_mode
def test_an_sdk_raises_its_own_class_and_does_not_retry(served, stream):
    service = Simulator(fail(429, retry_after=7))
    with pytest.raises(openai.RateLimitError) as raised:
        openai_sdk(gateway(served, service)).chat.completions.create(
            model="m", messages=HI, stream=stream
        )
    assert raised.value.response.headers["retry-after"] == "7"
    assert len(service.requests) == 1


@each_format
async def test_no_200_is_sent_before_the_first_event(format):
    reply = await post(gateway(format, Simulator(say("x").failing(after=0))), format, stream=True)
    assert reply.status_code >= 500


@each_format
@pytest.mark.parametrize("served", ["openai", "anthropic"])
async def test_a_later_failure_is_the_error_event(format, served):
    reply = await post(gateway(served, Simulator(say("a b c").cut(2))), format, stream=True)
    last = frames(reply.text)[-1]
    assert reply.status_code == 200
    assert "error" in last or last["type"] in ("error", "response.failed")


@each_format
@pytest.mark.parametrize("served", ["openai", "anthropic"])
async def test_an_overflow_is_recognised_by_the_caller(format, served):
    with pytest.raises(ContextOverflowError):
        await caller(format, gateway(served, Simulator(fail(ContextOverflowError)))).complete("Hi")


@each_format
async def test_a_spent_budget_is_a_402(format):
    reply = await post(gateway(format, Simulator(), Budget(tokens=1)), format)
    assert reply.status_code == 402


@each_format
@pytest.mark.parametrize("status", [401, 403, BillingError])
async def test_a_failure_of_our_credential_is_a_502_that_quotes_nothing(format, status, caplog):
    service = Simulator(fail(status, f"bad key {OUR_KEY[:9]}... of org-ours"))
    reply = await post(gateway(format, service), format)
    assert reply.status_code == 502
    assert "org-ours" not in reply.text
    assert "credential failed" in caplog.text


async def test_a_layers_crash_is_a_500_that_is_logged_and_not_quoted(caplog):
    async def crash(request, call_next):
        raise KeyError("private")

    reply = await post(gateway("openai", Simulator(), crash), "openai")
    assert (reply.status_code, "private" in reply.text) == (500, False)
    assert "private" in caplog.text


async def test_the_services_own_error_comes_back_as_it_came():
    body = {"error": {"message": "No.", "type": "t", "param": "top_p", "code": "new", "more": 1}}
    service = httpx.MockTransport(lambda request: httpx.Response(422, json=body))
    reply = await post(gateway("openai", service), "openai")
    assert (reply.status_code, reply.json()) == (422, body)


async def test_an_error_that_a_layer_reworded_is_not_passed_as_it_came():
    async def reword(request, call_next):
        try:
            return await call_next(request)
        except InvalidRequestError as error:
            error.args = ("Refused.",)
            raise

    reply = await post(gateway("openai", Simulator(fail(400, "private")), reword), "openai")
    assert message(reply) == "Refused."


@pytest.mark.parametrize("library", [httpx, httpx2])
@each_mode
async def test_the_transport_serves_both_libraries_sync_and_async(library, stream):
    transport = gateway("anthropic", Simulator(forever("Hello."))).transport
    path, body = path_and_body("openai", stream=stream)
    with library.Client(transport=transport) as http:
        assert "Hello." in http.post(URL + path, json=body).text
    async with library.AsyncClient(transport=transport) as http:
        assert "Hello." in (await http.post(URL + path, json=body)).text


def test_googles_sdk_takes_the_transport():
    sdk = google_sdk(gateway("openai", Simulator("Hello there.")))
    chunks = sdk.models.generate_content_stream(model="m", contents="Hi")
    assert "".join(chunk.text or "" for chunk in chunks) == "Hello there."


async def test_it_mounts_in_another_application():
    app = FastAPI()
    app.mount("/llm", gateway("anthropic", Simulator("Hello.")))
    path, body = path_and_body("openai", stream=True)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
        assert "Hello." in (await http.post(f"{URL}/llm{path}", json=body)).text


class Endless:
    """A layer that streams without end, or stays silent, and notes how it was stopped."""

    def __init__(self, speaks=True):
        self.speaks, self.sent, self.started, self.cancelled = speaks, 0, asyncio.Event(), False

    async def __call__(self, request, call_next):
        self.started.set()
        try:
            while self.speaks:
                await request.on_event(TextDelta("word " * 200))
                self.sent += 1000
            await asyncio.Future()
        except asyncio.CancelledError:
            self.cancelled = True
            raise


def asgi_request(through, stream, send):
    """A running request, and a queue for what its caller does next."""
    path, body = path_and_body("openai", stream=stream)
    scope, inbox = {"type": "http", "method": "POST", "path": path, "headers": []}, asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    return asyncio.create_task(through(scope, inbox.get, send)), inbox


@pytest.mark.parametrize(("stream", "speaks"), [(False, False), (True, False), (True, True)])
async def test_a_caller_that_leaves_cancels_its_call(stream, speaks):
    layer, sent = Endless(speaks), []

    async def send(message):
        sent.append(message)

    serving, inbox = asgi_request(gateway("openai", Simulator(), layer), stream, send)
    await layer.started.wait()
    inbox.put_nowait({"type": "http.disconnect"})
    await serving
    assert layer.cancelled
    assert all(message.get("more_body") for message in sent[1:])


@each_format
async def test_a_stream_is_kept_alive_while_a_call_is_held(format, monkeypatch):
    monkeypatch.setattr("stackllm.gateway._relay.KEEP_ALIVE_SECONDS", 0.001)
    heard = asyncio.Event()

    async def slow(request, call_next):
        await request.on_event(ToolCallStart("c1", "undeclared"))
        await heard.wait()
        made = ToolCall(id="c1", name="undeclared", arguments={"a": 1})
        return Response(message=AssistantMessage(content=[made]), finish_reason="tool_calls")

    path, body = path_and_body(format, stream=True)
    async with (
        httpx.AsyncClient(transport=gateway(format, Simulator(), slow).transport) as http,
        http.stream("POST", URL + path, json=body) as reply,
    ):
        chunks = []
        async for chunk in reply.aiter_raw():
            chunks.append(chunk)
            if len(chunks) == 3:
                heard.set()
    assert b"undeclared" in b"".join(chunks[3:])


async def test_a_caller_that_does_not_read_costs_bounded_memory():
    layer = Endless()
    through = gateway("openai", Simulator(), layer)
    serving, _ = asgi_request(through, True, lambda message: asyncio.Future())
    for _ in range(200):
        await asyncio.sleep(0)
    assert 0 < layer.sent < 200_000
    serving.cancel()
    await asyncio.wait([serving])
    assert layer.cancelled


async def test_a_caller_that_stops_reading_loses_its_call(monkeypatch):
    monkeypatch.setattr("stackllm.gateway._http._SILENCE_SECONDS", 0.01)
    layer = Endless()

    async def send(message):
        if "body" in message:
            await asyncio.Future()

    await asgi_request(gateway("openai", Simulator(), layer), True, send)[0]
    assert layer.cancelled


def test_closing_a_transports_stream_cancels_the_call():
    layer = Endless()
    chat = openai_sdk(gateway("openai", Simulator(), layer)).chat.completions
    with chat.create(model="m", messages=HI, stream=True) as chunks:
        next(chunks)
    assert layer.cancelled


async def test_a_transports_timeout_cancels_the_call():
    layer = Endless(speaks=False)
    path, body = path_and_body("openai")
    with pytest.raises(httpx.ReadTimeout):
        await send(gateway("openai", Simulator(), layer), "POST", path, json=body, timeout=0.05)
    assert layer.cancelled
