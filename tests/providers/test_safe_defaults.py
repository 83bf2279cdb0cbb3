"""What stays with its host, what is never repeated, and what never passes for an answer."""

import asyncio

import httpx
import pytest

import stackllm as s
from stackllm import Anthropic, Azure, Bedrock, Converse, Gemini, OpenAI, OpenAIResponses, Vertex
from stackllm._transports._base import _from_variables
from stackllm.middleware import Balance, Cache, Fallback, Retry, ToolLoop, Tracing, default_layers
from stackllm.testing import Simulator, fail, forever
from tests.providers import wires as w

ASK = s.UserMessage(content="Hi")
OTHER = "https://other.invalid"
DOWN = w.status(503, {"message": "Down."})
KEYS = (
    *("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "GROQ_API_KEY", "DEEPSEEK_API_KEY"),
    *("AZURE_OPENAI_API_KEY", "AWS_BEARER_TOKEN_BEDROCK", "OLLAMA_API_KEY"),
)


def stack(*more):
    layers = default_layers().replace(Retry(max_attempts=2, backoff=lambda attempt: 0))
    for layer in more:
        layers = layers.add(layer)
    return layers


@pytest.fixture
def keys(monkeypatch):
    for name in KEYS:
        monkeypatch.setenv(name, f"<{name}>")


async def keys_sent(build):
    server = w.Server(w.status(401, {"error": {"message": "No key."}}))
    with pytest.raises(s.AuthenticationError) as caught:
        await s.Client(build(transport=server)).complete("Hi", max_tokens=9)
    return [name for name in KEYS if f"<{name}>" in str(server.requests[0].headers.raw)], str(
        caught.value
    )


@pytest.mark.parametrize(
    ("model", "url", "variable"),
    [
        ("openai:m", "https://eu.api.openai.com/v1", "OPENAI_API_KEY"),
        ("openai:m", "https://api.groq.com/openai/v1", "GROQ_API_KEY"),
        ("responses:m", "https://shop.openai.azure.com/openai/v1", "AZURE_OPENAI_API_KEY"),
        ("anthropic:m", "https://api.deepseek.com/anthropic", "DEEPSEEK_API_KEY"),
        ("ollama:m", "https://ollama.com/v1", "OLLAMA_API_KEY"),
        ("openai:m", "http://api.openai.com/v1", None),
        ("openai:m", "http://api.groq.com/openai/v1", None),
        ("openai:m", "https://api.openai.com.other.invalid/v1", None),
        *((f"{name}:m", OTHER, None) for name in ("anthropic", "gemini", "responses", "groq")),
    ],
)
async def test_a_key_from_the_environment_goes_only_to_its_own_service(keys, model, url, variable):
    sent, error = await keys_sent(lambda **t: s.Provider.from_string(model, base_url=url, **t))
    assert sent == ([variable] if variable else [])
    assert ("pass api_key=" in error) is (variable is None)


@pytest.mark.parametrize(("path", "is_sent"), [("/a/v1/", True), ("/b/v1", False)])
async def test_a_key_follows_the_base_url_variable_but_not_to_another_tenant(
    keys, monkeypatch, path, is_sent
):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{OTHER}/a/v1")
    sent, _ = await keys_sent(lambda **t: OpenAI("m", base_url=OTHER + path, **t))
    assert bool(sent) is is_sent


async def test_a_clouds_key_and_default_token_go_only_to_the_cloud(keys, monkeypatch):
    def azure(endpoint):
        return lambda **t: OpenAI("m", host=Azure(endpoint), **t)

    assert (await keys_sent(azure("shop")))[0] == ["AZURE_OPENAI_API_KEY"]
    sent, error = await keys_sent(azure(OTHER))
    assert not sent
    assert "no key was sent" in error
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", OTHER)
    assert (await keys_sent(azure(None)))[0] == ["AZURE_OPENAI_API_KEY"]
    _, error = await keys_sent(lambda **t: Gemini("m", host=Vertex("p", "eu"), base_url=OTHER, **t))
    assert "no key was sent" in error
    private = "https://vpce-0a1.bedrock-runtime.us-east-1.vpce.amazonaws.com"
    for url, expected in (
        (private, True),
        ("https://a.execute-api.us-east-1.amazonaws.com", False),
    ):
        endpoint = Converse("m", host=Bedrock("us-east-1"), base_url=url)._endpoint
        assert bool(endpoint.secret_headers) is expected


THOUGHT = w.message(w.thinking("Private.", "signed"), w.text("So."))


@pytest.mark.parametrize(
    ("model", "options", "gets_it"),
    [
        ("claude-haiku-4-5", {"base_url": OTHER}, True),
        ("deployment", {"host": Azure("shop"), "base_url": None}, True),
        ("alias", {"origin": "anthropic"}, True),
        ("alias", {}, False),
        ("kimi-k2", {}, False),
        ("claude-opus-4-6", {"base_url": "https://api.deepseek.com/anthropic"}, False),
    ],
)
async def test_thinking_goes_only_to_a_model_that_can_verify_it(model, options, gets_it):
    claude = w.client_for(Anthropic, w.Server(THOUGHT), model="claude-opus-4-6", base_url=None)
    history = s.load_messages(s.dump_messages([ASK, (await claude.complete("Hi")).message, ASK]))
    body = await w.sent(Anthropic, history, options={"model": model, **options})
    assert ("Private." in str(body)) is gets_it


async def test_a_turn_that_was_stored_without_a_signer_goes_back_whole():
    turn = (await w.received(Anthropic, THOUGHT)).message.replace(signer=None)
    assert "Private." in str(await w.sent(Anthropic, [ASK, turn, ASK], options={"model": "kimi"}))


async def test_a_router_gives_one_makers_signature_to_no_other_makers_model():
    details = [{"type": "reasoning.encrypted", "data": "Private."}]
    reply = w.completion(None, tool_calls=[w.function("c", "f", "{}")], reasoning_details=details)
    server = w.Server(reply)
    router = s.Provider.from_string("openrouter:google/gemini-3", api_key="k", transport=server)
    client = s.Client(router, layers=[])
    turn = (await client.complete("Hi")).message
    for model, gets_it in (("google/gemini-3.8-flash", True), ("anthropic/claude-opus-5", False)):
        await client.complete(
            [ASK, turn, s.ToolMessage(tool_call_id="c", content=".")], model=model
        )
        assert ("Private." in str(server.body)) is gets_it


def test_a_calls_account_and_credentials_stay_with_its_host():
    first = w.provider_for(OpenAI)
    headers = {"openai-project": "p", "x-goog-user-project": "p", "x-request-id": "r"}
    schema = {"properties": {"password": {"type": "string"}}}
    kept = {"top_k": 1, "prompt_cache_key": "a", "guided_json": schema}
    secret = {"api_key": "k", "extra_headers": {"Authorization": "k"}, "aws_session_token": "k"}
    request = s.Request(first, "Hi", config=kept | secret, headers=headers)
    moved = request.route(first.replace(base_url=OTHER))
    assert (moved.config.extras, dict(moved.headers)) == (kept, {"x-request-id": "r"})
    stays = request.route(first.replace(model="another"))
    assert (stays.config.extras, dict(stays.headers)) == (kept | secret, headers)


@pytest.mark.parametrize(
    ("vendor", "call"),
    [
        (Converse, {"config": {"guardrailConfig": {"guardrailIdentifier": "g"}}}),
        (Anthropic, {"headers": {"X-Amzn-Bedrock-GuardrailIdentifier": "g"}}),
        (Anthropic, {"config": {"inference_geo": "us"}}),
        (Anthropic, {"config": {"mcp_servers": [{"authorization_token": "k"}]}}),
        (Gemini, {"config": {"safety_settings": [{"threshold": "BLOCK_LOW_AND_ABOVE"}]}}),
        (OpenAI, {"config": {"provider": {"zdr": True}}}),
        (OpenAIResponses, {"config": {"previous_response_id": "resp_1"}}),
    ],
)
async def test_a_backup_that_cant_honour_the_call_is_skipped(vendor, call):
    unguarded, guarded = w.Server(DOWN), w.Server(w.says(vendor, "Guarded."))
    first = w.provider_for(vendor, w.Server(w.status(429)))
    backups = [w.provider_for(kind, unguarded, base_url=OTHER) for kind in w.VENDORS]
    client = s.Client(first, layers=stack(Fallback(*backups)))
    with pytest.raises(s.AllProvidersFailedError, match="can't take over"):
        await client.complete("Hi", **call)
    client = s.Client(first, layers=stack(Fallback(*backups, first.replace(transport=guarded))))
    assert (await client.complete("Hi", **call)).text == "Guarded."
    assert not unguarded.requests


def test_a_guardrail_moves_to_another_region_and_a_setting_that_restricts_nothing_anywhere():
    guard = {"guardrailConfig": {"guardrailIdentifier": "g"}}
    east, west = (Converse("m", host=Bedrock(r), api_key="k") for r in ("us-east-1", "us-west-2"))
    assert s.Request(east, "Hi", config=guard).route(west).config.extras == guard
    loose = {"safetySettings": [{"threshold": "BLOCK_NONE"}], "inference_geo": "global"}
    assert not s.Request(w.provider_for(Gemini), "Hi", config=loose).route(west).config.extras


@pytest.mark.parametrize(
    ("setting", "same_kind", "other_kind"),
    [
        ({"moderation": {"model": "m"}}, {"guardrail": "g"}, {"inference_geo": "us"}),
        ({"provider": {"zdr": True}}, {"inference_geo": "us"}, {"guardrail": "g"}),
    ],
)
async def test_a_calls_own_provider_needs_a_safeguard_like_the_clients(
    setting, same_kind, other_kind
):
    server = w.Server(w.says(Anthropic, "Guarded."))
    client = s.Client(w.provider_for(OpenAI), config=setting | {"max_tokens": 9})
    other = w.provider_for(Anthropic, server)
    for unguarded in (other, other.replace(config=other_kind)):
        with pytest.raises(s.InvalidRequestError, match=f"the client's {next(iter(setting))}"):
            await client.complete("Hi", provider=unguarded)
    assert not server.requests
    await client.complete("Hi", provider=other.replace(config=same_kind))
    await client.complete("Hi", provider=other, config=same_kind)
    assert len(server.requests) == 2


async def test_a_calls_own_provider_at_another_host_gets_none_of_the_clients_credentials():
    server = w.Server(w.says(OpenAI, "Hello."))
    other = w.provider_for(OpenAI, server).replace(base_url=OTHER)
    client = s.Client(w.provider_for(OpenAI), config={"api_key": "sk-proxy", "top_k": 3})
    await client.complete("Hi", provider=other)
    assert b"sk-proxy" not in server.requests[0].content
    assert b'"top_k":3' in server.requests[0].content
    guarded = s.Client(client.provider, config={"guardrails": ["pii"]})
    with pytest.raises(s.InvalidRequestError, match="the client's guardrails"):
        await guarded.complete("Hi", provider=other)


MCP = s.ServerTool(definition={"type": "mcp", "server_url": OTHER}, wire_format="responses")


def raising(error):
    def reply():
        raise error

    return reply


@pytest.mark.parametrize(
    ("reply", "may_have_run"),
    [
        (raising(httpx.ReadTimeout("")), True),
        (w.status(500), True),
        (w.sse({"type": "response.created", "response": {}}), True),
        (raising(httpx.ConnectError("")), False),
        (w.status(429), False),
    ],
)
@pytest.mark.parametrize("failover", [lambda a, b: Fallback(b, when=lambda e: True), Balance])
async def test_an_action_at_the_vendor_isnt_repeated_once_it_may_have_run(
    reply, may_have_run, failover
):
    server = w.Server(reply)
    one, other = (w.provider_for(OpenAIResponses, server, name=name) for name in "ab")
    client = s.Client(one, layers=stack(failover(one, other)))
    with pytest.raises(s.ProviderError) as caught:
        await client.complete("Pay.", tools=[MCP], on_event=lambda event: None)
    assert caught.value.may_have_run is may_have_run
    assert (len(server.requests) == 1) is may_have_run


@pytest.mark.parametrize(
    ("reply", "layer"),
    [
        (w.status(400, {"error": {"code": "tool_use_failed"}}), lambda provider: ToolLoop([])),
        (
            w.says(OpenAIResponses, "Paid."),
            lambda provider: Fallback(provider, when=lambda e: True),
        ),
    ],
)
async def test_a_models_mistake_after_an_action_doesnt_start_the_call_again(reply, layer):
    server = w.Server(reply)
    layers = stack(layer(w.provider_for(OpenAIResponses, server)))
    with pytest.raises((s.MalformedToolCallError, s.StructuredOutputError)):
        await w.client_for(OpenAIResponses, server, layers=layers).complete(
            "Pay.", tools=[MCP], response_schema={"type": "object"}
        )
    assert len(server.requests) == 1


async def test_a_stored_prompt_isnt_sent_again_since_its_tools_may_have_run():
    server = w.Server(w.status(500))
    client = w.client_for(OpenAIResponses, server, layers=stack())
    with pytest.raises(s.ProviderError) as caught:
        await client.complete("Pay.", config={"prompt": {"id": "pmpt_1"}})
    assert (caught.value.may_have_run, len(server.requests)) == (True, 1)


async def test_an_action_that_times_out_doesnt_move_to_a_backup():
    backup = w.Server(w.says(OpenAIResponses, "Paid twice."))
    silent = httpx.MockTransport(lambda request: asyncio.Event().wait())
    layers = stack(Fallback(w.provider_for(OpenAIResponses, backup), timeout=0.01))
    with pytest.raises(s.UnavailableError, match="may have run"):
        await w.client_for(OpenAIResponses, silent, layers=layers).complete("Pay.", tools=[MCP])
    assert not backup.requests


@pytest.mark.parametrize(
    ("vendor", "extras", "is_cached"),
    [
        (Anthropic, {"mcp_servers": [{"url": OTHER}]}, False),
        (Gemini, {"tools": [{"mcpServers": [{"name": "pay"}]}]}, False),
        (OpenAIResponses, {"tools": [MCP.definition]}, False),
        (OpenAIResponses, {"tools": [{"type": "code_interpreter", "container": "cntr_1"}]}, False),
        (OpenAIResponses, {"conversation": "conv_1"}, False),
        (OpenAIResponses, {"prompt": {"id": "pmpt_1"}}, False),
        (OpenAIResponses, {"tools": [{"type": "shell", "environment": {"type": "local"}}]}, True),
        (OpenAIResponses, {"tools": [{"type": "web_search"}]}, True),
    ],
)
async def test_an_action_at_the_vendor_is_never_answered_from_a_cache(vendor, extras, is_cached):
    client = w.client_for(vendor, layers=stack(Cache()))
    await client.complete("Pay.", config=extras)
    assert (await client.complete("Pay.", config=extras)).cached is is_cached


BLOCK = {"amazon-bedrock-guardrailAction": "INTERVENED"}


def with_choice(**fields):
    body = w.completion("{}")
    return body | {"choices": [body["choices"][0] | fields]}


@pytest.mark.parametrize(
    ("vendor", "reply", "reason"),
    [
        (Anthropic, w.message(w.text("{}"), **BLOCK), "content_filter"),
        (
            Anthropic,
            w.sse(w.begin(), w.start(0, w.text("{}")) | BLOCK, w.stop(0), *w.ending("end_turn")),
            "content_filter",
        ),
        (OpenAI, with_choice(native_finish_reason="SAFETY"), "content_filter"),
        (OpenAI, with_choice(content_filter_results={"x": {"filtered": True}}), "content_filter"),
        (
            OpenAIResponses,
            w.responded(w.message_item("m", "{}"), content_filters=[{"blocked": True}]),
            "content_filter",
        ),
        (Gemini, w.generated({"text": "{}"}, finish="OTHER"), "error"),
        (Converse, w.conversed({"text": "{}"}, stop="unheard_of"), "error"),
    ],
)
async def test_a_blocked_or_failed_reply_is_never_parsed_or_cached(vendor, reply, reason):
    server = w.Server(reply)
    client = w.client_for(vendor, server, layers=stack(Cache()))
    sink = (lambda event: None) if callable(reply) else None
    with pytest.raises(s.StructuredOutputError) as caught:
        await client.complete("Hi", response_schema={"type": "object"}, on_event=sink)
    assert caught.value.finish_reason == reason
    await client.complete("Hi", on_event=sink)
    assert not (await client.complete("Hi", on_event=sink)).cached


@pytest.mark.parametrize("model", ["text-embedding-005", "gemini-embedding-001"])
async def test_a_truncated_text_has_no_vector_unless_that_was_asked_for(model):
    rows = [{"values": [1.0], "statistics": {"truncated": cut}} for cut in (False, True)]
    server = w.Server({"embeddings": rows, "predictions": [{"embeddings": row} for row in rows]})
    provider = s.GeminiEmbeddings(model, host=Vertex("p", "eu"), api_key="k", transport=server)
    with pytest.raises(s.ContextOverflowError, match="position 1"):
        await s.Embedder(provider).embed(["Short.", "Long."])
    willing = s.Embedder(provider.replace(config={"autoTruncate": True}))
    assert len((await willing.embed(["Short.", "Long."])).vectors) == 2


@pytest.mark.parametrize(
    ("host", "is_direct"),
    [("10.1.2.3", True), ("[fd00::1]", True), ("11.0.0.1", False), ("llm.invalid", False)],
)
def test_no_proxy_takes_address_ranges(monkeypatch, host, is_direct):
    monkeypatch.setenv("https_proxy", "http://proxy.invalid")
    monkeypatch.setenv("no_proxy", ".corp.example, nonsense/99,10.0.0.1/8, fd00::/8")
    assert (not _from_variables(httpx.URL(f"https://{host}:8443"))) is is_direct


@pytest.mark.parametrize(
    "body", [{"message": "Operation not allowed"}, {"message": "Too many requests here"}, ""]
)
async def test_a_cloud_that_refuses_for_another_reason_isnt_ready(body):
    with pytest.raises(s.InvalidRequestError):
        await w.provider_for(Converse, w.Server(w.status(400, body))).ready()


async def test_ready_checks_the_backups_and_their_safeguards():
    first, good = (OpenAI(model, transport=Simulator()) for model in "ab")
    absent = OpenAI("absent", transport=Simulator(models=["a"]))
    await s.Client(first, layers=stack(Fallback(good), Balance(absent))).ready()
    for layer in (Fallback(good, absent), Balance(first, absent)):
        with pytest.raises(s.InvalidModelError, match=r"the backup OpenAI\('absent'"):
            await s.Client(first, layers=stack(layer)).ready()
    layers = stack(Fallback(Gemini("g", transport=Simulator())))
    with pytest.raises(s.InvalidRequestError, match="moderation"):
        await s.Client(first, layers=layers, config={"moderation": {"model": "m"}}).ready()


async def test_a_backup_that_cant_be_used_doesnt_keep_the_next_from_being_tried():
    backups = [
        OpenAI("wrong-key", transport=Simulator(fail(401))),
        Anthropic("needs-max-tokens", transport=Simulator()),
        Gemini("healthy", transport=Simulator("Here.")),
    ]
    first = OpenAI("down", transport=Simulator(forever(fail(503))))
    client = s.Client(first, layers=stack(Fallback(*backups)))
    assert (await client.complete("Hi")).text == "Here."


def test_no_span_records_what_another_redacts(monkeypatch):
    layers = default_layers().replace(Tracing(content=True, redact=str.upper))
    w.client_for(OpenAI, layers=layers)  # the call's span records no content
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    with pytest.raises(ValueError, match="CallSpan would record"):
        w.client_for(OpenAI, layers=layers)
    w.client_for(OpenAI, layers=default_layers(redact=str.upper))
