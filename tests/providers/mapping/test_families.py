"""A family's rules follow it to every host. The strict simulator makes the services' refusals."""

import httpx
import pytest
from pydantic import BaseModel

import stackllm as s
from stackllm import Anthropic, Azure, Bedrock, Converse, Gemini, OpenAI, OpenAIResponses, Vertex
from stackllm.testing import Simulator
from tests.providers import wires as w

AWS = Bedrock("us-east-1")
ASK = s.UserMessage(content="Hi")
CALL = s.ToolCall(id="functions.weather:0", name="weather", arguments={"city": "Oslo"})
RESULT = s.ToolMessage(tool_call_id=CALL.id, content="Dry.")
LOOP = [ASK, s.AssistantMessage(content=["Looking.", CALL], origin="other"), RESULT, ASK]


class Answer(BaseModel):
    yes: bool


async def accepted(provider, messages="Hi", **arguments):
    simulator = Simulator('{"yes": true}')
    provider = s.Provider.from_string(provider) if isinstance(provider, str) else provider
    client = s.Client(provider.replace(api_key="k", transport=simulator))
    await client.complete(messages, max_tokens=2000, **arguments)
    return simulator.calls[0].body


@pytest.mark.parametrize(
    ("model", "at_the_top"),
    [("us.anthropic.claude-opus-4-6-v1", False), ("global.anthropic.claude-opus-5", True)],
)
async def test_bedrock_gets_the_prompt_cache_where_the_model_takes_it(model, at_the_top):
    body = await accepted(Anthropic(model, host=AWS), prompt_cache="1h")
    holder = body if at_the_top else body["messages"][-1]["content"][-1]
    assert holder["cache_control"] == {"type": "ephemeral", "ttl": "1h"}


async def test_an_hours_hint_on_the_last_block_stands_in_for_the_prompt_cache():
    body = await accepted("anthropic:claude-opus-4-6", [ASK.replace(cache="1h")], prompt_cache=True)
    assert "cache_control" not in body


@pytest.mark.parametrize(
    "provider",
    [
        Anthropic("global.anthropic.claude-fable-5-1", host=AWS),
        Converse("global.anthropic.claude-fable-5-1", host=AWS),
        Converse("us.xai.grok-4.6", host=AWS),
    ],
)
async def test_bedrock_isnt_asked_for_native_output_that_it_lacks(provider):
    assert not (await accepted(provider, response_schema=Answer)).keys() & {
        "output_config",
        "outputConfig",
    }
    forced = provider.replace(capabilities={"native_structured_output": True})
    with pytest.raises(s.InvalidRequestError, match="HTTP 400"):
        await accepted(forced, response_schema=Answer)


@pytest.mark.parametrize(
    ("model", "off"), [("claude-sonnet-5-5", "between_tools"), ("claude-haiku-5-5", "disabled")]
)
async def test_thinking_is_turned_off_in_the_models_own_way_on_any_host(model, off):
    direct = await accepted(Anthropic(model), reasoning="none")
    cloud = await accepted(Converse(f"us.anthropic.{model}", host=AWS), reasoning="none")
    assert direct["thinking"] == cloud["additionalModelRequestFields"]["thinking"] == {"type": off}


@pytest.mark.parametrize(
    ("model", "has_reasoning"),
    [
        ("openrouter:deepseek/deepseek-v4-pro", True),
        ("together:moonshotai/Kimi-K2.6", True),
        ("groq:deepseek-v4-flash", False),
        ("together:deepseek-ai/DeepSeek-R1-Distill-Llama-70B", False),
    ],
)
async def test_a_model_that_needs_its_reasoning_gets_the_field_where_the_host_takes_it(
    model, has_reasoning
):
    body = await accepted(model, LOOP, tools=[w.WEATHER])
    assert ("reasoning_content" in body["messages"][1]) is has_reasoning


async def test_claudes_and_mistrals_rules_hold_through_a_router():
    claude = await accepted("openrouter:anthropic/claude-opus-4.6", LOOP, tools=[w.WEATHER])
    assert claude["messages"][2]["tool_call_id"].isalnum()
    mistral = await accepted("fireworks:mixtral-8x22b", LOOP, tools=[w.WEATHER])
    assert [turn["role"] for turn in mistral["messages"][2:]] == ["tool", "assistant", "user"]


@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        ("us.writer.palmyra-x5-v1:0", ["text", "text toolUse", "toolResult", "text", "text"]),
        (
            "mistral.mistral-large-2402-v1:0",
            ["text", "text", "text", "toolUse", "toolResult", "text", "text"],
        ),
    ],
)
async def test_converse_keeps_text_apart_from_tool_blocks_where_it_must(model, kinds):
    turns = (await accepted(Converse(model, host=AWS), LOOP, tools=[w.WEATHER]))["messages"]
    assert [" ".join(kind for block in t["content"] for kind in block) for t in turns] == kinds


async def test_another_models_text_goes_before_its_calls():
    turn = s.AssistantMessage(content=[CALL, "Looking."], origin="gemini")
    body = await accepted("anthropic:claude-opus-4-6", [ASK, turn, RESULT], tools=[w.WEATHER])
    assert [block["type"] for block in body["messages"][1]["content"]] == ["text", "tool_use"]


