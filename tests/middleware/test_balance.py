import asyncio
import pickle
from collections import Counter

import pytest

from stackllm import (
    AllProvidersFailedError,
    AuthenticationError,
    BillingError,
    Client,
    IncompleteStreamError,
    InvalidRequestError,
    OpenAI,
)
from stackllm.middleware import Balance, CircuitBreaker, Fallback, RateLimit, Retry, ToolLoop
from stackllm.testing import FakeClock, Simulator, call, check_layer, fail, forever, say
from tests.calls import ask, each_mode, stack_with


class Pool:
    """Members a, b, c... Each plays its steps, and then answers with its own name."""

    def __init__(self, *scripts, layers=(), limits=None, **settings):
        self.clock = clock = FakeClock()
        self.models = {
            name: Simulator(*steps, forever(name), clock=clock)
            for name, steps in zip("abc", scripts, strict=False)
        }
        self.members = [OpenAI(name, transport=model) for name, model in self.models.items()]
        timed = (Retry(clock=clock), RateLimit(clock=clock, **limits or {}))
        balance = Balance(*self.members, clock=clock, **settings)
        self.client = Client(self.members[0], layers=stack_with(*timed, balance, *layers))

    async def answers(self, count, **arguments):
        return "".join([(await self.client.complete("Hi", **arguments)).text for _ in range(count)])

    @property
    def requests(self):
        return [model.call_count for model in self.models.values()]


async def test_ties_rotate():
    assert await Pool([], [], []).answers(6) == "abcabc"


async def test_a_call_goes_to_the_member_with_the_fewest_in_flight():
    pool = Pool([say("a").delayed(100)], [], [])
    slow = asyncio.create_task(pool.answers(1))
    await pool.clock.sleep(1)
    assert await pool.answers(4) == "bcbc"
    assert await slow == "a"


async def test_a_call_to_another_provider_is_left_alone():
    pool = Pool([], [])
    other = OpenAI("other", transport=Simulator(forever("x")))
    assert await pool.answers(2, provider=other) == "xx"


async def test_a_call_to_another_model_is_left_to_a_balance_of_its_own():
    east, west = (OpenAI("large", name=n, transport=Simulator(forever(n))) for n in "ew")
    one = stack_with(Balance(east, west))
    two = one.add(Balance(east.replace(model="small"), west.replace(model="small")))
    for layers, expected in ((one, "ee"), (two, "ew")):
        client = Client(east, layers=layers)
        responses = [await client.complete("Hi", model="small") for _ in range(2)]
        assert [(r.text, r.model) for r in responses] == [(name, "small") for name in expected]


async def test_a_calls_timeout_applies_to_every_member_and_backup():
    late = forever(say("Late.").delayed(60))
    clock = FakeClock()
    a, b, backup = (OpenAI(name, transport=Simulator(late, clock=clock)) for name in "abc")
    client = Client(a, layers=[Fallback(backup), Balance(a, b)])
    with pytest.raises(AllProvidersFailedError):
        await client.complete("Hi", timeout=2)
    assert clock.monotonic() == 6


@each_mode
async def test_a_transient_failure_costs_one_request_and_no_wait(streamed):
    pool = Pool([fail(503)], [])
    assert (await ask(pool.client, streamed)).text == "b"
    assert (pool.requests, pool.clock.monotonic()) == ([1, 1], 0)


async def test_a_member_whose_circuit_is_open_is_passed_over():
    pool = Pool([fail(503)], [], layers=[CircuitBreaker(failures=1, cooldown=600)])
    assert (await pool.answers(4), pool.requests) == ("bbbb", [1, 4])


async def test_when_all_are_busy_it_waits_for_the_soonest():
    pool = Pool(*([fail(429, retry_after=seconds)] for seconds in (30, 10, 20)))
    assert (await pool.answers(1), pool.clock.monotonic()) == ("b", pytest.approx(10))


async def test_a_burst_uses_every_members_limit():
    pool = Pool([], [], [], limits={"requests_per_minute": 2})
    answers = await asyncio.gather(*(pool.answers(1) for _ in range(12)))
    assert Counter(answers) == {"a": 4, "b": 4, "c": 4}
    assert pool.clock.monotonic() == pytest.approx(60, abs=2)


