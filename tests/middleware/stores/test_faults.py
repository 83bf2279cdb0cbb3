"""The three layers under cancellation and store outages."""

import asyncio
import itertools
import signal
import time

import pytest
import redis

from stackllm import DeadlineExceededError, StoreUnavailableError
from stackllm.middleware import Budget, Cache, RateLimit, RedisStore, Retry, Timeout
from stackllm.testing import FakeClock, Simulator, forever, say
from stackllm_middleware.stores import open_store
from tests.middleware.stores.support import Gate, client_with, flat_estimate, tenant

pytest_plugins = ["tests.middleware.stores.fixtures"]

REPLY = say("one two").with_usage(30, 10)


class Stepped:
    """A store of the user's own, which reports each point at which it is about to suspend."""

    def __init__(self, inner, on_step):
        def stepping(method):
            async def run(*arguments):
                on_step()
                await asyncio.sleep(0)
                result = await method(*arguments)
                on_step()
                await asyncio.sleep(0)
                return result

            return run

        for name in ("reserve", "write", "get", "put"):
            setattr(self, name, stepping(getattr(inner, name)))
        self.aclose = inner.aclose


def all_three(store, **settings):
    settings |= {"store": store, "estimate": flat_estimate}
    limit = RateLimit(max_concurrency=2, tokens_per_minute=100_000, **settings)
    return limit, Budget(tokens=100_000, **settings), Cache(store=store)


@pytest.mark.parametrize("insistent", [False, True], ids=["once", "at every later step"])
async def test_no_reservation_is_left_after_a_cancellation_at_any_await(any_store, insistent):
    steps = target = 0

    def on_step(event=None):
        nonlocal steps
        steps += 1
        if steps == target or (insistent and steps > target):
            call.cancel()

    simulator = Simulator(forever(REPLY))
    client = client_with(simulator, *all_three(Stepped(any_store, on_step)))
    limit, budget, _ = all_three(any_store)
    for target in itertools.count(1):
        steps, sent, before = 0, simulator.call_count, (await budget.remaining())["tokens"]
        call = asyncio.create_task(client.complete(f"Call {target}", on_event=on_step))
        await asyncio.wait([call])
        await client.aclose()
        left = (await budget.remaining())["tokens"]
        assert before - left in ((40, 400) if simulator.call_count > sent else (0,))
        expected = {"tokens_per_minute": left, "max_concurrency": 2}
        assert await limit.remaining(client.provider) == expected
        assert asyncio.all_tasks() == {asyncio.current_task()}
        if not call.cancelled():
            break
    assert target > 12


def test_a_loop_that_shuts_down_in_mid_call_frees_its_slots(store_url):
    limit = RateLimit(max_concurrency=5, store=store_url)
    client = client_with(Simulator(forever(gate := Gate())), limit)

    async def abandon():
        calls = [asyncio.create_task(client.complete("Hi")) for _ in range(8)]
        await gate.reached_by(5)
        return calls

    assert all(call.cancelled() for call in asyncio.run(abandon()))
    assert asyncio.run(limit.remaining(client.provider)) == {"max_concurrency": 5}


async def test_while_redis_is_down_the_cache_misses_and_warns_once(redis_server, caplog):
    async with client_with(Simulator(forever("Hi.")), Cache(store=redis_server.url)) as client:
        await client.complete("Hi")
        redis_server.stop()
        assert [(await client.complete("Hi")).cached for _ in range(2)] == [False, False]
        redis_server.start()
        assert [(await client.complete("Hi")).cached for _ in range(2)] == [False, True]
    assert caplog.text.count("the cache misses") == 1


@pytest.mark.parametrize("which", [0, 1], ids=["RateLimit", "Budget"])
async def test_while_redis_is_down_calls_are_refused_by_default(redis_server, which):
    redis_server.stop()
    async with client_with(simulator := Simulator(), all_three(redis_server.url)[which]) as client:
        with pytest.raises(StoreUnavailableError, match=f"127.0.0.1:{redis_server.port}"):
            await client.complete("Hi")
    assert simulator.requests == []


