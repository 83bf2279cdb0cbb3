import pickle
import traceback

import httpx
import pytest

import stackllm as s
from stackllm import Anthropic, Gemini, OpenAI, Request
from tests.providers import wires as w

KEY_VARIABLES = {Anthropic: "ANTHROPIC_API_KEY", OpenAI: "OPENAI_API_KEY", Gemini: "GOOGLE_API_KEY"}


class Gateway(OpenAI):
    def __init__(self, model, *, region, **options):
        super().__init__(model, base_url=f"{w.URL}/{region}", **options)


async def request_of(vendor, **options):
    server = w.Server(w.says(vendor, "ok"))
    await w.client_for(vendor, server, **options).complete("Hi")
    return server.requests[0]


async def sink(event):
    pass


@pytest.mark.parametrize(
    ("vendor", "variables", "header", "value"),
    [
        (Anthropic, {"ANTHROPIC_API_KEY": "a", "ANTHROPIC_AUTH_TOKEN": "b"}, "x-api-key", "a"),
        (
            Anthropic,
            {"ANTHROPIC_API_KEY": "", "ANTHROPIC_AUTH_TOKEN": "b"},
            "authorization",
            "Bearer b",
        ),
        (OpenAI, {"OPENAI_API_KEY": "a\n"}, "authorization", "Bearer a"),
        (Gemini, {"GOOGLE_API_KEY": "a", "GEMINI_API_KEY": "b"}, "x-goog-api-key", "a"),
        (Gemini, {"GEMINI_API_KEY": "b"}, "x-goog-api-key", "b"),
    ],
)
async def test_keys_come_from_the_usual_variables(monkeypatch, vendor, variables, header, value):
    for name, key in variables.items():
        monkeypatch.setenv(name, key)
    request = await request_of(vendor, api_key=None, base_url=None)
    assert {k: v for k, v in request.headers.items() if s.is_secret_header(k)} == {header: value}
    assert not request.url.query
    assert header not in (await request_of(vendor, api_key="")).headers


@pytest.mark.parametrize(
    ("vendor", "variable", "path"),
    [
        (Anthropic, "ANTHROPIC_BASE_URL", "/v1/messages"),
        (OpenAI, "OPENAI_BASE_URL", "/chat/completions"),
        (Gemini, "GOOGLE_GEMINI_BASE_URL", "/v1beta/models/m:generateContent"),
    ],
)
async def test_a_base_url_from_its_variable_needs_no_key(monkeypatch, vendor, variable, path):
    monkeypatch.setenv(variable, w.URL)
    assert (await request_of(vendor, base_url=None, api_key=None)).url == w.URL + path


@w.each_vendor
async def test_the_vendors_host_is_not_called_without_a_key(vendor):
    with pytest.raises(s.AuthenticationError, match=KEY_VARIABLES[vendor]):
        await s.Client(vendor("m")).complete("Hi", max_tokens=1)


@pytest.mark.parametrize("key", [f"{w.KEY}\n", f" {w.KEY}\r\n", f"\ufeff{w.KEY}"])
async def test_a_key_as_read_from_a_file_works(key):
    assert (await request_of(Anthropic, api_key=key)).headers["x-api-key"] == w.KEY


@pytest.mark.parametrize(
    ("vendor", "given", "sent"),
    [
        (Anthropic, "/", "/v1/messages"),
        (Anthropic, "/v1/", "/v1/messages"),
        (Anthropic, "/v1/v1", "/v1/messages"),
        (Anthropic, "/proxy/v1/messages\n", "/proxy/v1/messages"),
        (OpenAI, "/v1/", "/v1/chat/completions"),
        (OpenAI, "/v1/v1", "/v1/chat/completions"),
        (OpenAI, "/v1/v1team/ai", "/v1/v1team/ai/chat/completions"),
        (OpenAI, "/v1/chat/completions?api-version=1", "/v1/chat/completions?api-version=1"),
        (Gemini, "/v1beta/", "/v1beta/models/m:generateContent"),
    ],
)
async def test_base_urls_as_people_paste_them(vendor, given, sent):
    assert (await request_of(vendor, base_url=w.URL + given)).url == w.URL + sent


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"api_key": f"{w.KEY}\nx-evil: 1"}, "api_key has a space, a line break"),
        ({"api_key": f"{w.KEY}\u200b"}, "non-ASCII"),
        ({"api_key": w.KEY.encode()}, "api_key must be a string"),
        ({"base_url": "localhost:8080"}, "base_url must be"),
        ({"base_url": f"http://localhost:port/?key={w.KEY}"}, "base_url must be"),
        ({"base_url": "http://localhost/\ud800"}, "base_url must be"),
        ({"base_url": f"http://me:{w.KEY}@localhost"}, "user name or password"),
        ({"headers": {"x-api-key": f"{w.KEY}\nx"}}, "on one line"),
        ({"model": ""}, "model must be"),
        ({"model": "m\r\nx"}, "model must be"),
        ({"name": 5}, "name must be"),
        ({"version": "1\nx"}, "on one line"),
        *[({"timeout": bad}, "timeout must be") for bad in (0, "60", float("nan"), float("inf"))],
    ],
)
def test_a_bad_setting_is_named_and_no_key_is_quoted(options, words):
    with pytest.raises(s.InvalidRequestError, match=words) as caught:
        w.provider_for(Anthropic, **options)
    assert w.KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "connect", "read"),
    [({}, 10, 600), ({"timeout": 3}, 3, 3), ({"timeout": httpx.Timeout(7, connect=1)}, 1, 7)],
)
async def test_timeouts(options, connect, read):
    timeout = (await request_of(Anthropic, **options)).extensions["timeout"]
    assert (timeout["connect"], timeout["read"]) == (connect, read)


