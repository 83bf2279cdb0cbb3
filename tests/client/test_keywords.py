"""The keywords and model strings that programs bring from other clients."""

import pickle

import pytest

from stackllm import (
    Client,
    InvalidRequestError,
    OpenAI,
    Response,
    SyncClient,
    UnavailableError,
)
from stackllm.testing import Simulator, forever, say
from tests.calls import ask, client_for, each_mode, each_vendor, no_retries


@each_vendor
@each_mode
@pytest.mark.parametrize("system", ["Be brief.", [{"type": "text", "text": "Be brief."}]])
async def test_system_and_model_apply_to_one_call(vendor, streamed, system):
    model = Simulator(forever("Hello."))
    client = client_for(model, vendor=vendor)
    response = await ask(client, streamed, system=system, model="another", stream=False)
    await ask(client, streamed, system=None)
    assert [(c.model, c.system or None) for c in model.calls] == [
        ("another", "Be brief."),
        ("test-model", None),
    ]
    assert len(response.new_messages) == 1


async def test_timeout_is_the_providers_for_one_call():
    client = client_for(Simulator(say("Late.").delayed(60)), no_retries())
    with pytest.raises(UnavailableError):
        await client.complete("Hi", timeout=0.01)
    with pytest.raises(InvalidRequestError, match="positive number of seconds"):
        await client.complete("Hi", timeout=0)


@pytest.mark.parametrize(
    ("keyword", "fix"),
    [
        ({"stream": True}, "client.stream(...)"),
        ({"response_format": Response}, "as response_schema="),
        ({"response_format": {"type": "json_object"}}, "response_schema={'type': 'object'}"),
        ({"response_format": {"type": "json_schema"}}, "['json_schema']['schema']"),
        ({"stop": ["x"]}, "stop_sequences="),
        ({"max_completion_tokens": 5}, "use max_tokens="),
        ({"api_key": "sk-planted"}, "provider.replace(api_key=...)"),
        ({"num_retries": 2}, "Retry(max_attempts=...)"),
        ({"max_token": 5}, "did you mean max_tokens=?"),
        ({"top_k": 5}, "argument; the settings are"),
    ],
)
async def test_any_other_keyword_gets_its_own_fix(keyword, fix):
    with pytest.raises(InvalidRequestError) as caught:
        await client_for(Simulator()).complete("Hi", **keyword)
    assert fix in str(caught.value)
    assert "sk-planted" not in str(caught.value)


@pytest.mark.parametrize("kind", [Client, SyncClient])
def test_a_client_takes_a_model_string(kind):
    provider = pickle.loads(pickle.dumps(kind("openai:ft:gpt-5:acme"))).provider
    assert (type(provider), provider.model) == (OpenAI, "ft:gpt-5:acme")


async def test_a_calls_model_string_names_the_same_provider_each_time():
    async def record(request, call_next):
        providers.append(request.provider)
        return Response(message={"content": "Hello."})

    providers = []
    client = Client("anthropic:claude", layers=[record])
    for _ in range(2):
        await client.complete("Hi", provider="openai:gpt-5")
    assert providers[0] is providers[1]
    assert (type(providers[0]), providers[0].model) == (OpenAI, "gpt-5")
