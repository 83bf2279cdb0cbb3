import asyncio
import base64
import datetime
import json
import pickle
import struct
import sys
import threading
import time
import zlib
from types import SimpleNamespace

import botocore.session
import httpx
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest

from stackllm import (
    Anthropic,
    AuthenticationError,
    Client,
    Gemini,
    IncompleteStreamError,
    InvalidModelError,
    InvalidRequestError,
    InvalidResponseError,
    OpenAI,
    Provider,
    RateLimitError,
    UserMessage,
    dump_messages,
    load_messages,
)
from stackllm.middleware import Fallback, Retry, ToolLoop, default_layers
from stackllm.providers import Azure, Bedrock, Converse, OpenAIResponses, Vertex
from stackllm.testing import Simulator

from .stubs import CHAT, CLAUDE, CONVERSE, GEMINI, RESPONSES, Server, ask, ignore

MODEL = "us.anthropic.claude-opus-4-6-v1:0"
AWS, GOOGLE, AZURE = Bedrock("eu-west-1"), Vertex("p", "us-east5"), Azure("https://r.test/")
REPLIES = {
    Anthropic: CLAUDE,
    OpenAI: CHAT,
    Gemini: GEMINI,
    OpenAIResponses: RESPONSES,
    Converse: CONVERSE,
}
RUNTIME = "bedrock-runtime.eu-west-1.amazonaws.com/model"
MANTLE = "bedrock-mantle.eu-west-1.api.aws"
PUBLISHERS = "projects/p/locations/us-east5/publishers"


def session(key="AKIDEXAMPLE"):
    made = botocore.session.Session()
    made.set_credentials(key, "secret", "session-token")
    return made


def frame(payload, **headers):
    head = b""
    for name, value in headers.items():
        name = f":{name.replace('_', '-')}".encode()
        head += bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value.encode()
    data = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(head) + len(data), len(head))
    whole = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + data
    return whole + struct.pack(">I", zlib.crc32(whole))


def chunk(kind, **fields):
    data = base64.b64encode(json.dumps({"type": kind, **fields}).encode()).decode()
    return frame({"bytes": data}, message_type="event", event_type="chunk")


START = chunk("message_start", message={"content": []}) + chunk(
    "content_block_start", index=0, content_block={"type": "text", "text": "ok"}
)
END = (
    chunk("content_block_stop", index=0)
    + chunk("message_delta", delta={"stop_reason": "end_turn"})
    + chunk("message_stop")
)


class Tokens:
    """Stands for google-auth's credentials and azure-identity's alike."""

    valid = False

    def __init__(self, lifetime):
        self.lifetime, self.threads = lifetime, []

    def refresh(self, request):
        self.threads.append(threading.current_thread())
        self.token = f"access-{len(self.threads)}"
        later = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=self.lifetime)
        self.expiry = later.replace(tzinfo=None)

    def get_token(self, scope):
        self.refresh(None)
        return SimpleNamespace(token=self.token, expires_on=time.time() + self.lifetime)


