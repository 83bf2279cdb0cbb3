import json

import httpx
import pytest

from stackllm import Client, Embedder, OpenAIEmbeddings, Vertex
from stackllm.gateway import Gateway
from stackllm.middleware import Budget, Cache, default_layers
from stackllm.testing import Simulator, capture_spans, forever
from tests.gateway.callers import (
    KEYS,
    OUR_KEY,
    Spy,
    client,
    each_format,
    gateway,
    message,
    path_and_body,
    post,
    provider,
    send,
)

GEMINI_FILES = "https://generativelanguage.googleapis.com/v1beta/files"


@pytest.fixture
def service():
    return Spy(Simulator(forever("Hello."), strict=False))


@pytest.mark.parametrize(
    "given",
    [
        {"headers": {"authorization": "Bearer key-a"}},
        {"headers": {"x-api-key": "key-a"}},
        {"headers": {"x-api-key": "key-a", "authorization": "Bearer a-placeholder"}},
        {"headers": {"x-goog-api-key": "key-a"}},
        {"headers": {"api-key": "key-a"}},
        {"params": {"key": "key-a"}},
    ],
)
async def test_a_key_is_found_wherever_an_sdk_puts_it_and_gives_the_context(service, given):
    contexts = []

    async def note(request, call_next):
        contexts.append(request.context)
        return await call_next(request)

    path, body = path_and_body("openai")
    reply = await send(
        gateway("openai", service, note, keys=KEYS), "POST", path, json=body, **given
    )
    assert (reply.status_code, contexts) == (200, [{"tenant": "a"}])
    assert "key-a" not in f"{service.requests[0].headers.raw} {service.requests[0].url}"


@each_format
@pytest.mark.parametrize("key", [None, "wrong"])
async def test_a_call_needs_a_key(service, format, key):
    reply = await post(gateway(format, service, keys=KEYS), format, key=key)
    assert (reply.status_code, service.requests) == (401, [])
    assert "API key" in message(reply)


async def test_only_health_is_open_to_all(service):
    through = gateway("openai", service, keys={})
    assert (await send(through, "GET", "/health")).status_code == 200
    assert (await send(through, "GET", "/v1/models")).status_code == 401
    assert (await send(through, "POST", "/v1/embeddings", json={})).status_code == 401
    assert (await send(through, "POST", "/v1/messages/count_tokens", json={})).status_code == 401


async def test_keys_may_be_a_function(service):
    async def look_up(key):
        return {"good": {}, "odd": True}.get(key)

    through = gateway("openai", service, keys=look_up)
    statuses = [(await post(through, "openai", key=k)).status_code for k in ("good", "bad", "odd")]
    assert statuses == [200, 401, 500]


@pytest.mark.parametrize("keys", [{"": {}}, {None: {}}, {"key": "a"}, ["key"]])
def test_keys_that_would_guard_nothing_are_refused(service, keys):
    with pytest.raises((TypeError, ValueError), match="keys"):
        gateway("openai", service, keys=keys)


async def test_a_tenant_scopes_the_cache(service):
    keys = KEYS | {"nameless": {}, "nameless-too": {}}
    through, sent = gateway("openai", service, Cache(), keys=keys), []
    for key in ("key-a", "key-a2", "key-b", "nameless", "nameless", "nameless-too"):
        await post(through, "openai", key=key)
        sent.append(len(service.requests))
    assert sent == [1, 1, 2, 3, 3, 4]


async def test_a_tenant_scopes_the_caches_of_embedders_and_of_a_layers_own_client(service):
    judged, embedded = Simulator(forever("Fine.")), Simulator()
    judge = client("openai", judged, Cache())

    async def moderate(request, call_next):
        await judge.complete("Is this fine?")
        return await call_next(request)

    vectors = OpenAIEmbeddings("text-embedding-3-small", transport=embedded)
    embedder = Embedder(vectors, default_layers().add(Cache()))
    through = Gateway({"m": client("openai", service, moderate), "e": embedder}, keys=KEYS)
    for key in KEYS:
        await post(through, "openai", key=key)
        body = {"model": "e", "input": "x"}
        await send(through, "POST", "/v1/embeddings", json=body, headers={"x-api-key": key})
    assert len(judged.requests) == len(embedded.requests) == 2


