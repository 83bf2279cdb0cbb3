import pickle
import threading
import traceback

import httpx
import pytest

from stackllm import (
    Anthropic,
    AssistantMessage,
    AuthenticationError,
    Client,
    Gemini,
    InvalidRequestError,
    OpenAI,
    Provider,
    Request,
    UnavailableError,
    UserMessage,
)
from stackllm.middleware import Logging, Retry
from stackllm.providers import Host, history
from tests.middleware.telemetry import Telemetry

from .stubs import CHAT, CLAUDE, Server, ask, ignore

TOKEN = "t0ken/of+the-day"


class Hidden(httpx.Auth):
    """Puts its token where no rule about names would find it."""

    def auth_flow(self, request):
        request.headers["x-pass"] = f"Gate {TOKEN}"
        request.url = request.url.copy_add_param("p", TOKEN[::-1])
        yield request


class Refreshing(httpx.Auth):
    requires_response_body = True

    def auth_flow(self, request):
        if (yield request).status_code == 401:
            reply = yield httpx.Request("POST", "https://login.test/token", data={"id": "me"})
            request.headers["authorization"] = f"Bearer {reply.json()['token']}"
            yield request


async def test_a_token_is_fetched_at_each_attempt_off_the_event_loop():
    threads = []

    def token():
        threads.append(threading.current_thread())
        return f"token-{len(threads)}"

    server = Server(httpx.Response(503), CLAUDE)
    provider = Anthropic("m", api_key=token, account="prod", transport=server)
    await Client(provider, layers=[Retry(backoff=lambda _: 0)]).complete("Hi", max_tokens=5)
    assert server.sent("x-api-key") == ["token-1", "token-2"]
    assert threading.current_thread() not in threads


async def test_a_token_function_may_be_async_and_gives_way_to_a_calls_own_key():
    async def token():
        return TOKEN

    server = Server(CHAT)
    provider = OpenAI("m", api_key=token, account="prod", transport=server)
    await ask(provider)
    await ask(provider, headers={"authorization": "Bearer tenant"})
    assert server.sent("authorization") == [f"Bearer {TOKEN}", "Bearer tenant"]


@pytest.mark.parametrize(
    ("token", "cause"),
    [(lambda: 1 / 0, ZeroDivisionError), (lambda: None, TypeError), (str, ValueError)],
)
async def test_a_failing_token_function_is_an_authentication_error_with_its_cause(token, cause):
    server = Server(CHAT)
    with pytest.raises(AuthenticationError) as caught:
        await ask(OpenAI("m", api_key=token, account="prod", transport=server))
    assert isinstance(caught.value.__cause__, cause)
    assert not server.requests


@pytest.mark.parametrize("credential", [{"auth": Hidden()}, {"api_key": lambda: TOKEN}])
async def test_whatever_a_credential_adds_is_in_no_error_span_or_log(credential, caplog):
    def echo(request):
        said = f"{request.url} {request.headers.get('x-pass')} {request.headers.raw}"
        return httpx.Response(401, json={"error": {"message": said}})

    caplog.set_level("DEBUG")
    otel = Telemetry()
    provider = OpenAI("m", account="prod", transport=Server(echo), **credential)
    client = Client(provider, layers=otel.layers(Logging(content=True), content=True))
    with pytest.raises(AuthenticationError, match="redacted") as caught:
        await client.complete("Hi")
    error = "".join(traceback.format_exception(caught.value)) + repr(caught.value.raw)
    spans, logs = otel.everything(), repr([vars(record) for record in caplog.records])
    assert "redacted" in spans
    assert "redacted" in logs
    shown = error + spans + logs
    assert "the-day" not in shown
    assert "yad-eht" not in shown


async def test_an_auth_flow_may_take_several_steps_and_the_vendors_key_is_not_read(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "vendor-key")
    server = Server(httpx.Response(401), {"token": TOKEN}, CHAT)
    response = await ask(OpenAI("m", auth=Refreshing(), account="prod", transport=server))
    assert response.text == "ok"
    assert server.sent("authorization") == [None, None, f"Bearer {TOKEN}"]
    assert server.requests[1].url.host == "login.test"