@pytest.mark.parametrize(
    ("kind", "model", "host", "url", "header"),
    [
        (Converse, "arn:a/b", AWS, f"{RUNTIME}/arn%3Aa%2Fb/converse", "authorization"),
        (Anthropic, "a:0", AWS, f"{RUNTIME}/a%3A0/invoke", "authorization"),
        (
            Anthropic,
            "m",
            Bedrock("eu-west-1", mantle=True),
            f"{MANTLE}/anthropic/v1/messages",
            "authorization",
        ),
        (OpenAI, "openai.gpt-oss-20b", AWS, f"{MANTLE}/v1/chat/completions", "authorization"),
        (OpenAIResponses, "openai.gpt-5", AWS, f"{MANTLE}/openai/v1/responses", "authorization"),
        (
            Anthropic,
            "c@1",
            GOOGLE,
            f"us-east5-aiplatform.googleapis.com/v1/{PUBLISHERS}/anthropic/models/c@1:rawPredict",
            "authorization",
        ),
        (
            Gemini,
            "g",
            GOOGLE,
            f"us-east5-aiplatform.googleapis.com/v1beta1/{PUBLISHERS}/google/models/g:generateContent",
            "x-goog-api-key",
        ),
        (
            Gemini,
            "g",
            Vertex(),
            "aiplatform.googleapis.com/v1beta1/publishers/google/models/g:generateContent",
            "x-goog-api-key",
        ),
        (OpenAI, "d", AZURE, "r.test/openai/v1/chat/completions", "api-key"),
        (
            OpenAI,
            "d",
            Azure("r", "1"),
            "r.openai.azure.com/openai/deployments/d/chat/completions?api-version=1",
            "api-key",
        ),
        (
            OpenAIResponses,
            "d",
            Azure("r", "1"),
            "r.openai.azure.com/openai/responses?api-version=1",
            "api-key",
        ),
        (Anthropic, "d", Azure("r"), "r.services.ai.azure.com/anthropic/v1/messages", "x-api-key"),
    ],
)
async def test_each_format_has_its_address_and_key_header(kind, model, host, url, header):
    server = Server(REPLIES[kind])
    await ask(kind(model, host=host, api_key="key", transport=server))
    assert str(server.last.url) == f"https://{url}"
    assert server.last.headers[header].endswith("key")


async def test_bedrock_gets_a_signature_over_the_finished_request(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "vendor-key")
    aws, server = session(), Server(CLAUDE)
    provider = Anthropic(MODEL, host=Bedrock("us-east-1", aws), transport=server)
    await ask(provider, headers={"anthropic-beta": "a, b"})
    sent, body = server.last, json.loads(server.last.content)
    names = ("content-type", "host", "x-amz-date", "x-amz-security-token")
    again = AWSRequest("POST", str(sent.url), {n: sent.headers[n] for n in names}, sent.content)
    again.context["timestamp"] = sent.headers["x-amz-date"]
    signer = SigV4Auth(aws.get_credentials(), "bedrock", "us-east-1")
    text = signer.string_to_sign(again, signer.canonical_request(again))
    assert sent.headers["authorization"].endswith(signer.signature(text, again))
    assert (body["anthropic_version"], body["anthropic_beta"]) == ("bedrock-2023-05-31", ["a", "b"])
    assert "model" not in body
    assert "x-api-key" not in sent.headers


def test_a_host_works_out_its_own_account():
    def key(name):
        return Anthropic(MODEL, host=Bedrock("us-east-1", session(name))).key

    assert key("AKIDONE") == key("AKIDONE") != key("AKIDTWO")
    vertex = Gemini("g", host=GOOGLE)
    assert pickle.loads(pickle.dumps(vertex)).key == vertex.key
    assert vertex.key != Gemini("g", host=Vertex("q", "us-east5")).key


@pytest.mark.parametrize(
    ("rest", "error"),
    [
        (END, None),
        (END[:-9], IncompleteStreamError),
        (END[:-1] + bytes([END[-1] ^ 1]), InvalidResponseError),
        (
            frame(
                {"message": "Slow"}, message_type="exception", exception_type="throttlingException"
            ),
            RateLimitError,
        ),
    ],
    ids=["whole", "cut", "corrupt", "throttled"],
)
async def test_claude_streams_in_binary_frames(rest, error):
    async def pieces():
        for byte in START + rest:
            yield bytes([byte])

    server = Server(httpx.Response(200, content=pieces()))
    call = ask(Anthropic(MODEL, host=AWS, api_key="k", transport=server), on_event=ignore)
    if error:
        with pytest.raises(error):
            await call
    else:
        assert (await call).text == "ok"
    assert server.last.url.path.endswith("/invoke-with-response-stream")


