import asyncio
import collections
import contextlib
import gc
import weakref

import httpx
import pytest

from stackllm import (
    BillingError,
    IncompleteStreamError,
    OpenAI,
    ProviderError,
    RateLimitError,
    Tokens,
    UnavailableError,
    keep_progress,
)
from stackllm.middleware import Fallback, RateLimit, Retry, Timeout
from stackllm.middleware import default_layers as defaults
from stackllm.testing import FakeClock, Simulator, disconnect, fail, forever, say, stall
from tests.calls import ask, client_for, each_mode, each_vendor, text_of


def timed_client(model, *layers, **settings):
    clock = FakeClock()
    return clock, client_for(model, Retry(clock=clock, **settings), RateLimit(clock=clock), *layers)


@each_vendor
@each_mode
async def test_transient_failures_are_retried(vendor, streamed):
    model = Simulator(fail(503), disconnect(), "Hello.")
    assert (await ask(client_for(model, vendor=vendor), streamed)).text == "Hello."


@pytest.mark.parametrize(
    ("failure", "requests"),
    [(500, 3), (529, 3), (429, 3), (408, 3), (400, 1), (401, 1), (422, 1), (BillingError, 1)],
)
async def test_max_attempts_includes_the_first_and_final_errors_get_one(failure, requests):
    model = Simulator(forever(fail(failure)))
    with pytest.raises(ProviderError):
        await client_for(model).complete("Hi")
    assert len(model.requests) == requests


async def test_backoff_counts_from_zero_and_the_servers_wait_wins():
    unsaid = fail(500, retry_after=None)
    model = Simulator(unsaid, unsaid, fail(503, retry_after=7), "Hello.")
    clock, client = timed_client(model, max_attempts=4, backoff=lambda attempt: attempt + 1)
    await client.complete("Hi")
    assert clock.sleeps == [1, 2, 7]


def test_the_default_backoff_is_full_jitter_up_to_eight_seconds():
    (backoff,) = [layer.backoff for layer in defaults() if isinstance(layer, Retry)]
    for attempt, cap in [(0, 0.5), (2, 2), (5000, 8)]:
        waits = [backoff(attempt) for _ in range(500)]
        assert 0 <= min(waits) < cap * 0.1 < cap * 0.9 < max(waits) <= cap


async def test_a_wait_past_the_cap_raises_at_once():
    clock, client = timed_client(Simulator(fail(429, retry_after=61)))
    with pytest.raises(RateLimitError) as caught:
        await client.complete("Hi")
    assert (caught.value.retry_after, clock.sleeps) == (61, [])


async def test_a_wait_past_the_deadline_raises_at_once():
    clock = FakeClock()
    model = Simulator(fail(429, retry_after=20), fail(429, retry_after=20))
    client = client_for(model, Timeout(30, clock), Retry(clock=clock), RateLimit(clock=clock))
    with pytest.raises(RateLimitError) as caught:
        await client.complete("Hi")
    assert (caught.value.retry_after, clock.monotonic()) == (20, pytest.approx(20))


@each_vendor
async def test_a_stream_is_retried_only_while_nothing_was_emitted(vendor):
    events = []
    model = Simulator(say("Lost.").failing(503, after=0), say("One two.").cut(), "Unreached.")
    with pytest.raises(IncompleteStreamError):
        await client_for(model, vendor=vendor).complete("Hi", on_event=events.append)
    assert (text_of(events).strip(), len(model.requests)) == ("One", 2)


@pytest.mark.parametrize("step", [stall(), fail(500, retry_after=30)], ids=["sending", "waiting"])
async def test_cancellation_is_never_retried(step):
    model = Simulator(step, "Unreached.")
    task = asyncio.create_task(client_for(model).complete("Hi"))
    while not model.requests:
        await asyncio.sleep(0.001)
    await asyncio.sleep(0.01)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert len(model.requests) == 1


async def test_concurrent_calls_keep_their_own_attempts():
    tries = collections.Counter()

    async def flaky(received):
        tries[received.text] += 1
        await asyncio.sleep(0)
        return fail(500) if tries[received.text] <= int(received.text) % 3 else received.text

    client = client_for(Simulator(forever(flaky)))
    responses = await asyncio.gather(*(client.complete(str(n)) for n in range(30)))
    assert [response.text for response in responses] == [str(n) for n in range(30)]
    assert tries == {str(n): n % 3 + 1 for n in range(30)}


def test_a_senseless_setting_is_refused():
    with pytest.raises(ValueError, match="Retry's max_attempts must be above 0"):
        Retry(max_attempts=0)


@pytest.mark.parametrize("wait", ["0", "Wed, 21 Oct 2015 07:28:00 GMT"])
async def test_a_servers_wait_of_zero_leaves_backoff_on(wait):
    server = httpx.MockTransport(lambda _: httpx.Response(503, headers={"retry-after": wait}))
    clock, client = timed_client(server, backoff=lambda attempt: attempt + 1)
    with pytest.raises(UnavailableError):
        await client.complete("Hi")
    assert clock.sleeps == [1, 2]


async def test_a_backoff_past_the_requests_max_wait_raises_at_once():
    async def hurry(request, call_next):
        return await call_next(request.replace(max_wait=2))

    model = Simulator(forever(fail(500, retry_after=None)))
    clock, client = timed_client(model, hurry, max_attempts=9, backoff=lambda attempt: attempt + 1)
    with pytest.raises(UnavailableError) as caught:
        await client.complete("Hi")
    assert clock.sleeps == [1, 2]
    assert (caught.value.retry_after, caught.value.skipped_wait.attempt) == (3, 3)


@pytest.mark.parametrize("last", ["Hello.", fail(500)], ids=["answered", "failed"])
async def test_what_failed_attempts_used_is_in_the_total(last):
    async def billed(request, call_next):
        try:
            return (await call_next(request)).replace(tokens=Tokens(10, 1))
        except UnavailableError as error:
            keep_progress(error, tokens=Tokens(10, 1))
            raise

    billed.place = "attempt"
    call = client_for(Simulator(fail(500), fail(500), last), billed).complete("Hi")
    (outcome,) = await asyncio.gather(call, return_exceptions=True)
    assert outcome.total_tokens == Tokens(30, 3)


@each_mode
@pytest.mark.parametrize(
    ("steps", "backups"),
    [([fail(500), "Hello."], []), ([fail(500)] * 3, []), ([fail(500)] * 3, ["Hello."])],
    ids=["retried", "failed", "fell back"],
)
async def test_a_failed_attempts_body_is_freed_without_the_garbage_collector(
    streamed, steps, backups
):
    bodies = []

    async def watch(request, call_next):
        bodies.append(weakref.ref(request.wire))
        return await call_next(request)

    watch.place = "attempt"
    fallbacks = [Fallback(OpenAI("gpt", transport=Simulator(step))) for step in backups]
    client = client_for(Simulator(*steps), watch, *fallbacks)
    gc.disable()
    try:
        with contextlib.suppress(UnavailableError):
            await client.complete("Hi", on_event=id if streamed else None)
        assert [body() for body in bodies] == [None] * len(steps + backups)
    finally:
        gc.enable()


async def test_the_simulators_failures_are_retried_with_no_wait():
    clock, client = timed_client(Simulator(fail(503), fail(429, "Try again in 20s."), "Hello."))
    assert ((await client.complete("Hi")).text, clock.monotonic()) == ("Hello.", 0)