@pytest.mark.parametrize("vendor", [Anthropic, Gemini])
@pytest.mark.parametrize(
    ("model", "segment"), [("../a?b#é", "..%2Fa%3Fb%23%C3%A9"), ("..", "%2E%2E")]
)
async def test_a_model_name_stays_one_segment_of_the_path(vendor, model, segment):
    server = w.Server({"id": model})
    await w.provider_for(vendor, server, model).ready()
    assert server.requests[0].url.raw_path.decode().endswith(f"/models/{segment}")


def refusing():
    raise httpx.ConnectError(f"No: {w.KEY}", request=httpx.Request("GET", f"{w.URL}?key={w.KEY}"))


@w.each_vendor
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "reply",
    [
        w.status(401, {"error": {"message": f"Wrong key {w.KEY}"}}, {"x-request-id": w.KEY}),
        w.status(200, {"error": {"message": f"Wrong key {w.KEY}"}}),
        w.status(200, {"echo": w.KEY}),
        w.status(502, f"<html>{w.KEY}</html>"),
        w.status(302, "", {"location": f"{w.URL}/{w.KEY}"}),
        w.sse({"error": {"message": w.KEY}}),
        refusing,
    ],
)
async def test_a_key_that_the_server_echoes_is_in_no_error(vendor, reply, stream):
    error = await w.failure(vendor, reply, stream=stream)
    assert w.KEY not in "".join(traceback.format_exception(error))
    assert w.KEY.encode() not in pickle.dumps([error, error.__cause__, error.__context__])
    assert type(pickle.loads(pickle.dumps(error))) is type(error)


@w.each_vendor
def test_a_key_is_in_no_repr_wire_or_digest(vendor):
    secret = {"x-gateway-token": w.KEY}
    provider = w.provider_for(vendor, base_url=f"{w.URL}?key={w.KEY}", headers=secret)
    request = Request(provider, "Hi", headers={"authorization": w.KEY})
    shown = [provider, request, provider.encode(request), provider.key, provider.base_url]
    assert w.KEY not in repr([*shown, provider.fingerprint(request), s.Client(provider).explain()])


@w.each_vendor
def test_a_pickle_carries_a_given_key_and_reads_an_environment_key_anew(monkeypatch, vendor):
    monkeypatch.setenv(KEY_VARIABLES[vendor], w.KEY)
    given = vendor("m", api_key="given", name="n", config={"seed": 1}, headers={"a": "b"})
    from_environment = pickle.dumps(vendor("m"))
    assert w.KEY.encode() not in from_environment

    monkeypatch.setenv(KEY_VARIABLES[vendor], "rotated")
    copy = pickle.loads(pickle.dumps(given))
    assert (copy.key, copy.name, copy.config) == (given.key, "n", given.config)
    assert pickle.loads(from_environment).key == vendor("m", api_key="rotated").key