async def test_digest_auth_answers_a_challenge_and_the_reply_still_streams():
    seen = []

    async def events():
        yield b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
        assert seen
        yield b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n'

    async def note(event):
        seen.append(event)

    challenge = httpx.Response(401, headers={"www-authenticate": 'Digest realm="r", nonce="n"'})
    server = Server(challenge, httpx.Response(200, content=events()))
    provider = OpenAI("m", auth=httpx.DigestAuth("me", "pw"), account="me", transport=server)
    assert (await ask(provider, on_event=note)).text == "a"
    assert server.last.headers["authorization"].startswith("Digest ")


def test_an_account_keeps_the_key_as_secrets_rotate_and_another_credential_drops_it():
    provider = OpenAI("m", api_key="one", account="prod")
    assert provider.key == OpenAI("m", api_key=str, account="prod").key
    assert provider.key == provider.replace(api_key="two", account="prod").key
    assert provider.key == pickle.loads(pickle.dumps(provider)).key
    assert provider.replace(api_key="two").key == OpenAI("m", api_key="two").key
    assert provider.replace(model="n").account == "prod"
    for changes in ({"auth": Hidden()}, {"api_key": str}):
        with pytest.raises(InvalidRequestError, match="account="):
            provider.replace(**changes)


@pytest.mark.parametrize("account", [None, "prod"])
def test_a_credential_in_a_calls_headers_has_a_key_of_its_own(account):
    provider = Anthropic("m", api_key="own", account=account)

    def key(**headers):
        return provider.key_for(Request(provider, "Hi", headers=headers))

    assert key() == key(**{"x-api-key": "own", "idempotency-key": "1", "x-id": "2"}) == provider.key
    assert len({provider.key, key(**{"x-api-key": "a"}), key(**{"x-api-key": "b"})}) == 3


async def test_a_users_host_changes_the_request_and_reads_none_of_the_vendors_variables(
    monkeypatch,
):
    class Gateway(Host):
        name = "gateway"
        default_base_url = "https://gateway.test"
        request_id_headers = ("x-trace",)

        def path(self, provider, path, purpose):
            return f"/llm{path}"

        def body(self, provider, body, headers, purpose):
            return {**body, "team": "search"}

    for variable in ("API_KEY", "BASE_URL", "CUSTOM_HEADERS"):
        monkeypatch.setenv(f"ANTHROPIC_{variable}", "https://vendor.test")
    server = Server(httpx.Response(200, json=CLAUDE, headers={"x-trace": "7"}))
    response = await ask(Anthropic("m", host=Gateway(), transport=server))
    assert server.last.url == "https://gateway.test/llm/v1/messages"
    assert b'"team":"search"' in server.last.content
    assert "vendor.test" not in str(server.last.headers.raw)
    assert (response.provider, response.message.origin, response.request_id) == (
        "gateway",
        "gateway",
        "7",
    )


async def test_an_events_name_tells_a_keepalive_and_an_error_from_content():
    def provider(text):
        end = 'data: {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}\n\n'
        return OpenAI("m", transport=Server(httpx.Response(200, text=text + end)))

    assert (await ask(provider("event: ping\ndata: alive\n\n"), on_event=ignore)).text == "a"
    with pytest.raises(UnavailableError, match="upstream left"):
        await ask(provider("event: error\ndata: upstream left\n\n"), on_event=ignore)


def test_a_named_third_party_provider_still_gets_its_stored_turns_whole():
    class Acme(Provider):
        codec = type("AcmeCodec", (type(Gemini.codec),), {"wire_format": "acme"})()

    turn = AssistantMessage(content="Hi", origin="mine", extras={"state": 1})
    request = Request(Acme("m", name="mine"), [UserMessage(content="Go"), turn])
    assert history(request)[1] == turn
