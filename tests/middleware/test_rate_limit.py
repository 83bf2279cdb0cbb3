import asyncio
import pickle
import threading

import httpx
import pytest

from stackllm import (
    BillingError,
    Client,
    DeadlineExceededError,
    ImageBlock,
    LimitExceededError,
    OpenAI,
    RateLimitError,
    UserMessage,
)
from stackllm.middleware import Fallback, MemoryStore, RateLimit, Retry, Timeout
from stackllm.testing import FakeClock, Simulator, fail, forever, say
from tests.middleware.stores.support import Gate, claude, client_with, flat_estimate, tenant, until

pytest_plugins = ["tests.middleware.stores.fixtures"]


def timed(clock, times, step=None):
    """A simulator that notes when each call arrives."""

    def respond(call):
        times.append(round(clock.monotonic()))
        return step or say("Hi.").with_usage(300, 100)

    return Simulator(forever(respond))


def prompts(simulator):
    return [call.messages[-1].text for call in simulator.calls]


@pytest.mark.parametrize(
    "limit",
    [
        {"requests_per_minute": 2},
        {"tokens_per_minute": 800},
        {"input_tokens_per_minute": 600},
        {"output_tokens_per_minute": 200},
    ],
    ids=lambda limit: next(iter(limit)),
)
async def test_no_minute_holds_more_than_the_limit(any_store, limit):
    clock, times = FakeClock(), []
    layer = RateLimit(**limit, estimate=flat_estimate, store=any_store, clock=clock)
    client = client_with(timed(clock, times), layer)
    for pause in (0, 50, 0, 0, 0):
        clock.advance(pause)
        await client.complete("Hi")
    assert times == [0, 50, 60, 110, 120]


@pytest.mark.parametrize("on_event", [None, lambda event: None], ids=["buffered", "streamed"])
async def test_a_call_reserves_before_sending_and_settles_on_its_usage(any_store, on_event):
    layer = RateLimit(tokens_per_minute=1000, estimate=flat_estimate, store=any_store)
    client = client_with(Simulator(gate := Gate()), layer)
    call = asyncio.create_task(client.complete("Hi", on_event=on_event))
    await gate.reached_by(1)
    assert await layer.remaining(client.provider) == {"tokens_per_minute": 600}
    gate.opened.set()
    await call
    assert await layer.remaining(client.provider) == {"tokens_per_minute": 960}


async def test_a_refund_lets_the_next_call_go_at_once_and_within_its_deadline(any_store):
    clock = FakeClock()
    layer = RateLimit(tokens_per_minute=500, estimate=flat_estimate, store=any_store, clock=clock)
    client = client_with(Simulator(forever(gate := Gate())), layer, Timeout(30, clock))
    calls = asyncio.gather(client.complete("a"), client.complete("b"))
    await gate.reached_by(1)
    await asyncio.sleep(0.03)
    assert gate.arrived == 1
    gate.opened.set()
    await calls
    assert clock.monotonic() == 0


WORDS = say("one two three four").with_usage(30, 4)


@pytest.mark.parametrize(
    ("step", "charged"),
    [
        (fail(500), 0),
        (fail(400), 0),
        (WORDS.failing(529, after=0), 0),
        (WORDS.failing(529, after=2), 130),
        (WORDS.cut(after=2), 130),
        (WORDS.cut(after=2, cleanly=True), 130),
        (say("long").with_usage(500, 100).truncated(), 600),
    ],
)
async def test_only_a_call_that_generated_nothing_is_refunded(step, charged):
    layer = RateLimit(tokens_per_minute=1000, requests_per_minute=9, estimate=flat_estimate)
    client = client_with(Simulator(step), layer)
    await asyncio.gather(client.complete("Hi", on_event=lambda e: None), return_exceptions=True)
    left = {"requests_per_minute": 8, "tokens_per_minute": 1000 - charged}
    assert await layer.remaining(client.provider) == left