async def test_tokens_are_counted_on_bedrock_and_vertex():
    server = Server({"inputTokens": 7, "input_tokens": 8, "totalTokens": 9})
    options = {"api_key": "k", "transport": server}
    assert await Anthropic(MODEL, host=AWS, **options).count_tokens("Hi") == 7
    assert server.last.url.path == f"/model/{MODEL[3:]}/count-tokens"
    inner = base64.b64decode(json.loads(server.last.content)["input"]["invokeModel"]["body"])
    assert json.loads(inner)["max_tokens"] == 1
    assert await Anthropic("c", host=GOOGLE, **options).count_tokens("Hi") == 8
    assert json.loads(server.last.content)["model"] == "c"
    assert await Gemini("g", host=GOOGLE, **options).count_tokens("Hi") == 9
    assert list(json.loads(server.last.content)) == ["contents", "generationConfig"]


async def test_ready_sends_an_empty_call_where_no_models_are_listed():
    def refusal(status, message):
        return httpx.Response(status, json={"message": message}, headers={"x-amzn-requestid": "r"})

    server = Server(
        refusal(400, "messages: Field required"),
        refusal(400, "The provided model identifier is invalid."),
        refusal(403, "Denied"),
    )
    provider = Anthropic(MODEL, host=AWS, api_key="k", transport=server)
    await provider.ready()
    for error in (InvalidModelError, AuthenticationError):
        with pytest.raises(error) as caught:
            await provider.ready()
        assert caught.value.request_id == "r"


@pytest.mark.parametrize(("lifetime", "later"), [(3600, "access-1"), (60, "access-2")])
@pytest.mark.parametrize("host", [lambda c: Vertex("p", "eu", c), lambda c: Azure("r", None, c)])
async def test_a_burst_shares_one_refresh_which_comes_ahead_of_expiry(host, lifetime, later):
    tokens, server = Tokens(lifetime), Server(CLAUDE)
    provider = Anthropic("m", host=host(tokens), transport=server)
    await asyncio.gather(*(ask(provider) for _ in range(10)))
    await ask(provider)
    assert server.sent("authorization") == ["Bearer access-1"] * 10 + [f"Bearer {later}"]
    assert threading.current_thread() not in tokens.threads


async def test_vertex_takes_a_missing_project_from_the_default_credentials(monkeypatch):
    monkeypatch.setattr("google.auth.default", lambda scopes: (Tokens(3600), "found"))
    server = Server(GEMINI)
    await ask(Gemini("g", host=Vertex(location="global"), transport=server))
    assert server.last.url.path.startswith("/v1beta1/projects/found/locations/global/")


async def test_what_is_missing_gets_a_message_that_names_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    monkeypatch.setitem(sys.modules, "azure.identity", None)
    for host, fix in (
        (Bedrock(), "AWS_REGION"),
        (Bedrock("evil.test/"), "only letters"),
        (Vertex("p"), "location="),
        (Azure(), "endpoint="),
    ):
        with pytest.raises(InvalidRequestError, match=fix):
            Anthropic("m", host=host)
    for host, extra in ((Bedrock("us-east-1"), "aws"), (Azure("r"), "azure")):
        with pytest.raises(AuthenticationError, match=rf"stackllm\[{extra}\]"):
            await ask(Anthropic("m", host=host, transport=Server(CLAUDE)))
    with pytest.raises(InvalidRequestError, match="doesn't serve"):
        Gemini("g", host=AWS)


def test_a_model_string_picks_format_and_host(monkeypatch):
    for name in ("AWS_REGION", "CLOUD_ML_REGION", "AZURE_OPENAI_ENDPOINT", "GOOGLE_CLOUD_PROJECT"):
        monkeypatch.setenv(name, "x")
    for text, kind, name in (
        (f"bedrock:{MODEL}", Converse, "bedrock"),
        ("vertex:claude-opus-4-6", Anthropic, "vertex"),
        ("vertex:gemini-3-pro", Gemini, "vertex"),
        ("azure:gpt-5", OpenAI, "azure"),
        ("responses:gpt-5", OpenAIResponses, "responses"),
        ("ollama:llama3:8b", OpenAI, "ollama"),
    ):
        provider = Provider.from_string(text)
        assert (type(provider), provider.name, provider.model) == (
            kind,
            name,
            text.split(":", 1)[1],
        )
    with pytest.raises(InvalidRequestError, match="groq"):
        Provider.from_string("gpt-5")