async def test_calls_allowed_through_an_outage_are_charged_afterwards(redis_server, caplog):
    limit, budget, _ = all_three(redis_server.url, on_store_error="allow")
    async with client_with(Simulator(forever(REPLY)), limit, budget) as client:
        redis_server.stop()
        await asyncio.gather(*(client.complete("Hi") for _ in range(5)))
        redis_server.start()
        await client.complete("Hi")
        assert await budget.remaining() == {"tokens": 100_000 - 6 * 40}
    assert "Redis at" in caplog.text


async def test_a_reply_outlives_an_outage_and_is_charged_when_the_client_closes(redis_server):
    def respond(call):
        redis_server.stop()
        return REPLY

    async with client_with(Simulator(respond), *all_three(redis_server.url)) as client:
        assert (await client.complete("Hi")).text == "one two"
        redis_server.start()
    observer = all_three(redis_server.url)[1]
    assert await observer.remaining() == {"tokens": 100_000 - 40}
    await observer.aclose()


async def test_retry_rides_out_a_redis_restart_in_mid_run(redis_server):
    class Restarter(FakeClock):
        async def sleep(self, seconds):
            if redis_server.process.poll() is not None:
                redis_server.start()
            await asyncio.sleep(0.05)

    def respond(call):
        if simulator.call_count == 10:
            redis_server.stop()
        return REPLY.delayed(0.002)

    simulator, layers = Simulator(forever(respond)), all_three(redis_server.url)
    async with client_with(simulator, *layers, retry=Retry(clock=Restarter())) as client:
        responses = await asyncio.gather(*(client.complete(f"Call {n}") for n in range(40)))
        assert (await layers[0].remaining(client.provider))["max_concurrency"] == 2
    assert len(responses) == simulator.call_count == 40


async def test_a_running_call_takes_its_slot_back_after_a_restart(redis_server):
    limit = RateLimit(max_concurrency=1, store=redis_server.url, lease=0.3)
    async with client_with(Simulator(gate := Gate()), limit) as client, asyncio.timeout(30):
        call = asyncio.create_task(client.complete("Hi"))
        await gate.reached_by(1)
        redis_server.restart()
        while await limit.remaining(client.provider) != {"max_concurrency": 0}:
            await asyncio.sleep(0.01)
        gate.opened.set()
        await call
        assert await limit.remaining(client.provider) == {"max_concurrency": 1}


async def test_a_hung_redis_doesnt_hold_a_call_long_past_its_deadline(redis_server):
    limit = RateLimit(max_concurrency=1, store=RedisStore(redis_server.url, timeout=60))
    async with client_with(Simulator(), limit, Timeout(0.05)) as client:
        redis_server.process.send_signal(signal.SIGSTOP)
        start = time.monotonic()
        with pytest.raises(DeadlineExceededError):
            await client.complete("Hi")
        assert time.monotonic() - start < 20
        redis_server.process.send_signal(signal.SIGCONT)
        await limit.aclose()
        assert await limit.remaining(client.provider) == {"max_concurrency": 1}


async def test_nothing_in_a_store_holds_a_credential(redis_server):
    store, secret = open_store(redis_server.url), "sk-planted-secret"
    layers = (*all_three(store, key=tenant)[:2], Cache(store=store, key=tenant))
    async with client_with(Simulator(REPLY), *layers, api_key=secret) as client:
        await client.complete("Hi", headers={"x-auth": secret}, context={"tenant": secret})
    with redis.Redis.from_url(redis_server.url) as raw:
        raw.config_set("rdbcompression", "no")
        stored = b"".join(key + raw.dump(key) for key in raw.scan_iter())
    assert b"one two" in stored
    assert secret.encode() not in stored


async def test_a_read_from_redis_never_swallows_a_cancellation(redis_server):
    store = RedisStore(redis_server.url)
    for steps in range(12):
        await store.get("a", 0)
        task = asyncio.create_task(store.get("a", 0))
        for _ in range(steps):
            await asyncio.sleep(0)
        asked = task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() == asked
    await store.aclose()
