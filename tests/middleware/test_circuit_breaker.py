import asyncio

import pytest

from stackllm import CircuitOpenError, IncompleteStreamError, OpenAI, StackLLMError
from stackllm.middleware import CircuitBreaker, Fallback, RateLimit
from stackllm.testing import FakeClock, Simulator, fail, forever, say, stall
from tests.calls import client_for, no_retries


async def outcomes(client, count):
    results = []
    for _ in range(count):
        try:
            results.append((await client.complete("Hi")).text)
        except StackLLMError as error:
            results.append(error.category.removeprefix("provider_"))
    return results


def breaker_over(*steps, failures=2):
    clock, model = FakeClock(), Simulator(*steps)
    return clock, model, client_for(model, CircuitBreaker(failures, 30, clock), no_retries())


async def test_it_opens_reopens_after_a_failed_probe_and_recovers():
    clock, model, client = breaker_over(fail(500), fail(500), fail(500), forever("ok"))
    assert await outcomes(client, 3) == ["unavailable", "unavailable", "circuit_open"]
    clock.advance(29)
    with pytest.raises(CircuitOpenError) as caught:
        await client.complete("Hi")
    assert caught.value.retry_after == 1
    clock.advance(1)
    assert await outcomes(client, 2) == ["unavailable", "circuit_open"]
    clock.advance(30)
    assert await outcomes(client, 2) == ["ok", "ok"]
    assert len(model.requests) == 5


@pytest.mark.parametrize("alive", ["ok", fail(400), fail(429)], ids=["reply", "400", "429"])
async def test_any_sign_of_life_resets_the_count(alive):
    _, _, client = breaker_over(fail(500), alive, fail(500), "ok")
    assert (await outcomes(client, 4))[-1] == "ok"


async def test_one_call_probes_and_a_cancelled_probe_makes_way_for_another():
    clock, model, client = breaker_over(fail(500), stall(), "ok", failures=1)
    await outcomes(client, 1)
    clock.advance(30)
    probe = asyncio.create_task(client.complete("Hi"))
    while len(model.requests) < 2:
        await asyncio.sleep(0)
    assert await outcomes(client, 2) == ["circuit_open"] * 2
    probe.cancel()
    await asyncio.wait([probe])
    assert await outcomes(client, 1) == ["ok"]


async def test_fallback_acts_on_an_open_circuit_and_retry_doesnt():
    primary = Simulator(forever(fail(500)))
    backup = Fallback(OpenAI("gpt", transport=Simulator(forever("backup"))))
    assert await outcomes(client_for(primary, backup, CircuitBreaker(1)), 3) == ["backup"] * 3
    assert len(primary.requests) == 3  # the first call's attempts


async def test_a_provider_that_hangs_past_fallbacks_timeout_trips_it():
    primary = Simulator(stall())
    backup = Fallback(OpenAI("gpt", transport=Simulator(forever("backup"))), timeout=0.5)
    assert await outcomes(client_for(primary, backup, CircuitBreaker(1)), 2) == ["backup"] * 2
    assert len(primary.requests) == 1


@pytest.mark.parametrize(
    ("first", "limit", "trips"),
    [
        ("ok", RateLimit(requests_per_minute=1), False),
        (fail(429, retry_after=30), RateLimit(), False),
        (fail(503, retry_after=30), RateLimit(), True),
    ],
    ids=["our own queue", "a 429's wait", "an outage's wait"],
)
async def test_a_timeout_spent_waiting_counts_only_if_an_outage_caused_it(first, limit, trips):
    backup = Fallback(OpenAI("gpt", transport=Simulator(forever("backup"))), timeout=0.3)
    client = client_for(Simulator(first), backup, breaker := CircuitBreaker(1), limit)
    assert (await outcomes(client, 2))[-1] == "backup"
    direct = client_for(Simulator("ok"), breaker)
    assert await outcomes(direct, 1) == ["circuit_open" if trips else "ok"]


async def test_a_streamed_probe_closes_the_circuit_at_its_first_event():
    clock, _, client = breaker_over(fail(500), "Probe.", forever("ok"), failures=1)
    await outcomes(client, 1)
    clock.advance(30)
    meanwhile = []

    async def sink(event):
        meanwhile.extend(await outcomes(client, 1))

    await client.complete("Hi", on_event=sink)
    assert meanwhile == ["ok"]


async def test_a_probe_that_breaks_off_reopens_the_circuit_at_once():
    clock, _, client = breaker_over(fail(500), fail(500), say("One two.").cut())
    await outcomes(client, 2)
    clock.advance(30)
    with pytest.raises(IncompleteStreamError):
        await client.complete("Hi", on_event=id)
    assert await outcomes(client, 1) == ["circuit_open"]


async def test_a_silent_probe_blocks_others_for_one_cooldown_only():
    clock, model, client = breaker_over(fail(500), stall(), forever("ok"), failures=1)
    await outcomes(client, 1)
    clock.advance(30)
    probe = asyncio.create_task(client.complete("Hi"))
    while len(model.requests) < 2:
        await asyncio.sleep(0)
    clock.advance(30)
    assert await outcomes(client, 2) == ["ok", "ok"]
    probe.cancel()
    await asyncio.wait([probe])
    assert await outcomes(client, 1) == ["ok"]


async def test_a_credential_in_a_calls_headers_has_its_own_circuit():
    _, _, client = breaker_over(fail(500), forever("ok"), failures=1)
    results = []
    for key in ("sk-first", "sk-first", "sk-second"):
        call = client.complete("Hi", headers={"x-api-key": key})
        results += await asyncio.gather(call, return_exceptions=True)
    assert (type(results[1]), results[2].text) == (CircuitOpenError, "ok")
    assert await outcomes(client, 1) == ["ok"]