SIGNATURE = "c2lnbmVkIGJ5IENsYXVkZQ=="
THOUGHTS = {
    Anthropic: {
        "stop_reason": "tool_use",
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": SIGNATURE},
            {"type": "tool_use", "id": "t1", "name": "clock", "input": {}, "only_here": 1},
        ],
    },
    Converse: {
        "stopReason": "tool_use",
        "output": {"message": {"content": [
            {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": SIGNATURE}}},
            {"toolUse": {"toolUseId": "t1", "name": "clock", "input": {}, "only_here": 1}},
        ]}},
    },
}  # fmt: skip
CLAUDES = [(Anthropic, None), (Anthropic, AWS), (Anthropic, GOOGLE), (Converse, AWS)]


def clock() -> str:
    """Tell the time."""
    return "noon"


@pytest.mark.parametrize("first", CLAUDES)
@pytest.mark.parametrize(
    ("second", "model"),
    [*((c, MODEL) for c in CLAUDES), ((Converse, AWS), "us.amazon.nova-pro-v1:0")],
)
async def test_thinking_follows_a_fallback_in_mid_loop_only_to_claude(first, second, model):
    failing, server = Server(THOUGHTS[first[0]], httpx.Response(503)), Server(REPLIES[second[0]])
    primary = first[0](MODEL, host=first[1], api_key="k", transport=failing)
    backup = second[0](model, host=second[1], api_key="other", transport=server)
    layers = default_layers().without(Retry).add(ToolLoop([clock])).add(Fallback(backup))
    response = await Client(primary, layers=layers).complete("When?", max_tokens=50)
    stored = dump_messages([UserMessage(content="When?"), *response.new_messages[:-1]])
    await ask(backup, load_messages(stored), tools=[clock])
    assert len(server.requests) == 2
    for request in server.requests:
        assert (SIGNATURE.encode() in request.content) == (model == MODEL)
        if first[0] is not second[0]:
            assert b"only_here" not in request.content


async def test_openais_ciphertext_stays_within_its_account():
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "cipher"}
    text = [{"type": "output_text", "text": "ok"}]
    message = {"type": "message", "id": "msg_1", "role": "assistant", "content": text}
    server = Server({"status": "completed", "output": [reasoning, message]})
    own = OpenAIResponses("m", api_key="a", account="prod", transport=server)
    history = [UserMessage(content="Hi"), (await ask(own)).message, UserMessage(content="More")]
    for provider, headers, crosses in (
        (own.replace(model="n", api_key="rotated", account="prod"), None, True),
        (own.replace(api_key="b"), None, False),
        (own.replace(host=AZURE), None, False),
        (own, {"authorization": "Bearer tenant"}, False),
    ):
        await ask(provider, load_messages(dump_messages(history)), headers=headers)
        assert (b"cipher" in server.last.content) == crosses


async def test_a_token_that_is_still_valid_outlasts_a_failed_refresh():
    tokens, server = Tokens(60), Server(CHAT)
    provider = OpenAI("d", host=Azure("r", credential=tokens), transport=server)
    await ask(provider)
    tokens.refresh = lambda request: 1 / 0
    await ask(provider)
    assert server.sent("authorization") == ["Bearer access-1"] * 2


each_token_host = pytest.mark.parametrize(
    "host", [lambda c: Vertex("p", "eu", c), lambda c: Azure("r", None, c)], ids=["vertex", "azure"]
)


def revoking(*tokens):
    def answer(request):
        token = request.headers["authorization"].removeprefix("Bearer ")
        refusal = httpx.Response(401, json={"error": {"message": f"{token} is revoked"}})
        return refusal if token in tokens else CLAUDE

    return Server(answer)


@each_token_host
async def test_a_refused_token_is_replaced_once_for_a_whole_burst(host):
    tokens, server = Tokens(3600), revoking("access-1")
    provider = Anthropic("m", host=host(tokens), transport=server)
    responses = await asyncio.gather(*(ask(provider) for _ in range(10)))
    await ask(provider)
    assert [response.text for response in responses] == ["ok"] * 10
    assert (
        sorted(server.sent("authorization")) == ["Bearer access-1"] * 10 + ["Bearer access-2"] * 11
    )