def _content(*blocks):
    return [{"role": "user", "content": list(blocks)}]


REFERENCES = [
    ("responses", {"previous_response_id": "theirs"}),
    ("responses", {"conversation": "theirs"}),
    ("responses", {"conversation": {"id": "theirs"}}),
    ("responses", {"input": [{"type": "item_reference", "id": "theirs"}]}),
    ("responses", {"input": [{"type": "reasoning", "id": "theirs", "summary": []}]}),
    ("responses", {"input": _content({"type": "input_file", "file_id": "theirs"})}),
    ("responses", {"tools": [{"type": "code_interpreter", "container": "theirs"}]}),
    ("responses", {"tools": [{"type": "file_search", "vector_store_ids": ["theirs"]}]}),
    ("openai", {"messages": _content({"type": "file", "file": {"file_id": "theirs"}})}),
    ("anthropic", {"container": "theirs"}),
    (
        "anthropic",
        {"messages": _content({"type": "image", "source": {"type": "file", "file_id": "theirs"}})},
    ),
    ("gemini", {"cachedContent": "cachedContents/theirs"}),
    ("gemini", {"cached_content": "cachedContents/theirs"}),
    (
        "gemini",
        {"contents": [{"parts": [{"fileData": {"fileUri": f"{GEMINI_FILES}/theirs"}}]}]},
    ),
]


@pytest.mark.parametrize(("format", "fields"), REFERENCES)
async def test_state_at_the_vendor_is_out_of_a_tenants_reach(service, format, fields):
    reply = await post(gateway(format, service, keys=KEYS), format, key="key-a", **fields)
    assert (reply.status_code, service.requests) == (400, [])
    assert "theirs" in message(reply)
    await post(
        gateway(format, service, keys=KEYS, shared_state=True), format, key="key-a", **fields
    )
    await post(gateway(format, service), format, **fields)
    assert len(service.requests) == 2


@pytest.mark.parametrize(
    ("served", "part"),
    [
        ("openai", {"type": "input_file", "file_id": "theirs"}),
        ("gemini", {"type": "input_image", "image_url": "gs://bucket/theirs.png"}),
        ("responses", {"type": "input_image", "image_url": "gs://bucket/theirs.png"}),
        ("gemini", {"type": "input_file", "file_url": f"{GEMINI_FILES}/theirs"}),
    ],
)
async def test_another_format_is_no_way_to_our_accounts_files(service, served, part):
    through = gateway(served, service, keys=KEYS)
    reply = await post(through, "responses", key="key-a", input=_content(part))
    assert (reply.status_code, service.requests) == (400, [])
    assert "no reply to you introduced" in message(reply)


async def test_a_public_link_is_not_state(service):
    image = {"type": "input_image", "image_url": "https://example.test/a.png"}
    through = gateway("openai", service, keys=KEYS)
    assert (await post(through, "responses", key="key-a", input=_content(image))).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tenant_may_refer_to_what_its_own_replies_introduced(service, stream):
    through = gateway("responses", service, keys=KEYS)
    first = await post(through, "responses", key="key-a", stream=stream)
    id = "resp_" + first.text.split('"resp_')[1].split('"')[0]
    for key, status in [("key-b", 400), ("key-a2", 200)]:
        reply = await post(through, "responses", key=key, previous_response_id=id)
        assert reply.status_code == status


async def test_a_reference_that_a_layer_removes_is_no_fault(service):
    async def forget(request, call_next):
        return await call_next(request.replace(config=request.config.replace(extras={})))

    through = gateway("responses", service, forget, keys=KEYS)
    reply = await post(through, "responses", key="key-a", previous_response_id="theirs")
    assert reply.status_code == 200
    assert "previous_response_id" not in service.body


@pytest.mark.parametrize("options", [{"keys": KEYS, "shared_state": True}, {}])
async def test_background_is_refused_under_keys_or_a_budget(service, options):
    layers = [] if options else [Budget(tokens=10**6)]
    through = gateway("responses", service, *layers, **options)
    reply = await post(through, "responses", key="key-a", background=True)
    assert (reply.status_code, service.requests) == (400, [])
    assert "background" in message(reply)


