import asyncio

import pytest

from stackllm import (
    AllProvidersFailedError,
    Anthropic,
    AuthenticationError,
    BillingError,
    Capabilities,
    Gemini,
    IncompleteStreamError,
    OpenAI,
    UnavailableError,
)
from stackllm.middleware import Cache, Fallback, Reask, ToolLoop
from stackllm.testing import Simulator, answer, call, fail, forever, say, stall, think
from tests.calls import ask, client_for, each_mode, no_retries, schema_of

DOWN = forever(fail(529, "first outage"))


def backup(*steps, vendor=OpenAI, **options):
    model = Simulator(*steps)
    return model, vendor("backup-model", transport=model, **options)


@each_mode
async def test_backups_are_tried_in_turn_each_with_its_own_retries(streamed):
    primary = Simulator(DOWN)
    second, openai = backup(forever(fail(429)))
    _, gemini = backup("From the third.", vendor=Gemini)
    response = await ask(client_for(primary, Fallback(openai, gemini)), streamed)
    assert (response.text, response.provider) == ("From the third.", "gemini")
    assert (len(primary.requests), len(second.requests)) == (3, 3)


@each_mode
async def test_openai_finishes_anthropics_tool_conversation_on_a_clean_wire(streamed):
    runs = []

    def weather(city: str) -> str:
        runs.append(city)
        return "18"

    primary = Simulator(think("Private thought.") + call("weather", city="Paris"), DOWN)
    second, openai = backup("It is 18.")
    client = client_for(primary, ToolLoop([weather]), Fallback(openai), config={"top_k": 5})
    response = await ask(
        client, streamed, config={"thinking": {"type": "adaptive"}}, headers={"anthropic-beta": "b"}
    )
    assert (response.text, runs) == ("It is 18.", ["Paris"])
    thinking = response.new_messages[0].blocks[0]
    (sent,) = second.requests
    for private in (thinking.text, thinking.signature, "thinking", "top_k"):
        assert private.encode() not in sent.content
    assert not [name for name in sent.headers if name.startswith("anthropic")]
    assert second.calls[0].tool_results[0].content == "18"


async def test_each_provider_gets_its_own_output_strategy():
    _, openai = backup(answer({"a": 1}))
    old = Capabilities(native_structured_output=False)
    primary = Simulator(DOWN)
    client = client_for(primary, Fallback(openai), capabilities=old)
    response = await client.complete("Hi", response_schema=schema_of(a="integer"))
    assert (primary.calls[0].output_strategy, response.output_strategy) == ("tool", "native")


async def test_a_final_error_doesnt_move_on_unless_the_predicate_says_so():
    _, openai = backup("From the backup.")
    with pytest.raises(BillingError):
        await client_for(Simulator(fail(BillingError)), Fallback(openai)).complete("Hi")
    eager = Fallback(openai, when=lambda error: isinstance(error, BillingError))
    response = await client_for(Simulator(fail(BillingError)), eager).complete("Hi")
    assert response.text == "From the backup."


async def test_it_doesnt_move_on_after_output():
    second, openai = backup()
    with pytest.raises(IncompleteStreamError):
        await ask(client_for(Simulator(say("One two.").cut()), Fallback(openai)), streamed=True)
    assert not second.requests


async def test_when_all_fail_the_error_shows_every_cause():
    _, openai = backup(forever(fail(500, "second outage")))
    with pytest.raises(AllProvidersFailedError, match=r"(?s)first outage.*second outage") as caught:
        await client_for(Simulator(DOWN), Fallback(openai)).complete("Hi")
    assert [(type(e), e.status) for e in caught.value.errors] == [
        (UnavailableError, 529),
        (UnavailableError, 500),
    ]


async def test_a_backups_final_error_doesnt_hide_the_outage():
    _, openai = backup(fail(401, "stale key"))
    with pytest.raises(AuthenticationError, match=r"(?s)stale key.*first outage"):
        await client_for(Simulator(DOWN), Fallback(openai)).complete("Hi")


@each_mode
async def test_a_hung_primary_costs_only_the_timeout(streamed):
    _, openai = backup("From the backup.")
    client = client_for(Simulator(stall()), Fallback(openai, timeout=0.5))
    assert (await ask(client, streamed)).text == "From the backup."


async def test_the_timeout_stops_at_the_first_event():
    slow = Simulator(say("One two three.").delayed(between=0.4))
    client = client_for(slow, Fallback(backup()[1], timeout=0.7))
    assert (await ask(client, streamed=True)).text == "One two three."


async def test_a_provider_that_just_failed_isnt_its_own_backup():
    model, claude = backup(DOWN, vendor=Anthropic)
    client = client_for(Simulator(), Fallback(claude), no_retries())
    with pytest.raises(AllProvidersFailedError):
        await client.complete("Hi", provider=claude)
    assert len(model.requests) == 1


async def test_retry_reask_and_fallback_together_stay_within_what_explain_says():
    worst = (fail(500), fail(500), "not JSON", fail(500), fail(500), fail(500))
    primary, (second, openai) = Simulator(forever(*worst)), backup(forever(*worst))
    client = client_for(primary, Reask(), Fallback(openai))
    with pytest.raises(AllProvidersFailedError) as caught:
        await client.complete("Hi", response_schema=schema_of(a="integer"))
    assert len(primary.requests) + len(second.requests) == 12
    assert "At most 12 requests per call" in client.explain()
    assert caught.value.total_tokens == sum(
        (error.total_tokens for error in caught.value.errors[1:]),
        caught.value.errors[0].total_tokens,
    )


def test_it_needs_providers():
    with pytest.raises(TypeError, match="one or more providers"):
        Fallback("gpt-5")


async def test_calls_that_share_a_healthy_stream_dont_time_out_waiting_for_it():
    slow = Simulator(say("One two three.").delayed(between=0.4))
    client = client_for(slow, Fallback(backup()[1], timeout=0.7), Cache())
    responses = await asyncio.gather(*(ask(client, streamed=True) for _ in range(4)))
    assert [response.text for response in responses] == ["One two three."] * 4


@each_mode
async def test_a_discarded_turn_doesnt_stop_it_from_moving_on(streamed):
    client = client_for(Simulator("no", DOWN), Reask(), Fallback(backup(answer({"a": 1}))[1]))
    assert (await ask(client, streamed, response_schema=schema_of(a="integer"))).parsed == {"a": 1}
