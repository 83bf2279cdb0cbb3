"""Whose error is it: the row's, or the job's?"""

import asyncio
import itertools
from collections import Counter

import pytest

from stackllm import (
    AuthenticationError,
    BudgetExceededError,
    InvalidRequestError,
    RateLimitError,
    Response,
    UnavailableError,
)
from stackllm._jobs import triage
from stackllm.middleware import Budget, CircuitBreaker
from stackllm.testing import Simulator, fail, forever
from tests.calls import client_for, no_retries
from tests.client.outcomes import collect

ROWS = {number: str(number) for number in range(60)}


async def run(client, rows, path, into=None, **options):
    return dict(await collect(client.bulk(rows, checkpoint=path, **options), into))


def failures(done):
    return {id: type(outcome) for id, outcome in done.items() if not isinstance(outcome, Response)}


def failing(step, calls):
    """A model whose calls with these numbers fail."""
    numbers = itertools.count()
    return Simulator(forever(lambda received: step if next(numbers) in calls else received.text))


@pytest.mark.parametrize("concurrency", [1, 8])
@pytest.mark.parametrize(("status", "error"), [(403, AuthenticationError), (500, UnavailableError)])
async def test_an_error_that_other_rows_dont_get_is_the_rows(status, error, concurrency, path):
    bad = {*range(6), 30, 59}
    model = Simulator(forever(lambda r: fail(status) if int(r.text) in bad else r.text))
    for _ in range(2):  # the second run sends only the bad rows
        done = await run(client_for(model, no_retries()), ROWS, path, concurrency=concurrency)
        assert (failures(done), len(done)) == (dict.fromkeys(bad, error), len(ROWS))
    assert model.call_count == len(ROWS) + len(bad)


async def test_a_long_run_of_bad_rows_stops_a_job_but_not_for_ever(path):
    model = Simulator(forever(lambda r: fail(403) if int(r.text) < 15 else r.text))
    with pytest.raises(AuthenticationError):
        await run(client_for(model), ROWS, path, concurrency=1)
    assert len(failures(await run(client_for(model), ROWS, path, concurrency=1))) == 15


async def test_a_bad_key_fails_no_row_in_any_run(path):
    await run(client_for(Simulator("Fine.")), {0: "0"}, path)
    for _ in range(3):
        done = []
        with pytest.raises(AuthenticationError):
            await run(
                client_for(Simulator(forever(fail(401)))), {0: "0", 1: "1", 2: "2"}, path, done
            )
        assert failures(dict(done)) == {}


@pytest.mark.parametrize("batch", [False, True])
async def test_a_row_larger_than_the_budget_fails_alone(batch, path):
    client = client_for(Simulator(forever("Fine.")), Budget(tokens=20_000))
    done = await run(client, ROWS | {7: "word " * 30_000}, path, batch=batch)
    assert (failures(done), len(done)) == ({7: BudgetExceededError}, len(ROWS))


@pytest.mark.parametrize(
    ("step", "calls", "layers"),
    [
        (fail(429, retry_after=0.02), range(10, 40), []),
        (fail(503), range(10, 40), []),
        (fail(503), range(10, 25), [CircuitBreaker(failures=12, cooldown=0.01)]),
    ],
    ids=["429", "outage", "open circuit"],
)
async def test_the_job_waits_out_a_limit_or_an_outage(step, calls, layers, path):
    done = await run(client_for(failing(step, calls), no_retries(), *layers), ROWS, path)
    assert {id: outcome.text for id, outcome in done.items()} == ROWS


@pytest.mark.parametrize(
    ("step", "error"),
    [(fail(429, retry_after=3600), RateLimitError), (fail(503), UnavailableError)],
)
async def test_once_its_patience_is_over_the_job_stops_with_one_error(step, error, path):
    client, done = client_for(failing(step, range(5, 10**6)), no_retries()), []
    with pytest.raises(error, match=r"no row would have succeeded for 0\.05 s"):
        await run(client, enumerate(itertools.repeat("Hi")), path, done, patience=0.05)
    assert Counter(type(outcome) for _, outcome in done) == {Response: 5}


async def test_a_429_that_only_one_row_gets_is_in_the_end_its_own(path):
    model = Simulator(forever(lambda r: fail(429) if r.text == "3" else r.text))
    done = await run(client_for(model, no_retries()), ROWS, path, concurrency=1)
    assert failures(done) == {3: RateLimitError}


async def test_a_setting_that_fails_every_row_stops_the_job(path):
    model = Simulator(forever(fail(400, "No such setting.")))
    with pytest.raises(InvalidRequestError, match="100 rows have failed like this"):
        await run(client_for(model), enumerate(itertools.repeat("Hi")), path, concurrency=1)
    assert model.call_count == 100


async def test_a_source_that_waits_for_outcomes_gets_them(path, monkeypatch):
    monkeypatch.setattr(triage, "_IDLE_SECONDS", 0.001)
    seen = asyncio.Queue()

    async def rows():
        for number in range(3):
            yield number, str(number)
            await seen.get()

    client = client_for(failing(fail(503), {1}), no_retries())
    assert failures(await run(client, rows(), path, progress=seen.put_nowait)) == {
        1: UnavailableError
    }