@pytest.mark.parametrize(
    "failure", [fail(401), fail(BillingError), fail(404, "No such model.")], ids=range(3)
)
async def test_a_key_billing_or_model_error_benches_a_member_for_the_cooldown(failure):
    pool = Pool([failure], [], cooldown=60)
    assert (await pool.answers(4), pool.requests) == ("bbbb", [1, 4])
    pool.clock.advance(60)
    assert await pool.answers(2) == "ab"


async def test_with_every_member_benched_the_caller_gets_the_real_error():
    pool = Pool([fail(401)], [fail(401)])
    with pytest.raises(AuthenticationError):
        await pool.answers(1)
    assert await pool.answers(1) == "a"


async def test_a_bad_request_isnt_offered_to_the_others():
    pool = Pool([fail(400)], [])
    with pytest.raises(InvalidRequestError):
        await pool.answers(1)
    assert pool.requests == [1, 0]


async def test_it_doesnt_move_on_after_output():
    pool = Pool([say("One two.").cut()], [])
    with pytest.raises(IncompleteStreamError):
        await ask(pool.client, streamed=True)
    assert pool.requests == [1, 0]


async def test_each_member_gets_retrys_attempts_and_no_more():
    pool = Pool([fail(503)] * 9, [fail(503)] * 9)
    with pytest.raises(AllProvidersFailedError):
        await pool.answers(1)
    assert pool.requests == [3, 3]
    assert "At most 6 requests" in pool.client.explain()


async def test_a_conversation_stays_with_one_member_while_that_is_healthy():
    pool = Pool(["a", "a", fail(503)], [], key=lambda request: request.context["chat"])
    assert await pool.answers(1, context={"chat": 1}) == "a"
    assert await pool.answers(2, context={"chat": 2}) == "bb"
    assert await pool.answers(4, context={"chat": 1}) == "abbb"


async def test_the_turns_of_concurrent_calls_stay_together():
    async def look() -> str:
        return "nothing"

    def twice(received):
        return (call("look") if len(received.messages) < 5 else say("Done.")).delayed(1)

    pool = Pool([twice] * 9, [twice] * 9, [twice] * 9, layers=[ToolLoop([look])])
    await asyncio.gather(*(pool.answers(1) for _ in range(2)))
    assert pool.requests == [3, 3, 0]


@pytest.mark.parametrize(
    ("step", "expected", "seconds"), [("backup", "backup", 0), (fail(500), "b", 10)], ids=range(2)
)
async def test_fallback_serves_while_all_are_held_and_returns_if_it_cant(step, expected, seconds):
    backup = Fallback(OpenAI("backup", transport=Simulator(forever(step))))
    pool = Pool([fail(503, retry_after=30)], [fail(503, retry_after=10)], layers=[backup])
    assert (await pool.answers(1), pool.clock.monotonic()) == (expected, pytest.approx(seconds))
    assert pool.requests[0] == 1


async def test_a_pickled_client_still_balances():
    pool = Pool([], [])
    await pool.answers(1)
    copy = pickle.loads(pickle.dumps(pool.client))
    assert [(await copy.complete("Hi")).text for _ in range(2)] == ["a", "b"]


async def test_it_keeps_the_rules_of_a_layer():
    await check_layer(lambda: Balance(*Pool([], []).members))


async def test_members_may_be_model_strings():
    seen = []

    async def stop(request, call_next):
        seen.append(request.provider.model)
        raise InvalidRequestError("far enough")

    client = Client("openai:one", layers=[Balance("openai:one", "openai:two"), stop])
    await asyncio.gather(*(client.complete("Hi") for _ in range(2)), return_exceptions=True)
    assert seen == ["one", "two"]


async def test_one_tenants_bad_key_benches_no_member_for_the_others():
    pool = Pool([fail(401)], [])
    assert await pool.answers(1, headers={"authorization": "Bearer sk-revoked"}) == "b"
    assert await pool.answers(2) == "ab"