@pytest.mark.parametrize(
    ("outcome", "left"),
    [
        (httpx.ConnectError("refused"), (9, 1000)),
        (httpx.ReadTimeout("silence"), (8, 600)),
        (httpx.Response(200, text="<html>"), (8, 600)),
        (httpx.Response(200, json={"choices": [{"message": {"content": "No usage."}}]}), (8, 697)),
    ],
)
async def test_a_call_of_unknown_usage_is_charged_an_estimate_unless_it_never_left(outcome, left):
    def respond(request):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    layer = RateLimit(tokens_per_minute=1000, requests_per_minute=9, estimate=flat_estimate)
    provider = OpenAI("m", api_key="k", transport=httpx.MockTransport(respond))
    call = Client(provider, layers=[layer]).complete("Hi", max_tokens=100)
    await asyncio.gather(call, return_exceptions=True)
    assert tuple((await layer.remaining(provider)).values()) == left


async def test_a_cancelled_call_keeps_its_tokens_and_frees_its_slot(any_store):
    layer = RateLimit(
        tokens_per_minute=1000, max_concurrency=1, estimate=flat_estimate, store=any_store
    )
    client = client_with(Simulator(gate := Gate()), layer)
    running, waiting = (asyncio.create_task(client.complete("Hi")) for _ in range(2))
    await gate.reached_by(1)
    for call in (waiting, running):
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
    left = {"tokens_per_minute": 600, "max_concurrency": 1}
    assert await layer.remaining(client.provider) == left


async def test_a_long_reply_counts_for_a_minute_after_its_end():
    clock = FakeClock()
    layer = RateLimit(tokens_per_minute=1000, estimate=flat_estimate, clock=clock)
    slow = say("At last.").with_usage(300, 90).delayed(300)
    client = client_with(Simulator(slow, clock=clock), layer)
    await client.complete("Hi")
    clock.advance(59)
    assert await layer.remaining(client.provider) == {"tokens_per_minute": 910}


async def test_small_calls_dont_overtake_a_large_one_that_came_first(any_store):
    clock = FakeClock()
    layer = RateLimit(output_tokens_per_minute=1000, store=any_store, clock=clock)
    simulator = Simulator(forever(say("Hi.").with_usage(1, 400)))
    client = client_with(simulator, layer)
    sizes = {"first": 400, "large": 900, "small": 10, "last": 10}
    await asyncio.gather(*(client.complete(p, max_tokens=n) for p, n in sizes.items()))
    assert prompts(simulator) == list(sizes)


async def test_callers_that_share_only_the_store_also_go_in_arrival_order(any_store):
    simulator = Simulator(gate := Gate(), forever("Hi."))
    calls = []
    for prompt in "abcd":
        client = client_with(simulator, RateLimit(max_concurrency=1, store=any_store))
        calls.append(asyncio.create_task(client.complete(prompt)))
        await gate.reached_by(1)
        await asyncio.sleep(0.05)
    gate.opened.set()
    await asyncio.gather(*calls)
    assert prompts(simulator) == [*"abcd"]


async def test_concurrency_is_capped_across_threads_and_loops(any_store):
    lock, counts = threading.Lock(), [0]

    async def respond(call):
        for change in (1, -1):
            with lock:
                counts.append(counts[-1] + change)
            await asyncio.sleep(0.005)
        return "Hi."

    layer = RateLimit(max_concurrency=3, store=any_store)
    client = client_with(Simulator(forever(respond)), layer)

    async def burst():
        await asyncio.gather(*(client.complete("Hi") for _ in range(10)))

    await asyncio.gather(*(asyncio.to_thread(asyncio.run, burst()) for _ in range(4)))
    assert len(counts) == 81
    assert max(counts) <= 3


async def test_with_no_limits_calls_are_never_serialised(any_store):
    client = client_with(Simulator(forever(gate := Gate())), RateLimit(store=any_store))
    calls = asyncio.gather(*(client.complete("Hi") for _ in range(50)))
    await gate.reached_by(50)
    gate.opened.set()
    assert len(await calls) == 50