@pytest.mark.parametrize("served", ["anthropic", "openai"])
async def test_only_version_and_beta_headers_go_on(service, served):
    passed = {"anthropic-version": "2031-01-01", "anthropic-beta": "new"}
    others = {"x-api-key": "t", "cookie": "t", "openai-organization": "t", "x-forwarded-for": "t"}
    await post(gateway(served, service), "anthropic", headers=passed | others)
    sent = service.requests[0].headers
    assert "t" not in sent.values()
    assert OUR_KEY in str(sent.raw)
    assert {n: sent[n] for n in passed if n in sent} == (passed if served == "anthropic" else {})


async def test_traceparent_joins_the_trace(service):
    trace_id, parent = "1" * 32, "2" * 16
    with capture_spans() as spans:
        headers = {"traceparent": f"00-{trace_id}-{parent}-01"}
        await post(gateway("openai", service), "openai", headers=headers)
    assert {f"{span.context.trace_id:032x}" for span in spans} == {trace_id}
    assert f"{spans[-1].parent.span_id:016x}" == parent


async def test_a_repeated_key_goes_out_once_as_the_layers_saw_it(service):
    data = b'{"model":"dear","max_tokens":90000,"messages":[{"role":"user","content":"Hi"}],'
    data += b'"max_tokens":5,"model":"cheap"}'
    through = Gateway({"cheap": client("anthropic", service, model="*")})
    await send(through, "POST", "/v1/messages", content=data)
    assert b"dear" not in service.requests[0].content
    assert b"90000" not in service.requests[0].content


LAVISH = [
    ("openai", {"n": 50, "max_tokens": 500}),
    ("openai", {"n": "50", "max_tokens": 500}),
    ("openai", {"N": 50, "max_tokens": 500}),
    ("openai", {"best_of": 50, "max_tokens": 500}),
    ("openai", {"max_tokens": 5, "max_completion_tokens": 90_000}),
    ("openai", {"max_tokens": 90_000, "max_completion_tokens": 5}),
    ("openai", {"max_tokens": 5, "max_completion_tokens": "90000"}),
    ("openai", {"max_tokens": 5, "max_completion_tokens": 90_000.0}),
    ("openai", {"max_tokens": 5, "Max_Tokens": 90_000}),
    ("openai", {"max_tokens": 5, "n_predict": 90_000}),
    ("openai", {"max_tokens": 5, "max_new_tokens": 90_000}),
    ("openai", {"max_tokens": 5, "models": ["dear"]}),
    ("responses", {"max_output_tokens": 90_000}),
    (
        "responses",
        {"max_output_tokens": 50, "tools": [{"type": "image_generation", "model": "dear"}]},
    ),
    (
        "anthropic",
        {
            "max_tokens": 5,
            "tools": [{"type": "advisor_20260301", "name": "advisor", "model": "dear"}],
        },
    ),
    ("anthropic", {"max_tokens": 5, "fallbacks": [{"model": "dear"}]}),
    ("gemini", {"generationConfig": {"maxOutputTokens": 500, "candidateCount": 8}}),
    ("gemini", {"generationConfig": {"maxOutputTokens": 500, "candidate_count": 8}}),
    ("gemini", {"generationConfig": {"maxOutputTokens": 5, "max_output_tokens": 90_000}}),
    (
        "gemini",
        {
            "generationConfig": {"maxOutputTokens": 5},
            "generation_config": {"maxOutputTokens": 90_000},
        },
    ),
]


@pytest.mark.parametrize(("format", "fields"), LAVISH)
async def test_nothing_gets_past_a_budget(service, format, fields):
    reply = await post(gateway(format, service, Budget(tokens=2000), model="*"), format, **fields)
    assert reply.status_code in (400, 402)
    assert not service.requests


COMPATIBLE = {"base_url": "http://127.0.0.1:9/v1"}


@pytest.mark.parametrize(
    ("format", "options", "given", "obeyed"),
    [
        ("openai", COMPATIBLE, "max_completion_tokens", "max_tokens"),
        ("openai", COMPATIBLE, "max_tokens", "max_tokens"),
        ("openai", COMPATIBLE, "max_output_tokens", "max_tokens"),
        ("openai", {}, "max_completion_tokens", "max_completion_tokens"),
        ("openai", {}, "max_tokens", "max_completion_tokens"),
        ("responses", {}, "max_tokens", "max_output_tokens"),
    ],
)
async def test_the_limit_that_a_budget_judged_goes_under_the_services_name(
    service, format, options, given, obeyed
):
    await post(gateway(format, service, Budget(tokens=2000), **options), format, **{given: 50})
    assert service.body[obeyed] == 50
    assert not {"max_tokens", "max_completion_tokens"} <= service.body.keys()