@each_token_host
async def test_a_second_refusal_is_raised_without_the_token_which_is_dropped_too(host):
    server = revoking("access-1", "access-2")
    provider = Anthropic("m", host=host(Tokens(3600)), transport=server)
    with pytest.raises(AuthenticationError, match="is revoked") as caught:
        await ask(provider)
    assert "access-2" not in str(caught.value)
    await ask(provider)
    assert server.sent("authorization") == [f"Bearer access-{n}" for n in (1, 2, 3)]


async def test_a_credential_that_gives_the_refused_token_again_is_not_sent_twice():
    token = SimpleNamespace(token="access-1", expires_on=time.time() + 3600)
    host, server = (
        Azure("r", None, SimpleNamespace(get_token=lambda _: token)),
        revoking("access-1"),
    )
    with pytest.raises(AuthenticationError, match="is revoked"):
        await ask(Anthropic("m", host=host, transport=server))
    assert len(server.requests) == 1


async def test_a_refresh_that_fails_after_a_refusal_is_the_error():
    tokens, server = Tokens(3600), Server(CHAT, httpx.Response(401))
    provider = OpenAI("d", host=Azure("r", credential=tokens), transport=server)
    await ask(provider)
    tokens.refresh = lambda request: 1 / 0
    with pytest.raises(AuthenticationError, match="credential failed: ZeroDivisionError"):
        await ask(provider)


@pytest.mark.parametrize(
    ("endpoint", "path"),
    [
        ("r.test", "/openai/v1/chat/completions"),
        (" https://r.test/openai/v1/responses/ ", "/openai/v1/chat/completions"),
        ("https://r.test/anthropic/v1/messages", "/openai/v1/chat/completions"),
        ("https://r.test/openai/team?k=a%20b", "/openai/team/openai/v1/chat/completions?k=a%20b"),
        (
            "https://r.test/openai/deployments/other/embeddings?api-version=2024-10-21",
            "/openai/deployments/d/chat/completions?api-version=2024-10-21",
        ),
        (
            "https://r.test/openai/responses?api-version=2024-10-21&k=v",
            "/openai/deployments/d/chat/completions?api-version=2024-10-21&k=v",
        ),
    ],
)
async def test_azures_endpoint_may_be_any_url_of_the_resource(endpoint, path, monkeypatch):
    server = Server(CHAT)
    await ask(OpenAI("d", host=Azure(endpoint), api_key="k", transport=server))
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", endpoint)
    await ask(OpenAI("d", host=Azure(), api_key="k", transport=server))
    assert [request.url for request in server.requests] == [f"https://r.test{path}"] * 2


@pytest.mark.parametrize(
    ("host", "setting", "value"),
    [
        (Azure, "api_version", datetime.date(2024, 10, 21)),
        (Azure, "endpoint", httpx.URL("https://r.test")),
        (Vertex, "project", 123456),
        (Vertex, "location", ["eu"]),
        (Bedrock, "region", 1),
    ],
)
def test_a_setting_that_is_not_a_string_is_named(host, setting, value):
    with pytest.raises(InvalidRequestError, match=f"{setting} must be a string"):
        host(**{setting: value})


@pytest.mark.parametrize(
    ("kind", "host"),
    [
        (Converse, AWS),
        (Anthropic, AWS),
        (Anthropic, GOOGLE),
        (Gemini, GOOGLE),
        (OpenAI, Azure("r", "2024-10-21")),
        (OpenAI, AZURE),
        (OpenAIResponses, AZURE),
        (Anthropic, AZURE),
    ],
)
async def test_ready_on_a_simulated_cloud_knows_its_models(kind, host):
    with Simulator(models=["known"]).patch():
        await kind("known", host=host).ready()
        with pytest.raises(InvalidModelError):
            await kind("absent", host=host).ready()