async def test_a_call_that_could_never_fit_is_refused_at_once():
    client = client_with(simulator := Simulator(), RateLimit(tokens_per_minute=2000))
    with pytest.raises(LimitExceededError, match=r"max_tokens=4096.*tokens_per_minute=2,000"):
        await client.complete("Hi", max_tokens=4096)
    with pytest.raises(LimitExceededError):
        await client.complete("word " * 4000)
    assert simulator.requests == []


async def test_neither_an_image_nor_a_missing_max_tokens_makes_a_call_too_large():
    provider = OpenAI("m", api_key="k", transport=Simulator("A cat."))
    photo = UserMessage(content=[ImageBlock.from_bytes(bytes(500_000), "image/png")])
    client = Client(provider, layers=[RateLimit(tokens_per_minute=2000)])
    assert (await client.complete([photo])).text == "A cat."


async def test_tenants_and_provider_keys_have_limits_of_their_own():
    clock, times = FakeClock(), []
    layer = RateLimit(requests_per_minute=1, key=tenant, clock=clock)
    client = client_with(timed(clock, times), layer)
    other = client.provider.replace(api_key="another-key")
    for provider, context in [(None, {"tenant": "a"}), (None, {"tenant": "b"}), (None, {})]:
        await client.complete("Hi", provider=provider, context=context)
    await client.complete("Hi", provider=other, context={"tenant": "a"})
    assert await layer.remaining(other, "a") == {"requests_per_minute": 0}
    assert await layer.remaining(other, "b") == {"requests_per_minute": 1}
    await client.complete("Hi")
    assert times == [0, 0, 0, 0, 60]


async def test_limits_differ_by_provider_then_model_then_name():
    special = claude(None, "opus", api_key="special")
    layer = RateLimit(
        requests_per_minute=1,
        max_concurrency=9,
        per_provider={
            "anthropic": {"requests_per_minute": 2},
            "opus": {"requests_per_minute": 3},
            special: {"requests_per_minute": 4, "max_concurrency": None},
        },
    )
    providers = [OpenAI("m"), claude(None, "haiku"), claude(None, "opus"), special.replace()]
    limits = [list((await layer.remaining(provider)).values()) for provider in providers]
    assert limits == [[1, 9], [2, 9], [3, 9], [4]]


@pytest.mark.parametrize("limits", [{}, {"max_concurrency": 5}])
async def test_a_429_holds_back_all_who_share_the_key_and_the_store(any_store, limits):
    clock, times = FakeClock(), []
    first, second = (RateLimit(**limits, key=tenant, store=any_store, clock=clock) for _ in "ab")
    with pytest.raises(RateLimitError):
        await client_with(Simulator(fail(429, retry_after=60)), first).complete("Hi")
    await client_with(timed(clock, times), second, api_key="another-key").complete("Hi")
    await client_with(timed(clock, times), second).complete("Hi", context={"tenant": "b"})
    assert times == [0, 60]


async def test_running_out_of_credit_holds_nobody_back():
    clock = FakeClock()
    client = client_with(
        Simulator(fail(BillingError, retry_after=9), "Hi."), RateLimit(clock=clock)
    )
    with pytest.raises(BillingError):
        await client.complete("Hi")
    await client.complete("Hi")
    assert clock.sleeps == []


@pytest.mark.parametrize("limits", [{}, {"max_concurrency": 5}])
@pytest.mark.parametrize(("wait", "bound"), [(500, "max_wait=60"), (40, "deadline")])
async def test_a_hold_that_is_too_long_fails_at_once_and_is_not_retried(limits, wait, bound):
    clock, simulator = FakeClock(), Simulator(fail(429, retry_after=wait))
    layers = (RateLimit(**limits, clock=clock), Timeout(30, clock))
    client = client_with(simulator, *layers, retry=Retry(clock=clock))
    with pytest.raises(RateLimitError):
        await client.complete("Hi")
    clock.advance(1)
    with pytest.raises(RateLimitError, match=bound) as caught:
        await client.complete("Hi")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.retry_after, error.transient, error.retryable) == (wait - 1, True, False)
    assert (len(simulator.requests), clock.sleeps) == (1, [])