@pytest.mark.parametrize(
    ("model", "root"),
    [
        ("xai.grok-4.3", "/openai/v1"),
        ("google.gemma-4-31b", "/openai/v1"),
        ("google.gemma-3-27b-it", "/v1"),
        ("openai.gpt-oss-120b", "/v1"),
    ],
)
def test_mantle_serves_each_family_under_its_own_path(model, root):
    provider = OpenAI(model, host=AWS, api_key="k")
    assert provider.encode(s.Request(provider, "Hi")).path == f"{root}/chat/completions"


def test_bedrocks_address_is_botocores_in_every_partition():
    from botocore.session import Session

    for region in ("us-gov-west-1", "cn-north-1", "eusc-de-east-1", "us-iso-east-1", "eu-west-1"):
        client = Session().create_client(
            "bedrock-runtime", region, None, True, None, None, "a", "b"
        )
        assert Converse("m", host=Bedrock(region), api_key="k").base_url == client.meta.endpoint_url


@pytest.mark.parametrize("cloud", ["com", "us", "cn"])
async def test_an_azure_token_is_for_the_resources_own_cloud(cloud):
    class Credential:
        def get_token(self, scope):
            return type("Token", (), {"token": scope, "expires_on": 2**40})

    server = w.Server(w.completion("ok"))
    host = Azure(f"https://shop.openai.azure.{cloud}", credential=Credential())
    await s.Client(OpenAI("chat", host=host, transport=server)).complete("Hi")
    audience = f"https://cognitiveservices.azure.{cloud}/.default"
    assert server.requests[0].headers["authorization"] == f"Bearer {audience}"


async def test_model_armor_goes_at_the_root():
    armor = {"promptTemplateName": "t"}
    provider = Gemini("gemini-3.8-flash", host=Vertex("shop", "eu"))
    body = await accepted(provider, config={"model_armor_config": armor})
    assert body["modelArmorConfig"] == armor


async def test_an_embeddings_title_goes_where_its_model_reads_it():
    async def sent(model, reply, **options):
        server = w.Server(reply)
        options |= {"api_key": "k", "transport": server, "config": {"title": "Cats"}}
        await s.Embedder(s.GeminiEmbeddings(model, **options)).embed("Soft.", task="document")
        return server.body

    vector = {"values": [1.0]}
    host = Vertex("shop", "eu")
    old = await sent("text-embedding-005", {"predictions": [{"embeddings": vector}]}, host=host)
    assert (old["instances"][0]["title"], old["parameters"]) == ("Cats", {})
    [new] = (await sent("gemini-embedding-2", {"embeddings": [vector]}))["requests"]
    assert new["content"]["parts"] == [{"text": "title: Cats | text: Soft."}]
    assert "title" not in new


async def test_a_result_names_the_hosted_program_that_made_its_call():
    caller = {"type": "program", "caller_id": "p"}
    server = w.Server(w.responded(w.call_item("c", "weather", "{}", caller=caller)))
    client = w.client_for(OpenAIResponses, server, layers=[])
    turn = (await client.complete([ASK])).message
    await client.complete([ASK, turn, s.ToolMessage(tool_call_id="c", content="Dry.")])
    assert server.body["input"][-1]["caller"] == caller


async def test_only_the_sdks_codes_for_a_failing_server_are_retried_on_responses():
    from typing import get_args

    from openai.types.responses import ResponseError

    retried = set()
    for code in get_args(ResponseError.model_fields["code"].annotation):
        failed = w.responded(status="failed", error={"code": code, "message": "Stopped."})
        if (await w.failure(OpenAIResponses, failed)).retryable:
            retried.add(code)
    assert retried == {"server_error", "rate_limit_exceeded", "vector_store_timeout"}


HINT = {"type": "ephemeral"}
HI = {"role": "user", "content": "Hi"}
SEARCH = w.tool_use("srv", "web_search", {}, type="server_tool_use")


@pytest.mark.parametrize(
    ("model", "fields", "refusal"),
    [
        ("claude-sonnet-5-5", {"thinking": {"type": "disabled"}}, "between_tools"),
        ("claude-opus-4-6", {"cache_control": HINT}, "cache_control: Extra inputs"),
        (
            "claude-opus-5",
            {
                "cache_control": HINT,
                "messages": [HI | {"content": [w.text("Hi", cache_control=HINT | {"ttl": "1h"})]}],
            },
            "different ttl",
        ),
        *(
            ("claude-opus-5", {"messages": [HI, {"role": "assistant", "content": [b]}, HI]}, why)
            for b, why in ((w.thinking("Hm.", "s"), "final block"), (SEARCH, "corresponding"))
        ),
    ],
)
def test_the_simulator_refuses_what_these_rules_avoid(model, fields, refusal):
    body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 9, "messages": [HI], **fields}
    with httpx.Client(transport=Simulator("Hello.")) as http:
        reply = http.post(f"https://bedrock.invalid/model/anthropic.{model}/invoke", json=body)
    assert reply.status_code == 400
    assert refusal in reply.json()["message"]
