import pickle

import pytest

from stackllm import (
    Anthropic,
    AssistantMessage,
    AuthenticationError,
    Client,
    InvalidRequestError,
    OpenAI,
    Provider,
    Request,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from stackllm.formats._quirks import Quirks
from stackllm.middleware import ToolLoop, default_layers
from stackllm.providers.hosts import _profile
from stackllm.providers.hosts._profile import Profile, find_profile, profile_names
from stackllm.testing import Simulator, call, think
from tests.providers import wires as w

ASK = UserMessage(content="Hi")
SAID = AssistantMessage(content="Hello.")
CALLS = AssistantMessage(tool_calls=[ToolCall(id="abcdefghi", name="clean")])
RESULT = ToolMessage(tool_call_id="abcdefghi", content="Done.")
RULE = SystemMessage(content="Be brief.")
SIGNED = [{"type": "reasoning.encrypted", "data": "c2ln", "index": 0}]


@pytest.fixture(autouse=True)
def _own_registry():
    yield
    _profile.registered.clear()


def at(name):
    """The options of a provider that knows the service only by its address."""
    return {"base_url": find_profile(name).default_base_url}


async def roles(history, **options):
    return [turn["role"] for turn in (await w.sent(OpenAI, history, options=options))["messages"]]


@pytest.mark.parametrize("name", profile_names())
async def test_each_service_takes_a_streamed_tool_loop_with_a_schema_and_a_follow_up(
    name, monkeypatch
):
    def clean() -> str:
        return "Done."

    monkeypatch.setenv(f"{name.upper()}_API_KEY", "its-own")
    monkeypatch.setenv("OPENAI_API_KEY", "not-this")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9")
    simulator = Simulator(think("Hm.") + call("clean"), '{"city": "Oslo"}', "Yes.")
    provider = OpenAI("m", host=find_profile(name), transport=simulator, config={"seed": 1})
    client = Client(provider, layers=default_layers().add(ToolLoop([clean])))
    response = await client.complete([RULE, ASK], response_schema=w.CITY, on_event=lambda _: None)
    assert response.parsed == {"city": "Oslo"}
    assert (await client.complete([ASK, *response.earlier_messages, RULE, ASK])).text == "Yes."
    assert (provider.name, provider.base_url) == (name, find_profile(name).default_base_url)

    server = w.Server(w.completion("Hi"))
    await Client(provider.replace(transport=server)).complete("Hi")
    assert server.requests[0].headers["authorization"] == "Bearer its-own"


async def test_a_missing_key_names_the_services_own_variable(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-this")
    monkeypatch.delenv("GROQ_API_KEY", raising=False)
    with pytest.raises(AuthenticationError, match="GROQ_API_KEY"):
        await Client(OpenAI("m", host=find_profile("groq"))).complete("Hi")


def test_a_recognised_address_lends_its_prices_but_not_its_name():
    provider = OpenAI("m", api_key=w.KEY, **at("xai"))
    assert (provider.name, provider.origin, provider.price_list) == ("openai", "openai", "x-ai")
    assert OpenAI("m", host=find_profile("xai")).vendor == "x_ai"


@pytest.mark.parametrize(
    ("history", "repaired"),
    [
        ([RULE, RULE, ASK], ["system", "user"]),
        ([ASK, SAID, RULE, ASK], ["system", "user", "assistant", "user"]),
        ([ASK, RULE, ASK], ["system", "user"]),
        ([ASK, SAID, CALLS, RESULT], ["user", "assistant", "tool"]),
    ],
)
async def test_roles_are_reordered_for_an_unknown_host_but_not_for_one_that_takes_them(
    history, repaired
):
    assert await roles(history) == repaired
    for options in ({"base_url": None}, at("groq")):
        assert await roles(history, **options) == [message.role for message in history]


async def test_joined_turns_keep_all_their_content():
    history = [RULE, ASK, UserMessage(content=["One", "Two"]), SAID, CALLS, RESULT, RULE, ASK]
    system, user, assistant, *_ = (await w.sent(OpenAI, history))["messages"]
    assert system["content"] == "Be brief.\n\nBe brief."
    assert [part["text"] for part in user["content"]] == ["Hi", "One", "Two"]
    assert (assistant["content"], len(assistant["tool_calls"])) == ("Hello.", 1)


@pytest.mark.parametrize("options", [at("mistral"), {"model": "Devstral-Small"}])
async def test_mistral_gets_a_turn_between_a_result_and_the_user(options):
    assert (await roles([ASK, CALLS, RESULT, ASK], **options))[2:] == ["tool", "assistant", "user"]


async def test_a_template_that_starts_with_the_user_gets_a_user_turn_first():
    assert (await roles([RULE, SAID, ASK], model="gemma-3-4b"))[:2] == ["system", "user"]
    assert (await roles([RULE, SAID, ASK], model="qwen3"))[:2] == ["system", "assistant"]


async def test_mistral_gets_its_own_field_names():
    server = w.Server(w.sse(w.chunk("stop", content="Hi")))
    await w.client_for(OpenAI, server, **at("mistral")).complete(
        "Hi", seed=7, on_event=lambda _: None
    )
    assert list(server.body) == ["model", "messages", "max_tokens", "random_seed", "stream"]


@pytest.mark.parametrize(
    ("host", "model", "field"),
    [
        ("eu.api.openai.com", "gpt-4o", "max_completion_tokens"),
        ("a.services.ai.azure.com", "prod", "max_completion_tokens"),
        ("a.cognitiveservices.azure.com", "gpt-5", "max_completion_tokens"),
        ("a.services.ai.azure.com", "Mistral-Large-3", "max_tokens"),
        ("notapi.openai.com", "gpt-5", "max_tokens"),
    ],
)
async def test_the_name_of_max_tokens(host, model, field):
    assert field in await w.sent(OpenAI, options={"base_url": f"https://{host}/v1", "model": model})


async def test_tool_settings_without_tools_are_left_out_where_they_are_refused():
    settings = {"tool_choice": "none", "config": {"parallel_tool_calls": False}}
    names = {"tool_choice", "parallel_tool_calls"}
    assert not names & (await w.sent(OpenAI, **settings)).keys()
    assert names <= (await w.sent(OpenAI, options=at("groq"), **settings)).keys()


@pytest.mark.parametrize(
    ("name", "model", "options", "tools", "native"),
    [
        ("deepseek", "deepseek-v4-pro", {}, [], False),
        ("groq", "openai/gpt-oss-120b", {}, [], True),
        ("groq", "openai/gpt-oss-120b", {}, [w.CLEAN], False),
        ("groq", "llama-3.3-70b-versatile", {}, [], False),
        ("ollama", "qwen3", {}, [], True),
        ("ollama", "gpt-oss:120b-cloud", {}, [], False),
        ("ollama", "qwen3", {"base_url": "https://ollama.com/v1"}, [], False),
        ("deepseek", "m", {"capabilities": {"native_structured_output": True}}, [], True),
    ],
)
def test_native_output_is_chosen_only_where_it_works(name, model, options, tools, native):
    provider = OpenAI(model, host=find_profile(name), **options)
    assert ("native" in provider.output_strategies(Request(provider, "Hi", tools))) == native


async def test_deepseek_gets_its_reasoning_back_once_there_are_tools():
    thought = SAID.replace(reasoning="Hm.", origin="openai")
    plain = await w.sent(OpenAI, [ASK, thought, ASK], options=at("deepseek"))
    assert "reasoning_content" not in plain["messages"][1]
    body = await w.sent(OpenAI, [ASK, thought, ASK, CALLS, RESULT], options=at("deepseek"))
    assert [turn["reasoning_content"] for turn in body["messages"][1::2]] == ["Hm.", ""]


@pytest.mark.parametrize(
    ("options", "details", "returned"),
    [
        (at("openrouter"), SIGNED, True),
        ({}, SIGNED, True),
        (at("openrouter"), [{"type": "reasoning.text", "text": "Hm."}], False),
        ({"base_url": None}, SIGNED, False),
    ],
)
async def test_signed_details_return_with_their_tool_turn(options, details, returned):
    turn = CALLS.replace(extras={"reasoning_details": details}, origin="openai")
    body = await w.sent(OpenAI, [ASK, turn, RESULT], options=options)
    assert body["messages"][1].get("reasoning_details") == (details if returned else None)


async def test_googles_compatible_endpoint_gets_a_placeholder_on_an_unsigned_call():
    url = "https://generativelanguage.googleapis.com/v1beta/openai"
    body = await w.sent(
        OpenAI, [ASK, CALLS, RESULT], options={"base_url": url, "model": "gemini-3"}
    )
    assert body["messages"][1]["tool_calls"][0]["extra_content"]["google"]["thought_signature"]


@pytest.mark.parametrize(
    ("content", "reasoning", "text"),
    [
        (
            "\n<think>\nIs 1 < 2?\n\nYes.\n</think>\n\nIt is. <think>",
            "Is 1 < 2?\n\nYes.",
            "It is. <think>",
        ),
        ("<think></think>Hi", "", "Hi"),
        ("<think>Cut off </th", "Cut off </th", ""),
        (" <thin", "", " <thin"),
        ("Use <think>x</think>.", "", "Use <think>x</think>."),
    ],
)
@pytest.mark.parametrize("size", [None, 1, 5])
async def test_a_profile_splits_off_think_tags_wherever_a_stream_breaks(
    content, reasoning, text, size
):
    events = []
    pieces = (
        [w.chunk(content=content[i : i + size]) for i in range(0, len(content), size)]
        if size
        else ()
    )
    server = w.Server(w.sse(*pieces, w.chunk("stop")) if size else w.completion(content))
    client = w.client_for(OpenAI, server, host=find_profile("groq"))
    response = await client.complete("Hi", on_event=events.append)
    assert (response.reasoning, response.text) == (reasoning, text)
    assert "".join(e.text for e in events if e.type == "thinking_delta") == reasoning
    assert "".join(e.text for e in events if e.type == "text_delta") == text
    assert response.raw["choices"][0]["message"]["content"] == content


async def test_an_address_alone_leaves_the_text_as_it_came():
    client = w.client_for(OpenAI, w.Server(w.completion("<think>Hm</think>Hi")), **at("groq"))
    assert (await client.complete("Hi")).text == "<think>Hm</think>Hi"


async def test_a_registered_profile_is_a_prefix_and_a_known_address():
    quirks = Quirks(by_model={"^old-": {"seed_field": "rng"}})
    Profile("acme", "http://127.0.0.1:9/v1/", "ACME_KEY", quirks=quirks).register()
    provider = pickle.loads(pickle.dumps(Provider.from_string("acme:old-1", api_key=w.KEY)))
    assert (provider.name, provider.base_url) == ("acme", "http://127.0.0.1:9/v1")
    assert provider.encode(Request(provider, "Hi", config={"seed": 1})).json()["rng"] == 1
    assert (await w.sent(OpenAI, options={"model": "old-1"}, seed=1))["rng"] == 1
    assert (await w.sent(OpenAI, options={"model": "new-1"}, seed=1))["seed"] == 1


def test_a_mistake_in_a_profile_shows_when_it_is_made():
    with pytest.raises(InvalidRequestError, match="'a:b'"):
        Profile("a:b", w.URL)
    with pytest.raises(InvalidRequestError, match="built-in prefix"):
        Profile("openai", w.URL).register()
    with pytest.raises(TypeError, match="jsonschema"):
        Quirks(by_model={"m": {"jsonschema": False}})


async def test_the_vendors_header_variables_reach_the_vendor_and_no_profile(monkeypatch):
    key = w.provider_for(OpenAI).key
    monkeypatch.setenv("OPENAI_BASE_URL", w.URL)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", w.URL)
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "proj-1")
    for vendor in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(
            f"{vendor}_CUSTOM_HEADERS", f"X-Team: {vendor}: a\r\nno colon\nX-Own: no"
        )

    async def headers(vendor, **options):
        server = w.Server(w.says(vendor, "ok"))
        await w.client_for(vendor, server, headers={"x-own": "yes"}, **options).complete("Hi")
        names = ("openai-organization", "openai-project", "x-team", "x-own")
        return [server.requests[0].headers.get(name) for name in names]

    assert await headers(OpenAI) == ["org-1", "proj-1", "OPENAI: a", "yes"]
    assert await headers(Anthropic) == [None, None, "ANTHROPIC: a", "yes"]
    assert await headers(OpenAI, host=find_profile("groq")) == [None, None, None, "yes"]
    assert await headers(OpenAI, base_url="https://other.invalid") == [None, None, None, "yes"]
    assert w.provider_for(OpenAI).key != key


async def test_a_speakers_name_survives_on_every_host():
    history = [ASK.replace(name="Ann Lee"), ASK.replace(name="Bo")]

    async def sent(**options):
        turns = (await w.sent(OpenAI, history, options=options))["messages"]
        return [(turn.get("name"), turn["content"]) for turn in turns]

    assert await sent(base_url=None) == [("Ann_Lee", "Hi"), ("Bo", "Hi")]
    assert await sent(**at("mistral")) == [(None, "Ann Lee: Hi"), (None, "Bo: Hi")]
    assert await sent() == [(None, "Ann_Lee: Hi\n\nBo: Hi")]