async def test_fallback_moves_on_from_a_held_provider():
    primary = Simulator(fail(429, retry_after=500))
    backup = OpenAI("m", api_key="k", transport=Simulator(forever("Backup.")))
    client = client_with(primary, Fallback(backup), retry=Retry())
    assert [(await client.complete("Hi")).text for _ in range(3)] == ["Backup."] * 3
    assert len(primary.requests) == 1


async def test_an_absurd_wait_holds_for_only_an_hour():
    clock = FakeClock()
    client = client_with(Simulator(fail(429, retry_after=1e9), "Hi."), RateLimit(clock=clock))
    with pytest.raises(RateLimitError):
        await client.complete("Hi")
    clock.advance(3600)
    assert (await client.complete("Hi")).text == "Hi."


async def test_a_wait_past_the_deadline_fails_at_once(any_store):
    clock = FakeClock()
    layer = RateLimit(requests_per_minute=1, store=any_store, clock=clock)
    client = client_with(Simulator("Hi."), layer, Timeout(30, clock))
    await client.complete("Hi")
    with pytest.raises(DeadlineExceededError, match="requests_per_minute") as caught:
        await client.complete("Hi")
    assert (caught.value.retry_after, caught.value.transient, clock.sleeps) == (60, True, [])


async def test_a_call_behind_a_patient_one_fails_at_once_too(any_store):
    layer, simulator = RateLimit(requests_per_minute=1, store=any_store), Simulator("Hi.")
    await (client := client_with(simulator, layer)).complete("Hi")
    patient = asyncio.create_task(client.complete("Hi"))
    hasty = asyncio.create_task(client_with(simulator, layer, Timeout(50)).complete("Hi"))
    await until(hasty.done)
    assert "calls ahead of it" in str(hasty.exception())
    patient.cancel()
    await asyncio.wait([patient])


async def test_the_default_layer_pickles_and_one_with_limits_needs_a_shared_store(store_url):
    copy = pickle.loads(pickle.dumps(client_with(Simulator("Hi."))))
    assert (await copy.complete("Hi")).text == "Hi."
    for settings in (
        {"max_concurrency": 1},
        {"max_concurrency": 1, "store": MemoryStore()},
        {"per_provider": {"m": {"max_concurrency": 1}}},
    ):
        with pytest.raises(TypeError, match=r"sqlite:///.*redis://"):
            pickle.dumps(RateLimit(**settings))
    layer = RateLimit(requests_per_minute=5, store=store_url)
    async with client_with(Simulator(forever("Hi.")), layer) as client:
        await client.complete("Hi")
        async with pickle.loads(pickle.dumps(client)) as copy:
            await copy.complete("Hi")
        assert await layer.remaining(client.provider) == {"requests_per_minute": 3}


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"requests_per_minute": 0}, "requests_per_minute of RateLimit must be 1 or more"),
        ({"tokens_per_minute": "100"}, "must be 1 or more"),
        ({"max_concurrency": float("nan")}, "must be 1 or more"),
        ({"per_provider": {"m": {"rpm": 1}}}, "has no limit 'rpm'"),
        ({"per_provider": {"m": 5}}, "dict of limits"),
        ({"key": "tenant"}, "must be a function"),
        ({"on_store_error": "ignore"}, "'refuse' or 'allow'"),
    ],
)
def test_a_bad_setting_is_named(settings, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        RateLimit(**settings)


async def test_a_bad_estimate_is_named():
    client = client_with(Simulator(), RateLimit(tokens_per_minute=9, estimate=lambda request: 5))
    with pytest.raises(TypeError, match="estimate must return Tokens"):
        await client.complete("Hi")
