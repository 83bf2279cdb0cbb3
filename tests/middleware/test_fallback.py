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
    RateLimitError,
    UnavailableError,
)
from stackllm.middleware import (
    Cache,
    CircuitBreaker,
    Fallback,
    RateLimit,
    Reask,
    Retry,
    Timeout,
    ToolLoop,
)
from stackllm.testing import FakeClock, Simulator, answer, call, fail, forever, say, stall, think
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
        Fallback()


async def test_calls_that_share_a_healthy_stream_dont_time_out_waiting_for_it():
    slow = Simulator(say("One two three.").delayed(between=0.4))
    client = client_for(slow, Fallback(backup()[1], timeout=0.7), Cache())
    responses = await asyncio.gather(*(ask(client, streamed=True) for _ in range(4)))
    assert [response.text for response in responses] == ["One two three."] * 4


@each_mode
async def test_a_discarded_turn_doesnt_stop_it_from_moving_on(streamed):
    client = client_for(Simulator("no", DOWN), Reask(), Fallback(backup(answer({"a": 1}))[1]))
    assert (await ask(client, streamed, response_schema=schema_of(a="integer"))).parsed == {"a": 1}


def waiting_client(primary, *layers, **retry):
    clock = FakeClock()
    timed = (Retry(clock=clock, **retry), RateLimit(clock=clock))
    return clock, client_for(primary, *timed, *layers)


@pytest.mark.parametrize("max_wait", [-1, "5", float("nan")])
def test_a_senseless_max_wait_is_refused(max_wait):
    with pytest.raises(ValueError, match="max_wait must be 0 or more"):
        Fallback(backup()[1], max_wait=max_wait)


@pytest.mark.parametrize(("seconds", "max_wait"), [(5, 5), (30, None)])
async def test_a_wait_within_max_wait_is_waited_out(seconds, max_wait):
    primary = Simulator(fail(429, retry_after=seconds), "Primary.")
    clock, client = waiting_client(primary, Fallback(backup()[1], max_wait=max_wait))
    assert (await client.complete("Hi")).text == "Primary."
    assert clock.monotonic() == pytest.approx(seconds)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("backups_error", [500, 401])
async def test_when_the_backups_fail_it_returns_for_the_rest_of_the_wait(status, backups_error):
    primary = Simulator(fail(status, retry_after=30), "Primary.")
    model = Simulator(forever(fail(backups_error).delayed(4)), clock=(clock := FakeClock()))
    layers = (Retry(clock=clock), RateLimit(clock=clock), CircuitBreaker(1, 600, clock))
    client = client_for(primary, *layers, Fallback(OpenAI("gpt", transport=model)))
    assert (await client.complete("Hi")).text == "Primary."
    assert model.requests
    assert clock.monotonic() == pytest.approx(30)


async def test_it_returns_to_a_hold_that_another_call_met():
    primary = Simulator(fail(429, retry_after=30), "Primary.")
    clock, client = waiting_client(primary, Fallback(backup("Backup.", DOWN)[1]))
    assert [(await client.complete("Hi")).text for _ in range(2)] == ["Backup.", "Primary."]
    assert clock.monotonic() == pytest.approx(30)


async def test_it_returns_to_the_soonest_first():
    _, openai = backup(fail(429, retry_after=10), "Backup.")
    clock, client = waiting_client(Simulator(fail(429, retry_after=30)), Fallback(openai))
    assert ((await client.complete("Hi")).text, clock.monotonic()) == ("Backup.", pytest.approx(10))


@pytest.mark.parametrize(
    ("seconds", "attempts", "requests"), [(30, 3, 3), (30, 1, 1), (61, 3, 1)], ids=str
)
async def test_returning_stays_within_retrys_bounds(seconds, attempts, requests):
    primary = Simulator(forever(fail(503, retry_after=seconds)))
    _, client = waiting_client(primary, Fallback(backup(DOWN)[1]), max_attempts=attempts)
    with pytest.raises(AllProvidersFailedError) as caught:
        await client.complete("Hi")
    assert (len(primary.requests), len(caught.value.errors)) == (requests, 2)


async def test_it_doesnt_return_to_a_wait_that_would_pass_the_deadline():
    clock, primary = FakeClock(), Simulator(fail(503, retry_after=30))
    layers = (Timeout(20, clock), Retry(clock=clock), Fallback(backup(DOWN)[1]))
    with pytest.raises(AllProvidersFailedError):
        await client_for(primary, *layers).complete("Hi")
    assert clock.monotonic() == 0


async def test_a_wait_is_skipped_only_for_errors_that_it_moves_on_from():
    second, openai = backup()
    only_outages = Fallback(openai, when=lambda error: not isinstance(error, RateLimitError))
    clock, client = waiting_client(Simulator(fail(429, retry_after=30), "Primary."), only_outages)
    assert (await client.complete("Hi")).text == "Primary."
    assert (second.requests, clock.monotonic()) == ([], pytest.approx(30))


async def test_a_backups_final_error_stands_if_the_primary_never_recovers():
    primary = Simulator(forever(fail(503, "first outage", retry_after=30)))
    _, client = waiting_client(primary, Fallback(backup(fail(401, "stale key"))[1]))
    with pytest.raises(AuthenticationError, match=r"(?s)stale key.*first outage"):
        await client.complete("Hi")
    assert len(primary.requests) == 3


async def test_a_backup_that_cant_take_the_request_hides_no_outage():
    model, openai = backup()
    client = client_for(Simulator(DOWN), no_retries(), Fallback(openai))
    with pytest.raises(AllProvidersFailedError, match=r"(?s)first outage.*reasoning") as caught:
        await client.complete("Hi", reasoning=2000, max_tokens=4000)
    assert (caught.value.transient, model.requests) == (True, [])


def test_a_backup_may_be_a_model_string():
    (provider,) = Fallback("openai:gpt-5").providers
    assert (type(provider), provider.model) == (OpenAI, "gpt-5")