def test_a_copy_keeps_the_endpoint_that_the_environment_gave(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", w.URL)
    monkeypatch.setenv("OPENAI_API_KEY", w.KEY)
    provider = OpenAI("m")
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.delenv("OPENAI_API_KEY")
    assert provider.replace(timeout=1).key == provider.key
    assert provider.replace(api_key="tenant").base_url == w.URL
    assert pickle.loads(pickle.dumps(provider)).base_url == w.URL


def test_replace_changes_only_what_it_is_given():
    headers = {"x-team": "a"}
    old = Anthropic(model="claude-3-haiku", api_key="k", version="2026-10-21", headers=headers)
    headers["x-team"] = "changed later"
    new = old.replace(model="claude-opus-4-6")
    wire = new.encode(Request(new, "Hi", config={"max_tokens": 1}))
    assert (wire.json()["model"], old.model) == ("claude-opus-4-6", "claude-3-haiku")
    assert (wire.headers["anthropic-version"], wire.headers["x-team"]) == ("2026-10-21", "a")
    assert new.capabilities.native_structured_output
    assert not old.capabilities.native_structured_output


def test_a_subclass_with_its_own_arguments_can_be_replaced_and_pickled():
    provider = Gateway("m", region="eu").replace(model="n", region="us")
    assert repr(pickle.loads(pickle.dumps(provider))) == f"Gateway('n', base_url='{w.URL}/us')"


@w.each_vendor
def test_the_key_follows_endpoint_model_and_credential(vendor):
    provider = w.provider_for(vendor)
    changes = [{}, {"model": "n"}, {"api_key": "other"}, {"base_url": f"{w.URL}/other"}]
    assert len({provider.replace(**change).key for change in changes}) == 4
    assert provider.replace(timeout=1, name="x", base_url=f"{w.URL}/").key == provider.key


@w.each_vendor
def test_the_fingerprint_follows_what_is_asked_and_of_whom_but_not_streaming(vendor):
    provider = w.provider_for(vendor)

    def fingerprint(messages="Hi", by=provider, **arguments):
        return by.fingerprint(Request(by, messages, **arguments))

    assert fingerprint() == fingerprint(on_event=sink, context={"user": 1})
    different = {
        fingerprint(),
        fingerprint("Ho"),
        fingerprint(tools=[w.CLEAN]),
        fingerprint(config={"temperature": 0}),
        fingerprint(headers={"x-beta": "1"}),
        fingerprint(headers={"authorization": "tenant"}),
        fingerprint(by=provider.replace(api_key="other")),
        fingerprint(by=provider.replace(model="n")),
    }
    assert len(different) == 8


@pytest.mark.parametrize(
    ("vendor", "model", "reply", "path"),
    [
        (Anthropic, "m", {"id": "m-2026", "lifecycle": "deprecated"}, "/v1/models/m"),
        (Gemini, "m", {"name": "models/m"}, "/v1beta/models/m"),
        (OpenAI, "m", {"data": [{"id": "a"}, {"id": "m"}]}, "/models"),
        (OpenAI, "m", {"data": [{"id": "m:latest"}]}, "/models"),
        (OpenAI, "m", {"data": [{"id": "models/m"}]}, "/models"),
        (OpenAI, "m", {"data": [{"id": "a", "aliases": ["m"]}]}, "/models"),
        (OpenAI, "org/m:online", {"data": [{"id": "org/m"}]}, "/models"),
    ],
)
async def test_ready_finds_the_model(vendor, model, reply, path):
    server = w.Server(reply)
    await w.client_for(vendor, server, model=model).ready()
    assert [(request.method, request.url.path) for request in server.requests] == [("GET", path)]


async def test_ready_falls_back_to_the_list_of_a_compatible_server():
    server = w.Server(w.status(404, "Not found"), {"data": [{"id": "m"}]})
    await w.client_for(Anthropic, server).ready()
    assert server.requests[1].url.path == "/v1/models"


@pytest.mark.parametrize(
    ("vendor", "reply", "kind"),
    [
        (Anthropic, {"id": "m", "lifecycle": "retired"}, s.InvalidModelError),
        (
            Anthropic,
            w.status(401, w.anthropic_error("authentication_error")),
            s.AuthenticationError,
        ),
        (OpenAI, {"data": [{"id": "m:70b"}]}, s.InvalidModelError),
        (OpenAI, {"data": None}, s.InvalidModelError),
        (OpenAI, {"data": [{"id": "m", "status": {"value": "unloaded"}}]}, s.ModelNotLoadedError),
        (OpenAI, w.status(503, {"error": {"message": "Loading model"}}), s.ModelNotLoadedError),
        (OpenAI, {"status": "ok"}, s.InvalidResponseError),
        (Gemini, w.status(404, w.google_error(404, "NOT_FOUND", "No model")), s.InvalidModelError),
    ],
)
async def test_ready_raises_what_a_call_would(vendor, reply, kind):
    with pytest.raises(kind):
        await w.client_for(vendor, w.Server(reply)).ready()


@pytest.mark.parametrize("vendor", [Anthropic, Gemini])
@pytest.mark.parametrize("count", [None, "7", -1, True])
async def test_a_count_that_is_no_count_is_an_invalid_response(vendor, count):
    provider = w.provider_for(vendor, w.Server({"input_tokens": count, "totalTokens": count}))
    with pytest.raises(s.InvalidResponseError, match="no count"):
        await provider.count_tokens("Hi")