async def test_a_limit_is_renamed_only_if_a_layer_relies_on_it(service):
    async def brief(request, call_next):
        return await call_next(request.replace(config=request.config.replace(max_tokens=5)))

    await post(gateway("openai", service, **COMPATIBLE), "openai", max_completion_tokens=50)
    assert (service.body.get("max_tokens"), service.body["max_completion_tokens"]) == (None, 50)
    await post(gateway("openai", service, brief, **COMPATIBLE), "openai", max_completion_tokens=50)
    assert (service.body["max_tokens"], service.body.get("max_completion_tokens")) == (5, None)


async def test_several_replies_pass_only_where_no_layer_would_miss_them(service):
    async def own(request, call_next):
        return await call_next(request)

    assert (await post(gateway("openai", service), "openai", n=2)).status_code == 200
    assert (await post(gateway("openai", service, own), "openai", n=2)).status_code == 400


@pytest.mark.parametrize(("other", "status"), [("cheap-2", 200), ("dear", 400), ("fixed", 400)])
async def test_a_second_model_must_be_one_that_the_table_would_reach(service, other, status):
    table = {"cheap-*": client("openai", service, model="*"), "fixed": client("openai", service)}
    reply = await post(Gateway(table), "openai", model="cheap-1", models=[other])
    assert reply.status_code == status


@pytest.mark.parametrize(
    "name", ["a/../../files", "a?alt=x#y", "..", "a b", "projects/p/endpoints/1"]
)
@pytest.mark.parametrize("host", [None, Vertex(project="p", location="global")])
async def test_a_models_name_stays_one_segment_of_the_url(name, host):
    urls = []

    def refuse(request):
        urls.append(request.url.raw_path.decode())
        return httpx.Response(404, json={})

    own = Client(provider("gemini", httpx.MockTransport(refuse), "*", host=host))
    reply = await post(Gateway(own), "openai", model=name)
    assert len(urls) == ("/" not in name), reply.text
    for url in urls:
        assert not set("/?# ") & set(url.split("/models/", 1)[1])


async def test_a_large_body_is_refused_before_it_is_all_read(service):
    read = 0

    async def endless():
        nonlocal read
        while True:
            read += 1
            yield b" " * 2**20

    through = gateway("openai", service)
    reply = await send(through, "POST", "/v1/chat/completions", content=endless())
    assert (reply.status_code, read) == (413, 65)
    headers = {"content-length": str(2**26 + 1)}
    reply = await send(through, "POST", "/v1/chat/completions", content=endless(), headers=headers)
    assert (reply.status_code, read) == (413, 65)
    assert "64 MiB" in message(reply)


@each_format
@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"[" * 1_000_000, "nested"),
        (b"", "JSON"),
        (b'{"model": "m", ', "JSON"),
        (b'{"model": "\xff"}', "JSON"),
        (b'{"temperature": NaN}', "JSON"),
        (b"[]", "object"),
    ],
    ids=["deep", "empty", "cut", "not UTF-8", "NaN", "array"],
)
async def test_a_bad_body_is_a_400_that_names_the_cause(service, format, data, said):
    reply = await send(gateway(format, service), "POST", path_and_body(format)[0], content=data)
    assert reply.status_code == 400
    assert said in message(reply)


@pytest.mark.parametrize("served", ["openai", "gemini"])
async def test_the_deepest_body_that_parses_is_not_a_500(service, served):
    schema = json.loads('{"type":"array","items":' * 190 + "{}" + "}" * 190)
    parameters = {"type": "object", "properties": {"a": schema}}
    tools = [{"type": "function", "function": {"name": "deep", "parameters": parameters}}]
    assert (await post(gateway(served, service), "openai", tools=tools)).status_code in (200, 400)


async def test_a_compressed_body_is_refused_by_name(service):
    reply = await post(gateway("openai", service), "openai", headers={"content-encoding": "zstd"})
    assert reply.status_code == 415
    assert "zstd" in message(reply)
